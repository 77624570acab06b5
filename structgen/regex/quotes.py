"""Text that is a stretch of a source, and matches a term too.

The source's UTF-8 has a suffix array. The suffixes that begin with the text so far are one range
of it, which is the state: a few numbers, however long the quote.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from math import inf
from operator import itemgetter

import numpy as np
import regex
from numpy.typing import NDArray

from structgen.lazy import interned, lazy
from structgen.limits import tick
from structgen.memo import Allocations
from structgen.regex import charsets
from structgen.regex.lexeme import Language, Lex
from structgen.regex.spellings import (
    BACKSLASH,
    COMMONLY_ESCAPED,
    ESCAPED,
    AnySpelling,
    SpelledLanguage,
    Spelling,
    escapable,
    never_bare,
    spell_as,
)
from structgen.regex.strings import Text, text_of
from structgen.regex.terms import ANYTHING, NOTHING, Term

_END = b"\xff"  # after the source: no text has this byte
_MILESTONE = 8  # a search for a match notes its result at every so many bytes
_MANY = 32  # from so many occurrences on, arrays are quicker than a plain loop
# The first bytes of the characters that may be escaped.
_ESCAPABLE = frozenset(byte for byte in range(255) if charsets.contains(COMMONLY_ESCAPED, byte))
_CONTINUATIONS = bytes(range(0x80, 0xC0))
_WITHOUT_SPACES = (
    r"\p{Han}\p{Hiragana}\p{Katakana}ーｰ\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
)
_IN_WORD = regex.compile(rf"[^\W{_WITHOUT_SPACES}]").match
_IS_MARK = regex.compile(r"\p{M}").match


class Source:
    """The text that a request's quotes come from.

    With `whole_words`, no quote begins or ends inside a word of a script that has spaces, or
    between a character and its combining marks.
    """

    def __init__(self, text: str, whole_words: bool = True) -> None:
        self.text = text
        self.whole_words = whole_words
        Allocations.add(self.size_bytes)

    @lazy
    def anywhere(self) -> "Source":
        """The same text, for quotes that may begin and end inside a word."""
        return Source(self.text, whole_words=False)

    @lazy
    def index(self) -> "_Index":
        return _Index(self.text, self._is_break)

    @lazy
    def _is_break(self) -> NDArray[np.bool_]:
        """Whether a quote may begin or end before each character, and after the last."""
        is_break = np.ones(len(self.text) + 1, dtype=np.bool_)
        if self.whole_words:
            codes, places = np.unique(_codes(self.text), return_inverse=True)
            in_word, is_mark = (
                np.array([bool(test(chr(code))) for code in codes.tolist()], np.bool_).take(places)
                for test in (_IN_WORD, _IS_MARK)
            )
            is_break[1:-1] = ~(in_word[:-1] & in_word[1:] | is_mark[1:])
        return is_break

    def span(self, quote: str) -> tuple[int, int] | None:
        """Where in `text` it can first be quoted, as a slice's start and end; None if nowhere."""
        start = self.text.find(quote)
        while start >= 0 and not (self._is_break[start] and self._is_break[start + len(quote)]):
            start = self.text.find(quote, start + 1)
        return (start, start + len(quote)) if start >= 0 else None

    @property
    def size_bytes(self) -> int:
        return 18 * len(self.text.encode())


source_of = interned(Source)


def _codes(text: str) -> NDArray[np.uint32]:
    return np.frombuffer(text.encode("utf-32-le"), dtype="<u4")


class _Index:
    """Offsets in `data`: `starts` has each character's, and `order` is the suffix array of those
    where a quote may begin. `breaks` has the indices in `starts` where one may begin or end.
    """

    def __init__(self, text: str, is_break: NDArray[np.bool_]) -> None:
        self.data = text.encode() + _END
        lengths = np.searchsorted([0, 0x80, 0x800, 0x10000], _codes(text), side="right")
        starts = np.append(0, np.cumsum(lengths)).astype(np.int32)
        at_break = np.zeros(len(self.data), dtype=np.bool_)
        at_break[starts[is_break]] = True
        order = _sorted_suffixes(self.data)
        self.starts = starts.data
        self.breaks = np.flatnonzero(is_break).astype(np.int32).data
        self.at_break = at_break.data  # by offset
        self.order = order[at_break[order]].astype(np.int32).data

    def chars(self, start: int, end: int) -> int:
        return bisect_left(self.starts, end) - bisect_left(self.starts, start)

    def any_ends(self, low: int, high: int, depth: int) -> bool:
        """Whether a quote may end so far into one of the suffixes `order[low:high]`."""
        if self.at_break[self.order[low] + depth]:
            return True
        if high - low < _MANY:
            return high - low > 1 and any(self.at_break[i + depth] for i in self.order[low:high])
        return bool(np.take(self.at_break, np.add(self.order[low:high], depth)).any())

    def soonest_to_end(self, low: int, high: int, depth: int, at_least: int) -> list[int]:
        """Of those suffixes, the one with the first break after so many more characters, if any."""
        suffixes, breaks = np.asarray(self.order[low:high]), np.asarray(self.breaks)
        reached = np.searchsorted(self.starts, suffixes + depth)
        fits = reached + at_least < len(self.starts)
        suffixes, reached = suffixes[fits], reached[fits]
        lengths = breaks[breaks.searchsorted((reached + at_least).astype(np.int32))] - reached
        return [int(suffixes[lengths.argmin()])] if len(suffixes) else []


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

    def __init__(self, term: Term, spelling: AnySpelling, avoided: Term, source: Source) -> None:
        super().__init__(term, spelling, avoided)
        self.source = source
        self.free, self.span = False, inf

    def but(self, term: Term, spelling: AnySpelling, avoided: Term) -> Text:
        return quote_of(term, spelling, avoided, self.source)

    def _build(self) -> Language:
        return _QuoteLanguage(self)


