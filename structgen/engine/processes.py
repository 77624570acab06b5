"""Start the scheduler process and the worker process, talk to them, and end them."""

import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

from structgen.engine import rpc
from structgen.engine.client import Client
from structgen.engine.config import EngineConfig, ModelInfo
from structgen.engine.messages import Command, Setup, Shutdown
from structgen.engine.outputs import EngineDeadError
from structgen.subprocesses import Child, how_it_ended, line_pair

_GRACE_SECONDS = 3.0


class ProcessClient(Client):
    """One thread reads and one writes, so Ctrl-C never leaves half a message on the line."""

    def __init__(self, config: EngineConfig) -> None:
        super().__init__()
        self.processes: dict[str, Child] = {}
        self._outbox: SimpleQueue[EngineConfig | Setup | Command | None] = SimpleQueue()
        self._replies: SimpleQueue[bytes | None] = SimpleQueue()
        self._started = False
        self._outbox.put(config)
        self._reader = threading.Thread(target=self._supervise, name="structgen-read", daemon=True)
        self._reader.start()

    def model_info(self) -> ModelInfo:
        info: ModelInfo = self._reply()
        return info

    def start(self, setup: Setup) -> None:
        self._outbox.put(setup)
        self._reply()
        self._started = True

    def send(self, command: Command) -> None:
        self._outbox.put(command)

    def _reply(self) -> Any:
        if (reply := self._replies.get()) is None:
            raise EngineDeadError(f"the engine did not start: {self.death}")
        return rpc.unpack(reply)

    def _stop(self) -> None:
        self.send(Shutdown())
        if self._reader is threading.current_thread():
            return
        self._reader.join(_GRACE_SECONDS if self._started else 0.1)
        while self._reader.is_alive():
            self._kill()
            self._reader.join(0.1)

    def _supervise(self) -> None:
        try:
            with self._launch() as line:
                writer = threading.Thread(target=self._write, args=(line,), daemon=True)
                writer.start()
                try:
                    self._read(line)
                    cause = self._cause_of_death()
                finally:
                    self._kill()
                    self._outbox.put(None)
                    writer.join()
        except Exception as error:
            self._kill()
            cause = f"the line to the engine failed: {type(error).__name__}: {error}"
        self._ended(cause)
        self._replies.put(None)
        for process in self.processes.values():
            process.stop()

    def _launch(self) -> Connection:
        ours, schedulers = line_pair()
        to_worker, workers = line_pair()
        self.processes["worker"] = Child("structgen.engine.child:run_worker", workers)
        self.processes["scheduler"] = Child(
            "structgen.engine.child:run_scheduler", schedulers, to_worker
        )
        return ours

    def _read(self, line: Connection) -> None:
        with suppress(EOFError, OSError):
            self._replies.put(line.recv())
            self._replies.put(line.recv())
            while True:
                self._deliver(line.recv())

    def _write(self, line: Connection) -> None:
        try:
            with suppress(ConnectionError):
                while (message := self._outbox.get()) is not None:
                    line.send(message)
        except Exception as error:
            self.death = self.death or f"a message could not be sent to the engine: {error}"
            self._kill()

    def _cause_of_death(self) -> str:
        # A scheduler that loses its worker exits with status 0.
        for role in ("scheduler", "worker"):
            if not self.death and (status := self.processes[role].status(0.5)):
                return f"the engine's {role} process {how_it_ended(status)}"
        return "the engine's processes ended"

    def _kill(self) -> None:
        for process in list(self.processes.values()):
            process.kill()
