"""The front end's hold on a running engine, and the engine that runs in this process."""

import asyncio
import itertools
import os
import threading
import traceback
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from structgen.engine import rpc
from structgen.engine.config import EngineConfig, ModelInfo
from structgen.engine.messages import Call, Command, Event, Payload, Returned, Setup, Shutdown
from structgen.engine.outputs import EngineDeadError

CLOSED = "the engine is closed"


class Mailbox:
    """The events for one caller. None in the queue stands for the engine's end."""

    def __init__(self, client: "Client") -> None:
        self._queue: SimpleQueue[Event | None] = SimpleQueue()
        self._client = client
        self._waiter: tuple[asyncio.AbstractEventLoop, asyncio.Event] | None = None

    def put(self, event: Event | None) -> None:
        self._queue.put(event)
        if waiter := self._waiter:
            loop, woken = waiter
            with suppress(RuntimeError):  # The loop has been closed.
                loop.call_soon_threadsafe(woken.set)

    def has_news(self) -> bool:
        return not self._queue.empty()

    async def wait(self) -> None:
        """Until there is news. Other tasks get a turn even if there is some already."""
        await asyncio.sleep(0)
        woken = asyncio.Event()
        self._waiter = asyncio.get_running_loop(), woken
        try:
            while not self.has_news():
                await woken.wait()
                woken.clear()
        finally:
            self._waiter = None

    def get(self, timeout: float | None = None) -> Event:
        """Raises `queue.Empty` after the timeout, and `EngineDeadError` if nothing can come."""
        if (event := self._queue.get(timeout=timeout)) is None:
            self._queue.put(None)
            raise EngineDeadError(self._client.death or CLOSED)
        return event


class Client(ABC):
    """Safe to use from many threads. `send` and `unsubscribe` take no lock, for finalisers."""

    def __init__(self) -> None:
        self.death: str | None = None
        self._owner = os.getpid()
        self._ids = itertools.count()
        self._mailboxes: dict[int, Mailbox] = {}

    @abstractmethod
    def model_info(self) -> ModelInfo:
        """Wait for the model to load. Raises what loading it raised."""

    @abstractmethod
    def start(self, setup: Setup) -> None: ...

    @abstractmethod
    def send(self, command: Command) -> None:
        """Never blocks and never raises."""

    @abstractmethod
    def _stop(self) -> None: ...

    def close(self) -> None:
        if os.getpid() == self._owner:
            self.death = self.death or CLOSED
            self._stop()

    def subscribe(self, mailbox: Mailbox) -> int:
        """A new id, whose events go to the mailbox."""
        if os.getpid() != self._owner:
            raise EngineDeadError("this LLM belongs to the parent process; make a new one here")
        new_id = next(self._ids)
        self._mailboxes[new_id] = mailbox
        if self.death:
            self.unsubscribe(new_id)
            raise EngineDeadError(self.death)
        return new_id

    def unsubscribe(self, old_id: int) -> None:
        self._mailboxes.pop(old_id, None)

    def ask(self, payload: Payload | None, timeout: float | None = None) -> Any:
        mailbox = Mailbox(self)
        call_id = self.subscribe(mailbox)
        try:
            self.send(Call(call_id, payload))
            event = mailbox.get(timeout)
        except Empty:
            raise TimeoutError(f"the worker did not answer within {timeout} s") from None
        finally:
            self.unsubscribe(call_id)
        assert isinstance(event, Returned)
        return event.value

    def call(
        self,
        method: rpc.Method,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        timeout: float | None,
    ) -> Any:
        return rpc.call(lambda payload: self.ask(payload, timeout), method, args, kwargs)

    def _deliver(self, events: list[Event]) -> None:
        for event in events:
            if mailbox := self._mailboxes.get(event.id):
                mailbox.put(event)

    def _ended(self, cause: str) -> None:
        self.death = self.death or cause
        for mailbox in set(self._mailboxes.copy().values()):
            mailbox.put(None)


class InProcessClient(Client):
    """Scheduler and worker on one thread of this process, where a debugger can reach them."""

    def __init__(self, config: EngineConfig) -> None:
        from structgen.engine.worker import Worker

        super().__init__()
        self._worker: Worker | None = Worker(config)
        self._thread: threading.Thread | None = None

    def model_info(self) -> ModelInfo:
        assert self._worker is not None
        return self._worker.info

    def start(self, setup: Setup) -> None:
        from structgen.engine.scheduler import Scheduler

        assert self._worker is not None
        scheduler = Scheduler(setup, self._worker, self._deliver)
        self._inbox = scheduler.inbox
        self._worker = None

        def run() -> None:
            cause = CLOSED
            try:
                scheduler.run()
            except BaseException:
                cause = f"the scheduler failed:\n{traceback.format_exc()}"
            self._ended(cause)

        self._thread = threading.Thread(target=run, name="structgen-engine", daemon=True)
        self._thread.start()

    def send(self, command: Command) -> None:
        self._inbox.put(command)

    def call(
        self,
        method: rpc.Method,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        timeout: float | None,
    ) -> Any:
        """Nothing is copied: the function sees the caller's objects, and the caller the model's."""
        outcome: Future[Any] = Future()

        def run(worker: object) -> None:
            try:
                outcome.set_result(rpc.invoke(worker, method, args, kwargs))
            except BaseException as error:
                outcome.set_exception(error)

        self.ask(run, timeout)
        return outcome.result()

    def _stop(self) -> None:
        self._worker = None
        if self._thread is not None:
            self.send(Shutdown())
            if self._thread is not threading.current_thread():
                self._thread.join()
