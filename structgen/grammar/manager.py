"""What a host's scheduler calls. Whatever one constraint does here, only its request waits or ends.

No method raises on a matcher's account: the matcher gets its `error` set.
"""

import logging
import os
import threading
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from structgen.constraint import Constraint
from structgen.errors import ConstraintError, printable
from structgen.grammar.background import Lane, Task, Turns
from structgen.grammar.compile_queue import CompileQueue
from structgen.grammar.compiler import Compiler, Grammar
from structgen.grammar.credits import Credits
from structgen.grammar.deputies.output import Delegated
from structgen.grammar.deputies.pool import Deputies
from structgen.grammar.matcher import Matcher
from structgen.grammar.shortcut import Shortcut
from structgen.grammar.warm_up import SAMPLES
from structgen.limits import Late, Limits, LoopBudget, StepDeadline
from structgen.vocabulary import Vocabulary
from structgen.vocabulary.mask import Mask

logger = logging.getLogger("structgen")

T = TypeVar("T")

DEAD_END = "the output reached a point from which no token leads to a valid end"
_STOP_TOKENS = "; it may need a token in stop_token_ids, which are never written as text"


@dataclass
class ManagerStats:
    """Totals since the start, and then present values."""

    compiles: int = 0
    refused_compiles: int = 0
    compile_seconds: float = 0.0
    grammar_cache_hits: int = 0
    mask_cache_hits: int = 0
    computed_masks: int = 0
    mask_seconds: float = 0.0
    late_masks: int = 0
    failed_matchers: int = 0

    compiling: int = 0
    waiting_for_masks: int = 0
    grammar_cache_bytes: int = 0
    mask_cache_bytes: int = 0


