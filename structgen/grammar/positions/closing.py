"""Steers an output to a valid end within its budget of tokens."""

from collections.abc import Iterator
from math import inf
from typing import NamedTuple

import numpy as np

from structgen.cursor.guard import limited_search
from structgen.cursor.state import END, State
from structgen.grammar.positions.compiled import CursorGrammar, CursorRecognizer
from structgen.grammar.positions.prices import Pricer
from structgen.grammar.positions.splits import TokenGroup
from structgen.grammar.positions.store import TokenSet
from structgen.grammar.positions.successors import Successors
from structgen.limits import StepDeadline
from structgen.vocabulary.mask import Mask, Words

# Tokens held back where a way was found without spelling out a value that must not repeat.
_UNSPELLED_MARGIN = 2
# Bytes by which the ways from two positions with one key may differ, beyond their own ways.
_KEY_MARGIN = 24
MAX_PLAN_BYTES = 1 << 20
NO_PLAN = (
    "close_on_limit found no valid output of a size that could be generated, "
    "or its first choices led to a dead end"
)
_SEARCH_WALKS = 80  # positions that the search for the shortest document may expand
_SEARCH_READINGS = 10_000  # and readings that it may price

Plan = tuple[int, ...]


class _Step(NamedTuple):
    left: int  # tokens that may still be text
    promise: Plan | None  # tokens that finish in time, if the position's own way does not
    steered: bool


class ClosingRecognizer(CursorRecognizer):
    """Each position that it lets the output reach has a known way to the end that fits."""

    def __init__(
        self, grammar: CursorGrammar, budget: int, pricer: Pricer, promise: Plan | None
    ) -> None:
        super().__init__(grammar)
        self._pricer = pricer
        self._steps = [_Step(budget, promise, False)]
        self._current: tuple[Mask, bool] | None = None

    @property
    def steered(self) -> bool:
        """Whether a token was chosen from a mask that the budget had narrowed."""
        return self._steps[-1].steered

    def is_narrowed(self) -> bool:
        return self._steer()[1]

    def mask(self) -> Mask:
        return self._steer()[0]

    def ready_mask(self) -> Mask | None:
        if self._current is None and (mask := super().ready_mask()) and self._is_far():
            self._current = mask, False
        return self._current[0] if self._current else None

    def advance(self, token_id: int) -> bool:
        mask, narrowed = self._steer()
        if not (0 <= token_id < len(self._texts) and token_id in mask):
            return False
        before, (left, promise, steered) = self.state, self._steps[-1]
        if not super().advance(token_id):
            return False
        try:
            costs = (
                self._pricer.cost(part.completion(), left - 1) for part in self.state.alternatives()
            )
            plan = () if any(cost < left for cost in costs) else self._plan(before, promise)
        except BaseException:  # An interrupted step must leave the position as it was.
            super().rollback(1)
            raise
        promise = plan[1:] if plan[:1] == (token_id,) else None
        self._push(_Step(left - 1, promise, steered or narrowed))
        return True

    def advance_bytes(self, data: bytes) -> bool:
        step = self._steps[-1]
        following = self.state.feed(data)
        if not following or self._pricer.cost(following.completion(), step.left) > step.left:
            return False
        super().advance_bytes(data)
        self._push(step._replace(promise=None))
        return True

    def _push(self, step: _Step) -> None:
        self._steps.append(step)
        self._current = None

    def rollback(self, num_steps: int) -> None:
        super().rollback(num_steps)
        del self._steps[len(self._steps) - num_steps :]
        self._current = None

    def _plan(self, state: State, promise: Plan | None) -> Plan:
        if promise is not None:
            return promise
        plans = (
            self._pricer.tokens(completion)
            for part in state.alternatives()
            if (completion := part.completion())
        )
        return min((tuple(plan) for plan in plans if plan), key=len, default=())

    def _steer(self) -> tuple[Mask, bool]:
        if self._current is None:
            whole = mask = super().mask()
            with StepDeadline(self._grammar.store.limits.mask_seconds):
                if not self._is_far():
                    mask = self._within_budget(whole)
            self._current = mask, mask is not whole
        return self._current

    def _is_far(self) -> bool:
        """Whether an earlier visit showed that any token leaves room to finish."""
        state, left = self.state, self._steps[-1].left
        growth = self.cache.growth.get((state.key, state.detail == ()))
        if growth is None or state.detail == ():
            return growth is not None and growth < left
        completion = state.completion()
        return completion is not None and completion.length + growth + _KEY_MARGIN < left

    def _parses(self) -> Iterator[State]:
        """First a pattern's branches, whose scans are known and mostly leave room enough."""
        split: list[State] = []
        for parse in self.state.parses():
            branches = self._grammar.lexemes.parses(parse)
            yield from branches
            if parse not in branches:
                split.append(parse)
        yield from split

    def _within_budget(self, whole: Mask) -> Mask:
        store, state = self._grammar.store, self.state
        left, promise, _ = self._steps[-1]
        key = (state, left, self._pricer.banned)
        shared = state.jumps is not None and promise is None
        if left <= 0:
            return whole if whole.is_empty() else store.empty
        allowed = whole.words
        if shared and (found := self.cache.masks.get(key)):
            return whole if np.array_equal(found.words, allowed) else found
        words, longest = store.empty.words.copy(), 0.0
        # Where its key tells all of a state, its own way need not be known.
        completion = END.completion() if state.detail == () else state.completion()
        with limited_search():
            for parse in self._parses():
                walk = Successors(store, self._grammar.lexemes, parse)
                options = _Options(walk, self._pricer, left - 1)
                words |= options.words()
                longest = max(longest, options.longest)
                if not np.any(allowed & ~words):
                    break  # one reading that fits is enough for a token
            for tokens, after in self._grammar.by_id.options(state):
                rest = after.completion()
                cost = self._pricer.cost(rest, left - 1)
                longest = max(longest, cost, rest.length if rest else inf)
                if cost < left:
                    words |= store.words([tokens])
        if completion:
            self.cache.growth[state.key, state.detail == ()] = longest - completion.length
            self.cache.table.size += 0.1
        words &= allowed
        if np.array_equal(words, allowed):
            return whole
        if 0 < len(plan := self._plan(state, promise)) <= left:
            words |= store.words([TokenGroup([plan[0]])])
        if np.array_equal(words, allowed):
            return whole
        if shared:
            return self.cache.keep(key, store.mask_of(words))
        return Mask(words)


