"""Any number of requests through one session, with only so many in flight."""

import asyncio
import itertools
import time
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Any

from tqdm.auto import tqdm

from structgen.engine.outputs import EngineDeadError, RequestOutput
from structgen.engine.prompts import Prompt
from structgen.engine.retries import Retries
from structgen.engine.session import Session, Update
from structgen.sampling_params import SamplingParams

Requests = Iterable[tuple[Prompt, SamplingParams] | None]

# How long prompts are prepared before they are sent and finished outputs are looked at.
_SUBMIT_SECONDS = 0.1
_STARVED_SECONDS = 0.02


class Feed:
    """Gives an update for each request that has finished. Leaving early aborts the rest."""

    def __init__(
        self,
        session: Session,
        requests: Requests,
        max_in_flight: int,
        encode: Callable[[str], list[int]],
    ) -> None:
        self._retries = Retries(encode)
        self._session = session
        self._unread = iter(requests)
        self._max_in_flight = max_in_flight
        self._positions = itertools.count()
        self._exhausted = self._starved = False

    def updates(self) -> Generator[Update, None, None]:
        with closing(self._session) as session:
            while len(session) or self._retries or not self._exhausted:
                if self._retries or self._may_submit():
                    session.submit(self._read_some())
                    continue
                update = session.receive(_STARVED_SECONDS if self._starved else None)
                self._starved = False
                if update and update.result and (update := self._retries.review(update)):
                    yield update

    async def aupdates(self) -> AsyncGenerator[Update, None]:
        """Prompts are prepared on a thread, and none is held while the engine works."""
        with closing(self._session) as session:
            while len(session) or self._retries or not self._exhausted:
                if self._retries or self._may_submit():
                    await asyncio.to_thread(session.submit, self._read_some())
                    continue
                await session.wait()
                update = session.receive()
                if update and update.result and (update := self._retries.review(update)):
                    yield update

    def _may_submit(self) -> bool:
        has_room = len(self._session) < self._max_in_flight
        return has_room and not (self._exhausted or self._starved or self._session.has_news())

    def _read_some(self) -> Iterator[tuple[int, Prompt, SamplingParams]]:
        if self._retries:
            yield from self._retries.take()
            return
        deadline = time.monotonic() + _SUBMIT_SECONDS
        for request in self._unread:
            if request is None:
                self._starved = True
                return
            position = next(self._positions)
            self._retries.watch(position, *request)
            yield position, *request
            if len(self._session) >= self._max_in_flight or time.monotonic() > deadline:
                return
        self._exhausted = True


class Gathering:
    """The results of one call, in the order of its prompts."""

    def __init__(self, count: int, progress: Any) -> None:
        self.slots: list[RequestOutput | None] = [None] * count
        self._refusals: dict[int, Exception] = {}
        self._progress = progress

    def add(self, update: Update) -> None:
        self.slots[update.position] = update.result
        if update.refusal is not None:
            self._refusals[update.position] = update.refusal
        self._progress.update()

    def results(self) -> list[RequestOutput]:
        """Raises the first refusal if no request at all could start."""
        if self.slots and len(self._refusals) == len(self.slots):
            raise self._refusals[0]
        return [result for result in self.slots if result is not None]


@contextmanager
def gathering(count: int, use_tqdm: bool) -> Iterator[Gathering]:
    with tqdm(total=count, desc="Generating", unit="prompt", disable=not use_tqdm) as progress:
        gathered = Gathering(count, progress)
        try:
            yield gathered
        except EngineDeadError as error:
            error.outputs = gathered.slots
            raise
