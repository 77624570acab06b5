"""From an output and its constraint to what is known of each value."""

import json
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, count
from typing import Any

from structgen.constraint import Constraint
from structgen.cursor.state import State
from structgen.fields import positions
from structgen.fields.leaves import Leaf, document_at
from structgen.fields.positions import Options
from structgen.fields.weighing import END, Step, Token, json_value, shares_of, weigh, whole_text

_NUMBER_BYTES = b"0123456789.eE"
_LONG = 256  # bytes, and more than any token has


class Shares(Mapping[Any, float]):
    """Probabilities by JSON value, likeliest first. Unlike a dict, it tells `True` from 1."""

    def __init__(self, pairs: Iterable[tuple[Any, float]] = ()) -> None:
        shares: dict[tuple[Any, bool], float] = {}
        for value, share in pairs:
            shares[_key(value)] = shares.get(_key(value), 0.0) + share
        self._shares = dict(sorted(shares.items(), key=lambda item: -item[1]))

    def __getitem__(self, value: Any) -> float:
        if (share := self._shares.get(_key(value))) is None:
            raise KeyError(value)
        return share

    def __iter__(self) -> Iterator[Any]:
        return (value for value, _ in self._shares)

    def __len__(self) -> int:
        return len(self._shares)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Mapping):
            return NotImplemented
        return self._shares == {_key(value): share for value, share in other.items()}

    def __repr__(self) -> str:
        return "{" + ", ".join(f"{value!r}: {share!r}" for value, share in self.items()) + "}"


@dataclass(frozen=True)
class FieldInfo:
    """What is known of one value of an output.

    `probability` is that of the value as written, among what the constraint allowed. `rivals`
    has the same for each other enum value, boolean or null that was legal there, likeliest first.
    `span` is a quote's start and end in the source.
    """

    probability: float | None = None
    rivals: Mapping[Any, float] = field(default_factory=Shares)
    span: tuple[int, int] | None = None

    def as_json(self) -> dict[str, Any]:
        """Without what is not known. Rivals are a list, since their values need not be strings."""
        rivals = [{"value": value, "probability": share} for value, share in self.rivals.items()]
        known = {"probability": self.probability, "rivals": rivals or None, "span": self.span}
        return {name: value for name, value in known.items() if value is not None}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "FieldInfo":
        rivals = Shares((each["value"], each["probability"]) for each in data.get("rivals", ()))
        span = (data["span"][0], data["span"][1]) if "span" in data else None
        return cls(data.get("probability"), rivals, span)


def fields_of(
    constraint: Constraint | None, text: str, is_whole: bool, tokens: Sequence[Token] | None = None
) -> dict[str, FieldInfo]:
    """By JSON pointer, each string, number, literal and empty container that is finished.

    In a tag, "/1/a" is in its second document. Other text is one value, at "". `tokens` are all
    that were generated, with any reasoning. Without them, or if they do not spell the text, there
    are no probabilities.
    """
    data = text.encode()
    output = _Output(data, tokens or ())
    state = positions.start_of(constraint) if constraint else None
    kind = constraint.kind if constraint else None
    leaves = document_at(data, 0, is_whole)[0] if kind == "json" else []
    if kind == "structural_tag":
        leaves = list(_leaves_in_tag(state, data, is_whole))
    fields, offset = {}, 0
    for leaf in leaves:
        state, offset = state and state.feed(data[offset : leaf.start]), leaf.start
        fields[leaf.pointer] = output.leaf_info(state, leaf)
    if fields or kind == "json" or not is_whole:
        return fields
    choices = json.loads(constraint.text) if constraint and kind == "choice" else ()
    return {"": output.text_info(state, Options({each.encode() + END: each for each in choices}))}


def _leaves_in_tag(state: State | None, data: bytes, is_whole: bool) -> Iterator[Leaf]:
    """Each pointer begins with the index of its document, such as a tool call's arguments."""
    offset = 0
    for index in count():
        if state is None or (start := positions.find_document(state, data, offset)) is None:
            return
        leaves, end = document_at(data, start, is_whole)
        yield from (leaf._replace(pointer=f"/{index}{leaf.pointer}") for leaf in leaves)
        state, offset = state.feed(data[offset:end]), end


