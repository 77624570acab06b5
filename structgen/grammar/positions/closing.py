"""`close_on_limit`: steers an output to a valid end within its budget of tokens.

Far from the limit, a bound on the completion's growth shows that no token can be banned, and the
output steps as a plain one does. Near it, each mask keeps the tokens whose completion still fits.
"""

from collections.abc import Iterable, Iterator, Sequence
from math import inf
from typing import NamedTuple

import numpy as np

from structgen.cursor.guard import core, limited_search
from structgen.cursor.scalars import Scalar
from structgen.cursor.spacing import Spaced
from structgen.cursor.state import State
from structgen.errors import ConstraintError
from structgen.grammar.positions.compiled import CursorGrammar, CursorRecognizer
from structgen.grammar.positions.completions import MAX_SHARED_RESERVE, Completions
from structgen.grammar.positions.growth import GUARDED_TOKENS, growth_of
from structgen.grammar.positions.narrowing import Loss, Narrowing, Terms, states_after
from structgen.grammar.positions.pointers import Step, steered_pointers
from structgen.grammar.positions.prices import Pricer
from structgen.grammar.positions.shortest import MAX_PLAN_BYTES, Plan, shortest_plan
from structgen.grammar.positions.splits import TokenGroup
from structgen.limits import StepDeadline
from structgen.vocabulary.mask import Mask

NO_PLAN = (
    "close_on_limit found no valid output of a size that could be generated, "
    "or its first choices led to a dead end"
)
# Tokens beyond the growth bound: for the rest of an escape, for a key that must not repeat, and
# for a completion that now starts in the middle of what was one token.
_FAR_MARGIN = 32
_MIN_ALLOWANCE = 8  # tokens after which a pattern or a number can count as overlong


class Closing:
    """What closing knows of a whole grammar. Raises `ConstraintError` if no output can end."""

    def __init__(self, grammar: CursorGrammar) -> None:
        self.grammar = grammar
        self._shortest: Plan | None = None
        if grammar.parsed.least_bytes > MAX_PLAN_BYTES or self._cost(frozenset(), inf) == inf:
            raise ConstraintError(NO_PLAN)
        self.growth = growth_of(grammar.parsed, grammar.store)
        grammar.watches_nesting = 0 < self.growth.shallow < inf

    def _cost(self, banned: frozenset[int], within: float, *, exact: bool = False) -> float:
        """Of the completion from the start."""
        cache = self.grammar.state_cache()
        completion = Completions(cache).of(cache.start)
        return self.grammar.pricer(banned).cost(completion, within, exact=exact)

    def enough_tokens(self) -> int:
        """A budget that is enough, found without the search that `shortest_plan` takes."""
        return int(self._cost(frozenset(), inf, exact=True)) + 1

    def shortest_plan(self, banned: frozenset[int] = frozenset()) -> Plan:
        if self._shortest is None:
            self._shortest = self._search(frozenset())
        return self._shortest if banned.isdisjoint(self._shortest) else self._search(banned)

    def _search(self, banned: frozenset[int]) -> Plan:
        if (plan := shortest_plan(self.grammar, self.grammar.pricer(banned))) is None:
            raise ConstraintError(NO_PLAN)
        return plan

    def start(self, max_tokens: int, banned: frozenset[int]) -> "ClosingRecognizer":
        """`max_tokens` counts the end-of-sequence token. `banned` ids may not be used as text."""
        budget = max_tokens - 1
        plan = self.shortest_plan(banned) if self._cost(banned, budget) > budget else None
        if plan is not None and len(plan) > budget:
            raise ConstraintError(
                f"the shortest valid output needs {len(plan) + 1} tokens, with its "
                f"end-of-sequence token, and the budget is {max_tokens}",
                hint="raise max_tokens, or shorten the prompt",
            )
        return ClosingRecognizer(self, budget, self.grammar.pricer(banned), plan)


class _Steered(NamedTuple):
    mask: Mask
    loss: Loss | None  # None if no token is banned


