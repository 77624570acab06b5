"""A term's automaton over characters, built as far as it is walked."""

import heapq
import itertools
from bisect import bisect_right
from collections.abc import Iterator
from functools import lru_cache
from math import inf
from typing import NamedTuple

from structgen.limits import tick
from structgen.regex import charsets, terms
from structgen.regex.charsets import Ranges
from structgen.regex.terms import NOTHING, Term

# What a closing fills a string with, best first: short to tokenise and harmless to read.
FILLERS = (
    "a0bcdefghijklmnopqrstuvwxyz123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ_-./:@ !#$%&'()*+,;<=>?[]^`{|}~"
)
_FILLER_RANK = {ord(filler): rank for rank, filler in enumerate(FILLERS)}


class Partition(NamedTuple):
    """Code points from `starts[i]` up to the next start are in class `classes[i]`."""

    starts: list[int]
    classes: list[int]
    samples: list[int]  # one character of each class, the best filler first


@lru_cache(maxsize=2048)
def _partition(sets: frozenset[Ranges]) -> Partition:
    flips = {0: 0}
    for bit, ranges in enumerate((charsets.EVERY, *sets)):
        for low, high in ranges:
            flips[low] = flips.get(low, 0) ^ 1 << bit
            flips[high + 1] = flips.get(high + 1, 0) ^ 1 << bit
    starts = sorted(flips)
    members = list(itertools.accumulate((flips[start] for start in starts), int.__xor__))
    samples: dict[int, int] = {}
    for code in (*_FILLER_RANK, *starts):
        member = members[bisect_right(starts, code) - 1]
        if member & 1:
            samples.setdefault(member, code)
    order = {member: index for index, member in enumerate(samples)}
    return Partition(starts, [order.get(member, -1) for member in members], [*samples.values()])


class Automaton:
    def __init__(self, term: Term) -> None:
        # Inner look-behinds first: an outer one's verdict depends on theirs.
        self.looks = sorted(term.behind, key=lambda past: len(past.behind))
        self._states: dict[tuple[Term, ...], Char] = {}
        self.start = self.state(term, *self.looks)

    def state(self, *parts: Term) -> "Char":
        if not parts[0].behind:
            parts = parts[:1]
        return self._states.get(parts) or self._states.setdefault(parts, Char(self, parts))

    def matches(self, text: str) -> bool:
        state: Char | None = self.start
        for character in text:
            if state is None:
                break
            state = state.after(ord(character))
        return state is not None and state.accepting


class Char:
    """A state between two characters: what is left of the term, and of each look-behind."""

    __slots__ = (
        "_automaton",
        "_distance",
        "_lengths",
        "_partition",
        "_parts",
        "_targets",
        "_true",
        "accepting",
        "term",
    )

    def __init__(self, automaton: Automaton, parts: tuple[Term, ...]) -> None:
        self._automaton = automaton
        self._parts = parts
        self.term = parts[0]
        self._true: tuple[Term, ...] = ()
        for look, rest in zip(automaton.looks, parts[1:], strict=False):
            if terms.nullable(rest, self._true):
                self._true += (look,)
        self.accepting = terms.nullable(self.term, self._true)
        self._distance = self.term.least if self.term.plain or self.accepting else None
        self._partition: Partition | None = None
        self._targets: dict[int, Char | None] = {-1: None}
        self._lengths: tuple[list[bool], int | None] = ([], None)

    @property
    def partition(self) -> Partition:
        if self._partition is None:
            sets: set[Ranges] = set()
            for part in self._parts:
                terms.first_sets(part, sets)
            self._partition = _partition(frozenset(sets))
        return self._partition

    def after(self, code: int) -> "Char | None":
        """The next state. It may be one with no way to the end: see `distance`."""
        starts, classes, _ = self.partition
        return self.target(classes[bisect_right(starts, code) - 1])

    def target(self, index: int) -> "Char | None":
        if index not in self._targets:
            tick()
            code = self.partition.samples[index]
            parts = [terms.derive(part, code, self._true) for part in self._parts]
            self._targets[index] = None if parts[0] is NOTHING else self._automaton.state(*parts)
        return self._targets[index]

    def edges(self) -> Iterator[tuple[int, "Char"]]:
        for index, code in enumerate(self.partition.samples):
            if target := self.target(index):
                yield code, target

    @property
    def distance(self) -> float:
        """The fewest characters that end the text from here; infinite if none do."""
        if self._distance is None:
            self._distance = self._search()
        return self._distance

    def _search(self) -> float:
        # A*, deepest first among equals. A known distance stands in for the estimate.
        order = itertools.count()
        depths = {self: 0}
        queue: list[tuple[float, int, int, Char]] = [(self.term.least, 0, 0, self)]
        while queue:
            total, negative_depth, _, state = heapq.heappop(queue)
            if state._distance is not None:
                return total
            tick()
            depth = 1 - negative_depth
            for _, target in state.edges():
                rest = target.term.least if target._distance is None else target._distance
                if depth < depths.get(target, inf) and rest < inf:
                    depths[target] = depth
                    heapq.heappush(queue, (depth + rest, -depth, next(order), target))
        for state in depths:
            state._distance = inf
        return inf

    def least(self, at_least: int) -> float:
        """The fewest characters that end the text, if there must be `at_least` of them."""
        if at_least <= self.distance:
            return self.distance
        if self.accepting and any(target is self for _, target in self.edges()):
            return at_least
        ends, cycle = self._lengths
        if cycle is None and not any(ends[at_least:]):
            ends, cycle = self._lengths = self._end_lengths(at_least)
        period = len(ends) - (cycle or 0)
        for length in range(at_least, max(at_least, len(ends)) + period):
            index = (
                length if length < len(ends) else len(ends) - 1 - (len(ends) - 1 - length) % period
            )
            if ends[index]:
                return length
        return inf

    def _end_lengths(self, at_least: int) -> tuple[list[bool], int | None]:
        """Whether each length can end the text: up to one past `at_least`, or until they repeat."""
        ends: list[bool] = []
        seen: dict[frozenset[Char], int] = {}
        frontier = frozenset((self,))
        while frontier not in seen:
            tick()
            seen[frontier] = len(ends)
            ends.append(any(state.accepting for state in frontier))
            if ends[-1] and len(ends) > at_least:
                return ends, None
            frontier = frozenset(target for state in frontier for _, target in state.edges())
        return ends, seen[frontier]

    def ending(self, at_least: int) -> str:
        """A shortest text that ends this one. There must be one."""
        state, codes = self, []
        for left in reversed(range(int(self.least(at_least)))):
            tick()
            at_least -= 1
            code, state = next(edge for edge in state.edges() if edge[1].least(at_least) == left)
            codes.append(code)
        return "".join(map(chr, codes))


@lru_cache(maxsize=1024)
def automaton_of(term: Term) -> Automaton:
    return Automaton(term)
