"""The guard in markup: items that must differ, and values that are judged when they close."""

import json
from collections.abc import Callable, Iterable
from functools import partial, reduce
from typing import NamedTuple

from structgen.cursor.guard import Guard, Guarded, Verdict
from structgen.cursor.scalars import UNSPELLED
from structgen.cursor.spacing import BLANKS
from structgen.cursor.state import State
from structgen.cursor.tags.formats import Format
from structgen.cursor.tags.spans import InSpan, next_parses
from structgen.lazy import lazy
from structgen.regex.spellings import spell
from structgen.schema import numbers
from structgen.schema.shapes import Conjunction
from structgen.schema.taken import NONE, Taken
from structgen.schema.values import canonical
from structgen.tool_formats.arguments import item_as_json
from structgen.tool_formats.styles import Style

# Between brackets a number has no end of its own, so its item takes one of these with it.
NUMBER_ENDS = (b",", b"]", b" ", b"\n")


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
            return self._decode(text.decode()).encode()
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

    def distinct(self, taken: Taken, after: Callable[[Taken], State]) -> State | None:
        """The state before one that is not taken, if any is left. `after` gives the next."""
        guard = _Distinct(self, taken, after)
        return Guarded(guard, self.format.enter(Verdict(())), b"", taken).if_open()


class _Distinct(_InMarkup):
    def __init__(self, item: Item, taken: Taken, after: Callable[[Taken], State]) -> None:
        super().__init__(after(taken), item.gap, partial(item_as_json, item.style))
        self.distinct = True
        self._item, self._style, self._taken, self._after = item, item.style, taken, after

    @lazy
    def blind(self) -> Guard:
        return _Distinct(self._item, NONE, self._after)

    @lazy
    def unrivalled(self) -> Guard:
        """Many tokens close a string in quotes, and none of them can make it a repeat."""
        if not self._item.free:
            return self.blind
        guard = _Distinct(self._item, NONE, self._after)
        guard.closers = b""
        return guard

    def _close(self, text: bytes, verdicts: tuple[Conjunction, ...]) -> State | None:
        texts = [text]
        if written := self._as_json(text):
            # This is no text of the markup's, so it is compared and never matched.
            texts.append(same := b"\0" + canonical(written).replace(b"\\", b"\1"))
            if same in self._taken:
                return None
            texts += self._respelled(written) if self._style.brackets else ()
        state = self._after(reduce(Taken.add, texts, self._taken))
        return state.step(text[-1]) if self._item.overruns else state

    def _respelled(self, written: bytes) -> Iterable[bytes]:
        """A scalar's other spellings, so that no mask leads into one."""
        value, style = json.loads(written), self._style
        if isinstance(value, str):
            return (
                quotes.opener.encode()
                + (spell(value) if quotes.escapes else value.encode())
                + quotes.closer.encode()
                for quotes in style.quotes
            )
        if type(value) in (int, float):
            return (text + end for text in numbers.spellings(written, True) for end in NUMBER_ENDS)
        return written, *(k.encode() for k, word in style.words.items() if word.encode() == written)
