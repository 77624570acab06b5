"""A scan runs the whole vocabulary through a lexeme's DFA at once, with arrays.

It serves what a backend cannot do, or not cheaply: look-around, several patterns, long counts, and
how many characters a token leaves to write.
"""

from bisect import bisect_right
from collections.abc import Sequence
from math import inf

import numpy as np
from numpy.typing import NDArray

from structgen.grammar.positions.letters import ClassTrie, Numbers
from structgen.grammar.positions.splits import fits
from structgen.lazy import lazy
from structgen.limits import tick
from structgen.regex.lexeme import Lex
from structgen.untracked import untrack
from structgen.vocabulary.mask import Words, pack

_DEAD, _UNKNOWN = 0, -1


class Moves:
    """A DFA's transition table over a trie's symbols, filled in as it is walked.

    A state is identified by the offset of its row. Used by one thread at a time.
    """

    def __init__(self, trie: ClassTrie) -> None:
        self.trie = trie
        self.width = len(trie.symbols)
        self.states: list[Lex | None] = [None]
        self._rows: dict[Lex | None, int] = {None: _DEAD}
        self._targets: Numbers = np.full(16 * self.width, _UNKNOWN)
        self._targets[: self.width] = _DEAD
        self._chars = np.zeros(len(self._targets), dtype=np.int32)

    @property
    def size_bytes(self) -> int:
        return self._targets.nbytes + self._chars.nbytes

    def scan(self, start: Lex) -> "TokenScan":
        trie = self.trie
        rows, chars = (each.take(trie.ends) for each in self._run(start))
        span = int(chars.max()) + 1
        codes = np.where(rows, rows // self.width * span + chars, 0)  # node 0 is an end, and dead
        if len(self.states) * span > 8 * len(codes):
            present, ranks = np.unique(codes, return_inverse=True)
        else:
            seen = np.bincount(codes) > 0
            present, ranks = np.flatnonzero(seen), (np.cumsum(seen) - 1).take(codes)
        pairs = (divmod(code, span) for code in present.tolist())
        groups = [(lex, count) for state, count in pairs if (lex := self.states[state])]
        numbers = np.zeros(trie.size, dtype=np.min_scalar_type(len(groups)))
        numbers[trie.ends] = ranks
        return TokenScan(groups, numbers.take(trie.nodes))

    def _run(self, start: Lex) -> tuple[Numbers, NDArray[np.int32]]:
        """For each node of the trie, the DFA state there and the number of characters before it."""
        trie = self.trie
        rows: Numbers = np.zeros(trie.size, dtype=np.intp)
        chars = np.zeros(trie.size, dtype=np.int32)
        rows[1] = self._row(start)
        for first, parents, symbols in trie.levels:
            tick()
            cells = rows.take(parents)
            cells += symbols
            level = slice(first, first + len(cells))
            targets = self._targets.take(cells, out=rows[level], mode="clip")
            if targets.min() == _UNKNOWN:
                for cell in np.unique(cells[targets == _UNKNOWN]).tolist():
                    self._fill(cell)
                self._targets.take(cells, out=targets, mode="clip")
            np.add(chars.take(parents), self._chars.take(cells), out=chars[level])
            if not np.count_nonzero(targets):
                return rows, chars
        self._run_tail(rows.data, chars.data)
        return rows, chars

    def _run_tail(self, rows: memoryview, chars: memoryview) -> None:
        tail = self.trie.tail
        targets, counts = self._targets.data, self._chars.data
        for node, (parent, symbol) in enumerate(tail, self.trie.size - len(tail)):
            if row := rows[parent]:
                cell = row + symbol
                if targets[cell] == _UNKNOWN:
                    self._fill(cell)
                    targets, counts = self._targets.data, self._chars.data
                rows[node], chars[node] = targets[cell], chars[parent] + counts[cell]

    def _fill(self, cell: int) -> None:
        tick()
        lex, chars = self.states[cell // self.width], 0
        for byte in self.trie.symbols[cell % self.width]:
            if lex is not None:
                chars += lex.counts
                lex = lex.step(byte)
        row = self._row(lex)
        self._targets[cell], self._chars[cell] = row, chars

    def _row(self, lex: Lex | None) -> int:
        row = self._rows.get(lex)
        if row is None:
            row = self._rows[lex] = len(self.states) * self.width
            self.states.append(lex)
            if row == len(self._targets):
                self._targets = np.append(self._targets, np.full(row, _UNKNOWN))
                self._chars = np.append(self._chars, np.zeros(row, dtype=np.int32))
        return row


class TokenScan:
    """Tokens grouped by the DFA state that they lead to and the characters that they add.

    `groups` lists those pairs. `numbers` gives each token's group, counted from 1, or 0 for a token
    that does not stay inside the lexeme.
    """

    def __init__(self, groups: list[tuple[Lex, int]], numbers: NDArray[np.unsignedinteger]) -> None:
        for each in (groups, *groups):
            untrack(each)
        self.groups = groups
        self.numbers = numbers
        self.size_bytes = 2 * numbers.nbytes + 100 * len(groups)

    @lazy
    def _lengths(self) -> Numbers:
        """By group, the fewest characters to the lexeme's end, the token's own included."""
        lengths = [min(chars + lex.least(0), 2**62) for lex, chars in self.groups]
        return np.array(lengths, dtype=np.intp)

    @lazy
    def _token_lengths(self) -> NDArray[np.unsignedinteger]:
        """`_lengths` by token, plus one; 0 for a token that does not stay inside."""
        lengths = np.append(0, self._lengths + 1)
        return lengths.astype(np.min_scalar_type(lengths.max())).take(self.numbers)

    def needed(self, low: int, high: float) -> float:
        """The least length limit that allows the same tokens as `high`, and so shares its mask."""
        if low or high == inf:
            return high
        index = bisect_right(self._distinct_lengths, high)
        return self._distinct_lengths[index - 1] if index else 0

    @lazy
    def _distinct_lengths(self) -> list[int]:
        return sorted(set(self._lengths.tolist()))

    def within(self, low: int, high: float) -> Words:
        """The tokens that leave room to end after `low` to `high` characters."""
        if not self.groups or (low, high) == (0, inf):
            return pack(self.numbers > 0)
        short = (self.groups[group] for group in np.flatnonzero(self._lengths < low))
        if not all(fits(lex, chars, low, high) for lex, chars in short):
            return self.words([fits(lex, chars, low, high) for lex, chars in self.groups])
        lengths = self._token_lengths
        return pack((lengths > 0) & (lengths <= int(min(high, self._lengths.max())) + 1))

    def words(self, wanted: Sequence[bool]) -> Words:
        """The tokens of the wanted groups."""
        return pack(np.array([False, *wanted]).take(self.numbers))

    def sample(self, group: int) -> int:
        return int(np.argmax(self.numbers == group + 1))
