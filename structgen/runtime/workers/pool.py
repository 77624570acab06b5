"""A host's workers: which gets what work, and what happens when one hangs or dies.

Nothing here waits for a worker, but `poll` for as long as it is told to. A worker holds nothing
that its host cannot send again, so any of them may be killed at any time.
"""

import itertools
import logging
import os
import select
import signal
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from structgen.errors import ConstraintError
from structgen.limits import Limits, too_slow
from structgen.runtime.workers import messages
from structgen.runtime.workers.messages import Line, Open, WrongGroup, read_masks
from structgen.runtime.workers.template import Setup, Template
from structgen.subprocesses import how_it_ended
from structgen.vocabulary.mask import Mask

logger = logging.getLogger("structgen")

_WATCH_SECONDS = 0.02  # between two looks at a silent worker
# A worker that spends so long in one native call is left to it, and its other work moves.
_STALL_SECONDS = 0.2
_START_SECONDS = 120
_MAX_STALLED = 4  # in a group; further work that stalls queues behind theirs
# Work goes where its like went before, unless that worker has so many more seats than another.
_MOST_IMBALANCE = 8

_numbers = itertools.count(1)


class Seat(ABC):
    """The host's end of something that lives in a worker, and is built again if that is lost.

    `pending` has a note for each unanswered question. Seats with one `affinity` can share caches.
    """

    worker: "Process | None" = None
    number = 0
    group = ""
    stalls = False  # It goes to a worker that has stalled before.
    suspicion = 0.0  # At 1, it is held to be the cause of its workers' deaths.

    def __init__(self, affinity: int) -> None:
        self.affinity = affinity
        self.pending: deque[Any] = deque()

    @abstractmethod
    def opening(self, question: Any) -> Open:
        """What builds it in a worker that knows nothing of it."""

    @abstractmethod
    def receive(self, note: Any, answer: Any, masks: Mapping[int, Mask]) -> None: ...

    @abstractmethod
    def fail(self, error: Exception) -> None: ...


class Process:
    """One worker, as its host sees it."""

    def __init__(self, group: str, place: int, setup: Setup) -> None:
        self.group = group
        self.place = place
        self.template = Template.of(group)
        connected, self.page = self.template.fork(setup)
        self.line = Line(connected)
        self.seats: dict[int, Seat] = {}
        self.questions: list[tuple[int, Any]] = []
        self.released: list[tuple[int, None]] = []  # These wait for a question to go with.
        self.masks: dict[int, Mask] = {}
        self.stalled = False
        self.looked_at = self.started = time.monotonic()
        self._turns = self._processor_seconds = self._in_this_turn = 0.0

    @property
    def pid(self) -> int:
        """0 until it has started, and -1 once it has ended."""
        return int(self.page[messages.PID])

    def seconds_in_turn(self, now: float) -> float:
        """How long it has computed or slept without progress. Waiting for a core does not count."""
        elapsed, self.looked_at = min(now - self.looked_at, _STALL_SECONDS / 2), now
        turns, self._turns = self._turns, self.page[messages.TURNS]
        with suppress(OSError):
            fields = Path(f"/proc/{self.pid}/stat").read_bytes().rpartition(b")")[2].split()
            before = self._processor_seconds
            self._processor_seconds = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
            computed = self._processor_seconds - before
            elapsed = computed if fields[0] == b"R" else max(computed, elapsed)
        progressed = turns != self._turns or turns <= 0
        self._in_this_turn = 0 if progressed else self._in_this_turn + elapsed
        return self._in_this_turn

    def stop(self) -> None:
        if self.pid > 0 and self.line.socket.fileno() >= 0:  # A fork of the host has no line.
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
        self.line.socket.close()