class GrammarManager:
    """Any thread may call `compile`, `cached` and `stats`. The rest is for the step loop.

    `on_ready` is called, on another thread, whenever a late mask has arrived. A host that gives
    `spare_cores`, even none, may get deputies.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        limits: Limits | None = None,
        on_ready: Callable[[], object] = lambda: None,
        spare_cores: int | None = None,
    ) -> None:
        self.limits = limits or Limits.from_environment()
        self.compiler = Compiler(vocabulary, self.limits)
        self._on_ready = on_ready
        self._stats = ManagerStats()
        self._turns = Turns()
        self._compiles = CompileQueue(self.compiler, self._turns)
        self._deputies = None if spare_cores is None else Deputies(self._compiles, spare_cores)
        self._filling = Lane("structgen-mask", min(os.cpu_count() or 1, 4), self._turns)
        self._late: dict[Matcher, _MaskTask] = {}
        self._arrived = threading.Event()
        self._credits = Credits()

    def warm_up(self) -> None:
        """Build the default backend and the commonest masks now, while no request can wait."""
        try:
            for constraint, output in SAMPLES.items():
                matcher = self.compiler.compile(constraint).matcher()
                for byte in output:
                    self._guarded(matcher, matcher.mask, None)
                    matcher.accept_bytes(bytes((byte,)))
        except Exception as error:  # The host starts anyway. A request that meets it is told why.
            logger.warning("The warm-up failed: %s", printable(repr(error)))

    def compile(self, constraint: Constraint, *, plain: bool = False) -> Future[Grammar]:
        """Requests that arrive together share one compile; the last to cancel stops it.

        A `plain` request has one matcher, which only takes a mask and a token in turn.
        """
        return (self._deputies if plain and self._deputies else self._compiles).submit(constraint)

    def cached(self, constraint: Constraint) -> Grammar | None:
        """What `compile` would have at once, without the cost of a future."""
        try:
            return self._compiles.cached(constraint)
        except ConstraintError:
            return None

    def wants_foresight(self) -> bool:
        """Whether `foresee` would be of use."""
        return self._deputies is not None and self._deputies.has_outputs()

    def foresee(self, tokens: Iterable[tuple[Shortcut, int]]) -> None:
        """These are about to be accepted. Deputies begin on them, while the host does its work."""
        for shortcut, token_id in tokens:
            if type(cursor := shortcut.cursor) is Delegated:
                cursor.foresee(token_id)
        if self._deputies:
            self._deputies.flush()

    def known_masks(
        self, shortcuts: Iterable[Shortcut], find: Callable[[int, int], int], none: int
    ) -> list[int]:
        """What `find` has for the id of each one's mask. Ask `step_masks` where it is `none`."""
        self._gather()
        found = [
            find(state.mask_id, none) if (state := each.cursor.state).ends is each.ends else none
            for each in shortcuts
        ]
        self._stats.mask_cache_hits += len(found) - found.count(none)
        return found

    def _gather(self) -> None:
        if self._deputies and self._deputies.running:
            self._deputies.gather()

    def step_masks(self, matchers: Sequence[Matcher]) -> list[Mask | None]:
        """Each matcher's mask, or None for one that is late: its request sits out this step.

        A late mask is computed beside the loop. Until `is_late` turns false, the matcher may be
        passed to this class alone, and not to `accept` or `rollback`. One that fails, or has no
        token left, gets its `error` set and the end ids.
        """
        self._gather()
        masks: list[Mask | None] = []
        misses: list[int] = []
        late = self._late
        for matcher in matchers:
            mask = None
            if not late or matcher not in late:
                try:
                    mask = matcher._ready_mask() if matcher.error is None else self.fail(matcher)
                except BaseException as error:
                    mask = self.fail(matcher, error)
            if mask is None:
                misses.append(len(masks))
            elif mask.empty:
                mask = self.fail(matcher)
            masks.append(mask)
        self._stats.mask_cache_hits += len(masks) - len(misses)
        if misses:
            self._fill(matchers, misses, masks)
        return masks

    def _fill(self, matchers: Sequence[Matcher], rows: list[int], masks: list[Mask | None]) -> None:
        self._turns.follow()
        started: dict[int, _MaskTask] = {}
        with LoopBudget() as budget:
            for row in rows:
                matcher = matchers[row]
                if task := self._late.get(matcher):
                    if task.mask is not None:
                        masks[row] = self._late.pop(matcher).mask
                    continue
                self._stats.computed_masks += 1
                masks[row] = self._within_budget(matcher, budget)
                if masks[row] is None:
                    started[row] = _MaskTask(self, matcher, self._credits.allowance(matcher))
        if started:
            self._run_beside(started.values())
            for row, task in started.items():
                masks[row] = None if task.matcher in self._late else task.mask
        self._turns.num_late = len(self._late)

    def _run_beside(self, tasks: Collection["_MaskTask"]) -> None:
        """Those that do not end while the step can wait for them become late."""
        for task in tasks:
            self._filling.submit(task)
        self._filling.settle()
        for task in tasks:
            if task.mask is not None:
                self._credits.spend(task.matcher, task.used)
                continue
            self._credits.spend(task.matcher, task.patience)
            self._stats.late_masks += 1
            self._late[task.matcher] = task
            task.announce()

    def _within_budget(self, matcher: Matcher, budget: LoopBudget) -> Mask | None:
        if not (allowance := self._credits.allowance(matcher)):
            return None
        began = time.monotonic()
        budget.ends = began + allowance
        try:
            mask = matcher.mask()
            return self.fail(matcher) if mask.empty else mask
        except Late:
            return None
        except BaseException as error:
            return self.fail(matcher, error)
        finally:
            spent = time.monotonic() - began
            self._stats.mask_seconds += spent
            self._credits.spend(matcher, spent)

    def masks(self, matchers: Sequence[Matcher]) -> list[Mask]:
        """`step_masks` for a host that cannot leave a request out: it waits for late masks."""
        return [
            mask or self._late.pop(matcher).result()
            for matcher, mask in zip(matchers, self.step_masks(matchers), strict=True)
        ]

    def is_late(self, matcher: Matcher) -> bool:
        """Whether its mask is still being computed. After that, `step_masks` has it."""
        task = self._late.get(matcher)
        return task is not None and task.mask is None

    def wait(self, timeout: float | None = None) -> bool:
        """For a loop with nothing else to do: until a late mask is there. False on a timeout."""
        self._arrived.clear()
        there = not self._late or any(task.mask for task in self._late.values())
        return there or self._arrived.wait(timeout)

    def set_idle(self, idle: bool) -> None:
        """For a loop that polls instead: while it is idle, work beside it has full speed."""
        self._turns.idle = idle

    def release(self, matcher: Matcher) -> None:
        """Its request has ended: stop the work on its mask, if there is any."""
        if type(recognizer := matcher._recognizer) is Delegated:
            recognizer.release()
        if task := self._late.pop(matcher, None):
            task.cancel()
            self._turns.num_late = len(self._late)

    def try_mask(self, matcher: Matcher) -> Mask | None:
        """For the position after a draft. None if that takes long, or is a dead end: then no
        work goes on, and the matcher can be rolled back at once.
        """
        mask = self._glance(matcher, matcher.mask, None)
        return None if mask is None or mask.empty else mask

    def accept(self, matcher: Matcher, token_ids: Sequence[int]) -> bool:
        """All or nothing. False too for a matcher that has failed, or fails now."""
        if matcher.error is not None:
            return False
        if self._late:
            self._late.pop(matcher, None)
        try:
            if len(token_ids) == 1:
                return matcher.accept_token(token_ids[0])
            for count, token_id in enumerate(token_ids):
                if not matcher.accept_token(token_id):
                    matcher.rollback(count)
                    return False
        except BaseException as error:
            self.fail(matcher, error)
            return False
        return True

    def rollback(self, matcher: Matcher, num_tokens: int) -> None:
        self._late.pop(matcher, None)
        self._guarded(matcher, lambda: matcher.rollback(num_tokens), None)

    def validate(self, matcher: Matcher, token_ids: Sequence[int]) -> int:
        """How many drafts would be accepted in turn, or fewer if it takes long to tell."""
        return self._glance(matcher, lambda: matcher.validate_tokens(token_ids), 0)

    def forced_tokens(
        self, matcher: Matcher, encode: Callable[[str], list[int]], limit: int = 256
    ) -> list[int]:
        """`Matcher.forced_tokens`, or none if it takes long to find them."""
        return self._glance(matcher, lambda: matcher.forced_tokens(encode, limit), [])

    def step_forced(
        self, matcher: Matcher, encode: Callable[[str], list[int]], limit: int = 256
    ) -> list[int] | None:
        """`forced_tokens` that does not depend on the load. On None the matcher is late, as in
        `step_masks`, and the call after that has the tokens.
        """
        if task := self._late.get(matcher):
            if task.mask is None:
                return None
            if (forced := self._late.pop(matcher).forced) is not None:
                return forced
        find = partial(matcher.forced_tokens, encode, limit)
        if (forced := self._glance(matcher, find, None)) is not None or matcher.error:
            return forced or []
        task = _MaskTask(self, matcher, self._credits.allowance(matcher), find)
        self._run_beside([task])
        return None if matcher in self._late else task.forced

    def _glance(self, matcher: Matcher, look: Callable[[], T], default: T) -> T:
        if self.is_late(matcher) or not (allowance := self._credits.allowance(matcher)):
            return default
        depth, began = _depth(matcher), time.monotonic()
        try:
            with LoopBudget() as budget:
                budget.ends = began + allowance
                return self._guarded(matcher, look, default)
        except Late:
            self._guarded(matcher, lambda: matcher.rollback(_depth(matcher) - depth), None)
            return default
        finally:
            self._credits.spend(matcher, time.monotonic() - began)

    def _guarded(self, matcher: Matcher, work: Callable[[], T], default: T) -> T:
        try:
            return default if matcher.error else work()
        except Late:
            raise
        except BaseException as error:
            self.fail(matcher, error)
            return default

    def fail(self, matcher: Matcher, error: BaseException | None = None) -> Mask:
        """The one place that notes why a request ends. Returns the mask for its last step.

        A Rust panic is no `Exception`, so callers catch everything. No error is a dead end.
        """
        if isinstance(error, KeyboardInterrupt | SystemExit):
            raise error
        if matcher.error is None:
            self._stats.failed_matchers += 1
            if error is None:
                matcher.error = DEAD_END + (_STOP_TOKENS if matcher._ends.text_ids else "")
            else:
                matcher.error = printable(f"the matcher failed: {type(error).__name__}: {error}")
                logger.warning("A request ends, since %s", matcher.error)
                logger.debug("The matcher's traceback", exc_info=error)
        alone = matcher._ends.alone
        # With no end id at all, any token will do: it is rejected, and the request ends.
        return Mask(~alone.words) if alone.empty else alone

    def stats(self) -> ManagerStats:
        return replace(
            self._stats,
            compiles=self._compiles.num_done,
            refused_compiles=self._compiles.num_refused,
            compile_seconds=self._compiles.seconds,
            grammar_cache_hits=self._compiles.num_hits,
            compiling=len(self._compiles.tasks),
            waiting_for_masks=len(self._late),
            grammar_cache_bytes=self.compiler.cache.size_bytes,
            mask_cache_bytes=self.compiler.store.size_bytes,
        )

    def close(self) -> None:
        if self._deputies:
            self._deputies.close()
        self._compiles.close()
        for matcher in list(self._late):
            self.release(matcher)
        self._filling.close()
        self.compiler.pool.close()


