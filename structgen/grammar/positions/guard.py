"""Runs a backend's tokens through a lexeme's own automaton, all at once.

This is for what a plain regex cannot say: look-around, several patterns, a length with a
pattern, and the room that a token leaves to finish.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from structgen.grammar.mask import Words, pack, token_ids_of
from structgen.grammar.positions.tokens import TokenIndex
from structgen.limits import tick
from structgen.schema.lexemes.lexeme import Lex

_DEAD, _UNKNOWN = 0, -1
_FEW = 32  # with fewer tokens left, a plain loop is quicker than arrays


class Outcomes:
    """Where each token leads: `groups` holds the states, with the characters on the way."""

    def __init__(self, index: TokenIndex, start: Lex, candidates: Words) -> None:
        self._width = index.width
        token_ids = token_ids_of(candidates)
        states, numbers, chars = _run(index, start, token_ids)
        alive = numbers != _DEAD
        self._token_ids = token_ids[alive].astype(np.int32)
        span = index.horizon + 1
        codes = numbers[alive] * span + chars[alive]
        present = np.flatnonzero(np.bincount(codes, minlength=1))
        self._group_of = np.searchsorted(present, codes).astype(np.min_scalar_type(len(present)))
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


def _run(
    index: TokenIndex, start: Lex, token_ids: NDArray[np.intp]
) -> tuple[list[Lex], NDArray[np.intp], NDArray[np.intp]]:
    """The states met, and for each token its last state, counted from 1, and its characters."""
    data, starts, ends = index.arrays
    states, number_of = [start], {start: 1}

    def number(lex: Lex | None) -> int:
        if lex is None:
            return _DEAD
        if lex not in number_of:
            tick()
            states.append(lex)
            number_of[lex] = len(states)
        return number_of[lex]

    last, counted = np.zeros(len(token_ids), np.intp), np.zeros(len(token_ids), np.intp)
    table = np.full(512, _UNKNOWN, dtype=np.intp)
    rows, at, end = np.arange(len(token_ids)), starts[token_ids], ends[token_ids]
    state, chars = np.ones(len(rows), np.intp), np.zeros(len(rows), np.intp)
    while len(rows) > _FEW:
        if (missing := 256 * (len(states) + 1) - len(table)) > 0:
            table = np.append(table, np.full(missing, _UNKNOWN))
        codes = state * 256 + data.take(at)
        used = np.zeros(len(table), dtype=np.bool_)
        used[codes] = True
        chars += np.array([0, *(lex.counts for lex in states)]).take(state)
        for code in np.flatnonzero(used & (table == _UNKNOWN)).tolist():
            table[code] = number(states[code // 256 - 1].step(code % 256))
        state = table.take(codes)
        at += 1
        last[rows], counted[rows] = state, chars
        going = np.flatnonzero((at < end) & (state != _DEAD))
        rows, at, end, state, chars = (a.take(going) for a in (rows, at, end, state, chars))
    for row, first, stop, current, count in zip(rows, at, end, state, chars, strict=True):
        lex: Lex | None = states[current - 1]
        for byte in data[first:stop].tolist():
            if lex is not None:
                count, lex = count + lex.counts, lex.step(byte)
        last[row], counted[row] = number(lex), count
    return states, last, counted
