"""The backends of one vocabulary, each built when it is first chosen."""

import threading
from contextlib import suppress
from functools import partial
from typing import Self

import numpy as np

from structgen.backend import registry
from structgen.backend.matchers import HostedGrammar, HostedMatcher, LocalGrammar
from structgen.backend.protocol import Backend, BackendGrammar, BackendMatcher, refusal
from structgen.backend.remote import RemoteGrammar, SharedPool, Source
from structgen.errors import ConstraintError
from structgen.lazy import lazy
from structgen.limits import Deadline, Late, Limits, off_the_clock
from structgen.vocabulary import Vocabulary
from structgen.vocabulary.mask import Words, num_words, pack

# Even a backend that limits its own work takes time in proportion to the text,
# and to the square of a run of optional parts.
_MAX_TRUSTED_REGEX = 1 << 19
_MAX_TRUSTED_OPTIONALS = 2000


class BackendPool:
    """Safe to use from several threads.

    `byte_tokens` has an id for each byte. Where the vocabulary lacks one, the backends get
    a made-up id past the logits' width, which no mask from `words` holds.

    Backends that may hang or crash run in workers, unless this is `in_process`: in a worker
    itself, or where only what a worker has tried is compiled.
    """

    cache_bytes = 0  # what a worker with this as its context keeps between requests

    def __init__(self, vocabulary: Vocabulary, limits: Limits, in_process: bool = False) -> None:
        self.vocabulary = vocabulary
        self.limits = limits
        found = {
            token[0]: i for i, token in enumerate(vocabulary.tokens) if token and not token[1:]
        }
        missing = [byte for byte in range(256) if byte not in found]
        found.update((byte, vocabulary.logits_width + i) for i, byte in enumerate(missing))
        self.byte_tokens = [found[byte] for byte in range(256)]
        self._padded = vocabulary
        if missing:
            tokens = [*vocabulary.tokens, *(bytes([byte]) for byte in missing)]
            self._padded = Vocabulary(tokens, vocabulary.eos_token_ids, vocabulary.special_tokens)
        self.text_words = pack(np.array([token is not None for token in vocabulary.tokens]))
        self._backends: dict[str, Backend] = {}
        self._locks: dict[str, threading.Lock] = {}
        self._in_process = in_process
        self._workers = SharedPool(partial(BackendPool._in_worker, vocabulary, limits), limits)

    @classmethod
    def _in_worker(cls, vocabulary: Vocabulary, limits: Limits, group: str) -> Self:
        pool = cls(vocabulary, limits, in_process=True)
        pool.preload(group)
        return pool

    @lazy
    def token_ids(self) -> dict[bytes, int]:
        """The text tokens by their bytes."""
        return {token: i for i, token in enumerate(self.vocabulary.tokens) if token is not None}

    def compile(self, backend_name: str, kind: str, text: str, deadline: Deadline) -> HostedGrammar:
        """Every failure is a `ConstraintError`, and past the deadline nothing runs on."""
        deadline.check()
        backend_type, source = registry.load(backend_name), Source(backend_name, kind, text)
        trusted = kind == "regex" and backend_type.self_limiting and _is_modest(text)
        if not self._in_process:
            # A subclass can change anything, so it does not inherit this promise.
            if not vars(backend_type).get("bounded"):
                return RemoteGrammar(self._workers, source, deadline)
            if not trusted:
                source = source._replace(data=self.rehearse(backend_name, kind, text, deadline))
        return self.build(source, dump=self._in_process and not trusted)

    def rehearse(self, backend_name: str, kind: str, text: str, deadline: Deadline) -> bytes | None:
        """Compile in a worker alone, and return what the backend dumps."""
        return RemoteGrammar(self._workers, Source(backend_name, kind, text), deadline).source.data

    def build(self, source: Source, dump: bool = True) -> LocalGrammar:
        """Compile in this process. Some backends find their errors only in the `dump`."""
        try:
            backend = self.backend(source.backend)
            grammar = LocalGrammar(partial(source.build, backend))
            if dump and source.data is None:
                grammar.data = backend.dump(grammar.built.grammar)
        except (KeyboardInterrupt, SystemExit, Late):
            raise
        except BaseException as error:  # A Rust panic is no Exception.
            if isinstance(error, MemoryError) or "bad_alloc" in str(error):
                raise ConstraintError(
                    "compiling took more memory than the limit of "
                    f"{self.limits.compile_memory_bytes >> 20} MiB",
                    hint="simplify the constraint, or raise STRUCTGEN_COMPILE_MEMORY_BYTES",
                ) from None
            raise refusal(source.backend, error) from error
        return grammar

    def preload(self, name: str) -> None:
        """Build a backend now. If that fails, whoever compiles on it is told why."""
        with suppress(Exception):
            self.backend(name)

    def backend(self, name: str) -> Backend:
        """In this process, where nothing can stop it. Building one takes up to a second."""
        if name not in self._backends:
            with off_the_clock(), self._locks.setdefault(name, threading.Lock()):
                if name not in self._backends:
                    self._backends[name] = registry.load(name)(self._padded)
        return self._backends[name]

    def mask_after(self, grammar: BackendGrammar, text: bytes) -> Words:
        """The text tokens that may follow the bytes, which must be the start of a match."""
        matcher = grammar.matcher()
        assert isinstance(matcher, HostedMatcher)
        matcher.assume([self.byte_tokens[byte] for byte in text])
        return self.words(matcher)

    def words(self, matcher: BackendMatcher, allowed: Words | None = None) -> Words:
        """The matcher's mask at the logits' width, within `allowed`: by default, the text."""
        words = np.zeros(num_words(self._padded.logits_width), dtype=np.int32)
        matcher.fill_mask(words)
        return words[: len(self.text_words)] & (self.text_words if allowed is None else allowed)


def _is_modest(regex: str) -> bool:
    optionals = sum(map(regex.count, ("?", "*", "{0"))) - regex.count("(?:")
    return len(regex) <= _MAX_TRUSTED_REGEX and optionals <= _MAX_TRUSTED_OPTIONALS
