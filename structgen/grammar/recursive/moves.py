"""Terminals' automata as arrays, which step many token suffixes at once."""

import string

import numpy as np
from numpy.typing import NDArray

from structgen.cfg import regular
from structgen.regex import charsets, states
from structgen.regex.charsets import Ranges
from structgen.regex.lexeme import Lex
from structgen.regex.spellings import PythonString, never_bare
from structgen.regex.strings import Between, text_of

END = 0xFF  # follows each token. No UTF-8 text holds it

_DEAD, _UNKNOWN = 0, -1
_MANY_CELLS = 2000


def _kind(byte: int) -> int:
    """Letters, digits and the like are each one kind, since terminals seldom tell them apart."""
    character = chr(byte)
    if byte >= 0x80:
        return 0
    if character.isalnum():
        return 1 if character.isdigit() else 2 + character.isupper()
    return 5 + _MARKS.find(character)


_MARKS = string.punctuation + " \t\n\r"
KINDS = [1 << _kind(byte) for byte in range(END)] + [0]
_MALFORMED = 1 << 63  # the token is not whole characters
ALL_KINDS = (1 << 64) - 1


def _kinds_leaving(lex: Lex) -> int:
    """A suffix with no byte of these kinds leaves the state as it is."""
    looping: Ranges = ()
    if isinstance(lex, Between) and not (text := states.text_at(lex)).term.counting:
        looping = next((on for on, target in regular.moves(lex.char) if target is lex.char), ())
    if not looping:
        return ALL_KINDS
    others = charsets.complement(looping)
    codes = [code for low, high in others[:64] for code in range(low, min(high + 1, 0x80))]
    codes += [0x80] if others and others[-1][1] >= 0x80 else []
    codes += never_bare(text.spelling)
    codes += text.spelling.closer.encode() if isinstance(text.spelling, PythonString) else b""
    return sum({_MALFORMED, *(KINDS[code] for code in codes)})


def twin_of(lex: Lex) -> Lex:
    """The start of the terminal that is what remains of this one. All line comments share it."""
    if not isinstance(lex, Between) or not (term := lex.char.term).plain or term.counting:
        return lex
    return text_of(term, states.text_at(lex).spelling).start


class MoveTable:
    """The moves of all terminals as one array, filled on use. A state is its row's offset."""

    def __init__(self) -> None:
        self.states: list[Lex | None] = [None]
        self._rows: dict[Lex | None, int] = {None: _DEAD}
        self.targets = np.full(8 * 256, _UNKNOWN, dtype=np.int32)
        self.accepting = np.zeros(8, dtype=np.bool_)
        self.leaving = np.zeros(8, dtype=np.uint64)  # the kinds of byte that may leave a state

    def row(self, lex: Lex | None) -> int:
        if lex not in self._rows:
            number = len(self.states)
            if number == len(self.accepting):
                self.targets = np.append(self.targets, np.full_like(self.targets, _UNKNOWN))
                self.accepting = np.append(self.accepting, np.zeros_like(self.accepting))
                self.leaving = np.append(self.leaving, np.zeros_like(self.leaving))
            assert lex
            self.accepting[number], self.leaving[number] = lex.accepting, _kinds_leaving(lex)
            self.states.append(lex)
            self._rows[lex] = 256 * number
        return self._rows[lex]

    def step(self, cells: NDArray[np.int32]) -> NDArray[np.int32]:
        targets = self.targets.take(cells)
        if targets.min(initial=0) != _UNKNOWN:
            return targets
        unknown = cells[targets == _UNKNOWN]
        if len(unknown) > _MANY_CELLS:
            unknown = np.flatnonzero(np.bincount(unknown))
        for cell in set(unknown.tolist()):
            lex = self.states[cell >> 8]
            following = lex and lex.step(cell & 255)
            if following not in self._rows:
                self._rows[following] = self.row(following and twin_of(following))
            row = self._rows[following]
            self.targets[cell] = row
        return self.targets.take(cells)
