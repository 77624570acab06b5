"""One request's deltas, as they come."""

from typing import Self

from structgen.engine.outputs import Delta, RequestOutput
from structgen.engine.session import Session


class Stream:
    """An iterator of `Delta`. Leaving it early aborts the request and frees its slot.

    That is so once it is closed, no longer referenced, or interrupted by Ctrl-C. A refusal
    is raised by the first `next`. `result` is set when the last delta has been read.
    """

    def __init__(self, session: Session, owner: object) -> None:
        self.result: RequestOutput | None = None
        self._session = session
        self._owner = owner  # The engine closes with its last reference.

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Delta:
        try:
            while len(self._session):
                if (update := self._session.receive()) is None:
                    continue
                if update.refusal is not None:
                    raise update.refusal
                assert update.delta is not None
                self.result = update.result
                return update.delta
        except BaseException:
            self.close()
            raise
        raise StopIteration

    def abort(self) -> None:
        """From any thread. The iteration goes on to a last delta whose output says "abort"."""
        self._session.abort()

    def close(self) -> None:
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()
