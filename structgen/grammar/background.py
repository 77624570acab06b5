"""Threads beside a step loop: quick work passes slow work, and the loop keeps its GIL.

New work queues in a `Lane`. Work that proves slow, or has to wait, steps aside: it keeps its
thread, and the lane gets another. Python code works in turns of a millisecond, and rests after
each in proportion to what it has cost the loop. While the loop is idle, or waits for the device,
that is nothing.
"""

import itertools
import threading
import time
from abc import ABC, abstractmethod
from collections import deque

from structgen.limits import Deadline

# Of a task's own work: after the first it lets the queue pass, and after the second it is slow.
_HEAD_SECONDS, _QUICK_SECONDS = 0.003, 0.01
# Slow tasks that have done least go first. Past this they finish one by one, which bounds memory.
_LONG_SECONDS = 1.0
# The part of a busy loop's time that quick tasks take, that slow ones take between them, and
# that they take for each request whose mask is late.
_QUICK_SHARE, _SLOW_SHARE, _SHARE_EACH = 0.5, 0.04, 0.03
# Real traffic has a tail of slow tasks, which would pile up at so small a share. So each task
# that ends earns them some time at the quick share.
_CREDIT_EACH, _MOST_CREDIT = 0.005, 0.25
_POLL_SECONDS = 0.001
# A task that keeps the baton for so long is blocked, perhaps by a lock of one that waits for it.
_STALL_SECONDS = 1.0
_MAX_ASIDE = 512  # threads for each lane; past that, tasks run in their order
_MAX_OVERRUNS = 8  # in one `settle`; past that, it has no patience with any task

_tickets = itertools.count()


class Task(Deadline, ABC):
    """Work, and its deadline."""

    patience = 0.0  # how long `Lane.settle` waits for it once it runs
    can_wait = True  # Of the long tasks, those that cannot go first.
    started = 0.0
    slow = False
    _has_baton = False
    _loop_clock = 0.0

    def __init__(self, lane: "Lane", seconds: float) -> None:
        self.seconds = seconds
        self._lane = lane
        self._ticket = next(_tickets)

    @abstractmethod
    def work(self) -> None:
        """Runs under this deadline, even if it was cancelled in the queue. Raises nothing."""

    @abstractmethod
    def deliver(self) -> None:
        """Hand over the result. `used` is final, and the deadline no longer holds."""

    def run(self) -> None:
        with self:
            self.work()
        self._count()
        self._drop_baton()
        self._lane.turns.earn()
        self.deliver()

    def step_aside(self) -> None:
        self._drop_baton()
        if not self.patience:  # Otherwise `Lane.settle` sees to it, if it comes to that.
            self._lane.release(self)

    def rank(self) -> tuple[float, bool, int]:
        """The lowest gets the baton."""
        return -1 if self.cancelled else min(self.used, _LONG_SECONDS), self.can_wait, self._ticket

    def _end_turn(self, spent: float) -> None:
        turns = self._lane.turns
        if spent:
            turns.rest(self, spent, self._loop_clock, slow=self.slow and self._has_baton)
        self.slow = self.slow or self.used > _QUICK_SECONDS
        in_the_way = self.used > _HEAD_SECONDS and self._lane.has_queue()
        if self._has_baton or ((self.slow or in_the_way) and self._lane.release(self)):
            self._has_baton = turns.take_baton(self, self._has_baton)
        self._loop_clock = turns.loop_clock()

    def _drop_baton(self) -> None:
        if self._has_baton:
            self._has_baton = False
            self._lane.turns.drop_baton()


