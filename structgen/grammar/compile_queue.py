"""Compiles beside the step loop, each shared by the requests that wait for it."""

import logging
import threading
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress

from structgen.constraint import Constraint
from structgen.errors import ConstraintError
from structgen.grammar.background import Lane, Task, Turns
from structgen.grammar.compiler import Compiler, Grammar

logger = logging.getLogger("structgen")


class CompileQueue:
    """Safe to use from several threads."""

    def __init__(self, compiler: Compiler, turns: Turns) -> None:
        self.compiler = compiler
        # Compiles are Python, so a second thread would only contend for the GIL.
        self.lane = Lane("structgen-compile", 1, turns)
        self.tasks: dict[Constraint, _CompileTask] = {}
        self.lock = threading.Lock()
        self.num_hits = self.num_done = self.num_refused = 0
        self.seconds = 0.0

    def cached(self, constraint: Constraint) -> Grammar | None:
        """Raises a refusal that is cached."""
        if grammar := self.compiler.cache.get(constraint):
            self.num_hits += 1
        return grammar

    def submit(self, constraint: Constraint) -> Future[Grammar]:
        future: Future[Grammar] = Future()
        try:
            if grammar := self.cached(constraint):
                future.set_result(grammar)
                return future
        except ConstraintError as error:
            self.num_hits += 1
            future.set_exception(error.with_traceback(None))
            return future
        with self.lock:
            task = self.tasks.get(constraint)
            if task is None:
                task = self.tasks[constraint] = _CompileTask(self, constraint)
                self.lane.submit(task)
            task.waiting.add(future)
        future.add_done_callback(task.leave)
        return future

    def close(self) -> None:
        with self.lock:
            waiting = [future for task in self.tasks.values() for future in task.waiting]
        for future in waiting:
            future.cancel()
        self.lane.close()


class _CompileTask(Task):
    def __init__(self, queue: CompileQueue, constraint: Constraint) -> None:
        super().__init__(queue.lane, queue.compiler.limits.compile_seconds)
        self.waiting: set[Future[Grammar]] = set()
        self._queue = queue
        self._constraint = constraint
        self._outcome: Grammar | ConstraintError

    def leave(self, future: Future[Grammar]) -> None:
        with self._queue.lock:
            self.waiting.discard(future)
            if not self.waiting:
                self.cancel()
                self._unlist()

    def _unlist(self) -> None:
        if self._queue.tasks.get(self._constraint) is self:
            del self._queue.tasks[self._constraint]

    def work(self) -> None:
        try:
            self.check()
            self._outcome = self._queue.compiler.compile(self._constraint, self)
        except ConstraintError as error:
            # A copy, since the tracebacks in it hold all that the compile has built.
            self._outcome = ConstraintError(error.reason, pointer=error.pointer, hint=error.hint)
        except BaseException as error:
            logger.exception("A compile failed")
            self._outcome = ConstraintError(f"the compile failed: {error!r}")

    def deliver(self) -> None:
        queue, outcome = self._queue, self._outcome
        with queue.lock:
            self._unlist()
            waiting = list(self.waiting)
            queue.num_done += 1
            queue.num_refused += not isinstance(outcome, Grammar)
            queue.seconds += self.used
        for future in waiting:
            with suppress(InvalidStateError):
                if isinstance(outcome, Grammar):
                    future.set_result(outcome)
                else:
                    future.set_exception(outcome)
