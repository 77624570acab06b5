"""lm-format-enforcer: walks a tree of the tokens beside a parser, in Python.

Its core works on characters, and cannot follow one that is split over tokens.
Here each byte is one character to it, which makes it exact.
"""

import pickle
from dataclasses import dataclass
from typing import Any

import numpy as np
from lmformatenforcer import CharacterLevelParser, TokenEnforcer, TokenEnforcerTokenizerData

from structgen.backend import (
    DEAD,
    Automaton,
    AutomatonMatcher,
    Backend,
    Vocabulary,
    Words,
    words_of,
)


class FormatEnforcerBackend(Backend):
    kinds = frozenset({"regex"})

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary)
        tokens = [
            (token_id, token.decode("latin-1"), True)
            for token_id, token in enumerate(vocabulary.tokens)
            if token is not None
        ]
        self.tokenizer_data = TokenEnforcerTokenizerData(
            tokens, self._decode, [], use_bitmask=False, vocab_size=vocabulary.logits_width
        )

    def compile(self, kind: str, text: str) -> "_Grammar":
        return _Grammar(Automaton.from_regex(text), self)

    def dump(self, grammar: Any) -> bytes:
        return pickle.dumps(grammar.automaton)

    def load(self, kind: str, text: str, data: bytes) -> "_Grammar":
        return _Grammar(pickle.loads(data), self)

    def _decode(self, token_ids: list[int]) -> str:
        return self.vocabulary.decode(token_ids).decode("latin-1")


@dataclass
class _Grammar:
    automaton: Automaton
    backend: FormatEnforcerBackend

    @property
    def size_bytes(self) -> int:
        return self.automaton.moves.nbytes

    def matcher(self) -> AutomatonMatcher:
        return AutomatonMatcher(self.automaton, self.backend.vocabulary.tokens, self._mask_of)

    def _mask_of(self, state: int) -> Words:
        # A new enforcer each time: one that is kept remembers every prefix it has seen.
        enforcer = TokenEnforcer(self.backend.tokenizer_data, _Parser(self.automaton, state, {}))
        allowed = enforcer.get_allowed_tokens([]).allowed_tokens
        return words_of(allowed, self.backend.vocabulary.logits_width)


class _Parser(CharacterLevelParser):  # type: ignore[misc]
    """One state. The base's constructor is skipped: it reads the environment every time."""

    def __init__(self, automaton: Automaton, state: int, seen: dict[int, "_Parser"]) -> None:
        self._automaton = automaton
        self._state = state
        self._seen = seen
        ways = np.flatnonzero(automaton.moves[state] != DEAD)
        self._characters = ways.astype(np.uint8).tobytes().decode("latin-1")

    def add_character(self, new_character: str) -> "_Parser":
        state = self._automaton.moves.item(self._state, ord(new_character))
        if state not in self._seen:
            self._seen[state] = _Parser(self._automaton, state, self._seen)
        return self._seen[state]

    def get_allowed_characters(self) -> str:
        return self._characters

    def can_end(self) -> bool:
        return bool(self._automaton.final[self._state])
