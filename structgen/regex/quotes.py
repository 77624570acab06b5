"""Text that is a stretch of a source, and matches a term too.

The source is spelled as the output would be, and its suffixes are sorted. Those that begin with
the text so far are then one range, which is the state: a few numbers, however long the quote.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from math import inf

import numpy as np
from numpy.typing import NDArray

from structgen.lazy import interned
from structgen.limits import tick
from structgen.regex.lexeme import Language, Lex
from structgen.regex.strings import ESCAPED, Spelling, Text, spell, text_of
from structgen.regex.terms import ANYTHING, NOTHING, Term

_END = b"\xff"  # after the source: no text has this byte
_MILESTONE = 8  # a search for a match notes its result at every so many bytes
_ESCAPE_LENGTHS = np.array([len(ESCAPED.get(code, b" ")) for code in range(0x80)])


class Source:
    """The text that a request's quotes come from."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._indexes: dict[bool, _Index] = {}

    def index(self, spelling: Spelling) -> "_Index":
        escaped = spelling is not Spelling.BARE
        if escaped not in self._indexes:
            self._indexes[escaped] = _Index(self.text, escaped)
        return self._indexes[escaped]

    @property
    def size_bytes(self) -> int:
        return 12 * len(self.text.encode())


source_of = interned(Source)


class _Index:
    """`starts` are the offsets of characters in `data`, and `order` has them by what follows."""

    def __init__(self, text: str, escaped: bool) -> None:
        self.data = (spell(text) if escaped else text.encode()) + _END
        codes = np.frombuffer(text.encode("utf-32-le"), dtype="<u4")
        lengths = np.searchsorted([0, 0x80, 0x800, 0x10000], codes, side="right")
        if escaped:
            lengths += _ESCAPE_LENGTHS[np.minimum(codes, 0x7F)] - 1
        starts = np.append(0, np.cumsum(lengths)).astype(np.int32)
        order = _sorted_suffixes(self.data)
        self.starts = starts.data
        self.order = order[np.isin(order, starts, kind="table")].astype(np.int32).data

    def chars(self, start: int, end: int) -> int:
        return bisect_left(self.starts, end) - bisect_left(self.starts, start)


def _sorted_suffixes(data: bytes) -> NDArray[np.intp]:
    """By prefix doubling. Each round sorts only the suffixes that still tie with another."""
    ranks = np.frombuffer(data, dtype=np.uint8).astype(np.int64)
    order = np.argsort(ranks, kind="stable")
    ranks = np.searchsorted(ranks[order], ranks)
    tied, width = np.arange(len(data)), 1
    while len(tied):
        tick()
        suffixes = order[tied]
        keys = ranks[suffixes] * len(data) + ranks.take(suffixes + width, mode="clip")
        by_key = np.argsort(keys)
        order[tied] = suffixes = suffixes[by_key]
        new = np.diff(keys[by_key], prepend=-1, append=-1) != 0
        ranks[suffixes] = np.maximum.accumulate(np.where(new[:-1], tied, 0))
        tied, width = tied[~(new[:-1] & new[1:])], 2 * width
    return order


class Quote(Text):
    """So few tokens can go on inside one that no backend is needed to find them."""

    def __init__(self, term: Term, spelling: Spelling, avoided: Term, source: Source) -> None:
        super().__init__(term, spelling, avoided)
        self.source = source
        self.free, self.span = False, inf

    def but(self, term: Term, spelling: Spelling, avoided: Term) -> Text:
        return quote_of(term, spelling, avoided, self.source)

    def _build(self) -> Language:
        return _QuoteLanguage(self)


quote_of = interned(Quote)


