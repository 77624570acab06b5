"""The inside of a helper process: it builds backends and compiles, one request at a time."""

import contextlib
import fcntl
import importlib
import math
import os
import resource
import signal
import sys
import threading
from collections.abc import Iterator
from multiprocessing.connection import Connection

from structgen.backend import registry
from structgen.backend.protocol import Backend, refusal
from structgen.errors import ConstraintError
from structgen.vocabulary import Vocabulary

_MAX_VOCABULARIES = 3
# An allocator keeps what it once had, so a helper that has grown this much is replaced.
_MAX_GROWTH_BYTES = 256 << 20


class _Server:
    def __init__(self) -> None:
        self._known: dict[bytes, tuple[Vocabulary, dict[str, Backend]]] = {}
        self._growth = 0

    def choose(
        self, path: list[str], name: str, digest: bytes, vocabulary: Vocabulary | None
    ) -> bool | ConstraintError:
        """Set the backend for the next compile. False asks for the vocabulary to be sent."""
        if path != sys.path:
            sys.path[:] = path
            importlib.invalidate_caches()
        if digest in self._known:
            vocabulary, backends = self._known[digest] = self._known.pop(digest)
        elif vocabulary is None:
            return False
        else:
            _, backends = self._known[digest] = vocabulary, {}
            if len(self._known) > _MAX_VOCABULARIES:
                del self._known[next(iter(self._known))]
        try:
            if name not in backends:
                backends[name] = registry.load(name)(vocabulary)
        except BaseException as error:
            return refusal(name, error)
        self._name, self._backend = name, backends[name]
        return True

    def compile(
        self, kind: str, text: str, memory_bytes: int, seconds: float
    ) -> tuple[bytes | ConstraintError | None, bool]:
        """The result, and whether this process is fit for another compile."""
        mapped, resident = _memory()
        result: bytes | ConstraintError | None
        try:
            with _capped(mapped and mapped + memory_bytes, seconds):
                result = self._backend.dump(self._backend.compile(kind, text))
        except BaseException as error:
            if isinstance(error, MemoryError) or "bad_alloc" in str(error):
                return ConstraintError(
                    f"compiling took more memory than the limit of {memory_bytes >> 20} MiB",
                    hint="simplify the constraint, or raise STRUCTGEN_COMPILE_MEMORY_BYTES",
                ), False
            result = refusal(self._name, error)
        self._growth += _memory()[1] - resident
        return result, self._growth < _MAX_GROWTH_BYTES


def _memory() -> tuple[int, int]:
    """Mapped and resident bytes; zeros on a system that does not tell."""
    try:
        with open("/proc/self/statm") as file:
            mapped, resident, *_ = map(int, file.read().split())
    except OSError:
        return 0, 0
    return mapped * resource.getpagesize(), resident * resource.getpagesize()


@contextlib.contextmanager
def _capped(address_space: int, seconds: float) -> Iterator[None]:
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    if address_space and (soft == resource.RLIM_INFINITY or address_space < soft):
        resource.setrlimit(resource.RLIMIT_AS, (address_space, hard))
    # The host stops a late compile. This is for a host that is itself stuck.
    signal.alarm(math.ceil(min(seconds, 1e6)) + 10)
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))
        signal.alarm(0)


def _die_with_host(lifeline: int) -> None:
    """The host never writes to this pipe, so it stirs only when the host is gone."""
    if sys.platform == "linux":
        # The kernel does the killing, so it works while native code holds the GIL.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        os.read(lifeline, 1)
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()


def main(channel_fd: int, lifeline: int) -> None:
    _die_with_host(lifeline)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    channel = Connection(channel_fd)
    server = _Server()
    while True:
        method, *arguments = channel.recv()
        channel.send(getattr(server, method)(*arguments))
