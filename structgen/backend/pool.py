"""The backends of one vocabulary, each built when it is first chosen."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

from structgen.backend import registry, sandbox
from structgen.backend.matchers import HostedGrammar, HostedMatcher, LocalGrammar, RemoteGrammar
from structgen.backend.protocol import Backend, BackendGrammar, BackendMatcher, refusal
from structgen.backend.sandbox_main import Source
from structgen.lazy import lazy
from structgen.limits import Deadline, Limits, off_the_clock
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
    """

    def __init__(self, vocabulary: Vocabulary, limits: Limits) -> None:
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
        self._compiling: set[Deadline] = set()

    @lazy
    def token_ids(self) -> dict[bytes, int]:
        """The text tokens by their bytes."""
        return {token: i for i, token in enumerate(self.vocabulary.tokens) if token is not None}

    def compile(self, backend_name: str, kind: str, text: str, deadline: Deadline) -> HostedGrammar:
        """Every failure is a `ConstraintError`, and past the deadline nothing runs on."""
        deadline.check()
        backend_type = registry.load(backend_name)
        # A subclass can change anything, so it does not inherit this promise.
        if not vars(backend_type).get("bounded"):
            with self._stoppable(deadline):
                place = sandbox.Place(backend_name, self._padded)
                return RemoteGrammar(place, Source(kind, text), self.limits, deadline)
        data = None
        if not (kind == "regex" and backend_type.self_limiting and _is_modest(text)):
            data = self.rehearse(backend_name, kind, text, deadline)
        try:
            return LocalGrammar(partial(Source(kind, text, data).build, self.backend(backend_name)))
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # A Rust panic is no Exception.
            raise refusal(backend_name, error) from error

    def backend(self, name: str) -> Backend:
        """In this process, where nothing can stop it. Building one takes up to a second."""
        if name not in self._backends:
            with off_the_clock(), self._locks.setdefault(name, threading.Lock()):
                if name not in self._backends:
                    self._backends[name] = registry.load(name)(self._padded)
        return self._backends[name]

    def rehearse(self, backend_name: str, kind: str, text: str, deadline: Deadline) -> bytes | None:
        """Compile in a helper process alone, and return what the backend dumps."""
        place = sandbox.Place(backend_name, self._padded)

        def work(helper: sandbox.Helper) -> bytes | None:
            return helper.compile(place, Source(kind, text), self.limits, deadline, None)[0]

        with self._stoppable(deadline):
            return sandbox.run(place, deadline, work)

    @contextmanager
    def _stoppable(self, deadline: Deadline) -> Iterator[None]:
        self._compiling.add(deadline)
        try:
            yield
        finally:
            self._compiling.discard(deadline)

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

    def close(self) -> None:
        """Stop this pool's running compiles, and the helper processes that are idle."""
        for deadline in list(self._compiling):
            deadline.cancel()
        sandbox.stop_idle()


def _is_modest(regex: str) -> bool:
    optionals = sum(map(regex.count, ("?", "*", "{0"))) - regex.count("(?:")
    return len(regex) <= _MAX_TRUSTED_REGEX and optionals <= _MAX_TRUSTED_OPTIONALS
