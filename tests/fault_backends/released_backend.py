"""A backend from outside the project. It tries every token on an automaton, all at once."""

from dataclasses import dataclass

import numpy as np

from structgen.errors import ConstraintError
from structgen.grammar.backend import Backend
from structgen.grammar.mask import words_of
from structgen.grammar.native import gbnf, greedy, rules
from structgen.grammar.native.automaton import DEAD, Automaton, AutomatonMatcher


class Fifth(Backend):
    kinds = frozenset({"regex", "gbnf"})

    def __init__(self, vocabulary):
        super().__init__(vocabulary)
        self.lengths = np.array([len(token or b"") for token in vocabulary.tokens])
        self.starts = np.cumsum(self.lengths) - self.lengths
        self.text = np.frombuffer(vocabulary.decode(range(len(self.lengths))), np.uint8)

    def compile(self, kind, text):
        if kind == "regex":
            return Grammar(self, Automaton.of(rules.parse_regex(text)))
        parsed = gbnf.parse(text)
        if "root" not in greedy.regular_rules(parsed):
            raise ConstraintError("the fifth backend takes no recursion", hint="use 'auto'")

        def inline(ref):
            return rules.substitute(parsed[ref.name], inline)

        return Grammar(self, Automaton.of(inline(rules.Ref("root"))))


@dataclass
class Grammar:
    backend: Fifth
    automaton: Automaton

    @property
    def size_bytes(self):
        return self.automaton.moves.nbytes

    def matcher(self):
        return AutomatonMatcher(self.automaton, self.backend.vocabulary.tokens, self.mask_of)

    def mask_of(self, state):
        backend = self.backend
        ids = np.flatnonzero(backend.lengths)
        states = np.full(len(ids), state)
        allowed = []
        for depth in range(backend.lengths.max()):
            states = self.automaton.moves[states, backend.text[backend.starts[ids] + depth]]
            alive, done = states != DEAD, backend.lengths[ids] == depth + 1
            allowed.append(ids[alive & done])
            ids, states = ids[alive & ~done], states[alive & ~done]
        return words_of(np.concatenate(allowed), len(backend.lengths))
