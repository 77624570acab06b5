"""Bounds on what one constraint may cost. docs/limits.md explains each."""

import math
import os
import threading
import time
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
    """The time left to one compile. Long loops call `check`; any thread may `cancel`.

    Inside `with deadline:`, `tick` checks it too.
    """

    _TURN_SECONDS = 0.0005

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.cancelled = False
        self.restart()

    def __enter__(self) -> Self:
        self._outer = _deadline.get()
        _deadline.set(self._outer or self)
        return self

    def __exit__(self, *_: object) -> None:
        _deadline.set(self._outer)

    def extend(self, seconds: float) -> None:
        """Give back time that went into something other than this work."""
        self._end += seconds

    def restart(self) -> None:
        """Start the clock now, for work that has waited in a queue."""
        self._last_turn = time.monotonic()
        self._end = self._last_turn + self.seconds

    def cancel(self) -> None:
        self.cancelled = True

    def check(self) -> None:
        """Raise `ConstraintError` once the time is up or the compile is cancelled."""
        if self.cancelled:
            raise ConstraintError("the compile was cancelled")
        now = time.monotonic()
        if now > self._end:
            raise ConstraintError(
                f"the compile took longer than the limit of {self.seconds:g} s",
                hint="simplify the constraint, or raise STRUCTGEN_COMPILE_SECONDS",
            )
        if now - self._last_turn > self._TURN_SECONDS:
            if threading.current_thread() is not threading.main_thread():
                # Hand over the GIL: unasked, the step loop would wait 5 ms each time for it.
                time.sleep(0)
            self._last_turn = time.monotonic()


class StepDeadline(Deadline):
    """For one mask. A busy machine or a long garbage collection must fail no request, so it
    counts processor time, and only so much between two checks.
    """

    _SAMPLE_SECONDS = 0.01
    _used = 0.0
    _clock = math.inf

    def check(self) -> None:
        now = time.monotonic()
        if now - self._last_turn < self._SAMPLE_SECONDS:
            return
        clock = time.thread_time()
        self._used += min(max(clock - self._clock, 0), 10 * self._SAMPLE_SECONDS)
        self._last_turn, self._clock = now, clock
        if self._used > self.seconds:
            raise TimeoutError(
                f"one mask took longer than the limit of {self.seconds:g} s; "
                "simplify the constraint, or raise STRUCTGEN_MASK_SECONDS"
            )


_deadline: ContextVar[Deadline | None] = ContextVar("deadline", default=None)


def tick() -> None:
    """Check this thread's deadline, from code that many compiles and requests share."""
    if deadline := _deadline.get():
        deadline.check()
