"""Helper processes, where a backend's code can be stopped and a crash hurts nobody else.

A helper serves one backend and one call at a time, so a crash or a kill ends only that call.
Whatever else it held is rebuilt in another. Calls queue behind quick ones, and get a further
helper when all are in slow ones.
"""

import atexit
import copy
import os
import select
import signal
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from structgen.backend.sandbox_main import Server, Source
from structgen.errors import ConstraintError
from structgen.limits import Deadline, Limits
from structgen.subprocesses import Child, how_it_ended, line_pair
from structgen.vocabulary import Vocabulary

T = TypeVar("T")

_POLL_SECONDS = 0.02
_SLOW_SECONDS = 0.2  # of a call's own work
_START_SECONDS = 120.0
_MAX_HELPERS, _MAX_IDLE = 8, 3  # for each backend
_MAX_VOCABULARIES = 3
_SHARED_SWITCHES = 20
_SLOW_NICENESS = 10
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


class Place(NamedTuple):
    backend: str
    vocabulary: Vocabulary


class _Evicted(Exception):
    """A slow call has to make room for one that may be quick, and begins again later."""


class Helper:
    """It belongs to the thread that `run` gave it to."""

    def __init__(self, backend: str) -> None:
        self.backend = backend
        self.keys: set[int] = set()  # of the grammars and matchers that it holds
        self.forgotten: deque[int] = deque()
        self.digests: list[bytes] = []
        self.last_matcher, self.switches = -1, 0  # how often it went back to an earlier one
        self.busy = self.preparing = self.evicted = False
        self.fit = True
        self.worked = 0.0  # for its present owner
        self._line, theirs = line_pair()
        try:
            self.process = Child(
                "structgen.backend.sandbox_main:main", theirs, env=_ONE_THREAD, quiet=True
            )
        except OSError as error:
            raise ConstraintError(f"cannot start a process for the backend: {error}") from error
        self._readable = select.poll()
        self._readable.register(self._line, select.POLLIN)

    def compile(
        self, place: Place, source: Source, limits: Limits, deadline: Deadline, key: int | None
    ) -> tuple[bytes | None, int]:
        memory_bytes = limits.compile_memory_bytes
        try:
            reply: tuple[bytes | None, int] | ConstraintError = self.call(
                deadline, Server.compile, place.vocabulary.digest, source, memory_bytes, key
            )
        except ChildProcessError as error:
            # Rust aborts when it cannot allocate, and the kernel kills.
            starved = -(self.process.status() or 0) in (signal.SIGABRT, signal.SIGKILL)
            hint = (
                f"it may have passed the memory limit of {memory_bytes >> 20} MiB "
                "(STRUCTGEN_COMPILE_MEMORY_BYTES)"
            )
            raise ConstraintError(
                f"{error} while compiling", hint=hint if starved else ""
            ) from None
        if isinstance(reply, ConstraintError):
            raise reply
        if key is not None:
            self.keys.add(key)
        return reply

    def call(self, deadline: Deadline, method: Callable[..., object], *arguments: object) -> Any:
        """A method of `Server`. Raises `ChildProcessError` on a crash."""
        self.fit = False
        forgotten = [self.forgotten.popleft() for _ in range(len(self.forgotten))]
        self.keys.difference_update(forgotten)
        with suppress(ConnectionError):
            self._line.send((forgotten, method, arguments))
        meter = _Meter(self.process.pid)
        while not self._readable.poll(1000 * _POLL_SECONDS):
            seconds = meter.read()
            self.worked += seconds
            deadline.charge(seconds)
            if self.evicted:
                raise _Evicted
            if self.is_slow():
                with suppress(OSError):
                    niceness = os.getpriority(os.PRIO_PROCESS, 0) + _SLOW_NICENESS
                    os.setpriority(os.PRIO_PROCESS, self.process.pid, niceness)
        try:
            reply, self.fit = self._line.recv()
        except (EOFError, OSError):
            ended = how_it_ended(self.process.status(1) or 0)
            raise ChildProcessError(f"backend {self.backend!r} crashed: it {ended}") from None
        return reply

    def is_ready_for(self, place: Place) -> bool:
        return self.backend == place.backend and place.vocabulary.digest in self.digests

    def is_slow(self) -> bool:
        return self.busy and not self.preparing and self.worked > _SLOW_SECONDS

    def stop(self) -> None:
        self.process.stop()
        self._line.close()