class ClosingRecognizer(CursorRecognizer):
    """Each state that it lets the output reach has a known completion that fits.

    Its tables go by step, which is an index into `history`.
    """

    def __init__(self, closing: Closing, budget: int, pricer: Pricer, plan: Plan | None) -> None:
        super().__init__(closing.grammar)
        self._growth = closing.growth
        self._budget = budget
        self._pricer = pricer
        self._shared_reserve = min(budget // 3, MAX_SHARED_RESERVE)
        self._completions = Completions(self.cache)
        # Tokens that finish in time, where the state's own completion does not.
        self._plans: dict[int, Plan] = {} if plan is None else {0: plan}
        self._losses: dict[int, Loss] = {}  # of the tokens that came from a narrowed mask
        self._bare: dict[int, bytes] = {}  # steps that took no token
        self._current: _Steered | None = None
        self._plain_since = self.plain_until = 0
        self._is_far()

    @property
    def _left(self) -> int:
        """Tokens that may still be text."""
        return self._budget - len(self.history) + len(self._bare)

    def is_steered(self, ended: bool) -> bool:
        """Whether a token, or the end if the output has `ended`, came from a narrowed mask."""
        return bool(self._losses) or (ended and self._steer().loss is not None)

    def steered_values(self, token_ids: Sequence[int], ended: bool) -> tuple[str, ...]:
        """JSON pointers. `token_ids` has an entry for each step."""
        if not self.is_steered(ended):
            return ()
        return steered_pointers(self._steps(token_ids, ended), bool(self._grammar.parsed.bodies))

    def _steps(self, token_ids: Sequence[int], ended: bool) -> Iterator[Step]:
        markers = self._grammar.special_tokens
        self.restore()
        for step, (state, token_id) in enumerate(zip(self.history, token_ids, strict=True)):
            text = self._bare[step] if step in self._bare else self._texts[token_id]
            yield Step(state, text or markers.get(token_id, b""), self._losses.get(step))
        if ended:
            yield Step(self.state, b"", self._steer().loss)

    def mask(self) -> Mask:
        return super().mask() if self._is_far() else self._steer().mask

    def ready_mask(self) -> Mask | None:
        if len(self.history) < self.plain_until:
            return super().ready_mask()
        if self._current is None:
            self._current = self._known()
        return self._current and self._current.mask

    def advance(self, token_id: int) -> bool:
        if self._is_far():
            moved = super().advance(token_id)
            if self.state.is_deep:
                self.plain_until = 0
            return moved
        mask, loss = self._steer()
        if not (0 <= token_id < len(self._texts) and token_id in mask):
            return False
        step, left = len(self.history), self._left - 1
        after = self.following(token_id)
        if after is None:
            return False
        # All that can be interrupted comes before the position moves.
        if not any(self._cost(each, left) <= left for each in after.alternatives()):
            plan = self._plan()
            if plan[:1] == (token_id,):
                self._plans[step + 1] = plan[1:]
            else:
                # A grammar's readings merge, and the shortest text may not be the fewest tokens.
                with StepDeadline(self._grammar.store.limits.mask_seconds), limited_search():
                    plan = self._best_plan(states_after(self._grammar, self.state, token_id))
                if 0 < len(plan) <= left:
                    self._plans[step + 1] = plan
        if loss is not None:
            self._losses[step] = loss
        self.history.append(self.state)
        self.state, self._current = after, None
        return True

    def advance_bytes(self, data: bytes) -> bool:
        step, left = len(self.history), self._left
        # Bytes can be more than any token holds, and so go deeper into a recursion.
        stays_far = self._is_far() and not self._growth.per_token
        if not stays_far and not (
            (after := self.state.feed(data)) and self._cost(after, left) <= left
        ):
            return False
        if not super().advance_bytes(data):
            return False
        self._bare[step], self._current = data, None
        if not stays_far:
            self.plain_until = 0
        return True

    def skip(self, token_ids: Sequence[int], state: State) -> None:
        super().skip(token_ids, state)
        self._current = None

    def rollback(self, num_steps: int) -> None:
        if not num_steps:
            return
        super().rollback(num_steps)
        step, self._current = len(self.history), None
        if step < self._plain_since:
            self.plain_until = 0
        if self._losses or self._bare or self._plans:
            for undone in range(step, step + num_steps):
                self._losses.pop(undone, None)
                self._bare.pop(undone, None)
                self._plans.pop(undone + 1, None)

    def _cost(self, state: State, within: float) -> float:
        return self._pricer.cost(self._completions.of(state), within)

    def _is_far(self) -> bool:
        """Whether no token can be banned here. If so, this finds how long that will hold."""
        step = len(self.history)
        if step < self.plain_until:
            return True
        once, per_token, shallow = self._growth
        spare = self._left - once - self._shared_reserve - _FAR_MARGIN
        if self._current is not None or spare <= per_token or step in self._plans:
            return False
        if self.state.reserving is None:
            with StepDeadline(self._grammar.store.limits.mask_seconds), limited_search():
                self._completions.of(self.state)
        if completion := self._completions.of(self.state):
            spare -= completion.allowance.usual
            # Bytes stand in for tokens as long as they leave half of what there is to spare.
            exact = completion.length > spare / 2
            spare -= self._pricer.cost(completion, max(spare, 0), exact=exact)
        else:
            spare -= GUARDED_TOKENS
        if spare <= per_token:
            return False
        steps = max(spare // (1 + per_token), spare - shallow)
        self._plain_since, self.plain_until = step, step + int(steps)
        return True

    def _plan(self) -> Plan:
        """Tokens that end the output from here. Empty if none are known."""
        if (plan := self._plans.get(len(self.history))) is not None:
            return plan
        return self._best_plan(self.state.alternatives())

    def _best_plan(self, states: Iterable[State]) -> Plan:
        completions = filter(None, map(self._completions.of, states))
        plans = filter(None, map(self._pricer.tokens, completions))
        return min(map(tuple, plans), key=len, default=())

    def _terms(self) -> Terms:
        return Terms(self._pricer, self._shared_reserve, self._is_overlong())

    def _is_overlong(self) -> bool:
        """Whether whitespace, a pattern or a number has taken all the tokens reserved for it."""
        scalar, allowance = core(self.state), max(self._shared_reserve, _MIN_ALLOWANCE)
        self.restore(len(self.history) - allowance)
        if isinstance(scalar, Spaced):
            return bool(self.history) and isinstance(core(self.history[-1]), Spaced)
        if not isinstance(scalar, Scalar) or len(self.history) < allowance:
            return False
        return self._completions.is_structured(scalar.form) and all(
            isinstance(inner := core(state), Scalar) and inner.form is scalar.form
            for state in self.history[: -allowance - 1 : -1]
        )

    def _cache_key(self) -> tuple[object, ...] | None:
        """None where no other step can have the same narrowed masks."""
        state = self.state
        detail: object = state.detail
        if isinstance(state, Scalar) and state.text is None and state.count >= state.form.low:
            # The count no longer bears on the completion, so all steps in the value are alike.
            detail = state.next if state.next.detail is None else state.next.detail
        if detail is None:
            return None
        return state.key, detail, self._pricer.banned, self._shared_reserve, self._is_overlong()

    def _known(self) -> _Steered | None:
        """An earlier step's result, if it holds for the tokens that are left here."""
        left = self._left
        for least, above, steered in self.cache.narrowed.get(self._cache_key(), ()):
            if least <= left < above and len(self.history) not in self._plans:
                return steered  # type: ignore[no-any-return]
        return None

    def _steer(self) -> _Steered:
        if self._is_far():
            return _Steered(super().mask(), None)
        if self._current is None:
            self._current = self._known() or self._narrow(super().mask())
        return self._current

    def _narrow(self, whole: Mask) -> _Steered:
        store, left, allowed = self._grammar.store, self._left, whole.words
        if left <= 0:
            if whole.is_empty():
                return _Steered(whole, None)
            return _Steered(store.empty, Loss.VALUE)
        with StepDeadline(store.limits.mask_seconds):
            terms = self._terms()
            found = Narrowing(self._grammar, self._completions, terms, self.state, left, allowed)
            words, least, above = found.words, found.least, found.above
            plan = () if np.array_equal(words, allowed) else self._plan()
        if plan and plan[0] not in Mask(words.view()):
            # The plan is known to fit, even where the next state's own completion does not.
            above = min(above, left + 1)
            if len(plan) <= left:
                words, least = words | store.words([TokenGroup([plan[0]])]), left
        if not words.any() and not self.state.complete:
            # No end is in reach, as under the guard can happen. The output is cut off, and says so.
            words, least, above = allowed, left, left + 1
        key = None if len(self.history) in self._plans else self._cache_key()
        if np.array_equal(words, allowed):
            steered = _Steered(whole, None)
        else:
            steered = _Steered(store.mask_of(words) if key else Mask(words), found.loss)
        if key:
            self.cache.narrowed.setdefault(key, []).append((least, above, steered))
            self.cache.table.size += 0.5
        return steered
