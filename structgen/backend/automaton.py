"""Deterministic automata over bytes, for backends that work from a table of states."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
from numpy.typing import NDArray

from structgen.cfg.rules import Chars, Concat, Either, Expr, Repeat
from structgen.vocabulary.mask import Words

DEAD = -1

_MAX_FORCED_BYTES = 1024


@dataclass
class Automaton:
    """State 0 is the start, and every state can reach a final one."""

    moves: NDArray[np.int32]  # [states, 256]
    final: NDArray[np.bool_]

    @classmethod
    def of(cls, expr: Expr) -> Self:
        """The automaton of the UTF-8 encodings of what a regular expression matches."""
        graph = _Graph()
        start = graph.node()
        end = graph.add(expr, start)
        states = [graph.closure({start})]
        numbers = {states[0]: 0}
        rows = []
        for state in states:
            edges = [edge for node in state for edge in graph.edges[node]]
            cuts = sorted({cut for low, high, _ in edges for cut in (low, high + 1)})
            row = np.full(256, DEAD, dtype=np.int32)
            for first, stop in pairwise(cuts):
                if targets := {node for low, high, node in edges if low <= first <= high}:
                    target = graph.closure(targets)
                    row[first:stop] = numbers.setdefault(target, len(states))
                    if len(numbers) > len(states):
                        states.append(target)
            rows.append(row)
        return cls(np.array(rows), np.array([end in state for state in states]))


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


class _Graph:
    """A nondeterministic automaton. `add` never leads an edge back into its `start`."""

    def __init__(self) -> None:
        self.edges: list[list[tuple[int, int, int]]] = []
        self.skips: list[list[int]] = []

    def node(self, *sources: int) -> int:
        for source in sources:
            self.skips[source].append(len(self.edges))
        self.edges.append([])
        self.skips.append([])
        return len(self.edges) - 1

    def add(self, expr: Expr, start: int) -> int:
        match expr:
            case Chars(ranges):
                end = self.node()
                for path in (path for low, high in ranges for path in _utf8_paths(low, high)):
                    nodes = [start, *(self.node() for _ in path[1:]), end]
                    for index, (low, high) in enumerate(path):
                        self.edges[nodes[index]].append((low, high, nodes[index + 1]))
                return end
            case Concat(parts):
                for part in parts:
                    start = self.add(part, start)
                return start
            case Either(parts):
                return self.node(*[self.add(part, start) for part in parts])
            case Repeat(part, least, most):
                for _ in range(least):
                    start = self.add(part, start)
                if most is None:
                    loop = self.node(start)
                    self.skips[self.add(part, loop)].append(loop)
                    return self.node(loop)
                exits = [start]
                for _ in range(most - least):
                    exits.append(self.add(part, exits[-1]))
                return self.node(*exits)
        raise AssertionError(f"{expr} is not regular")

    def closure(self, nodes: set[int]) -> frozenset[int]:
        pending = list(nodes)
        while pending:
            for node in self.skips[pending.pop()]:
                if node not in nodes:
                    nodes.add(node)
                    pending.append(node)
        return frozenset(nodes)


def _utf8_paths(low: int, high: int) -> Iterator[list[tuple[int, int]]]:
    """Split a range of code points until each piece is one range of bytes at every position."""
    cuts = [0x7F, 0x7FF, 0xFFFF]
    if high > 0x7F:
        for tail in (0x3F, 0xFFF, 0x3FFFF):
            if low & tail:
                cuts.append(low | tail)
            if high & tail != tail:
                cuts.append((high & ~tail) - 1)
    for cut in cuts:
        if low <= cut < high:
            yield from _utf8_paths(low, cut)
            yield from _utf8_paths(cut + 1, high)
            return
    yield list(zip(chr(low).encode(), chr(high).encode(), strict=True))
