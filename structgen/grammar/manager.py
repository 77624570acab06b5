"""What a host's scheduler calls. Whatever one constraint does here, only its request ends."""

import logging
import os
import threading
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field

from structgen.constraint import Constraint
from structgen.errors import ConstraintError
from structgen.grammar.compiler import Compiler, Grammar
from structgen.grammar.matcher import Matcher
from structgen.limits import Deadline, Limits
from structgen.vocabulary import Vocabulary
from structgen.vocabulary.mask import Mask

logger = logging.getLogger("structgen")

# Most of a slow compile is a wait on a helper process, so there are more threads than cores.
_COMPILE_THREADS = 16
_PARALLEL_FROM = 4  # misses in one step
DEAD_END = "the output reached a point from which no token leads to a valid end"


@dataclass
class _Job:
    deadline: Deadline
    waiting: set[Future[Grammar]] = field(default_factory=set)


class GrammarManager:
    def __init__(self, vocabulary: Vocabulary, limits: Limits | None = None) -> None:
        self.limits = limits or Limits.from_environment()
        self.compiler = Compiler(vocabulary, self.limits)
        self.stop_mask = self.compiler.ends(frozenset()).alone
        self._jobs: dict[Constraint, _Job] = {}
        self._lock = threading.Lock()
        self._compiling = ThreadPoolExecutor(_COMPILE_THREADS, "structgen-compile")
        self._filling = ThreadPoolExecutor(min(os.cpu_count() or 1, 8), "structgen-mask")

    def warm_up(self) -> None:
        """Build the default backend and the commonest masks now, while no request can wait."""
        with suppress(ConstraintError):  # A request that needs the backend is told why it failed.
            matcher = self.compiler.compile(Constraint("json", '{"type": "object"}')).matcher()
            for text in (b"", b"{", b'"', b'":', b'"'):
                matcher.accept_bytes(text)
                self.masks([matcher])

    def compile(self, constraint: Constraint) -> Future[Grammar]:
        """Requests that arrive together share one compile; the last to cancel stops it."""
        future: Future[Grammar] = Future()
        try:
            if grammar := self.compiler.cache.get(constraint):
                future.set_result(grammar)
                return future
        except ConstraintError as error:
            future.set_exception(error)
            return future
        with self._lock:
            job = self._jobs.get(constraint)
            if job is None:
                job = self._jobs[constraint] = _Job(Deadline(self.limits.compile_seconds))
                self._compiling.submit(self._run, constraint, job)
            job.waiting.add(future)
        future.add_done_callback(lambda done: self._leave(constraint, job, done))
        return future

    def _leave(self, constraint: Constraint, job: _Job, future: Future[Grammar]) -> None:
        with self._lock:
            job.waiting.discard(future)
            if not job.waiting and self._jobs.get(constraint) is job:
                del self._jobs[constraint]
                job.deadline.cancel()

    def _run(self, constraint: Constraint, job: _Job) -> None:
        outcome: Grammar | ConstraintError
        try:
            job.deadline.restart()
            outcome = self.compiler.compile(constraint, job.deadline)
        except ConstraintError as error:
            outcome = error.with_traceback(None)
        except BaseException as error:
            logger.exception("A compile failed")
            outcome = ConstraintError(f"the compile failed: {error!r}")
        with self._lock:
            if self._jobs.get(constraint) is job:
                del self._jobs[constraint]
            waiting = list(job.waiting)
        for future in waiting:
            with suppress(InvalidStateError):
                if isinstance(outcome, Grammar):
                    future.set_result(outcome)
                else:
                    future.set_exception(outcome)

    def masks(self, matchers: Sequence[Matcher]) -> list[Mask]:
        """A matcher that raises, or has no token left, gets its `error` set and the end ids."""
        masks: list[Mask] = []
        misses: list[int] = []
        for matcher in matchers:
            try:
                mask = matcher._ready_mask() if matcher.error is None else _failed(matcher)
            except BaseException as error:
                mask = _failed(matcher, error)
            if mask is None:
                misses.append(len(masks))
                masks.append(self.stop_mask)
            else:
                masks.append(_failed(matcher) if mask.empty else mask)
        if misses:
            run = self._filling.map if len(misses) >= _PARALLEL_FROM else map
            for row, mask in zip(misses, run(_fill, [matchers[i] for i in misses]), strict=True):
                masks[row] = mask
        return masks

    def accept(self, matcher: Matcher, token_ids: Sequence[int]) -> bool:
        """All or nothing. False too for a matcher that has failed, or fails now."""
        if matcher.error is not None:
            return False
        try:
            if len(token_ids) == 1:
                return matcher.accept_token(token_ids[0])
            for count, token_id in enumerate(token_ids):
                if not matcher.accept_token(token_id):
                    matcher.rollback(count)
                    return False
        except BaseException as error:
            _failed(matcher, error)
            return False
        return True

    def close(self) -> None:
        with self._lock:
            waiting = [future for job in self._jobs.values() for future in job.waiting]
        for future in waiting:
            future.cancel()
        self._compiling.shutdown(wait=False, cancel_futures=True)
        self._filling.shutdown(wait=False, cancel_futures=True)
        self.compiler.pool.close()


def _fill(matcher: Matcher) -> Mask:
    try:
        mask = matcher.mask()
    except BaseException as error:
        return _failed(matcher, error)
    return _failed(matcher) if mask.empty else mask


def _failed(matcher: Matcher, error: BaseException | None = None) -> Mask:
    """Note why the request ends. A Rust panic is no `Exception`, so callers catch everything."""
    if isinstance(error, KeyboardInterrupt | SystemExit):
        raise error
    if error is not None:
        logger.warning("A matcher failed, and its request ends", exc_info=error)
        matcher.error = f"the matcher failed: {type(error).__name__}: {error}"
    matcher.error = matcher.error or DEAD_END
    alone = matcher._ends.alone
    # With no end id at all, any token will do: it is rejected, and the request ends.
    return Mask(~alone.words) if alone.empty else alone