quote_of = interned(Quote)


class _QuoteLanguage(SpelledLanguage):
    def __init__(self, quote: Quote) -> None:
        super().__init__()
        self.index = quote.source.index
        self.spelling = quote.spelling
        self.never_bare = never_bare(quote.spelling)
        self.any_text = quote.term is ANYTHING and quote.avoided is NOTHING
        self._ends: dict[tuple[int, Lex], int | None] = {}
        inner = text_of(quote.term, Spelling.BARE, quote.avoided).start
        self.start = _Between(self, inner, 0, len(self.index.order), 0)

    def end(self, offset: int, inner: Lex, at_least: int) -> int | None:
        """Where a quote that has come to `offset` can first end, after so many more characters."""
        index = self.index
        data, starts, at_break = index.data, index.starts, index.at_break
        first = bisect_left(starts, offset) + max(at_least, 0)
        if first >= len(starts):
            return None
        if self.any_text:
            return starts[index.breaks[bisect_left(index.breaks, first)]]
        tick()
        lex: Lex | None = inner
        earliest, passed, found = starts[first], [], None
        while lex is not None:
            if offset >= earliest:
                if (lex.accepting and at_break[offset]) or (offset, lex) in self._ends:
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
        super().__init__(language, inner.accepting and language.index.any_ends(low, high, depth))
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
        return self._advance(byte)

    def _advance(self, byte: int) -> "_Inside | None":
        """Past a byte of the source, however the output spells it."""
        if (inner := self._inner.step(byte)) is None:
            return None
        place, kind = self._following.index(byte), _Between if inner.counts else _Inside
        low, high = self._bounds[place : place + 2]
        state = kind(self.language, inner, low, high, self._depth + 1)
        if not (state.accepting or self.language.any_text or any(state._ways(0))):
            return None
        self.language.states[state] = state
        return state

    def _ways(self, at_least: int) -> Iterator[tuple[int, int]]:
        """The rest of each occurrence that can be ended."""
        language, low, high = self.language, self._low, self._high
        suffixes: Iterable[int] = language.index.order[low:high]
        if language.any_text and high - low >= _MANY:
            suffixes = language.index.soonest_to_end(low, high, self._depth, at_least)
        for start in suffixes:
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
        data = self.language.index.data[start:end]
        text = data.lstrip(_CONTINUATIONS)  # It may start inside a character.
        return data[: len(data) - len(text)] + spell_as(text.decode(), self.language.spelling)


class _Between(_Inside):
    __slots__ = ()
    counts = 1

    def step(self, byte: int) -> Lex | None:
        if byte not in self.language.never_bare:
            return self.moves.get(byte) or super().step(byte)
        if byte == BACKSLASH and byte not in self.moves:
            self.moves[byte] = self._escape()
        return self.moves.get(byte)

    @property
    def first(self) -> bytes:
        if self._first is None:
            following = self._in_source()
            if not _ESCAPABLE.isdisjoint(following):
                following = bytes(sorted({*following, BACKSLASH}))
            self._first = bytes(byte for byte in following if self.step(byte))
        return self._first

    @property
    def plain_first(self) -> bytes:
        needed = not self.language.never_bare.isdisjoint(self._in_source())
        return self.first if needed else self.first.replace(b"\\", b"")

    def _escape(self) -> Lex | None:
        """The state after a backslash."""
        language, following = self.language, self._in_source()
        needed, allowed = language.never_bare, escapable(language.spelling)
        found: list[tuple[bytes, Lex | None]] = [
            (bytes((byte,)), self._advance(byte)) for byte in following if byte in needed
        ]
        if language.spelling is Spelling.CANONICAL:
            return language.literals(tuple((ESCAPED[c[0]][1:], lex) for c, lex in found if lex))
        found += [
            (bytes((byte,)), self.step(byte))
            for byte in following
            if byte not in needed and byte in _ESCAPABLE and charsets.contains(allowed, byte)
        ]
        segments = []
        for data, lex in found:
            if lex and lex.counts:
                segments.append((ord(data.decode()), ord(data.decode()) + 1, lex))
            elif lex:
                found += ((data + bytes((byte,)), lex.step(byte)) for byte in lex.first)
        return language.backslash(tuple(sorted(segments, key=itemgetter(0))))
