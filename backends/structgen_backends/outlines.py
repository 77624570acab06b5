"""outlines-core: finds every state's tokens while compiling, so a mask is a look-up."""

import pickle
import re
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import numpy as np

from structgen.backend import (
    DEAD,
    Automaton,
    AutomatonMatcher,
    Backend,
    ConstraintError,
    Vocabulary,
    Words,
    pack,
)

_INSTALLED = version("outlines-core")
if tuple(map(int, re.findall(r"\d+", _INSTALLED)[:3])) < (0, 2, 14):
    raise ConstraintError(
        f"it needs outlines-core 0.2.14 or later, and {_INSTALLED} is installed",
        hint="upgrade it or, since SGLang pins an older one, choose another backend",
    )

import outlines_core  # noqa: E402

# outlines-core builds an automaton that also searches, which can grow exponentially, and it
# refuses an anchor near the start. Both go away if each pattern opens with bytes that no text
# holds. To make room for such bytes, NUL is recoded in the tokens and in the patterns.
_START = b"\0\2"
_CLASS = re.compile(r"\[[^\]]*\]|\\x00")


def _recode(token: bytes) -> bytes:
    return token.replace(b"\0", b"\0\1")


def _recode_class(match: re.Match[str]) -> str:
    return rf"(?:\x00\x01|[{match[0]}&&[^\x00]])" if r"\x00" in match[0] else match[0]


class OutlinesBackend(Backend):
    kinds = frozenset({"regex"})

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary)
        self._inner: Any = None

    def compile(self, kind: str, text: str) -> "_Grammar":
        """The index takes megabytes a state, so only its masks and its bytes' moves are kept."""
        width = self.vocabulary.logits_width
        if self._inner is None:  # The host only ever loads, and needs none of this.
            ids: dict[bytes, list[int]] = {}
            for token_id, token in enumerate(self.vocabulary.tokens):
                if token is not None:
                    ids.setdefault(_recode(token), []).append(token_id)
            self._byte_tokens = np.array([ids[_recode(bytes([byte]))][0] for byte in range(256)])
            self._inner = outlines_core.Vocabulary(width, ids | {_START: [width + 1]})
        # Unanchored, a match of "a" in "a|ab" would cut off the longer alternative.
        pattern = rf"\x00\x02(?:{_CLASS.sub(_recode_class, text)})$"
        try:
            index = outlines_core.Index(pattern, self._inner)
        except ValueError as error:
            raise ConstraintError(f"outlines cannot compile it: {str(error)[:600]}") from None
        states = [index.get_next_state(index.get_initial_state(), width + 1)]
        numbers = {states[0]: 0}
        distinct: dict[bytes, Words] = {}
        rows, masks = [], []
        for state in states:
            allowed = np.zeros(width + 1, dtype=np.bool_)
            allowed[index.get_allowed_tokens(state) or []] = True
            words = pack(allowed[:width])
            masks.append(distinct.setdefault(words.tobytes(), words))
            row = np.full(256, DEAD, dtype=np.int32)
            for byte in np.flatnonzero(allowed[self._byte_tokens]):
                target = index.get_next_state(state, self._byte_tokens.item(byte))
                row[byte] = numbers.setdefault(target, len(states))
                if len(numbers) > len(states):
                    states.append(target)
            rows.append(row)
        final = np.array([index.is_final_state(state) for state in states])
        return _Grammar(Automaton(np.array(rows), final), masks, self.vocabulary)

    def dump(self, grammar: Any) -> bytes:
        return pickle.dumps((grammar.automaton, grammar.masks))

    def load(self, kind: str, text: str, data: bytes) -> "_Grammar":
        automaton, masks = pickle.loads(data)
        return _Grammar(automaton, masks, self.vocabulary)


@dataclass
class _Grammar:
    automaton: Automaton
    masks: list[Words]
    vocabulary: Vocabulary

    @property
    def size_bytes(self) -> int:
        return self.automaton.moves.nbytes + len(set(map(id, self.masks))) * self.masks[0].nbytes

    def matcher(self) -> AutomatonMatcher:
        return AutomatonMatcher(self.automaton, self.vocabulary.tokens, self.masks.__getitem__)
