"""Compiles in helper processes, where native code can be stopped and a crash hurts nobody."""

import atexit
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from structgen.errors import ConstraintError
from structgen.limits import Deadline, Limits
from structgen.vocabulary import Vocabulary

_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from structgen.backend.sandbox_main import main; main(*map(int, sys.argv[2:]))"
)
_POLL_SECONDS = 0.02
# A helper is slow to start, so a compile queues this long behind another before it gets its own.
_PATIENCE_SECONDS = 0.5
_START_SECONDS = 120.0
_MAX_IDLE = 4


class _Helper:
    """One process, started by exec: it shares no state with the host, and never runs `__main__`."""

    def __init__(self) -> None:
        self.backends: set[str] = set()
        self.busy_with: str | None = None
        self.compiling_since: float | None = None
        ours, theirs = socket.socketpair()
        watched, self._lifeline = os.pipe()
        self._channel = Connection(ours.detach())
        try:
            fds = (theirs.fileno(), watched)
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOT, json.dumps(_search_path()), *map(str, fds)],
                pass_fds=fds,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,  # Ctrl-C is for the host to handle.
            )
        except OSError as error:
            self.disconnect()
            raise ConstraintError(f"cannot start a process to compile in: {error}") from error
        finally:
            theirs.close()
            os.close(watched)

    def ask(self, check: Callable[[], None], *request: Any) -> Any:
        self._channel.send(request)
        while not self._channel.poll(_POLL_SECONDS):
            check()
        return self._channel.recv()

    def disconnect(self) -> None:
        if not self._channel.closed:
            self._channel.close()
            os.close(self._lifeline)

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        self.disconnect()


_helpers: list[_Helper] = []
_changed = threading.Condition()


def compile_apart(
    name: str, kind: str, text: str, vocabulary: Vocabulary, limits: Limits, deadline: Deadline
) -> bytes | None:
    """Compile in a helper and return what the backend dumps. Every failure is a `ConstraintError`.

    Waiting for a helper and starting it are not charged to the deadline.
    """
    began = time.monotonic()

    def check_start() -> None:
        if deadline.cancelled:
            deadline.check()
        if time.monotonic() - began > _START_SECONDS:
            raise ConstraintError(f"backend {name!r} did not start within {_START_SECONDS:g} s")

    helper = _acquire(name, check_start)
    reusable = False
    try:
        reply = helper.ask(check_start, "choose", _search_path(), name, vocabulary.digest, None)
        if reply is False:
            reply = helper.ask(
                check_start, "choose", _search_path(), name, vocabulary.digest, vocabulary
            )
        if reply is True:
            helper.backends.add(name)
            helper.compiling_since = time.monotonic()

            def check() -> None:
                deadline.charge(_POLL_SECONDS)
                deadline.check()

            reply, reusable = helper.ask(
                check, "compile", kind, text, limits.compile_memory_bytes, deadline.seconds
            )
    except (EOFError, OSError):
        raise _crash(name, helper, limits) from None
    finally:
        _release(helper, reusable)
    if isinstance(reply, ConstraintError):
        raise reply
    assert reply is None or isinstance(reply, bytes)
    return reply


def stop_idle() -> None:
    """End the helpers that have nothing to do. A later compile starts another."""
    with _changed:
        idle = [helper for helper in _helpers if helper.busy_with is None]
        _helpers[:] = [helper for helper in _helpers if helper not in idle]
    for helper in idle:
        helper.stop()


def _acquire(name: str, check: Callable[[], None]) -> _Helper:
    with _changed:
        while True:
            check()
            for helper in list(_helpers):
                if helper.busy_with is None and helper.process.poll() is not None:
                    _helpers.remove(helper)
                    helper.disconnect()
            idle = [helper for helper in _helpers if helper.busy_with is None]
            warm = [helper for helper in idle if name in helper.backends]
            now = time.monotonic()
            if warm or not any(
                helper.busy_with == name
                and now - (helper.compiling_since or now) < _PATIENCE_SECONDS
                for helper in _helpers
            ):
                break
            _changed.wait(_POLL_SECONDS)
        if not idle:
            idle.append(_Helper())
            _helpers.append(idle[0])
        helper = (warm or idle)[0]
        helper.busy_with, helper.compiling_since = name, None
        return helper


def _release(helper: _Helper, reusable: bool) -> None:
    with _changed:
        keep = reusable and sum(other.busy_with is None for other in _helpers) < _MAX_IDLE
        if keep:
            helper.busy_with = None
        else:
            _helpers.remove(helper)
        _changed.notify_all()
    if not keep:
        helper.stop()


def _crash(name: str, helper: _Helper, limits: Limits) -> ConstraintError:
    with contextlib.suppress(subprocess.TimeoutExpired):
        helper.process.wait(1)
    code = helper.process.returncode or 0
    cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
    # Rust aborts when it cannot allocate, and the kernel kills.
    starved = -code in (signal.SIGABRT, signal.SIGKILL)
    return ConstraintError(
        f"backend {name!r} crashed while compiling ({cause})",
        hint=f"it may have passed the memory limit of {limits.compile_memory_bytes >> 20} MiB "
        "(STRUCTGEN_COMPILE_MEMORY_BYTES)"
        if starved
        else "",
    )


def _search_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path]


def _disown() -> None:
    """A forked child must neither talk to its parent's helpers nor keep them alive."""
    global _changed
    _changed = threading.Condition()
    for helper in _helpers:
        helper.disconnect()
        helper.process.poll()  # Finds that it is no child of ours, and lets go of it.
    _helpers.clear()


os.register_at_fork(after_in_child=_disown)
atexit.register(stop_idle)