class _Output:
    """A text, and the offset in it at which each token begins."""

    def __init__(self, data: bytes, tokens: Sequence[Token]) -> None:
        self._data = data
        found = b"".join(token.data for token in tokens).rfind(data)
        self._tokens = tokens if found >= 0 else ()
        self._starts = list(accumulate((len(each.data) for each in self._tokens), initial=-found))

    def text_info(self, state: State | None, options: Options) -> FieldInfo:
        leaf = Leaf("", 0, 0, len(self._data))
        return FieldInfo(*self._weighed(state, leaf, self._data + END, options, is_json=False))

    def leaf_info(self, state: State | None, leaf: Leaf) -> FieldInfo:
        written = self._data[leaf.start : leaf.end]
        span = None
        inside = state.feed(written[:-1]) if state and written[:1] == b'"' else None
        if inside and (source := positions.quoted_source(inside)):
            span = source.span(json.loads(written))
        if not self._tokens:
            return FieldInfo(span=span)
        listed, open_starts = positions.options_at(state) if state else Options({})
        options = Options({_ended(text): value for text, value in listed.items()}, open_starts)
        return FieldInfo(*self._weighed(state, leaf, _ended(written), options, is_json=True), span)

    def _weighed(
        self, state: State | None, leaf: Leaf, value: bytes, options: Options, *, is_json: bool
    ) -> tuple[float | None, Shares]:
        if not self._tokens:
            return None, Shares()
        states = [state]

        def is_forced(index: int) -> bool:
            while len(states) <= index:
                states.append(states[-1] and states[-1].step(value[len(states) - 1]))
            if (here := states[index]) is None:
                return False
            if index == len(value) - 1 and value.endswith(END):
                return not any(map(here.step, _NUMBER_BYTES if is_json else here.first))
            return positions.is_forced(here, value[index], before_value=is_json and not index)

        read = json_value if is_json else whole_text
        steps = self._steps(leaf, value, not options.values, is_json)
        reached, left = weigh(value, steps, read, is_forced, options)
        if not options.values:
            return min(reached, 1.0), Shares()
        own = json.loads(self._data[leaf.start : leaf.end]) if is_json else self._data.decode()
        # The value may be an option that is spelled in another way.
        same = [text for text, option in options.values.items() if _key(option) == _key(own)]
        shares = shares_of(options, value, reached, left)
        probability = sum(shares.pop(text, 0.0) for text in {value, *same})
        return min(probability, 1.0), Shares(
            (options.values[text], shares[text]) for text in shares
        )

    def _steps(self, leaf: Leaf, value: bytes, may_skip: bool, is_json: bool) -> Iterator[Step]:
        """The tokens from the leaf's place on, and then the text's end."""
        data, starts, tokens = self._data, self._starts, self._tokens
        # The token that ends at the gap counts: others in its place may begin the value.
        search = bisect_left if leaf.gap else bisect_right
        for index in range(min(search(starts, leaf.gap), len(tokens)) - 1, len(tokens) + 1):
            start = min(starts[index], len(data))
            token = tokens[index] if index < len(tokens) else Token(b"")
            if start == len(data) and token.data:  # A stop string has ended the text.
                token = Token(b"")
            depth = start - leaf.start
            if may_skip and depth > _LONG and value[depth - 1 : depth] != b"\\":
                kept = value[:1] if is_json else b""
                yield Step(token, kept, b"", kept + value[depth : depth + _LONG], depth - len(kept))
            else:
                lead = token.data[: max(leaf.gap - start, 0)]
                yield Step(token, data[leaf.gap : max(start, 0)], lead, value)


def _ended(text: bytes) -> bytes:
    return json_value(text + END) or b""


def _key(value: Any) -> tuple[Any, bool]:
    return value, isinstance(value, bool)