class Turns:
    """How tasks share the GIL with one loop. Of those that left a lane, one has the baton."""

    def __init__(self) -> None:
        self.num_late = 0
        self.idle = False  # for a loop that polls when it has nothing to do, and so looks busy
        self._credit = _MOST_CREDIT
        self._lock = threading.Lock()
        self._waiting: dict[Task, threading.Lock] = {}
        self._taken = False
        self._handed_at = 0.0
        self._loop_thread = 0
        self._clock_id: int | None = None
        self.follow()

    def follow(self) -> None:
        """The calling thread is the loop's."""
        if (thread := threading.get_ident()) != self._loop_thread:
            self._loop_thread = thread
            if hasattr(time, "pthread_getcpuclockid"):
                self._clock_id = time.pthread_getcpuclockid(thread)

    def loop_clock(self) -> float:
        """The loop's processor time. It stands still where that cannot be read."""
        try:
            return 0.0 if self._clock_id is None else time.clock_gettime(self._clock_id)
        except OSError:  # The thread has ended.
            return 0.0

    def earn(self) -> None:
        self._credit = min(self._credit + _CREDIT_EACH, _MOST_CREDIT)

    def rest(self, task: Task, spent: float, loop_began: float, slow: bool) -> None:
        """A loop that stood still during the turn, and moves once it has the GIL, was held up."""
        loop_ended = self.loop_clock()
        time.sleep(0)
        cost = min(spent - (loop_ended - loop_began), 5 * _POLL_SECONDS)
        if self.idle or cost <= 0 or self.loop_clock() == loop_ended:
            return
        share = _QUICK_SHARE
        if slow and task.used < _LONG_SECONDS and self._credit > 0:
            self._credit -= cost
        elif slow:
            share = min(max(_SLOW_SHARE, _SHARE_EACH * self.num_late), share)
        time.sleep(cost * (1 / share - 1))

    def take_baton(self, task: Task, has_it: bool) -> bool:
        """Wait until no task ranks before this one. False, to go on without, while it is stuck."""
        handed = threading.Lock()
        handed.acquire()
        with self._lock:
            self._waiting[task] = handed
            if has_it or not self._taken:
                self._hand_on()
        while not handed.acquire(timeout=self._until_stall()):
            with self._lock:
                if not self._until_stall() and task in self._waiting:
                    del self._waiting[task]
                    return False
        return True

    def _until_stall(self) -> float:
        return max(self._handed_at + _STALL_SECONDS - time.monotonic(), 0)

    def drop_baton(self) -> None:
        with self._lock:
            self._hand_on()

    def _hand_on(self) -> None:
        self._taken, self._handed_at = bool(self._waiting), time.monotonic()
        if self._waiting:
            self._waiting.pop(min(self._waiting, key=Task.rank)).release()


class Lane:
    """A queue, and up to `width` threads for the tasks that have not stepped aside."""

    def __init__(self, name: str, width: int, turns: Turns) -> None:
        self.turns = turns
        self._name = name
        self._width = width
        self._queue: deque[Task] = deque()
        self._running: set[Task] = set()
        self._num_threads = self._num_aside = 0
        self._closed = False
        self._lock = threading.RLock()
        self._arrived = threading.Condition(self._lock)
        self._emptied = threading.Condition(self._lock)

    def submit(self, task: Task) -> None:
        if task.slow:
            threading.Thread(target=task.run, name=self._name, daemon=True).start()
            return
        with self._lock:
            self._queue.append(task)
            self._arrived.notify()
            self._staff()

    def has_queue(self) -> bool:
        return bool(self._queue)

    def release(self, task: Task) -> bool:
        """Go on without the task, which keeps its thread. False if too many have done so."""
        with self._lock:
            if task in self._running and self._num_aside < _MAX_ASIDE:
                self._set_aside(task)
            return task not in self._running

    def _set_aside(self, task: Task) -> None:
        self._running.remove(task)
        self._num_threads -= 1
        self._num_aside += 1
        self._staff()
        self._tell_if_empty()

    def settle(self) -> None:
        """Wait until each task has ended, or has run past its patience."""
        num_overruns = 0
        with self._lock:
            while self._queue or self._running:
                if not self._emptied.wait(_POLL_SECONDS):
                    now, patient = time.monotonic(), num_overruns < _MAX_OVERRUNS
                    for task in list(self._running):
                        if now > task.started + task.patience * patient:
                            num_overruns += 1
                            self._set_aside(task)

    def close(self) -> None:
        """The threads end when they run out of tasks."""
        with self._lock:
            self._closed = True
            self._arrived.notify_all()

    def _staff(self) -> None:
        if self._num_threads < min(self._width, len(self._queue) + len(self._running)):
            threading.Thread(target=self._serve, name=self._name, daemon=True).start()
            self._num_threads += 1

    def _tell_if_empty(self) -> None:
        if not self._queue and not self._running:
            self._emptied.notify_all()

    def _serve(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        with self._lock:
            while not self._queue:
                if self._closed:
                    self._num_threads -= 1
                    return False
                self._arrived.wait()
            task = self._queue.popleft()
            task.started = time.monotonic()
            self._running.add(task)
        task.run()
        with self._lock:
            if task not in self._running:
                self._num_aside -= 1
                return False
            self._running.remove(task)
            self._tell_if_empty()
            return True
