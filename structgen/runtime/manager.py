"""What a host's step loop calls. Whatever one request does here, only it waits or ends."""

import os
import re
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol, TypeVar

from greenlet import error as greenlet_error

from structgen.constraint import Constraint
from structgen.errors import ConstraintError
from structgen.grammar import Grammar
from structgen.grammar.cache import check_text
from structgen.grammar.compiler import Compiler
from structgen.grammar.warm_up import warm_up
from structgen.limits import Late, Limits, StepBudget
from structgen.runtime.guide import Guide, Policy
from structgen.runtime.mask_sets import MaskSets
from structgen.runtime.remote_track import Compiled, Context, RemoteTrack
from structgen.runtime.track import Encode, LocalTrack, Terms, Track
from structgen.runtime.workers.pool import Pool
from structgen.runtime.workers.tasks import QUICK_SECONDS, REST, Task, Tasks
from structgen.vocabulary import Vocabulary

WORKERS_VARIABLE = "STRUCTGEN_WORKERS"
_MOST_WORKERS = 6

_STEP_SECONDS = 0.003  # the step's budget
# A wait for workers gets this on top, times the share of the batch that waits: only the rest lose.
_BATCH_WAIT_SECONDS = 0.01
# Beside that, so much is free for each token. A request that keeps taking more goes to a worker,
# and there it is no longer waited for.
_TOKEN_SECONDS = 0.00005
# A request that gives drafts is in a small batch, and learns what to ask only during the step. It
# is waited for as if it were alone, and may keep the others waiting so long for each token.
_DRAFTING_TOKEN_SECONDS = 0.001
_WARMING_SECONDS = 0.03  # for a request that is the first to reach its positions
_RECURRING = 3  # requests for a constraint, at which the host compiles it for itself
# The step's budget in a host that prefers to do the work itself.
_LOCAL_STEP_SECONDS = 0.25
# Such a host tries a schema of up to so many bytes for so long, before a worker has seen it.
_MAX_UNTRIED_BYTES, _UNTRIED_SECONDS = 1 << 14, 0.05
# Keywords that reach native code, which has no `tick`; or an escape that may spell one.
_REACHES_NATIVE_CODE = re.compile(r'"pattern|\\u00[67]')
_MAX_REMEMBERED = 1 << 15  # constraints, at about 200 bytes each
_MAX_BACKGROUND = 256
_BUSY_SECONDS = 0.05  # after a step, during which another is likely


class Guided(Protocol):
    @property
    def guide(self) -> Guide: ...


G = TypeVar("G", bound=Guided)


@dataclass
class ManagerStats:
    """Totals since the start, and then the host's own caches now."""

    compiles: int = 0
    grammar_cache_hits: int = 0
    grammar_cache_bytes: int = 0
    mask_cache_bytes: int = 0


@dataclass(slots=True)
class _History:
    """What has been seen of one constraint."""

    requests: int = 0
    group: str = ""
    suits_host: bool = False


