"""The main program of the scheduler process and of the worker process.

Run as `python -m structgen.engine.child ROLE PARENT_PID FD...`. Each descriptor is an end of a
socket pair, which has no address that another process could connect to.
"""

import ctypes
import os
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

from structgen.engine import rpc
from structgen.engine.messages import Payload, Row, Sample, Sampled, Shutdown

if TYPE_CHECKING:
    from structgen.engine.scheduler import Scheduler

_PR_SET_PDEATHSIG = 1


class _RemoteWorker:
    def __init__(self, line: Connection) -> None:
        self._line = line

    def forward(self, rows: list[Row], released: list[int]) -> None:
        self._line.send(("forward", rows, released))

    def sample(self, step: Sample) -> Sampled:
        self._line.send(("sample", step))
        sampled: Sampled = self._line.recv()
        return sampled

    def call(self, payload: Payload) -> bytes:
        self._line.send(("call", payload))
        reply: bytes = self._line.recv()
        return reply


def _run_scheduler(front_end: Connection, worker: Connection) -> None:
    from structgen.engine.scheduler import Scheduler

    worker.send(front_end.recv())
    front_end.send(worker.recv())
    setup = front_end.recv()
    try:
        scheduler = Scheduler(setup, _RemoteWorker(worker), front_end.send)
    except Exception as error:
        front_end.send(rpc.pack_error(error))
        return
    front_end.send(rpc.pack_result(None))
    threading.Thread(target=_read_commands, args=(front_end, scheduler), daemon=True).start()
    scheduler.run()


def _read_commands(front_end: Connection, scheduler: "Scheduler") -> None:
    try:
        with suppress(EOFError, ConnectionError):
            while True:
                scheduler.inbox.put(front_end.recv())
    finally:
        scheduler.inbox.put(Shutdown())


def _run_worker(scheduler: Connection) -> None:
    try:
        from structgen.engine.worker import Worker

        worker = Worker(scheduler.recv())
    except Exception as error:
        scheduler.send(rpc.pack_error(error))
        return
    scheduler.send(rpc.pack_result(worker.info))
    while True:
        method, *args = scheduler.recv()
        reply = getattr(worker, method)(*args)
        if method != "forward":
            scheduler.send(reply)


def _die_with(parent: int) -> None:
    """Even if it is killed, and even while this process is deep in native code."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


def main(role: str, parent: str, *descriptors: str) -> None:
    _die_with(int(parent))
    lines = [Connection(int(descriptor)) for descriptor in descriptors]
    for line in lines:
        # A process of ours that held a line open would hide our death from its other end.
        os.set_inheritable(line.fileno(), False)
        os.register_at_fork(after_in_child=line.close)
    run: Any = _run_scheduler if role == "scheduler" else _run_worker
    status = 0
    try:
        with suppress(EOFError, ConnectionError):
            run(*lines)
    except BaseException:
        traceback.print_exc()
        status = 1
    sys.stdout.flush()
    sys.stderr.flush()
    # Neither torch's slow teardown nor a thread that is still compiling is worth waiting for.
    os._exit(status)


if __name__ == "__main__":
    main(*sys.argv[1:])