def _depth(matcher: Matcher) -> int:
    return len(matcher._steps) + matcher._num_ends


class _MaskTask(Task, StepDeadline):
    """`mask` is set last, and gives the matcher back to the loop."""

    can_wait = False
    mask: Mask | None = None
    forced: list[int] | None = None

    def __init__(
        self,
        manager: GrammarManager,
        matcher: Matcher,
        patience: float,
        find_forced: Callable[[], list[int]] | None = None,
    ) -> None:
        super().__init__(manager._filling, manager.limits.mask_seconds)
        self.matcher = matcher
        self.patience = patience
        self.slow = not patience
        self._manager = manager
        self._find_forced = find_forced
        self._awaited = False
        self._running = threading.Lock()
        self._running.acquire()

    def work(self) -> None:
        manager, matcher = self._manager, self.matcher
        try:
            self.forced = [] if self._find_forced else None
            self.check()
            if self._find_forced:
                self.forced = self._find_forced()
            mask = matcher.mask()
            if mask.empty:
                mask = manager.fail(matcher)
        except BaseException as error:
            if self.cancelled:
                mask = matcher._ends.alone
            else:  # Nothing may end this thread, not even a backend's `sys.exit`.
                fatal = isinstance(error, KeyboardInterrupt | SystemExit)
                mask = manager.fail(matcher, RuntimeError(repr(error)) if fatal else error)
        self._outcome = mask

    def deliver(self) -> None:
        self._manager._stats.mask_seconds += self.used
        self.mask = self._outcome
        self._running.release()
        if self._awaited:
            self.announce()

    def announce(self) -> None:
        """Tell the host when the mask is there, or now if it is."""
        self._awaited = True
        if self.mask is not None:
            self._manager._arrived.set()
            self._manager._on_ready()

    def result(self) -> Mask:
        with self._running:
            assert self.mask is not None
            return self.mask