class _QuoteLanguage(Language):
    def __init__(self, quote: Quote) -> None:
        super().__init__()
        self.index = quote.source.index(quote.spelling)
        self._any_text = quote.term is ANYTHING and quote.avoided is NOTHING
        self._ends: dict[tuple[int, Lex], int | None] = {}
        inner = text_of(quote.term, quote.spelling, quote.avoided).start
        self.start = _Between(self, inner, 0, len(self.index.order), 0)

    def end(self, offset: int, inner: Lex, at_least: int) -> int | None:
        """Where a quote that has come to `offset` can first end, after so many more characters."""
        data, starts = self.index.data, self.index.starts
        first = bisect_left(starts, offset) + max(at_least, 0)
        if first >= len(starts):
            return None
        if self._any_text:
            return starts[first]
        tick()
        lex: Lex | None = inner
        earliest, passed, found = starts[first], [], None
        while lex is not None:
            if offset >= earliest:
                if lex.accepting or (offset, lex) in self._ends:
                    found = self._ends.get((offset, lex), offset)
                    break
                if not offset % _MILESTONE:
                    passed.append((offset, lex))
            lex, offset = lex.step(data[offset]), offset + 1
        self._ends.update(dict.fromkeys(passed, found))
        return found


class _Inside(Lex):
    """`depth` bytes into the suffixes `order[low:high]`, and at `inner` in the term."""

    __slots__ = ("_bounds", "_depth", "_following", "_high", "_inner", "_least", "_low")
    language: _QuoteLanguage
    _bounds: tuple[int, ...]

    def __init__(
        self, language: _QuoteLanguage, inner: Lex, low: int, high: int, depth: int
    ) -> None:
        super().__init__(language, inner.accepting)
        self._inner, self._low, self._high, self._depth = inner, low, high, depth
        self._following = b""
        self._least: tuple[int, float, int, int] | None = None

    def step(self, byte: int) -> Lex | None:
        """Refusals are not remembered, since nearly every byte is one."""
        if byte not in (self._following or self._in_source()):
            return None
        return self.moves.get(byte) or super().step(byte)

    @property
    def first(self) -> bytes:
        if self._first is None:
            self._first = bytes(byte for byte in self._in_source() if self.step(byte))
        return self._first

    def _in_source(self) -> bytes:
        """The bytes that follow somewhere in the source. `_bounds` are their suffixes' ranges."""
        if not self._following:
            index, depth, high = self.language.index, self._depth, self._high
            data, order = index.data, index.order
            found, bounds, last = bytearray(), [self._low], data[order[high - 1] + depth]
            while (byte := data[order[bounds[-1]] + depth]) != last:
                found.append(byte)
                bounds.append(
                    bisect_right(order, byte, bounds[-1] + 1, high, key=lambda i: data[i + depth])
                )
            self._bounds, self._following = (*bounds, high), bytes((*found, last))
        return self._following

    def _move(self, byte: int) -> Lex | None:
        if (inner := self._inner.step(byte)) is None:
            return None
        place, kind = self._following.index(byte), _Between if inner.counts else _Inside
        low, high = self._bounds[place : place + 2]
        state = kind(self.language, inner, low, high, self._depth + 1)
        if not inner.accepting and not any(state._ways(0)):
            return None
        self.language.states[state] = state
        return state

    def _ways(self, at_least: int) -> Iterator[tuple[int, int]]:
        """The rest of each occurrence that can be ended."""
        language = self.language
        for start in language.index.order[self._low : self._high]:
            end = language.end(start + self._depth, self._inner, at_least)
            if end is not None:
                yield start + self._depth, end

    def _nearest(self, at_least: int) -> tuple[int, float, int, int]:
        at_least = max(at_least, 0)
        if self._least is None or self._least[0] != at_least:
            best, bound = (inf, 0, 0), self._inner.least(at_least)
            for start, end in self._ways(at_least):
                best = min(best, (self.language.index.chars(start, end), start, end))
                if best[0] == bound:
                    break
            self._least = at_least, *best
        return self._least

    def least(self, at_least: int) -> float:
        return 0 if self.accepting and at_least <= 0 else self._nearest(at_least)[1]

    def ending(self, at_least: int = 0) -> bytes:
        _, _, start, end = self._nearest(at_least)
        return self.language.index.data[start:end]


class _Between(_Inside):
    __slots__ = ()
    counts = 1
