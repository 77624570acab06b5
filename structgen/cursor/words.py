"""Positions inside a word from a fixed list: a literal, an enum's string, a named key."""

from bisect import bisect_left
from collections.abc import Hashable, Iterable, Iterator
from operator import itemgetter
from typing import Any

from structgen.cursor.scalars import Recorder
from structgen.cursor.state import Signature, State, StateTable, Stretch
from structgen.schema.forms import Entries

_text = itemgetter(0)


class Word(State):
    """`depth` bytes into one of `entries[start:end]`. No word is the start of another.

    `source` and what follows must tell the entries, for the state's key.
    """

    feeds_runs = True

    def __init__(
        self,
        source: Hashable,
        entries: Entries,
        following: State,
        start: int = 0,
        end: int | None = None,
        depth: int = 0,
    ) -> None:
        self.source = source
        self.entries = entries
        self.next = following
        self.start = start
        self.end = len(entries) if end is None else end
        self.depth = depth

    @property
    def first(self) -> Iterable[int]:
        start, found = self.start, []
        while start < self.end:
            text = self.entries[start][0]
            found.append(text[self.depth])
            start = self.past(text[: self.depth + 1], start + 1, self.end)
        return found

    def past(self, prefix: bytes, start: int, end: int) -> int:
        """The first entry from `start` on that does not begin so. UTF-8 has no byte 0xFF."""
        if start >= end or self.entries[end - 1][0].startswith(prefix):
            return end
        return bisect_left(self.entries, prefix + b"\xff", start, end, key=_text)

    def only_rest(self) -> tuple[bytes, int] | None:
        """The rest of the word and its index, if one word is left."""
        if self.end - self.start > 1:
            return None
        text, index = self.entries[self.start]
        return text[self.depth :], index

    def rests(self) -> Iterator[tuple[bytes, int]]:
        return ((text[self.depth :], index) for text, index in self.entries[self.start : self.end])

    def step(self, byte: int) -> State | None:
        return self.feed(bytes((byte,)))

    def feed(self, data: bytes) -> State | None:
        entries, start = self.entries, self.start
        text = entries[start][0][: self.depth] + data
        if self.end - start > 1:
            start = bisect_left(entries, text, start, self.end, key=_text)
            if start == self.end or not entries[start][0].startswith(text):
                start = max(start - 1, self.start)
        word, index = entries[start]
        if text.startswith(word):
            following = self.finish(index)
            return following and following.feed(text[len(word) :]) if text != word else following
        if not word.startswith(text):
            return None
        end = self.end if start + 1 == self.end else self.past(text, start + 1, self.end)
        return type(self)(self.source, entries, self.next, start, end, len(text))

    def finish(self, index: int) -> State | None:
        return self.next

    def signature(self, table: StateTable) -> Signature:
        place: tuple[Any, ...] = (
            type(self),
            self.source,
            self.start,
            self.depth,
            table.key(self.next),
        )
        return place, self.next.detail

    def cost(self, entry: tuple[bytes, int]) -> float:
        return len(entry[0])

    def stretch(self) -> Stretch | None:
        rest, index = min(self.rests(), key=self.cost)
        following = self.finish(index)
        return (rest, following) if following else None


class DistinctWord(Word):
    """A word that `next` has not taken. Each one's index is its place in the entries."""

    next: Recorder

    def is_open(self) -> bool:
        """Whether a word is left. Only so many can be taken, so few are looked at."""
        taken, start = self.next.taken, self.entries[self.start][0][: self.depth]
        if self.end - self.start > taken.after(start).size:
            return True
        return any(text not in taken for text, _ in self.entries[self.start : self.end])

    def feed(self, data: bytes) -> State | None:
        state = super().feed(data)
        return None if isinstance(state, DistinctWord) and not state.is_open() else state

    def rests(self) -> Iterator[tuple[bytes, int]]:
        taken = self.next.taken
        return (rest for rest in super().rests() if self.entries[rest[1]][0] not in taken)

    def finish(self, index: int) -> State | None:
        text = self.entries[index][0]
        return None if text in self.next.taken else self.next.record(text, None)
