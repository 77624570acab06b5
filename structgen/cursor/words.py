"""Positions inside a word from a fixed list: a literal, an enum's string, a named key."""

from bisect import bisect_left
from collections.abc import Hashable, Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from structgen.cursor.scalars import Recorder
from structgen.cursor.state import Signature, State, StateTable, Stretch, union
from structgen.lazy import lazy
from structgen.regex.spellings import BACKSLASH
from structgen.schema.escapes import escapable_at, escapes_of
from structgen.schema.forms import Entries

_FEW = 4


class Word(State):
    """`depth` bytes into one of `entries[start:end]`. No word is the start of another.

    The state's key uses `source` in place of the entries, so `source` must determine them.
    """

    feeds_runs = True
    escapable = False  # whether some of the words can also be written with escapes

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
        """The first entry from `start` on that lacks the prefix. UTF-8 has no byte 0xFF."""
        if start >= end or self.entries[end - 1][0].startswith(prefix):
            return end
        return bisect_left(self.entries, (prefix + b"\xff",), start, end)

    def rests(self) -> Iterator[tuple[bytes, int]]:
        """The rest of each word that is still possible, with its index."""
        entries = map(self.entries.__getitem__, range(self.start, self.end))
        return ((text[self.depth :], index) for text, index in entries)

    def only_rest(self) -> tuple[bytes, int] | None:
        """The rest of the word and its index, if one word is left."""
        first, *others = islice(self.rests(), 2)
        return None if others else first

    def step(self, byte: int) -> State | None:
        return self.feed(bytes((byte,)))

    def feed(self, data: bytes) -> State | None:
        entries, start = self.entries, self.start
        text = entries[start][0][: self.depth] + data
        if self.end - start > 1:
            start = bisect_left(entries, (text,), start, self.end)
            if start == self.end or not entries[start][0].startswith(text):
                start = max(start - 1, self.start)
        word, index = entries[start]
        if text.startswith(word):
            following = self.finish(index)
            return following.feed(text[len(word) :]) if following and text != word else following
        if not word.startswith(text):
            return None
        end = self.end if start + 1 == self.end else self.past(text, start + 1, self.end)
        return self.narrowed(start, end, len(text))

    def narrowed(self, start: int, end: int, depth: int) -> "Word | None":
        """The position further into some of the entries. None if none of them is allowed."""
        return type(self)(self.source, self.entries, self.next, start, end, depth)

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


class JsonWord(Word):
    """A word in JSON. A character that JSON writers escape may be written either way.

    An `Escape` reads every escape, the entries' own too, so `depth` is never inside one.
    """

    source: Any

    @property
    def escapable(self) -> bool:  # type: ignore[override]
        return bool(self.source.escapable)

    @property
    def first(self) -> Iterable[int]:
        first = super().first
        return {*first, BACKSLASH} if self.escapable else first

    @property
    def plain_first(self) -> Iterable[int]:
        return super().first

    def signature(self, table: StateTable) -> Signature:
        if self.end - self.start > _FEW or type(self) is not JsonWord:
            return super().signature(table)
        key, depth, detail = table.key(self.next), self.depth, self.next.detail
        rests = [text[depth:] for text, _ in self.entries[self.start : self.end]]
        detail = None if detail is None else (self.source, self.start, depth, *detail)
        return (key, JsonWord, *rests), detail

    def feed(self, data: bytes) -> State | None:
        if BACKSLASH not in data:
            return Word.feed(self, data)
        cut = data.index(BACKSLASH)
        state = Word.feed(self, data[:cut]) if cut else self._escape
        return state and state.feed(data[cut or 1 :])

    @lazy
    def _escape(self) -> "Escape | None":
        """The state after a backslash."""
        start, depth, options = self.start, self.depth, []
        while start < self.end:
            text = self.entries[start][0]
            character = escapable_at(text, depth)
            past = depth + (len(character) if character else 1)
            end = self.past(text[:past], start + 1, self.end)
            if character and (word := self.narrowed(start, end, past)):
                options += [_Option(e, e == character, word) for e in escapes_of(character)]
            start = end
        return Escape(options, b"\\") if options else None


class _Option(NamedTuple):
    escape: bytes
    canonical: bool
    word: Word  # the state after it


class Escape(State):
    """Inside an escape in a word. `written` is its text so far, with hex digits in lower case."""

    def __init__(self, options: list[_Option], written: bytes) -> None:
        self.options = options
        self.written = written

    @property
    def first(self) -> Iterable[int]:
        found = bytes({option.escape[len(self.written)] for option in self.options})
        return {*found, *found.upper()}

    @property
    def plain_first(self) -> Iterable[int]:
        size = len(self.written)
        canonical = {option.word: option for option in self.options if option.canonical}
        return {canonical.get(option.word, option).escape[size] for option in self.options}

    def step(self, byte: int) -> State | None:
        in_hex = len(self.written) > 1 and byte in b"ABCDEF"
        written = self.written + bytes((byte | 0x20 if in_hex else byte,))
        options = [option for option in self.options if option.escape.startswith(written)]
        longer = [option for option in options if option.escape != written]
        ended = [option.word for option in options if option.escape == written]
        return union([*ended, Escape(longer, written) if longer else None])

    def signature(self, table: StateTable) -> Signature:
        keys = [(option.escape, table.key(option.word)) for option in self.options]
        return (Escape, self.written, *keys), self.options[0].word.detail

    def stretch(self) -> Stretch:
        def cost(option: _Option) -> float:
            return len(option.escape) + min(map(option.word.cost, option.word.rests()))

        best = min(self.options, key=cost)
        return best.escape[len(self.written) :], best.word


class DistinctWord(JsonWord):
    """A word that `next` has not taken. Each one's index is its place in the entries."""

    next: Recorder

    def is_open(self) -> bool:
        """Whether a word is left. It tests at most one more word than are taken."""
        taken, start = self.next.taken, self.entries[self.start][0][: self.depth]
        if self.end - self.start > taken.after(start).size:
            return True
        return any(text not in taken for text, _ in self.entries[self.start : self.end])

    def narrowed(self, start: int, end: int, depth: int) -> Word | None:
        word = DistinctWord(self.source, self.entries, self.next, start, end, depth)
        return word if word.is_open() else None

    def rests(self) -> Iterator[tuple[bytes, int]]:
        taken = self.next.taken
        return (rest for rest in super().rests() if self.entries[rest[1]][0] not in taken)

    def finish(self, index: int) -> State | None:
        text = self.entries[index][0]
        return None if text in self.next.taken else self.next.record(text, None)
