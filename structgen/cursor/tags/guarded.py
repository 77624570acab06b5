"""The guard in markup: items that must differ, and values that are judged when they close."""

import json
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

from structgen.cursor.guard import Guard, Guarded, Verdict
from structgen.cursor.scalars import UNSPELLED
from structgen.cursor.spacing import BLANKS
from structgen.cursor.state import State
from structgen.cursor.tags import raw
from structgen.cursor.tags.formats import Format
from structgen.cursor.tags.spans import InSpan, next_parses
from structgen.lazy import lazy
from structgen.schema import escapes, numbers
from structgen.schema.shapes import Conjunction
from structgen.schema.taken import (
    NO_CONTAINERS,
    NONE,
    AnyOrder,
    OneOf,
    Part,
    Taken,
    TakenContainers,
)
from structgen.schema.values import canonical
from structgen.tool_formats.arguments import item_as_json
from structgen.tool_formats.styles import Style, type_of

# Between brackets a number has no end of its own, so its item takes one of these with it.
NUMBER_ENDS = (b",", b"]", b")", b" ", b"\n")


class _InMarkup(Guard):
    """Its value ends in a literal. `decode` gives the text as JSON, or raises `ValueError`."""

    closers = bytes(range(256))
    span_blanks = bytes(BLANKS)

    def __init__(self, following: State, gap: Format, decode: Callable[[str], str]) -> None:
        super().__init__(following, False)
        self._gap = gap
        self._decode = decode

    @property
    def blind(self) -> Guard:
        return self

    def is_blank(self, inner: State) -> bool:
        return type(inner) is InSpan and inner.format is self._gap

    def takes_marker(self, inner: State, name: bytes) -> bool:
        return any(parse.take_marker(name) for parse in next_parses(inner))

    def _as_json(self, text: bytes) -> bytes | None:
        """None for a text that a walk or a search has not spelled out."""
        try:
            written = self._decode(text.decode())
            json.loads(written)  # A search's stand-in may fall inside an escape.
            return written.encode()
        except ValueError:
            return None

    def _close(self, text: bytes, verdicts: tuple[Conjunction, ...]) -> State | None:
        return super()._close(self._as_json(text) or UNSPELLED, verdicts)


class Checked(Format):
    """A value that counts only if it passes the checks."""

    def __init__(
        self, value: Format, checks: Conjunction, gap: Format, decode: Callable[[str], str]
    ) -> None:
        self._value, self._checks, self._gap, self._decode = value, checks, gap, decode
        self.cost = value.cost

    def starts(self, following: State) -> State:
        guard = _InMarkup(following, self._gap, self._decode)
        return Guarded(guard, self._value.enter(Verdict(self._checks)), b"")


class Seen(NamedTuple):
    """An array's items so far: as canonical JSON, and in each way that the markup spells them."""

    values: Taken = NONE
    spellings: TakenContainers = NO_CONTAINERS


class Item(NamedTuple):
    """A way to write an item of an array, up to a literal.

    One that `overruns` takes one of `NUMBER_ENDS` with it. One that is `free` is a string with
    escapes, which no number of taken ones can use up.
    """

    format: Format
    style: Style
    gap: Format
    overruns: bool = False
    free: bool = False

    def distinct(self, taken: Seen, after: Callable[[Seen], State]) -> State | None:
        """The state before one that is not taken, if any is left. `after` gives the next."""
        guard = _Distinct(self, taken, after)
        return Guarded(guard, self.format.enter(Verdict(())), b"", taken.spellings).if_open()


class _Distinct(_InMarkup):
    def __init__(self, item: Item, taken: Seen, after: Callable[[Seen], State]) -> None:
        super().__init__(after(taken), item.gap, partial(item_as_json, item.style))
        self.distinct = True
        self._item, self._style, self._taken, self._after = item, item.style, taken, after

    @lazy
    def blind(self) -> Guard:
        """Many tokens close a free string, and only those that spell a rival make it a repeat."""
        guard = _Distinct(self._item, Seen(), self._after)
        if self._item.free:
            guard.closers = b""
        return guard

    def _close(self, text: bytes, verdicts: tuple[Conjunction, ...]) -> State | None:
        values, spellings = self._taken
        if written := self._as_json(text):
            if (same := canonical(written).replace(b"\\", b"\1")) in values:
                return None
            values, value, style = values.add(same), json.loads(written), self._style
            assert style.item
            head, closer = style.item
            parts = [
                *_fixed(head, value, style),
                *_spelled(value, style),
                *_fixed(closer, "", style),
            ]
            ends = [OneOf(set(NUMBER_ENDS))] * self._item.overruns
            spellings = spellings.with_parts([*parts, *ends])
        state = self._after(Seen(values, spellings))
        return state.step(text[-1]) if self._item.overruns else state


def _any_of(texts: Iterable[bytes]) -> list[Part]:
    # Markup follows each, so a backslash at its end begins no escape.
    found = {escapes.respelled(text + b"<")[:-1] for text in texts if text}
    return [OneOf(found)] if found else []


def _fixed(pattern: str, value: Any, style: Style) -> list[Part]:
    """Markup that stands around the value."""
    names = style.types.get(type_of(value), ("",))
    return _any_of(pattern.replace("~", "").replace("TYPE", name).encode() for name in names)


def _brackets(style: Style, usual: str, *in_source: str) -> list[Part]:
    texts = (usual, *in_source * style.like_source)
    return _any_of(text.encode() for text in texts * style.brackets)


def _spelled(value: Any, style: Style) -> Iterator[Part]:
    """The value's spellings without whitespace, so that no mask leads into one."""
    assert style.item
    if isinstance(value, str):
        yield from _any_of(
            quotes.opener.encode() + text + quotes.closer.encode()
            for quotes in style.quotes
            for text in raw.spellings(value, quotes)
        )
    elif isinstance(value, list):
        yield from _brackets(style, "[", "(")
        for index, item in enumerate(value):
            yield from _fixed(style.separator * bool(index) + style.item[0], item, style)
            yield from _spelled(item, style)
            yield from _fixed(style.item[1], item, style)
        yield from _brackets(style, "]", ")", ",]", ",)")
    elif isinstance(value, dict):
        members = [_member(key, each, style) for key, each in value.items()]
        yield from _brackets(style, "{")
        yield from [AnyOrder(members, style.separator.encode())] * bool(members)
        yield from _brackets(style, "}", ",}")
    elif value is None or isinstance(value, bool):
        word = json.dumps(value)
        others = (other for other, meant in style.words.items() if meant == word)
        yield from _any_of(text.encode() for text in (word, *others))
    else:
        yield from _any_of(numbers.spellings(json.dumps(value).encode(), True))


def _member(key: str, value: Any, style: Style) -> list[Part]:
    members = style.nested or (style.member,)
    names = style.types.get(type_of(value), ("",))
    heads = (
        member.opener.encode()
        + spelled
        + member.key_end[1:].replace("~", "").replace("TYPE", name).encode()
        for member in members
        for name in names
        if (spelled := raw.spelled_key(key, member))
    )
    closer = members[0].closer.replace("KEY", key).encode(errors="replace")
    return [*_any_of(heads), *_spelled(value, style), *_any_of([closer])] or [b'"']
