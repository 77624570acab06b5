"""A term's automaton over characters, built as far as it is walked."""

import heapq
import itertools
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from math import inf
from typing import NamedTuple

from structgen.lazy import lazy
from structgen.limits import tick
from structgen.memo import memoized
from structgen.regex import charsets, terms
from structgen.regex.charsets import Ranges
from structgen.regex.terms import ANYTHING, NOTHING, Op, Term

# What a closing fills a string with, best first: short to tokenise and harmless to read.
FILLERS = (
    "a0bcdefghijklmnopqrstuvwxyz123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ_-./:@ !#$%&'()*+,;<=>?[]^`{|}~"
)
_LONG_CHAIN = 8
_MANY_PARTS, _FEW_CLASSES = 6, 8
_DETOUR = 4  # characters to go out of the way for a state that can take any number more
_FILLER_RANK = {ord(filler): rank for rank, filler in enumerate(FILLERS)}


class Partition(NamedTuple):
    """Code points from `starts[i]` up to the next start are in class `classes[i]`."""

    starts: tuple[int, ...]
    classes: tuple[int, ...]
    samples: tuple[int, ...]  # one character of each class, the best filler first


@memoized(2048)
def partition_by(sets: frozenset[Ranges]) -> Partition:
    flips = {0: 0}
    for bit, ranges in enumerate((charsets.EVERY, *sets)):
        for low, high in ranges:
            flips[low] = flips.get(low, 0) ^ 1 << bit
            flips[high + 1] = flips.get(high + 1, 0) ^ 1 << bit
    starts = tuple(sorted(flips))
    members = list(itertools.accumulate((flips[start] for start in starts), int.__xor__))
    samples: dict[int, int] = {}
    for code in (*_FILLER_RANK, *starts):
        member = members[bisect_right(starts, code) - 1]
        if member & 1:
            samples.setdefault(member, code)
    order = {member: index for index, member in enumerate(samples)}
    classes = tuple(order.get(member, -1) for member in members)
    return Partition(starts, classes, tuple(samples.values()))


class Automaton:
    def __init__(self, term: Term) -> None:
        # Inner look-behinds first: an outer one's verdict depends on theirs.
        self.looks = sorted(term.behind, key=lambda past: len(past.behind))
        self._states: dict[tuple[Term, ...], Char] = {}
        # States are many where they are combinations of a few parts, so these are worked out once.
        self._derivatives: dict[tuple[int, tuple[Term, ...]], dict[Term, Term]] = {}
        self._first_sets: dict[Term, frozenset[Ranges]] = {}
        self.start = self.state(term, *self.looks)

    def state(self, *parts: Term) -> "Char":
        if not parts[0].behind:
            parts = parts[:1]
        return self._states.get(parts) or self._states.setdefault(parts, Char(self, parts))

    @lazy
    def characters(self) -> Ranges:
        return terms.characters(self.start.term)

    @lazy
    def small_partition(self) -> Partition | None:
        """One that serves every state, if it has few classes."""
        partition = partition_by(frozenset(terms.every_set(self.start.term)))
        return partition if len(partition.samples) <= _FEW_CLASSES else None

    def derive(self, term: Term, code: int, true: tuple[Term, ...]) -> Term:
        if not _is_combination(term):
            return terms.derive(term, code, true)
        known = self._derivatives.setdefault((code, true), {})
        for part in itertools.filterfalse(known.__contains__, term.parts):
            known[part] = self.derive(part, code, true)
        parts = list(map(known.__getitem__, term.parts))
        if term.op is Op.NOT:
            return terms.negate(parts[0])
        return terms.alt(parts) if term.op is Op.ALT else terms.both(parts)

    def first_sets(self, term: Term) -> frozenset[Ranges]:
        if not _is_combination(term):
            found: set[Ranges] = set()
            terms.first_sets(term, found)
            return frozenset(found)
        known = self._first_sets
        for part in itertools.filterfalse(known.__contains__, term.parts):
            known[part] = self.first_sets(part)
        return frozenset[Ranges]().union(*set(map(known.__getitem__, term.parts)))

    def matches(self, text: str) -> bool:
        state: Char | None = self.start
        for character in text:
            if state is None:
                break
            state = state.after(ord(character))
        return state is not None and state.accepting


def _is_combination(term: Term) -> bool:
    """Not a choice among the tails of one long run of optional parts: those are taken together."""
    if term.op is not Op.ALT:
        return term.op is Op.AND or term.op is Op.NOT
    return len(term.parts) < _LONG_CHAIN or term.reach < _LONG_CHAIN


def _avoids_few_characters(term: Term) -> bool:
    """Whether it only avoids texts that lack some character, which so mends any text."""
    parts = term.parts if term.op is Op.AND else (term,)
    if not all(part.op is Op.NOT and part.parts[0].plain for part in parts):
        return False
    used = [span for part in parts for span in terms.characters(part.parts[0])]
    return charsets.union(used) != charsets.EVERY


