"""Runs a backend's tokens through a lexeme's own automaton, all at once.

This is for what a plain regex cannot say: look-around, several patterns, a length with a
pattern, and the room that a token leaves to finish.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from structgen.limits import tick
from structgen.regex.lexeme import Lex
from structgen.vocabulary.index import TokenIndex
from structgen.vocabulary.mask import Words, pack, unpack

_DEAD, _UNKNOWN = 0, -1
_FEW = 32  # with fewer tokens left, a plain loop is quicker than arrays


class TokenScan:
    """Where each token leads: `groups` holds the states, with the characters on the way."""

    def __init__(self, index: TokenIndex, start: Lex, candidates: Words) -> None:
        self._width = index.width
        moves = _Moves(start)
        token_ids, numbers, chars = _run(index, moves, candidates)
        span, states = index.horizon + 1, moves.states
        by_token = np.zeros(self._width, dtype=np.int32)
        by_token[token_ids] = numbers * span + chars
        token_ids = np.flatnonzero(by_token >= span)
        codes = by_token.take(token_ids)
        seen = np.bincount(codes, minlength=1) > 0
        present = np.flatnonzero(seen)
        self._token_ids = token_ids.astype(np.int32)
        self._group_of = (np.cumsum(seen) - 1).astype(np.min_scalar_type(len(present))).take(codes)
        self.groups = [(states[code // span - 1], code % span) for code in present.tolist()]
        self.size_bytes = self._token_ids.nbytes + self._group_of.nbytes + 100 * len(self.groups)

    def words(self, wanted: Sequence[bool] | None = None) -> Words:
        """The tokens of the wanted groups, or of all."""
        allowed = np.zeros(self._width, dtype=np.bool_)
        flags = True if wanted is None else np.array(wanted, dtype=np.bool_).take(self._group_of)
        allowed[self._token_ids] = flags
        return pack(allowed)

    def sample(self, group: int) -> int:
        return int(self._token_ids[np.argmax(self._group_of == group)])


class _Moves:
    """The automaton as a table, filled as far as it is walked. States count from 1."""

    def __init__(self, start: Lex) -> None:
        self.states = [start]
        self._numbers = {start: 1}
        self.counts = np.array([0, start.counts], dtype=np.int32)
        self._table = np.repeat([_DEAD, _UNKNOWN], 256)

    def number(self, lex: Lex | None) -> int:
        if lex is None:
            return _DEAD
        if lex not in self._numbers:
            tick()
            self.states.append(lex)
            self._numbers[lex] = len(self.states)
        return self._numbers[lex]

    def step(self, numbers: NDArray[np.intp], data: NDArray[np.uint8]) -> NDArray[np.intp]:
        codes = numbers << 8
        codes += data
        following: NDArray[np.intp] = self._table.take(codes)
        if following.min() != _UNKNOWN:
            return following
        wanted = np.zeros(len(self._table), dtype=np.bool_)
        wanted[codes] = True
        for code in np.flatnonzero(wanted & (self._table == _UNKNOWN)).tolist():
            self._table[code] = self.number(self.states[(code >> 8) - 1].step(code & 255))
        if new := self.states[len(self.counts) - 1 :]:
            self._table = np.append(self._table, np.full(256 * len(new), _UNKNOWN))
            self.counts = np.array([0, *(lex.counts for lex in self.states)], dtype=np.int32)
        return self._table.take(codes, out=following, mode="clip")


def _run(
    index: TokenIndex, moves: _Moves, candidates: Words
) -> tuple[NDArray[np.intp], NDArray[np.intp], NDArray[np.int32]]:
    """Tokens, each with the number of its last state, and its characters.

    They are in order of length, so those that go on past some depth are one slice.
    """
    data, token_ids, starts, lengths = index.arrays
    rows = np.flatnonzero(unpack(candidates).take(token_ids))
    starts, lengths = starts.take(rows), lengths.take(rows)
    state: NDArray[np.intp] = np.ones(len(rows), np.intp)
    chars: NDArray[np.int32] = np.zeros(len(rows), np.int32)
    depth = 0
    while len(rows) - (done := int(lengths.searchsorted(depth, "right"))) > _FEW:
        chars[done:] += moves.counts.take(state[done:])
        state[done:] = following = moves.step(state[done:], data[depth:].take(starts[done:]))
        depth += 1
        if 2 * np.count_nonzero(following) < len(following):
            alive = np.flatnonzero(state != _DEAD)
            rows, starts, lengths = rows[alive], starts[alive], lengths[alive]
            state, chars = state[alive], chars[alive]
    for row in (done + np.flatnonzero(state[done:])).tolist():
        lex: Lex | None = moves.states[state[row] - 1]
        count = 0
        for byte in data[starts[row] + depth : starts[row] + lengths[row]].tolist():
            if lex is not None:
                count, lex = count + lex.counts, lex.step(byte)
        state[row] = moves.number(lex)
        chars[row] += count
    return token_ids.take(rows), state, chars
