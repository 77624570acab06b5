"""Starts workers in milliseconds, as forks of a template process that has warmed up once.

The host cannot fork them itself, since it has threads and perhaps a GPU.
"""

import gc
import hashlib
import mmap
import os
import pickle
import pkgutil
import resource
import select
import signal
import socket
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any
from weakref import WeakValueDictionary

from structgen.runtime.workers.messages import EXIT_STATUS, PAGE_BYTES, PID
from structgen.subprocesses import Child, close_in_forks, line_pair

_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
_MAX_CONTEXTS = 3  # in one template: a process seldom has more vocabularies

_templates: WeakValueDictionary[tuple[int, str], "Template"] = WeakValueDictionary()


class Setup:
    """`prepare(group)` builds a worker's context in the template, once for all its forks."""

    def __init__(self, prepare: Callable[[str], object]) -> None:
        data = pickle.dumps(prepare)
        self.key = hashlib.sha256(data).digest()
        self.file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self.file.write(data)

    def __del__(self) -> None:
        self.file.close()


class Template:
    """One process for each group of workers, which lives for as long as this object does."""

    # Set when a fork fails. A process that is being killed has no exit status yet.
    is_lost = False

    def __init__(self, group: str) -> None:
        ours, theirs = line_pair()
        self._owner = os.getpid()
        self.process = Child(f"{__name__}:serve", theirs, env=_ONE_THREAD, quiet=bool(group))
        ours.send(group)
        self._socket = socket.fromfd(ours.fileno(), socket.AF_UNIX, socket.SOCK_STREAM)
        close_in_forks(self._socket)
        ours.close()

    @classmethod
    def of(cls, group: str) -> "Template":
        template = _templates.get((os.getpid(), group))
        if template is None or template.is_lost or template.process.status() is not None:
            template = _templates[os.getpid(), group] = cls(group)
        return template

    def fork(self, setup: Setup) -> tuple[socket.socket, "memoryview[float]"]:
        """A new worker's line and page. This does not wait: a failure shows as the line's end."""
        ours, theirs = socket.socketpair()
        close_in_forks(ours)
        with theirs, tempfile.TemporaryFile(buffering=0) as file:
            file.write(bytes(PAGE_BYTES) + pickle.dumps((dict(os.environ), sys.path)))
            descriptors = [theirs.fileno(), file.fileno(), setup.file.fileno()]
            with suppress(ConnectionError):
                socket.send_fds(self._socket, [setup.key], descriptors)
            return ours, memoryview(mmap.mmap(file.fileno(), PAGE_BYTES)).cast("d")

    def __del__(self) -> None:
        if hasattr(self, "_socket") and self._owner == os.getpid():
            self._socket.close()
            self.process.stop()


def serve(line: Connection) -> None:
    """The template's process. It holds each worker's line until the page has its exit status."""
    group = line.recv()
    requests = socket.fromfd(line.fileno(), socket.AF_UNIX, socket.SOCK_STREAM)
    ended, bell = socket.socketpair()
    for each in (requests, ended, bell):
        close_in_forks(each)
    bell.setblocking(False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(bell.fileno())
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    warnings.filterwarnings("ignore", "This process .* is multi-threaded")
    contexts: dict[bytes, object] = {}
    workers: dict[int, tuple[socket.socket, memoryview[float]]] = {}
    while True:
        if ended in select.select([requests, ended], [], [])[0]:
            ended.recv(4096)
            for pid in list(workers):
                if (found := os.waitpid(pid, os.WNOHANG))[0]:
                    held, page = workers.pop(pid)
                    page[EXIT_STATUS], page[PID] = os.waitstatus_to_exitcode(found[1]), -1
                    held.close()
            continue
        key, descriptors, *_ = socket.recv_fds(requests, hashlib.sha256().digest_size, 3)
        if not key:
            return
        shared, setup = (mmap.mmap(descriptor, 0) for descriptor in descriptors[1:])
        os.close(descriptors[1])
        os.close(descriptors[2])
        environment, sys.path[:] = pickle.loads(shared[PAGE_BYTES:])
        os.environ.clear()
        os.environ.update(environment | _ONE_THREAD)
        contexts[key] = contexts.pop(key, None) or _prepare(setup, group)
        if len(contexts) > _MAX_CONTEXTS:
            del contexts[next(iter(contexts))]
        held, page = socket.socket(fileno=descriptors[0]), memoryview(shared)[:PAGE_BYTES].cast("d")
        workers[_fork(held, page, contexts[key])] = held, page
        close_in_forks(held)


def _prepare(setup: mmap.mmap, group: str) -> object:
    gc.unfreeze()
    context = pickle.loads(setup)(group)
    gc.collect()
    gc.freeze()  # A fork's collector then leaves these pages shared.
    return context


def _fork(line: socket.socket, page: "memoryview[float]", context: Any) -> int:
    main = pkgutil.resolve_name(f"{__package__}.main:Worker")
    if pid := os.fork():
        page[PID] = pid
        return pid
    try:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        with suppress(EOFError):
            main(line, page, context).run()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