class Char:
    """A state between two characters: what is left of the term, and of each look-behind."""

    __slots__ = (
        "_automaton",
        "_branches",
        "_distance",
        "_lengths",
        "_pads",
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
        self._lengths: tuple[Sequence[bool], int | None] = ((), None)
        self._pads: bool | None = None
        self._branches: tuple[Char, ...] | None = None

    @property
    def partition(self) -> Partition:
        if self._partition is None and len(self.term.parts) > _MANY_PARTS:
            self._partition = self._automaton.small_partition
        if self._partition is None:
            first, *others = map(self._automaton.first_sets, self._parts)
            self._partition = partition_by(first.union(*others) if others else first)
        return self._partition

    @property
    def branches(self) -> tuple["Char", ...]:
        """States whose texts together are this one's, if it is a choice with counts; else none.

        `[a-z].{40}!` has a state for each placing of 40 letters, and only 40 branches in all.
        """
        if self._branches is None:
            factors = self.term.parts if self.term.op is Op.AND else (self.term,)
            choices = [part for part in factors if part.op is Op.ALT and part.counting]
            options: list[Term] = []
            if choices:
                choice = max(choices, key=lambda part: len(part.parts))
                options = [part for part in choice.parts if part.counting]
                if len(options) < len(choice.parts):
                    options.append(terms.alt([part for part in choice.parts if not part.counting]))
                if others := [part for part in factors if part is not choice]:
                    options = [terms.both((option, *others)) for option in options]
            state, past = self._automaton.state, self._parts[1:]
            self._branches = tuple([state(option, *past) for option in options])
        return self._branches

    def loop(self) -> Term | None:
        """A run of one class whose texts are just those that may come next, if there is one.

        So it is before an unanchored pattern's match, all through `.*a.{40}`, and in a key
        that must not match `^[a-z]+$`.
        """
        term, automaton = self.term, self._automaton
        if _avoids_few_characters(term):
            return ANYTHING
        for part in term.parts if term.op is Op.ALT else (term,):
            run = part.parts[0] if part.op is Op.CAT else part
            if run is ANYTHING and not part.behind:
                return run if automaton.state(part).distance < inf else None
            if term.plain and run.op is Op.REPEAT and (run.low, run.high) == (0, inf):
                each = run.parts[0]
                if each.op is Op.CHARS and each.ranges == self._characters():
                    return run
        return None

    def _characters(self) -> Ranges:
        wide = len(self.term.parts) > _MANY_PARTS
        return self._automaton.characters if wide else terms.characters(self.term)

    def takes_all(self) -> bool:
        """True only if it goes on with every text that any state of its automaton does."""
        run = self.term.parts[0] if self.term.op is Op.CAT else self.term
        if run.op is not Op.REPEAT or (run.low, run.high) != (0, inf) or self.term.behind:
            return False
        each, automaton = run.parts[0], self._automaton
        whole = automaton.start.term.plain and each.op is Op.CHARS
        return run is ANYTHING or (whole and each.ranges == automaton.characters)

    def within(self, horizon: int) -> "Char":
        """A state that no text of up to so many characters can tell from this one."""
        if not self.term.plain:
            return self
        far, parts = horizon + 1, terms.sequence(self.term)
        for index, part in enumerate(parts):
            if part.op is Op.REPEAT and (part.low > far or far < part.high < inf):
                high = far if part.high < inf else inf
                parts[index] = terms.repeat(part.parts[0], min(part.low, far), high)
        return self._automaton.state(terms.cat(*parts))

    def after(self, code: int) -> "Char | None":
        """The next state. It may be one with no way to the end: see `distance`."""
        starts, classes, _ = self.partition
        return self.target(classes[bisect_right(starts, code) - 1])

    def target(self, index: int) -> "Char | None":
        if index not in self._targets:
            tick()
            code = self.partition.samples[index]
            parts = [self._automaton.derive(part, code, self._true) for part in self._parts]
            self._targets[index] = None if parts[0] is NOTHING else self._automaton.state(*parts)
        return self._targets[index]

    def followers(self) -> tuple[Ranges, Ranges]:
        """If a match ends here, the characters that its look-ahead lets come next, and those
        after which it would have to see more.
        """
        if self.term.least:
            return (), ()
        starts, classes, samples = self.partition
        rests = [terms.skipping(self.term, code, self._true) for code in samples]
        spans = [
            ((start, end - 1), rests[index])
            for start, end, index in zip(starts, starts[1:], classes, strict=False)
            if index >= 0 and rests[index] is not NOTHING
        ]
        return (
            charsets.union(span for span, rest in spans if rest is ANYTHING),
            charsets.union(span for span, rest in spans if rest is not ANYTHING),
        )

    def edges(self) -> Iterator[tuple[int, "Char"]]:
        for index, code in enumerate(self.partition.samples):
            if target := self.target(index):
                yield code, target

    @property
    def distance(self) -> float:
        """The fewest characters that end the text from here; infinite if none do."""
        if self._distance is None:
            distances = [branch.distance for branch in self.branches]
            self._distance = min(distances) if distances else self._search()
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
        if self.branches:
            return min(branch.least(at_least) for branch in self.branches)
        if self.pads:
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

    @property
    def pads(self) -> bool:
        """True only if every length from `distance` on can end the text."""
        if self._pads is None:
            # So it is for a state that loops, and for any that reaches one by no step backwards.
            path, state = {self: None}, self
            while state._pads is None and len(path) <= self.distance + _DETOUR:
                tick()
                targets = [target for _, target in state.edges()]
                if state in targets:
                    state._pads = True
                    break
                onward = (t for t in targets if t not in path and t.distance <= state.distance)
                if (nearest := min(onward, key=lambda t: t.distance, default=None)) is None:
                    break
                state = nearest
                path[state] = None
            found = bool(state._pads)
            for each in path:
                each._pads = found
        return bool(self._pads)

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
            state = next((s for s in state.branches if s.least(at_least) == left + 1), state)
            at_least -= 1
            code, state = next(edge for edge in state.edges() if edge[1].least(at_least) == left)
            codes.append(code)
        return "".join(map(chr, codes))


@memoized(1024)
def automaton_of(term: Term) -> Automaton:
    return Automaton(term)
