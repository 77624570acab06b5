"""One request's deltas, as they come."""

import asyncio
from typing import Self

from structgen.engine.outputs import Delta, RequestOutput
from structgen.engine.prompts import Prompt
from structgen.engine.session import Session
from structgen.sampling_params import SamplingParams


class _Deltas:
    """Leaving early aborts the request and frees its slot.

    That is so once the stream is closed, no longer referenced, cancelled or interrupted by Ctrl-C.
    A refusal is raised in place of the first delta. `result` is set when the last has been read.
    """

    def __init__(self, session: Session, owner: object) -> None:
        self.result: RequestOutput | None = None
        self._session = session
        self._owner = owner  # The engine closes with its last reference.
        self._aborted = False

    def abort(self) -> None:
        """From any thread. The iteration goes on to a last delta whose output says "abort"."""
        self._aborted = True
        self._session.abort()

    def close(self) -> None:
        self._session.close()

    def __del__(self) -> None:
        self.close()

    def _receive(self) -> Delta | None:
        if (update := self._session.receive()) is None:
            return None
        if update.refusal is not None:
            raise update.refusal
        self.result = update.result
        return update.delta


class Stream(_Deltas):
    """An iterator of `Delta`."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Delta:
        try:
            while len(self._session):
                if delta := self._receive():
                    return delta
        except BaseException:
            self.close()
            raise
        raise StopIteration

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncStream(_Deltas):
    """An asynchronous iterator of `Delta`. The request starts when the first is awaited."""

    def __init__(
        self, session: Session, owner: object, prompt: Prompt, params: SamplingParams
    ) -> None:
        super().__init__(session, owner)
        self._unsent = [(0, prompt, params)]

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delta:
        try:
            if unsent := self._unsent:
                self._unsent = []
                await asyncio.to_thread(self._session.submit, unsent)
                if self._aborted:
                    self._session.abort()
            while len(self._session):
                await self._session.wait()
                if len(self._session) and (delta := self._receive()):
                    return delta
        except BaseException:
            self.close()
            raise
        raise StopAsyncIteration

    async def aclose(self) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()
