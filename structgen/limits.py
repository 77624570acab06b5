"""Bounds on what one constraint may cost. docs/limits.md explains each."""

import math
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, fields
from typing import Any, Self

from structgen.errors import ConstraintError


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

    It counts the processor time of the thread that checks it, and what `charge` adds, so that
    neither a queue nor a busy machine fails anything. Inside `with deadline:`, `tick` checks it
    too, unless another is in force already.
    """

    _TURN_SECONDS = 0.001
    _MOST_IN_A_TURN = math.inf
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

    def charge(self, seconds: float) -> None:
        """`check`, for a thread that waits while another process works for it."""
        self.used += seconds
        if self.cancelled:
            raise ConstraintError("the compile was cancelled")
        if self.used > self.seconds:
            raise self._expired()

    def cancel(self) -> None:
        self.cancelled = True

    def check(self) -> None:
        """Raise once the time is used up or the work is cancelled."""
        if time.monotonic() < self._turn_ends and not self.cancelled:
            return
        spent = self._count()
        self.charge(0)
        self._end_turn(spent)
        self._clock = time.thread_time()
        self._turn_ends = time.monotonic() + self._TURN_SECONDS

    def step_aside(self) -> None:
        """Say that a wait begins, which no other work should queue behind."""

    def _count(self) -> float:
        spent = min(max(time.thread_time() - self._clock, 0), self._MOST_IN_A_TURN)
        self.used += spent
        return spent

    def _end_turn(self, spent: float) -> None:
        if spent and threading.current_thread() is not threading.main_thread():
            time.sleep(0)  # Hand over the GIL: unasked, a loop would wait 5 ms each time for it.

    def _expired(self) -> Exception:
        return ConstraintError(
            f"the compile took longer than the limit of {self.seconds:g} s",
            hint="simplify the constraint, or raise STRUCTGEN_COMPILE_SECONDS",
        )


class StepDeadline(Deadline):
    """For one mask. Only so much counts between two checks, since the garbage collector may
    run for long on any thread.
    """

    _MOST_IN_A_TURN = 0.1

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        # Most masks end within a turn, and the processor's clock is slow to read.
        self._turn_ends = time.monotonic() + self._TURN_SECONDS

    def _end_turn(self, spent: float) -> None:
        pass

    def _expired(self) -> Exception:
        return TimeoutError(
            f"one mask took longer than the limit of {self.seconds:g} s; "
            "simplify the constraint, or raise STRUCTGEN_MASK_SECONDS"
        )


class Late(BaseException):
    """The work does not fit into the step loop, and begins again beside it.

    Any `tick` may raise it, so what is shared must be whole at each.
    """


class LoopBudget(Deadline):
    """For work inside the step loop. Running out fails nothing, so the wall clock will do."""

    def __init__(self) -> None:
        self.ends = 0.0  # on the monotonic clock

    def check(self) -> None:
        if time.monotonic() > self.ends:
            raise Late


_deadline: ContextVar[Deadline | None] = ContextVar("deadline", default=None)


def tick() -> None:
    """Check this thread's deadline, from code that many compiles and requests share."""
    if deadline := _deadline.get():
        deadline.check()


@contextmanager
def off_the_clock() -> Iterator[None]:
    """For long work that is no one request's own, such as importing a backend."""
    deadline, began = _deadline.get(), time.thread_time()
    if deadline:
        deadline.step_aside()
    token = _deadline.set(None)
    try:
        yield
    finally:
        _deadline.reset(token)
        if deadline:
            deadline._clock += time.thread_time() - began


def in_force() -> Deadline | None:
    """The deadline that `tick` checks."""
    return _deadline.get()