class _Options:
    """One parse's tokens, by whether what they lead to can end within `room` tokens."""

    def __init__(self, walk: Successors, pricer: Pricer, room: int) -> None:
        self._walk = walk
        self._pricer = pricer
        self._room = room
        self._verdicts: dict[State | None, bool] = {None: False}
        self.longest = 0.0  # a bound on the tokens that any of them needs

    def _fits(self, state: State | None, *, spelled: bool = False) -> bool:
        if state is not None and state not in self._verdicts:
            margin = 0 if spelled or not self._walk.records else _UNSPELLED_MARGIN
            room, needed, fits = self._room - margin, inf, False
            for part in state.alternatives():
                completion = part.completion()
                cost = self._pricer.cost(completion, room)
                needed = min(needed, max(completion.length, cost) if completion else inf)
                if fits := cost <= room:
                    break
            self.longest = max(self.longest, margin + needed)
            self._verdicts[state] = fits
        return self._verdicts[state]

    def words(self) -> Words:
        walk, store = self._walk, self._walk.store
        found: dict[TokenSet, None] = {}
        for part, state in zip(walk.parts, walk.states, strict=True):
            if part not in found and self._fits(state):  # Many readings reach the same tokens.
                found[part] = None
        parts = list(found)
        verdicts = {
            token_id: self._fits(walk.parse.feed(store.index.texts[token_id] or b""), spelled=True)
            for token_id in walk.suspects
        }
        parts.append(TokenGroup([token_id for token_id, fits in verdicts.items() if fits]))
        if walk.scan:
            parts.append(Mask(walk.scan.words([self._fits(s) for s in walk.scanned_states])))
        return store.words(parts, [token_id for token_id, fits in verdicts.items() if not fits])


def shortest_plan(grammar: CursorGrammar, pricer: Pricer) -> Plan | None:
    """The fewest tokens found that make a whole document; None if none is found.

    The shortest text is not always the fewest tokens, so a small beam search tries to do better.
    """
    if grammar.parsed.least_bytes > MAX_PLAN_BYTES:
        return None
    cache = grammar.state_cache()
    table, start = cache.table, cache.start
    completion = start.completion()
    if completion is None or pricer.cost(completion, inf, exact=True) == inf:
        return None
    best = tuple(pricer.tokens(completion))
    width = _SEARCH_WALKS // max(len(best), 1)
    beam: list[tuple[Plan, State]] = [((), start)] if width else []
    readings = 0
    while beam and len(beam[0][0]) + 1 < len(best):
        found: dict[int, tuple[float, Plan, State]] = {}
        for plan, state in beam:
            with limited_search():
                for token_id, after in _next_states(grammar, state, pricer.banned):
                    readings += len(after.alternatives())
                    if readings > _SEARCH_READINGS:
                        return best
                    cost = pricer.cost(after.completion(), len(best), exact=True)
                    found.setdefault(table.key(after), (cost, (*plan, token_id), after))
        ranked = sorted(found.values(), key=lambda entry: entry[0])[:width]
        beam = [(plan, state) for _, plan, state in ranked]
        if (
            ranked
            and ranked[0][0] + len(ranked[0][1]) < len(best)
            and (completion := beam[0][1].completion())
        ):
            best = (*beam[0][0], *pricer.tokens(completion))
    return best


def _next_states(
    grammar: CursorGrammar, state: State, banned: frozenset[int]
) -> Iterator[tuple[int, State]]:
    """One token for each group that leads somewhere else."""
    for parse in state.parses():
        walk = Successors(grammar.store, grammar.lexemes, parse)
        samples = [
            part.values[0] for part in walk.parts if not isinstance(part, Mask) and part.values
        ]
        if walk.scan:
            groups = {after: group for group, after in enumerate(walk.scanned_states) if after}
            samples += map(walk.scan.sample, groups.values())
        for token_id in samples:
            after = grammar.by_id.take(state, token_id)
            if after and token_id not in banned:
                yield token_id, after