class Manager:
    """For one thread at a time, but `guide` may be called on any.

    A request runs in the host if its constraint recurs and its steps are lookups, and otherwise in
    a worker. A host that cannot leave a request out of a step is `patient`, and none is late.
    One that would wait for a worker anyway `prefers_host`: it compiles a small schema with no
    pattern itself, and any other constraint as soon as a worker has shown that to be quick. It
    gives a request away only if its masks are very slow.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        limits: Limits | None = None,
        *,
        encode: Encode | None = None,
        spare_cores: float = 0,
        patient: bool = False,
        prefers_host: bool = False,
    ) -> None:
        self.limits = limits = limits or Limits.from_environment()
        self.compiler = Compiler(vocabulary, limits, in_process=True)
        self.masks = MaskSets(self.compiler.store)
        prepare = partial(Context, vocabulary, limits, encode)
        self.pool = Pool(prepare, limits, _num_workers(spare_cores))
        self._vocabulary = vocabulary
        self._encode = encode
        self._has_spare_core = spare_cores >= 1
        self._patient = patient
        self._prefers_host = prefers_host
        self._started = False
        self._stats = ManagerStats()
        self._histories: OrderedDict[int, _History] = OrderedDict()
        self._background = Tasks()
        self._compiling: set[Constraint] = set()
        self._in_workers: set[Guide] = set()
        self._rested_at = 0.0
        self._owed = 0.0  # to the background in the next step, for masks that requests have left
        self._spent = 0.0  # of this step's budget

    def start(self) -> None:
        """Warm up, here and in a first worker. Otherwise the first constraint waits for that."""
        if not self._started:
            self._started = True
            with suppress(OSError):  # The first request is told.
                self.pool.start()
            warm_up(self.compiler)

    def guide(self, constraint: Constraint | None, policy: Policy) -> Guide:
        """A request's guide, to be passed to `admit`."""
        return Guide(constraint, policy, Track(self.masks.everything), self.masks)

    def admit(self, guide: Guide) -> None:
        """Choose where it runs. Then `run` its `open` until that is not late, and `release` it."""
        if (constraint := guide.constraint) is None:
            return
        self.start()
        try:
            if constraint not in self._compiling and (
                grammar := self.compiler.cache.get(constraint)
            ):
                self._stats.grammar_cache_hits += 1
                self._to_host(guide, grammar)
                return
            check_text(constraint, self.limits)
        except ConstraintError as error:
            guide.fail(error)
            return
        history = self._history(constraint)
        history.requests += 1
        if self._prefers_host and history.requests == 1 and _needs_no_rehearsal(constraint):
            self._start_compile(constraint, _UNTRIED_SECONDS)
        self._compile_if_recurring(constraint)
        self._to_worker(guide, guide.policy.terms(constraint))

    def release(self, guide: Guide) -> None:
        """The request has ended: stop the work that is being done for it."""
        if isinstance(track := guide.track, RemoteTrack):
            self._in_workers.discard(guide)
            self._history(track.terms.constraint).group = track.group
            self.pool.release(track)

    def begin_step(self, busy: bool = True, lookups: int = 0) -> None:
        """Call this once a step, and while requests wait. `busy` says that others are running.

        The requests whose steps are `lookups` leave their share of the budget to the others.
        """
        if busy and not self._has_spare_core:
            self.pool.note_busy(_BUSY_SECONDS)
        self.pool.poll()
        began = now = time.monotonic()
        urgent_until, self._owed = began + min(self._owed, 3 * _STEP_SECONDS), 0.0
        while self._background and now < max(began + _STEP_SECONDS / 2, urgent_until):
            is_slow = self._background.next().used > QUICK_SECONDS
            if busy and urgent_until <= now < self._rested_at and (is_slow or not self._compiling):
                break
            with suppress(greenlet_error):  # The task was begun on another thread.
                self._background.run_turn()
            before, now = now, time.monotonic()
            self._rested_at = now + REST * (now - before)
        self._spent = now - began - _TOKEN_SECONDS * lookups

    def run(
        self, items: Iterable[G], work: Callable[[G], object], batch: int = 0, grace: float = 0
    ) -> list[G]:
        """Do each one's work within the step's budget, and return those that are late.

        `work` calls the item's guide, and is repeated after a `Late`. If it raises anything else,
        the guide fails, and it is called once more. The step has `batch` requests in all; with 0,
        no worker is waited for. `grace` adds seconds to the budget.
        """
        late = self._try(items, work)
        while late and (batch or self._patient) and self._await(late, batch, grace):
            answered = [item for item in late if not self.is_waiting(item.guide)]
            late = [item for item in late if self.is_waiting(item.guide)]
            late += self._try(answered, work)
        for item in late if batch else ():
            if isinstance(track := item.guide.track, RemoteTrack):
                track.note_late()
        return late

    def wait_for(self, items: Sequence[G], batch: int) -> None:
        """Before `run`, for work that would only be late until the workers have answered."""
        while (items := [item for item in items if self.is_waiting(item.guide)]) and self._await(
            items, batch, 0
        ):
            pass

    def has_remote_requests(self) -> bool:
        return bool(self._in_workers)

    def is_moving_to_host(self, guide: Guide) -> bool:
        """Whether `begin_step` is compiling its constraint. It then moves, if it has not begun."""
        return guide.constraint in self._compiling

    def flush(self) -> None:
        """Send what the guides have asked, so that the workers start on it."""
        self.pool.flush()

    def wait(self, seconds: float) -> None:
        """Wait until a worker answers, or for so long.

        With 0 it takes the answers that are there, which makes their masks lookups.
        """
        self.pool.poll(seconds)

    @staticmethod
    def is_waiting(guide: Guide) -> bool:
        """Whether a worker owes it an answer. Until then, trying its work again is of no use."""
        return isinstance(track := guide.track, RemoteTrack) and bool(track.pending)

    @staticmethod
    def is_prompt(guide: Guide) -> bool:
        """Whether its next mask is likely to come in time. If not, no step waits for it."""
        return not isinstance(track := guide.track, RemoteTrack) or track.is_prompt

    def preload(self, constraint: Constraint) -> tuple[str, ...]:
        """Compile it now for later requests, and return its warnings. Raises a refusal."""
        guide = self.guide(constraint, Policy(frozenset(self._vocabulary.eos_token_ids)))
        self.admit(guide)
        while self._try([_Alone(guide)], lambda each: each.guide.open()):
            self.wait(1)
        self.release(guide)
        if guide.refusal:
            raise guide.refusal
        if self._history(constraint).suits_host:
            self._compile_here(constraint, None)
        return guide.opened.warnings if guide.opened else ()

    def stats(self) -> ManagerStats:
        return replace(
            self._stats,
            grammar_cache_bytes=self.compiler.cache.size_bytes,
            mask_cache_bytes=self.compiler.store.size_bytes,
        )

    def close(self) -> None:
        self.pool.close()
        with suppress(greenlet_error):
            self._background.cancel_all()

    def _try(self, items: Iterable[G], work: Callable[[G], object]) -> list[G]:
        late, clock = [], time.monotonic
        with StepBudget() as budget:
            began = now = clock()
            allowed = _LOCAL_STEP_SECONDS if self._prefers_host else _STEP_SECONDS
            budget.ends = began + allowed - self._spent
            for item in items:
                guide, before = item.guide, now
                budget.ends += _TOKEN_SECONDS
                began += _TOKEN_SECONDS
                done = _attempt(item, work)
                now = clock()
                if type(track := guide.track) is LocalTrack:
                    guide.work_seconds += now - before
                    if not done or _is_costly(guide, max(2 * allowed, _WARMING_SECONDS)):
                        self._move(guide, track, finish=not done)
                        done = done or _attempt(item, work)
                if not done:
                    late.append(item)
        self._spent += max(now - began, 0)
        return late

    def _await(self, late: Sequence[G], batch: int, grace: float) -> bool:
        """Wait for answers, if the budget allows. False if none has come."""
        patient = self._patient
        guides = [item.guide for item in late if self.is_prompt(item.guide)]
        awaited = len(guides)
        share = any(guide.policy.gives_drafts for guide in guides) or awaited / max(batch, 1)
        allowed = _STEP_SECONDS + _BATCH_WAIT_SECONDS * share if awaited else 0
        began = time.monotonic()
        self._spent = max(self._spent, 0)
        ends, changes = began + grace + allowed - self._spent, -1
        try:
            while True:
                left = _BUSY_SECONDS if patient else max(ends - time.monotonic(), 0)
                # Most answers come sooner than a loop that slept would be up to speed again.
                self.pool.poll(0 if self._has_spare_core and not patient else left)
                if changes != self.pool.changes:
                    changes = self.pool.changes
                    if not all(self.is_waiting(item.guide) for item in late):
                        return True
                if not left:
                    return False
        finally:
            self._spent += (waited := time.monotonic() - began)
            for guide in guides if awaited < batch else ():
                guide.work_seconds += waited / awaited * (1 - awaited / batch)
                drafting = guide.policy.gives_drafts * len(guide.token_ids)
                free = 2 * _STEP_SECONDS + _DRAFTING_TOKEN_SECONDS * drafting
                if _is_costly(guide, free) and isinstance(guide.track, RemoteTrack):
                    guide.track.note_late()

    def _to_worker(self, guide: Guide, terms: Terms) -> None:
        on_compiled = partial(self._note_compiled, terms.constraint)
        track = RemoteTrack(terms, self.pool, self.limits, on_compiled)
        track.group = self._history(terms.constraint).group
        guide.move_to(track)
        self._in_workers.add(guide)

    def _to_host(self, guide: Guide, grammar: Grammar) -> None:
        terms = guide.policy.terms(grammar.constraint)
        guide.move_to(LocalTrack(grammar, terms, self._vocabulary, self._encode))

    def _move(self, guide: Guide, track: LocalTrack, finish: bool) -> None:
        """To a worker. The host may `finish` the mask in the background, for later requests."""
        guide.work_seconds = 0.0
        self._to_worker(guide, track.terms)
        if finish:
            self._owed += _STEP_SECONDS
            self._in_background(lambda _: track.position(), self.limits.mask_seconds)

    def _history(self, constraint: Constraint) -> _History:
        key, histories = hash(constraint), self._histories
        history = histories.setdefault(key, _History())
        histories.move_to_end(key)
        if len(histories) > _MAX_REMEMBERED:
            histories.popitem(last=False)
        return history

    def _note_compiled(self, constraint: Constraint, compiled: Compiled) -> None:
        self._stats.compiles += compiled.is_new
        self._stats.grammar_cache_hits += not compiled.is_new
        self._history(constraint).suits_host |= compiled.suits_host
        self._compile_if_recurring(constraint)

    def _compile_if_recurring(self, constraint: Constraint) -> None:
        history = self._history(constraint)
        recurs = history.suits_host and history.requests >= (
            1 if self._prefers_host else _RECURRING
        )
        if recurs and constraint not in self._compiling and constraint not in self.compiler.cache:
            history.requests = 0  # If the cache cannot keep it, it is not compiled for each.
            self._start_compile(constraint, self.limits.compile_seconds)

    def _start_compile(self, constraint: Constraint, seconds: float) -> None:
        work = partial(self._compile_here, constraint)
        if constraint not in self._compiling and self._in_background(work, seconds):
            self._compiling.add(constraint)

    def _compile_here(self, constraint: Constraint, task: Task | None) -> None:
        try:
            grammar = self.compiler.compile(constraint, task)
            if not self._prefers_host:  # Otherwise it has come only once.
                self.compiler.cache.get(constraint)  # Its trial in the cache ends.
                grammar.matcher()  # Outputs share their states from the second on.
                grammar.matcher().mask()
        finally:
            self._compiling.discard(constraint)
        for guide in [each for each in self._in_workers if each.constraint == constraint]:
            if not guide.track.steps:  # It waits for a seat, or it reasons.
                self.release(guide)
                self._to_host(guide, grammar)

    def _in_background(self, work: Callable[[Task], object], seconds: float) -> bool:
        """Work that no request waits for. It has a turn now and then, at the start of a step."""

        def quietly(task: Task) -> None:
            with suppress(BaseException):  # The request that needs it fails in its worker.
                work(task)

        if room := len(self._background) < _MAX_BACKGROUND:
            self._background.add(_Optional(quietly, seconds, compiling=True))
        return room


