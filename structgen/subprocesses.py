"""The one way to start, talk to and end a child process.

Each is a fresh interpreter. Unlike a fork, it is safe after CUDA has been initialised, and
unlike multiprocessing's spawn, it does not run the caller's script again.
"""

import fcntl
import json
import os
import pkgutil
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from weakref import WeakSet

_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from structgen.subprocesses import _boot; _boot(*sys.argv[2:])"
)

_lines: WeakSet[Connection | socket.socket] = WeakSet()


def line_pair() -> tuple[Connection, Connection]:
    """The ends of a socket pair, which has no address that another process could connect to."""
    one, other = socket.socketpair()
    for end in (one, other):
        end.setblocking(True)  # whatever `socket.setdefaulttimeout` says
    return _line(one.detach()), _line(other.detach())


def close_in_forks(line: Connection | socket.socket) -> None:
    """A process of ours that held a line open would hide our death from its other end."""
    os.set_inheritable(line.fileno(), False)
    _lines.add(line)


def _line(descriptor: int) -> Connection:
    close_in_forks(line := Connection(descriptor))
    return line


class Child:
    """Runs `main`, given as "module:function", on the `lines`, which are the child's from here.

    It leads a process group, so Ctrl-C at the terminal does not reach it. The group is killed
    when this process ends, however that happens, or when this object is dropped.
    """

    def __init__(
        self, main: str, *lines: Connection, env: Mapping[str, str] = {}, quiet: bool = False
    ) -> None:
        watched, held = os.pipe()
        self._lifeline = _line(held)
        descriptors = [watched, *(line.fileno() for line in lines)]
        path = json.dumps(search_path())
        output = subprocess.DEVNULL if quiet else None
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", _BOOT, path, main, *map(str, descriptors)],
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env={**os.environ, **env},
                process_group=0,
            )
        finally:
            os.close(watched)
            for line in lines:
                line.close()
        self.pid = self._process.pid

    def status(self, timeout: float | None = 0) -> int | None:
        """The exit status, minus the signal's number, or None if it still runs after the wait."""
        if timeout != 0:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(timeout)
        return self._process.poll()

    def kill(self) -> None:
        """Along with whatever it has started. Any thread may call this, and it does not wait."""
        if not self._lifeline.closed:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)

    def stop(self) -> None:
        """Kill it, and leave nothing behind."""
        self.kill()
        self._process.wait()
        self._lifeline.close()


def how_it_ended(status: int) -> str:
    if status < 0:
        return f"was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"


def search_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path]


def _boot(main: str, lifeline: str, *descriptors: str) -> None:
    _die_with_parent(int(lifeline))
    status = 0
    try:
        lines = [_line(int(descriptor)) for descriptor in descriptors]
        with suppress(EOFError, ConnectionError):  # The other end has gone.
            pkgutil.resolve_name(main)(*lines)
    except BaseException:
        traceback.print_exc()
        status = 1
    sys.stdout.flush()
    sys.stderr.flush()
    # Neither torch's slow teardown nor a thread that is still compiling is worth waiting for.
    os._exit(status)


def _die_with_parent(lifeline: int) -> None:
    """The parent never writes to this pipe, so it stirs only when the parent is gone."""
    os.set_inheritable(lifeline, False)
    if sys.platform == "linux":
        # The kernel does the killing, so it works while native code holds the GIL.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


def _disown() -> None:
    """A fork must neither talk to its parent's children nor keep them alive."""
    for line in list(_lines):
        line.close()


os.register_at_fork(after_in_child=_disown)
