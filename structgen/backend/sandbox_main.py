"""The inside of a helper process: it serves one backend, one call at a time."""

import os
import resource
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import NamedTuple, TypeVar

from structgen.backend import registry
from structgen.backend.protocol import Backend, BackendGrammar, refusal
from structgen.backend.session import Question, Session
from structgen.errors import ConstraintError
from structgen.vocabulary import Vocabulary

T = TypeVar("T")

# An allocator keeps what it once had, so a helper that has grown this much is replaced.
_MAX_GROWTH_BYTES = 512 << 20


class Source(NamedTuple):
    kind: str
    text: str
    data: bytes | None = None  # what the backend dumped

    def build(self, backend: Backend) -> BackendGrammar:
        if self.data is None:
            return backend.compile(self.kind, self.text)
        return backend.load(self.kind, self.text, self.data)


class Failed(NamedTuple):
    """A matcher raised. The helper has dropped it, and its grammar."""

    message: str
    on_new_grammar: bool


class Server:
    """The host names grammars and matchers by keys, and says when to drop them."""

    def __init__(self) -> None:
        self._backends: dict[bytes, Backend] = {}
        self._grammars: dict[int, BackendGrammar] = {}
        self._unused: set[int] = set()
        self._sessions: dict[int, Session] = {}
        self._most_resident = _memory()[1] + _MAX_GROWTH_BYTES

    def is_fit(self) -> bool:
        return _memory()[1] <= self._most_resident

    def forget(self, keys: list[int]) -> None:
        for key in keys:
            self._grammars.pop(key, None)
            self._sessions.pop(key, None)
            self._unused.discard(key)

    def prepare(
        self, name: str, vocabulary: Vocabulary, kept: list[bytes]
    ) -> ConstraintError | None:
        """Build the backend for a vocabulary. Of the earlier ones, only `kept` stay."""
        self._backends = {digest: self._backends[digest] for digest in kept}
        self._name, before = name, _memory()[1]
        try:
            self._backends[vocabulary.digest] = registry.load(name)(vocabulary)
        except BaseException as error:
            return refusal(name, error)
        self._most_resident += _memory()[1] - before
        return None

    def compile(
        self, digest: bytes, source: Source, memory_bytes: int, key: int | None
    ) -> tuple[bytes | None, int] | ConstraintError:
        """What the backend dumps, and the grammar's size. Without a key it is not kept."""
        backend = self._backends[digest]
        self._memory_bytes = memory_bytes  # It holds for each question as well.
        try:
            with _capped(memory_bytes):
                grammar = source.build(backend)
                data = backend.dump(grammar) if source.data is None else None
            size_bytes = int(grammar.size_bytes)
        except BaseException as error:
            if isinstance(error, MemoryError) or "bad_alloc" in str(error):
                self._most_resident = -1
                return ConstraintError(
                    f"compiling took more memory than the limit of {memory_bytes >> 20} MiB",
                    hint="simplify the constraint, or raise STRUCTGEN_COMPILE_MEMORY_BYTES",
                )
            return refusal(self._name, error)
        if key is not None:
            self._grammars[key] = grammar
            self._unused.add(key)
        return data, size_bytes

    def answer(self, grammar_key: int, key: int, question: Question[T]) -> T | Failed:
        is_new = grammar_key in self._unused and key not in self._sessions
        self._unused.discard(grammar_key)
        try:
            with _capped(self._memory_bytes):
                if key not in self._sessions:
                    self._sessions[key] = Session(self._grammars[grammar_key])
                return self._sessions[key].answer(question)
        except BaseException as error:
            self.forget([grammar_key, key])
            return Failed(refusal(self._name, error).reason, is_new)


@contextmanager
def _capped(more_bytes: int) -> Iterator[None]:
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    mapped = _memory()[0]
    if mapped and (soft == resource.RLIM_INFINITY or mapped + more_bytes < soft):
        resource.setrlimit(resource.RLIMIT_AS, (mapped + more_bytes, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))


def _memory() -> tuple[int, int]:
    """Mapped and resident bytes; zeros on a system that does not tell."""
    try:
        descriptor = os.open("/proc/self/statm", os.O_RDONLY)
    except OSError:
        return 0, 0
    mapped, resident, *_ = map(int, os.read(descriptor, 256).split())
    os.close(descriptor)
    return mapped * resource.getpagesize(), resident * resource.getpagesize()


def main(line: Connection) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    server = Server()
    while True:
        forgotten, method, arguments = line.recv()
        server.forget(forgotten)
        line.send((method(server, *arguments), server.is_fit()))