class _Optional(Task):
    """Running out of time says nothing of the constraint, so no cache may keep it as an error."""

    def _expired(self) -> Any:
        return Late()


def _needs_no_rehearsal(constraint: Constraint) -> bool:
    """Whether its compile is all Python that calls `tick`, so that the host can stop it."""
    return (
        (constraint.kind, constraint.backend) == ("json", "auto")
        and constraint.source is constraint.whitespace_pattern is None
        and len(constraint.text) <= _MAX_UNTRIED_BYTES
        and not _REACHES_NATIVE_CODE.search(constraint.text)
    )


@dataclass
class _Alone:
    guide: Guide


def _attempt(item: G, work: Callable[[G], object]) -> bool:
    """False if it is late."""
    try:
        work(item)
    except Late:
        return False
    except BaseException as error:
        item.guide.fail(error)
        work(item)
    return True


def _is_costly(guide: Guide, free_seconds: float) -> bool:
    allowed = free_seconds + _TOKEN_SECONDS * len(guide.token_ids)
    return guide.work_seconds > allowed and guide.ending is None and guide.error is None


def _num_workers(spare_cores: float) -> int:
    if not (text := os.environ.get(WORKERS_VARIABLE)):
        return max(1, min(int(spare_cores), _MOST_WORKERS))
    if not text.isdecimal() or not int(text):
        raise ValueError(f"{WORKERS_VARIABLE} must be a whole number, 1 or more, not {text!r}")
    return int(text)
