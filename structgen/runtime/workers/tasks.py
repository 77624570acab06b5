"""Slow work that shares one thread. Each task is a greenlet, which pauses at `tick`."""

import heapq
import itertools
import math
import time
from collections.abc import Callable
from functools import partial

from greenlet import getcurrent, greenlet

from structgen.errors import ConstraintError
from structgen.limits import TURN_SECONDS, Deadline, too_slow

# Tasks that have worked longer than this finish one by one, which bounds their memory.
_LONG_SECONDS = 1.0
# A step waits for a mask, so a mask goes before a compile until it has had so long.
_MASK_LEAD_SECONDS = 0.005
# Beside a busy host, a task that has worked for longer than the first rests so many times as long
# as it runs. All such tasks together take 5% of the time.
QUICK_SECONDS, REST = 0.01, 19


class Task(Deadline):
    """`work` is called with the task, which is also its deadline, and must raise nothing."""

    def __init__(
        self, work: Callable[["Task"], None], seconds: float, *, compiling: bool, owner: int = 0
    ) -> None:
        self.seconds = seconds
        self.compiling = compiling
        self.owner = owner
        self.waiting = self.has_paused = False
        self.longest_turn = 0.0
        self.greenlet = greenlet(partial(self._run, work))
        self.wake: Callable[[], None]  # set during its turn

    def restart(self, seconds: float, *, compiling: bool) -> None:
        """Go on under another limit."""
        self.seconds, self.compiling, self.used, self._clock = seconds, compiling, 0.0, math.inf

    def pass_to(self, owner: int, now: float) -> None:
        """Go on with another's work, which has a whole turn."""
        self.owner, self._turn_ends = owner, now + TURN_SECONDS

    def wait(self, wakers: list[Callable[[], None]]) -> bool:
        self.waiting = True
        wakers.append(self.wake)
        self._end_turn()
        if self.cancelled:
            raise ConstraintError("the compile was cancelled")
        self._clock = time.thread_time()
        return True

    def cancel(self) -> None:
        """A paused task ends before this returns."""
        self.cancelled = True
        if self.greenlet:
            self.greenlet.switch()

    def _run(self, work: Callable[["Task"], None]) -> None:
        self._turn_ends = time.monotonic() + TURN_SECONDS
        if self.compiling:  # Most masks end within a turn, and this clock is slow to read.
            self._clock = time.thread_time()
        with self:
            work(self)

    def _end_turn(self) -> None:
        parent = getcurrent().parent
        assert parent is not None
        self.has_paused = True
        parent.switch()

    def _expired(self) -> Exception:
        return too_slow(self.seconds, compiling=self.compiling)


class Tasks:
    """The task that has worked least has the next turn, so quick work passes any slow work."""

    def __init__(self) -> None:
        self._queue: list[tuple[float, int, Task]] = []
        self._tickets = itertools.count()

    def __len__(self) -> int:
        return len(self._queue)

    def add(self, task: Task) -> None:
        self._enqueue(task, next(self._tickets))

    def next(self) -> Task:
        return self._queue[0][2]

    def backlog(self) -> float:
        """The seconds that unfinished tasks have worked so far."""
        return sum(task.used for *_, task in self._queue)

    def run_turn(self) -> None:
        _, ticket, task = heapq.heappop(self._queue)
        if task.cancelled:
            return
        task.wake = partial(self._enqueue, task, ticket)
        before = task.used
        task.greenlet.switch()
        task.longest_turn = max(task.longest_turn, task.used - before)
        del task.wake
        if task.greenlet and not task.waiting:
            task.used = task.used or TURN_SECONDS
            self._enqueue(task, ticket)

    def cancel_all(self) -> None:
        while self._queue:
            self._queue.pop()[2].cancel()

    def _enqueue(self, task: Task, ticket: int) -> None:
        task.waiting = False
        rank = min(task.used, _LONG_SECONDS) + _MASK_LEAD_SECONDS * task.compiling
        heapq.heappush(self._queue, (rank, ticket, task))
