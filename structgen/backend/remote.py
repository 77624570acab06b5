"""A backend that may hang or crash, for a caller of `compile_grammar`: it runs in a worker.

A host needs none of this, since it has a worker run the whole request.
"""

import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeVar

from structgen.backend.matchers import HostedMatcher, LocalGrammar, LocalMatcher
from structgen.backend.protocol import Backend, BackendGrammar
from structgen.backend.session import Question
from structgen.limits import Deadline, Limits, in_force
from structgen.runtime.workers.messages import Open
from structgen.runtime.workers.pool import Pool, Seat
from structgen.vocabulary.mask import Mask

T = TypeVar("T")

_POLL_SECONDS = 0.005  # Other threads get to send their questions this often.

_keys = itertools.count()


class Source(NamedTuple):
    backend: str
    kind: str
    text: str
    data: bytes | None = None  # what the backend dumped

    def build(self, backend: Backend) -> BackendGrammar:
        if self.data is None:
            return backend.compile(self.kind, self.text)
        return backend.load(self.kind, self.text, self.data)


class _Call(Seat):
    """A grammar's place in a worker, and the answer to its one question at a time."""

    def __init__(self, source: Source, seconds: float) -> None:
        super().__init__(0)
        self.group = source.backend
        self.source = source
        self.seconds = seconds
        self.outcome: list[Any] = []

    def opening(self, question: Any) -> Open:
        return Open(partial(_Served, self.source), self.seconds, question)

    def receive(self, note: Any, answer: Any, masks: Mapping[int, Mask]) -> None:
        self.outcome.append(answer)

    def fail(self, error: Exception) -> None:
        self.outcome.append(error)


class SharedPool:
    """A `Pool` for any number of threads, each of which waits for its answer."""

    def __init__(self, prepare: Callable[[str], object], limits: Limits) -> None:
        self.unused: deque[Seat] = deque()  # The collector adds to it, and may take no lock.
        self._pool = Pool(prepare, limits)
        self._lock = threading.Lock()

    def call(self, seat: _Call, question: Callable[[], Any], deadline: Deadline | None) -> Any:
        """`question` is called again whenever the seat has lost its worker."""
        pool, seat.suspicion = self._pool, 0
        try:
            while not seat.outcome:
                if deadline:
                    deadline.check()
                with self._lock:
                    while self.unused:
                        pool.release(self.unused.pop())
                    if not (seat.pending or seat.outcome):
                        pool.ask(seat, question(), None)
                    pool.poll(0 if seat.outcome else _POLL_SECONDS)
                if not seat.outcome:
                    time.sleep(0)
        except BaseException:
            with self._lock:
                pool.release(seat)
                seat.outcome.clear()
            raise
        if isinstance(answer := seat.outcome.pop(), Exception):
            raise answer
        return answer

    def __del__(self) -> None:
        self._pool.close()


class RemoteGrammar:
    def __init__(self, workers: SharedPool, source: Source, deadline: Deadline) -> None:
        self.workers = workers
        self.seat = _Call(source, deadline.seconds)
        self.lock = threading.Lock()
        self.dropped: deque[int] = deque()  # the keys of matchers that are gone
        data, size_bytes, seconds = workers.call(self.seat, tuple, deadline)
        deadline.used += seconds
        self.source = self.seat.source = source._replace(data=data)
        self.size_bytes: int = size_bytes + len(data or b"")

    def matcher(self) -> HostedMatcher:
        return _RemoteMatcher(self)

    def __del__(self) -> None:
        self.workers.unused.append(self.seat)


class _RemoteMatcher(HostedMatcher):
    def __init__(self, grammar: RemoteGrammar) -> None:
        super().__init__()
        self._grammar = grammar
        self._key = next(_keys)
        self._number = 0  # the seat's, when its worker last heard of this matcher

    def _answer(self, ask: "partial[T]") -> T:
        grammar, seat = self._grammar, self._grammar.seat

        def question() -> tuple[list[int], int, Question[T]]:
            if seat.worker is None or seat.number != self._number:
                self._synced = 0
            dropped = [grammar.dropped.pop() for _ in range(len(grammar.dropped))]
            return dropped, self._key, self._question(ask)

        with grammar.lock:
            answer: T = grammar.workers.call(seat, question, in_force())
            self._number = seat.number
        return answer

    def __del__(self) -> None:
        self._grammar.dropped.append(self._key)


class _Served:
    """The worker's end of a `RemoteGrammar`."""

    def __init__(self, source: Source, worker: Any, deadline: Deadline) -> None:
        began = time.thread_time()
        self._grammar: LocalGrammar = worker.context.build(source)
        self._matchers: dict[int, LocalMatcher] = {}
        self._compiled = self._grammar.data, self._grammar.size_bytes, time.thread_time() - began

    def __call__(self, question: tuple[list[int], int, Question[Any]] | tuple[()]) -> Any:
        if not question:
            return self._compiled
        dropped, key, asked = question
        for each in dropped:
            self._matchers.pop(each, None)
        if key not in self._matchers:
            self._matchers[key] = self._grammar.matcher()
        return self._matchers[key].answer(asked)