class _Meter:
    """A process's own time: while it computes or sleeps, and not while it waits for a core."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._wall = time.monotonic()
        self._used: float | None = None

    def read(self) -> float:
        """Since the last reading."""
        before, self._wall = self._wall, time.monotonic()
        try:
            fields = Path(f"/proc/{self._pid}/stat").read_bytes().rpartition(b")")[2].split()
        except OSError:
            return self._wall - before
        used = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
        computed = 0.0 if self._used is None else used - self._used
        self._used = used
        return computed if fields[0] == b"R" else max(computed, _POLL_SECONDS)


@dataclass(eq=False)
class _Waiter:
    place: Place
    known_slow: bool
    favourite: Helper | None
    outcome: Helper | ConstraintError | None = None
    served: threading.Event = field(default_factory=threading.Event)

    def serve(self, outcome: Helper | ConstraintError) -> None:
        _waiters.remove(self)
        if isinstance(outcome, Helper):
            outcome.busy, outcome.worked = True, 0.0
        self.outcome = outcome
        self.served.set()


_helpers: list[Helper] = []
_waiters: list[_Waiter] = []
_lock = threading.Lock()


def run(
    place: Place, deadline: Deadline, work: Callable[[Helper], T], favourite: Helper | None = None
) -> T:
    """Do the work on a helper. Waiting for one and starting it are not charged to the deadline."""
    deadline.step_aside()
    known_slow, used = False, deadline.used
    while True:
        helper = _acquire(_Waiter(place, known_slow, favourite), deadline)
        try:
            return work(helper)
        except _Evicted:
            known_slow, deadline.used = True, used
        finally:
            _release(helper, place)


def forget(key: int) -> None:
    """A grammar or matcher is gone. The collector may call this anywhere, so it takes no lock."""
    for helper in list(_helpers):
        if key in helper.keys:
            helper.forgotten.append(key)


def stop_idle() -> None:
    """End the helpers that nobody uses. A later call starts another."""
    with _lock:
        wanted = {waiter.place.backend for waiter in _waiters}
        idle = [h for h in _helpers if not h.busy or (h.preparing and h.backend not in wanted)]
        _helpers[:] = [helper for helper in _helpers if helper not in idle]
    for helper in idle:
        helper.process.kill()
        if not helper.busy:
            helper.stop()


def _acquire(waiter: _Waiter, deadline: Deadline) -> Helper:
    try:
        with _lock:
            _waiters.append(waiter)
            _dispatch(waiter.place)
        while not waiter.served.wait(5 * _POLL_SECONDS):
            deadline.charge(0)
            with _lock:
                _dispatch(waiter.place)
    except BaseException:
        with _lock:
            if waiter in _waiters:
                _waiters.remove(waiter)
        if isinstance(waiter.outcome, Helper):
            _release(waiter.outcome, waiter.place)
        raise
    if isinstance(waiter.outcome, Helper):
        return waiter.outcome
    assert waiter.outcome
    raise copy.copy(waiter.outcome)


def _release(helper: Helper, place: Place) -> None:
    with _lock:
        helper.busy = False
        idle = [h for h in _helpers if h.backend == helper.backend and not h.busy]
        spare = len(idle) > _MAX_IDLE and not any(w.place == place for w in _waiters)
        keep = helper in _helpers and helper.fit and not helper.evicted and not spare
        if not keep and helper in _helpers:
            _helpers.remove(helper)
        _dispatch(place)
    if not keep:
        helper.stop()


def _dispatch(place: Place) -> None:
    """Give idle helpers to those who wait, and get another ready if that is needed."""
    for helper in [h for h in _helpers if not h.busy and h.process.status() is not None]:
        _helpers.remove(helper)
        helper.stop()
    helpers = [helper for helper in _helpers if helper.backend == place.backend]
    ready = [helper for helper in helpers if helper.is_ready_for(place)]
    # Calls that are known to be slow come last, and leave one helper to the others.
    room = _MAX_HELPERS - 1 - sum(helper.busy for helper in helpers)
    waiters = [w for w in _waiters if w.place == place and not w.known_slow]
    if not waiters and room > 0:
        waiters = [w for w in _waiters if w.place == place][:room]
    idle = [helper for helper in ready if not helper.busy]
    while waiters and idle:
        waiter = waiters.pop(0)
        helper = waiter.favourite if waiter.favourite in idle else idle[0]
        idle.remove(helper)
        waiter.serve(helper)
    if any(helper.preparing or helper.evicted for helper in helpers):
        return
    # A start takes up to seconds, so a helper that several matchers share gets a stand-in early.
    shared = len(helpers) == len(ready) == 1 and ready[0].switches > _SHARED_SWITCHES
    if not shared and not (waiters and all(helper.is_slow() for helper in ready)):
        return
    cold = next((helper for helper in helpers if not helper.busy and helper not in ready), None)
    if cold is None and len(helpers) >= _MAX_HELPERS:
        if slow := [helper for helper in helpers if helper.is_slow()]:
            min(slow, key=lambda helper: helper.worked).evicted = True
        return
    try:
        if cold is None:
            _helpers.append(cold := Helper(place.backend))
    except ConstraintError as error:
        for waiter in waiters:
            waiter.serve(error)
        return
    cold.busy = cold.preparing = True
    threading.Thread(target=_prepare, args=(cold, place), daemon=True).start()


def _prepare(helper: Helper, place: Place) -> None:
    helper.digests = kept = helper.digests[1 - _MAX_VOCABULARIES :]
    failure: ConstraintError | None
    try:
        failure = helper.call(Deadline(_START_SECONDS), Server.prepare, *place, kept)
    except Exception as error:
        failure = ConstraintError(f"backend {place.backend!r} did not start: {error}")
    with _lock:
        helper.preparing = False
        waiters = [waiter for waiter in _waiters if waiter.place == place]
        if helper not in _helpers:
            helper.fit = False
        elif failure is None:
            helper.digests.append(place.vocabulary.digest)
            # All the others are in slow calls, and so may be all that queued behind them.
            if newest := next((w for w in reversed(waiters) if not w.known_slow), None):
                newest.serve(helper)
                return
        else:
            helper.fit = False
            for other in _helpers:
                other.switches = 0
            if not any(other.is_ready_for(place) for other in _helpers):
                for waiter in waiters:
                    waiter.serve(failure)
    _release(helper, place)


def _disown() -> None:
    global _lock
    _lock = threading.Lock()
    for helper in _helpers:
        helper.process.status()  # Finds that it is no child of this fork, and lets go of it.
    _helpers.clear()
    _waiters.clear()


os.register_at_fork(after_in_child=_disown)
atexit.register(stop_idle)
