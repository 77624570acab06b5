"""Bounds on what one constraint may cost. docs/limits.md explains each."""

import math
import os
import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, fields
from typing import Any, Self, TypeVar

from structgen.errors import ConstraintError

T = TypeVar("T")

TURN_SECONDS = 0.001  # of work between two readings of the processor's clock


@dataclass(frozen=True)
class Limits:
    constraint_bytes: int = 16 << 20
    nesting: int = 128
    compile_seconds: float = 20.0
    compile_memory_bytes: int = 4 << 30
    mask_seconds: float = 2.0
    grammar_cache_bytes: int = 128 << 20
    mask_cache_bytes: int = 256 << 20

    @classmethod
    def from_environment(cls) -> Self:
        """The defaults, each overridden by its variable: `STRUCTGEN_NESTING` and so on."""
        values: dict[str, Any] = {}
        for field in fields(cls):
            name = f"STRUCTGEN_{field.name.upper()}"
            if text := os.environ.get(name):
                try:
                    value = (float if field.type is float else int)(text)
                except ValueError:
                    value = 0
                if not value > 0:
                    raise ValueError(f"{name} must be a positive number, not {text!r}")
                values[field.name] = value
        return cls(**values)


class Deadline:
    """The work left to one compile. Long loops call `check`; any thread may `cancel`.

    It counts the processor time of the thread that checks it, so that neither a queue nor a busy
    machine fails anything. Inside `with deadline:`, `tick` checks it too, unless another is in
    force already.
    """

    cancelled = False
    used = 0.0
    _depth = 0
    _clock = math.inf
    _turn_ends = 0.0

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds

    def __enter__(self) -> Self:
        self._depth += 1
        if _deadline.get() is None:
            _deadline.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if not self._depth and _deadline.get() is self:
            _deadline.set(None)

    def cancel(self) -> None:
        self.cancelled = True

    def check(self) -> None:
        """Raise once the time is used up or the work is cancelled."""
        if time.monotonic() < self._turn_ends and not self.cancelled:
            return
        self.used += max(time.thread_time() - self._clock, 0)
        if self.used > self.seconds:
            raise self._expired()
        if not self.cancelled:
            self._end_turn()
        if self.cancelled:
            raise ConstraintError("the compile was cancelled")
        self._clock = time.thread_time()
        self._turn_ends = time.monotonic() + TURN_SECONDS

    def wait(self, wakers: list[Callable[[], None]]) -> bool:
        """Pause until the function that this adds to the list is called. False if it cannot."""
        return False

    def _end_turn(self) -> None:
        """Work that shares its thread with other work pauses here."""

    def _expired(self) -> Exception:
        return too_slow(self.seconds, compiling=True)


class StepDeadline(Deadline):
    """For one mask."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        # Most masks end within a turn, and the processor's clock is slow to read.
        self._turn_ends = time.monotonic() + TURN_SECONDS

    def _expired(self) -> Exception:
        return too_slow(self.seconds, compiling=False)


def too_slow(seconds: float, *, compiling: bool) -> Exception:
    if compiling:
        return ConstraintError(
            f"the compile took longer than the limit of {seconds:g} s",
            hint="simplify the constraint, or raise STRUCTGEN_COMPILE_SECONDS",
        )
    return TimeoutError(
        f"one mask took longer than the limit of {seconds:g} s; "
        "simplify the constraint, or raise STRUCTGEN_MASK_SECONDS"
    )


class Late(BaseException):
    """The answer is not there within the step's budget. The same call can be made again later.

    Any `tick` may raise it, so shared data must be consistent at each.
    """


class StepBudget(Deadline):
    """For work inside a host's step. Running out fails nothing, so the wall clock will do."""

    def __init__(self) -> None:
        self.ends = 0.0  # on the monotonic clock

    def check(self) -> None:
        if time.monotonic() > self.ends:
            raise Late

    def wait(self, wakers: list[Callable[[], None]]) -> bool:
        raise Late


_deadline: ContextVar[Deadline | None] = ContextVar("deadline", default=None)
_under_way: dict[Hashable, list[Callable[[], None]]] = {}


def tick() -> None:
    """Check the deadline in force. Other work may run on this thread before it returns."""
    if deadline := _deadline.get():
        deadline.check()


def once(table: Mapping[Any, T], key: Hashable, compute: Callable[[], T]) -> T:
    """The table's entry, which `compute` must put there. If other work is computing the same
    entry, this waits for it where the deadline in force can wait.
    """
    entry, deadline = (id(table), key), _deadline.get()
    while (wakers := _under_way.get(entry)) is not None:
        if not (deadline and deadline.wait(wakers)):
            return compute()
    wakers = _under_way[entry] = []
    try:
        return table.get(key) or compute()
    finally:
        _under_way.pop(entry, None)
        for wake in wakers:
            wake()


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Inside this, `tick` does nothing. The time still counts at the next one."""
    token = _deadline.set(None)
    try:
        yield
    finally:
        _deadline.reset(token)


@contextmanager
def off_the_clock() -> Iterator[None]:
    """For long work that is no one request's own, such as importing a backend."""
    deadline, began = _deadline.get(), time.thread_time()
    try:
        with uninterrupted():
            yield
    finally:
        if deadline:
            deadline._clock += time.thread_time() - began


def in_force() -> Deadline | None:
    """The deadline that `tick` checks."""
    return _deadline.get()
