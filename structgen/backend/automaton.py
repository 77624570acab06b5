"""Deterministic automata over bytes, for backends that work from a table of states."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from structgen.backend.syntax import parse_regex
from structgen.cfg.reader import read_grammar
from structgen.cfg.simplify import as_term
from structgen.errors import ConstraintError
from structgen.regex.spellings import Spelling
from structgen.regex.strings import text_of
from structgen.regex.terms import Term
from structgen.vocabulary.mask import Words

DEAD = -1

_MAX_FORCED_BYTES = 1024


@dataclass
class Automaton:
    """State 0 is the start, and every state can reach a final one."""

    moves: NDArray[np.int32]  # [states, 256]
    final: NDArray[np.bool_]

    @classmethod
    def from_regex(cls, text: str) -> Self:
        """For a regex as `Backend.compile` is given it."""
        return cls.of(parse_regex(text))

    @classmethod
    def from_gbnf(cls, text: str) -> Self:
        """Raises `ConstraintError` unless the grammar is regular."""
        root = as_term(read_grammar(text, "gbnf"))
        if root is None:
            raise ConstraintError("an automaton takes no recursion or tokens", hint="use 'auto'")
        return cls.of(root)

    @classmethod
    def of(cls, term: Term) -> Self:
        """The automaton of the UTF-8 encodings of what a term matches."""
        states = [text_of(term, Spelling.BARE).start]
        numbers = {states[0]: 0}
        rows = []
        for state in states:
            row = np.full(256, DEAD, dtype=np.int32)
            for byte in state.first:
                target = state.step(byte)
                assert target
                row[byte] = numbers.setdefault(target, len(states))
                if len(numbers) > len(states):
                    states.append(target)
            rows.append(row)
        return cls(np.array(rows), np.array([state.accepting for state in states]))


class AutomatonMatcher:
    """A `BackendMatcher` that steps through an automaton, and asks `mask_of` for a state's mask."""

    def __init__(
        self,
        automaton: Automaton,
        tokens: tuple[bytes | None, ...],
        mask_of: Callable[[int], Words],
    ) -> None:
        self._automaton = automaton
        self._tokens = tokens
        self._mask_of = mask_of
        self._states = [0]

    def accept_token(self, token_id: int) -> bool:
        token = self._tokens[token_id] if 0 <= token_id < len(self._tokens) else None
        if token is None:
            return False
        state = self._states[-1]
        for byte in token:
            if (state := self._automaton.moves.item(state, byte)) == DEAD:
                return False
        self._states.append(state)
        return True

    def rollback(self, num_tokens: int) -> None:
        del self._states[len(self._states) - num_tokens :]

    def is_complete(self) -> bool:
        return bool(self._automaton.final[self._states[-1]])

    def fill_mask(self, words: Words) -> None:
        words[:] = self._mask_of(self._states[-1])

    def forced_bytes(self) -> bytes:
        forced = bytearray()
        state = self._states[-1]
        while not self._automaton.final[state] and len(forced) < _MAX_FORCED_BYTES:
            ways = np.flatnonzero(self._automaton.moves[state] != DEAD)
            if len(ways) != 1:
                break
            forced.append(ways[0])
            state = self._automaton.moves.item(state, forced[-1])
        return bytes(forced)