class Pool:
    """For one thread at a time. Each group has up to `size` workers, started as they are needed.

    A group shares the risk of one backend's native code. `prepare(group)` must be picklable.
    """

    def __init__(self, prepare: Callable[[str], object], limits: Limits, size: int = 1) -> None:
        self.workers: list[Process] = []
        self.changes = 0  # grows whenever a seat may have stopped waiting
        self._prepare = prepare
        self._setup: Setup | None = None
        self._limits = limits
        self._size = size
        self._templates: dict[str, Template] = {}  # keeps them alive between workers

    def start(self, group: str = "", place: int = 0) -> Process:
        self._setup = self._setup or Setup(self._prepare)
        self.workers.append(worker := Process(group, place, self._setup))
        if self._templates.get(group) is not worker.template:
            self._templates[group] = worker.template
            logger.info("Workers will be forks of process %d.", worker.template.process.pid)
        return worker

    def ask(self, seat: Seat, question: Any, note: Any) -> None:
        """It is sent at the next `flush`. If the seat loses its worker, it must ask again."""
        if (worker := seat.worker) is None:
            try:
                worker = seat.worker = self._choose(seat)
            except OSError as error:
                seat.fail(ConstraintError(f"cannot start a worker process: {error}"))
                return
            seat.number, question = next(_numbers), seat.opening(question)
            worker.seats[seat.number] = seat
        worker.questions.append((seat.number, question))
        seat.pending.append(note)

    def release(self, seat: Seat) -> None:
        """Free what its worker holds for it, and stop the work that is being done for it."""
        if (worker := seat.worker) is None:
            return
        working = bool(seat.pending)
        self._unseat(seat)
        has_turn = working and worker.page[messages.NUMBER] == seat.number
        if (worker.stalled and has_turn) or (not worker.seats and (worker.stalled or has_turn)):
            self._drop(worker)
        elif working:
            self._send(worker, urgent=True)

    def flush(self) -> None:
        """Send the questions."""
        for worker in self.workers:
            self._send(worker)

    def poll(self, timeout: float = 0) -> None:
        """Send the questions, and take the answers that are there or the first that come."""
        self.flush()
        poller, active = select.poll(), {}
        for worker in [each for each in self.workers if each.seats or each.page[messages.NUMBER]]:
            if (descriptor := worker.line.socket.fileno()) < 0:
                self._drop(worker)  # This is a fork of the host, which starts its own.
                continue
            poller.register(descriptor, select.POLLIN | select.POLLOUT * bool(worker.line.unsent))
            active[descriptor] = worker
        if not (active or timeout):
            return
        for descriptor, _ in poller.poll(1000 * min(timeout, _WATCH_SECONDS)):
            self._receive(active[descriptor])
        now = time.monotonic()
        for worker in active.values():
            if now > worker.looked_at + _WATCH_SECONDS and worker in self.workers:
                self._watch(worker, now)

    def note_busy(self, seconds: float) -> None:
        """Have slow work leave most of the processor to the host for so long."""
        until = time.monotonic() + seconds
        for worker in self.workers:
            worker.page[messages.HOST_BUSY_UNTIL] = until

    def close(self) -> None:
        for worker in list(self.workers):
            self._drop(worker)
        self._templates.clear()

    def _choose(self, seat: Seat) -> Process:
        group = [worker for worker in self.workers if worker.group == seat.group]
        stalls, seat.stalls = seat.stalls, False
        if stalls and (stalled := [worker for worker in group if worker.stalled]):
            return min(stalled, key=_load)
        places = {worker.place: worker for worker in group if not worker.stalled}
        loads = [_load(places[i]) if i in places else 0 for i in range(self._size)]
        place = seat.affinity % self._size
        if loads[place] >= min(loads) + _MOST_IMBALANCE:
            place = loads.index(min(loads))
        return places.get(place) or self.start(seat.group, place)

    def _send(self, worker: Process, urgent: bool = False) -> None:
        if worker.questions or (worker.released and (urgent or worker.stalled or not worker.seats)):
            worker.line.send([*worker.questions, *worker.released])
            worker.questions, worker.released = [], []
        elif worker.line.unsent:
            worker.line.flush()

    def _receive(self, worker: Process) -> None:
        try:
            replies: list[messages.Reply] = worker.line.receive()
        except EOFError:
            self._bury(worker)
            return
        worker.looked_at = time.monotonic()
        self.changes += 1
        for new_masks, answers, forget in replies:
            read_masks(new_masks, worker.masks)
            for number, answer in answers:
                if (seat := worker.seats.get(number)) is None:
                    continue
                if not isinstance(answer, BaseException):
                    seat.suspicion = 0
                    seat.receive(seat.pending.popleft(), answer, worker.masks)
                    continue
                self._unseat(seat)
                if isinstance(answer, Exception):
                    seat.fail(answer)
                elif isinstance(answer, WrongGroup):
                    seat.group = str(answer)
            if forget:
                worker.masks.clear()
        if worker.stalled and not worker.seats:
            self._drop(worker)

    def _watch(self, worker: Process, now: float) -> None:
        """Python code pauses at `tick` and keeps its own limits. This is for native code."""
        if not worker.pid:
            worker.looked_at = now
            if now > worker.started + _START_SECONDS:
                worker.template.process.kill()
            return
        number, limit = int(worker.page[messages.NUMBER]), worker.page[messages.LIMIT]
        if not number and not any(seat.pending for seat in worker.seats.values()):
            worker.looked_at = now
            return
        seconds, culprit = worker.seconds_in_turn(now), worker.seats.get(number)
        if culprit and seconds > abs(limit):
            self._drop(worker)
            culprit.fail(too_slow(abs(limit), compiling=limit < 0))
        elif seconds > _STALL_SECONDS and not (culprit and worker.stalled):
            self._leave_to(culprit, worker)

    def _leave_to(self, culprit: Seat | None, worker: Process) -> None:
        count = sum(each.stalled and each.group == worker.group for each in self.workers)
        if culprit is None or count >= _MAX_STALLED:
            self._drop(worker)
            if culprit:
                culprit.stalls = True
            return
        worker.stalled = True
        for seat in [each for each in worker.seats.values() if each is not culprit]:
            self._unseat(seat)
        with suppress(OSError):  # All of them together weigh a fifth as much as the host.
            niceness = os.getpriority(os.PRIO_PROCESS, 0) + 10 + 3 * count
            os.setpriority(os.PRIO_PROCESS, worker.pid, niceness)

    def _bury(self, worker: Process) -> None:
        """What had the turn gets another try, since the worker may have been killed by anyone."""
        number, status = int(worker.page[messages.NUMBER]), int(worker.page[messages.EXIT_STATUS])
        waiting = [seat for seat in worker.seats.values() if seat.pending]
        worker.template.is_lost |= not worker.pid
        self._drop(worker)
        name = f"backend {worker.group!r}" if worker.group else "a worker process"
        cause = f"{name} crashed: it {how_it_ended(status)}" if status else f"{name} was lost"
        if status:
            logger.warning("%s. Its work moves to another worker.", cause.capitalize())
        for seat in waiting:
            seat.suspicion += 0.5 if seat.number == number else 0 if number else 0.25
            if seat.suspicion >= 1:
                compiling = not number or worker.page[messages.LIMIT] < 0
                seat.fail(self._crash(cause, status) if compiling else RuntimeError(cause))

    def _crash(self, cause: str, status: int) -> ConstraintError:
        hint = ""
        if -status in (signal.SIGABRT, signal.SIGKILL):  # Rust aborts when it cannot allocate.
            hint = (
                f"it may have passed the memory limit of {self._limits.compile_memory_bytes >> 20}"
                " MiB (STRUCTGEN_COMPILE_MEMORY_BYTES)"
            )
        return ConstraintError(f"{cause} while compiling", hint=hint)

    def _unseat(self, seat: Seat) -> None:
        worker = seat.worker
        assert worker
        self.changes += 1
        del worker.seats[seat.number]
        worker.released.append((seat.number, None))
        seat.worker = None
        seat.pending.clear()

    def _drop(self, worker: Process) -> None:
        self.workers.remove(worker)
        worker.stop()
        for seat in list(worker.seats.values()):
            self._unseat(seat)


def _load(worker: Process) -> int:
    return len(worker.seats)
