"""The main programs of the scheduler process and of the worker process."""

import gc
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, NamedTuple

from structgen.engine import rpc
from structgen.engine.messages import Payload, Row, Sample, Sampled, Shutdown

if TYPE_CHECKING:
    from structgen.engine.scheduler import Scheduler


class _Forward(NamedTuple):
    rows: list[Row]
    released: list[int]


class _RemoteWorker:
    def __init__(self, line: Connection) -> None:
        self._line = line

    def forward(self, rows: list[Row], released: list[int]) -> None:
        self._line.send(_Forward(rows, released))

    def sample(self, step: Sample) -> Sampled:
        self._line.send(step)
        sampled: Sampled = self._line.recv()
        return sampled

    def call(self, payload: Payload) -> bytes:
        self._line.send(payload)
        reply: bytes = self._line.recv()
        return reply


def run_scheduler(front_end: Connection, worker: Connection) -> None:
    from structgen.engine.scheduler import Scheduler

    worker.send(front_end.recv())
    front_end.send(worker.recv())
    setup = front_end.recv()
    try:
        scheduler = Scheduler(setup, _RemoteWorker(worker), front_end.send)
    except Exception as error:
        front_end.send(rpc.pack_error(error))
        return
    gc.freeze()  # What was imported would lengthen each of the collector's pauses.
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


def run_worker(scheduler: Connection) -> None:
    try:
        from structgen.engine.worker import Worker

        worker = Worker(scheduler.recv())
    except Exception as error:
        scheduler.send(rpc.pack_error(error))
        return
    scheduler.send(rpc.pack_result(worker.info))
    while True:
        match scheduler.recv():
            case _Forward(rows, released):
                worker.forward(rows, released)
            case Sample() as step:
                scheduler.send(worker.sample(step))
            case payload:
                scheduler.send(worker.call(payload))
