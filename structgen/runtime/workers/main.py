"""The inside of a worker. A slow question pauses, and so holds up no other."""

import gc
import resource
import select
import signal
import socket
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from structgen.errors import ConstraintError, printable
from structgen.limits import TURN_SECONDS, Limits
from structgen.runtime.workers.messages import (
    HOST_BUSY_UNTIL,
    LIMIT,
    NUMBER,
    TURNS,
    Line,
    Open,
    Outbox,
    WrongGroup,
)
from structgen.runtime.workers.tasks import QUICK_SECONDS, REST, Task, Tasks

# An allocator keeps what it once had, so a worker that outgrows its caches by this much ends.
_MAX_GROWTH_BYTES = 512 << 20


class _Resident:
    """What a worker holds for one number."""

    def __init__(self) -> None:
        self.answer: Callable[[Any], Any]
        self.questions: deque[Any] = deque()
        self.task: Task | None = None


class Worker:
    """`context` is what the template prepared. It has the `limits`, and `cache_bytes`."""

    def __init__(self, line: socket.socket, page: "memoryview[float]", context: Any) -> None:
        self.context = context
        self.outbox = Outbox()
        self._limits: Limits = context.limits
        self._line = Line(line)
        self._page = page
        self._residents: dict[int, _Resident] = {}
        self._tasks = Tasks()
        self._ready: deque[int] = deque()  # the numbers that have questions, and no task yet
        self._is_serving = False  # A task that has not begun will take those.
        self._rested_at = 0.0
        self._most_resident = _memory()[1] + context.cache_bytes + _MAX_GROWTH_BYTES
        self._has_compiled = False

    def run(self) -> None:
        """Until the host has gone, or this process should be replaced by a smaller one."""
        # Nothing else lives in this process, so its collector can look less often.
        gc.set_threshold(5000, 4, 25)
        gc.callbacks.append(self._note_collection)
        line, poller = self._line, select.poll()
        while True:
            rest = self._work()
            if self.outbox.answers:
                line.send(self.outbox.take())
            if self._has_compiled and not self._tasks and not line.unsent:
                self._has_compiled = False
                if _memory()[1] > self._most_resident:
                    return
            poller.register(line.socket, select.POLLIN | select.POLLOUT * bool(line.unsent))
            if poller.poll(1000 * rest if self._tasks or self._ready else None):
                if line.unsent:
                    line.flush()
                for questions in line.receive():
                    self._take(questions)

    def _work(self) -> float:
        """Give tasks their turns until it is time to look at the line. Returns how long to rest."""
        page, tasks, began = self._page, self._tasks, time.monotonic()
        page[TURNS] += 1
        # A host that has fallen idle would not notice a hang, so the kernel is the last resort.
        longest = max(self._limits.compile_seconds, self._limits.mask_seconds)
        signal.setitimer(signal.ITIMER_PROF, min(2 * longest + 1, 1e6))
        while (tasks or self._ready) and (now := time.monotonic()) < began + TURN_SECONDS:
            if self._ready and not self._is_serving:
                self._is_serving = True
                tasks.add(Task(self._serve_ready, self._limits.mask_seconds, compiling=False))
            task = tasks.next()
            rests = task.used > QUICK_SECONDS and now < page[HOST_BUSY_UNTIL]
            if rests and now < self._rested_at:
                return min(self._rested_at - now, QUICK_SECONDS)
            if task.compiling and self.outbox.answers:
                break  # A step may be waiting for those.
            page[NUMBER], page[LIMIT] = task.owner, task.seconds * (-1 if task.compiling else 1)
            tasks.run_turn()
            page[NUMBER] = 0
            if rests:
                # One compile of a few tens of milliseconds should not take twenty times as long.
                factor = min(tasks.backlog() / (2 * QUICK_SECONDS), REST)
                self._rested_at = (ended := time.monotonic()) + factor * (ended - now)
        return 0.0

    def _note_collection(self, phase: str, _: object) -> None:
        """A long collection is no hang. The host takes a negative count for progress."""
        self._page[TURNS] = abs(self._page[TURNS]) * (-1 if phase == "start" else 1)

    def _take(self, questions: list[tuple[int, Any]]) -> None:
        for number, question in questions:
            if type(question) is Open:
                self._residents[number] = _Resident()
            if (resident := self._residents.get(number)) is None:
                continue
            if question is None:
                del self._residents[number]
                if resident.task:
                    resident.task.cancel()
                continue
            resident.questions.append(question)
            if type(question) is Open:
                serve = partial(self._serve, resident)
                resident.task = Task(serve, question.seconds, compiling=True, owner=number)
                self._tasks.add(resident.task)
            elif resident.task is None and len(resident.questions) == 1:
                self._ready.append(number)

    def _serve_ready(self, task: Task) -> None:
        """A task costs as much as a usual question, so one takes many, until one makes it pause."""
        self._is_serving, ends = False, time.monotonic() + TURN_SECONDS
        while self._ready and not task.has_paused and (now := time.monotonic()) < ends:
            if resident := self._residents.get(number := self._ready.popleft()):
                resident.task, self._page[NUMBER] = task, number
                task.pass_to(number, now)
                self._serve(resident, task)

    def _serve(self, resident: _Resident, task: Task) -> None:
        try:
            while resident.questions:
                question = resident.questions.popleft()
                if type(question) is Open:
                    self._cap_memory()
                    resident.answer, question = question.make(self, task), question.question
                    self._page[LIMIT] = self._limits.mask_seconds
                task.restart(self._limits.mask_seconds, compiling=False)
                answer = resident.answer(question)
                self.outbox.answers.append((task.owner, answer))
        except BaseException as error:  # A Rust panic is no Exception.
            if self._residents.pop(task.owner, None):
                self.outbox.answers.append((task.owner, _sendable(error)))
        resident.task = None

    def _cap_memory(self) -> None:
        self._has_compiled = True
        if mapped := _memory()[0]:
            most = mapped + self._limits.compile_memory_bytes + self.context.cache_bytes
            with suppress(ValueError):  # The hard limit is lower.
                hard = resource.getrlimit(resource.RLIMIT_AS)[1]
                resource.setrlimit(resource.RLIMIT_AS, (most, hard))


def _sendable(error: BaseException) -> BaseException:
    """An exception that any process can unpickle."""
    if isinstance(error, ConstraintError):
        return ConstraintError(error.reason, pointer=error.pointer, hint=error.hint)
    if type(error) in (WrongGroup, TimeoutError, RuntimeError):
        return type(error)(str(error))
    return RuntimeError(printable(f"{type(error).__name__}: {error}"))


def _memory() -> tuple[int, int]:
    """Mapped and resident bytes; zeros on a system that does not tell."""
    try:
        mapped, resident, *_ = map(int, Path("/proc/self/statm").read_bytes().split())
    except OSError:
        return 0, 0
    return mapped * resource.getpagesize(), resident * resource.getpagesize()
