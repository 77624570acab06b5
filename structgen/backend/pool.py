"""The backends of one vocabulary, each built when it is first chosen."""

import threading
from functools import cached_property

import numpy as np

from structgen.backend import registry, sandbox
from structgen.backend.protocol import Backend, BackendGrammar, BackendMatcher, refusal
from structgen.limits import Deadline, Late, Limits, LoopBudget, in_force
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
        self._rehearsals: set[Deadline] = set()

    @cached_property
    def token_ids(self) -> dict[bytes, int]:
        """The text tokens by their bytes."""
        return {token: i for i, token in enumerate(self.vocabulary.tokens) if token is not None}

    def backend(self, name: str) -> Backend:
        """Building one takes up to a second."""
        if name not in self._backends:
            build = registry.load(name)
            with self._locks.setdefault(name, threading.Lock()):
                if name not in self._backends:
                    self._backends[name] = build(self._padded)
        return self._backends[name]

    def compile(
        self, backend_name: str, kind: str, text: str, deadline: Deadline
    ) -> BackendGrammar:
        """Every failure is a `ConstraintError`, and past the deadline nothing runs on."""
        deadline.check()
        data = None
        if not (kind == "regex" and _is_modest(text) and registry.load(backend_name).self_limiting):
            data = self.rehearse(backend_name, kind, text, deadline)
        try:
            with deadline.paused():
                backend = self.backend(backend_name)
            return backend.compile(kind, text) if data is None else backend.load(kind, text, data)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # A Rust panic is no Exception.
            raise refusal(backend_name, error) from error

    def rehearse(self, backend_name: str, kind: str, text: str, deadline: Deadline) -> bytes | None:
        """Compile in a helper process alone, and return what the backend dumps."""
        self._rehearsals.add(deadline)
        deadline.step_aside()
        try:
            return sandbox.compile_apart(
                backend_name, kind, text, self._padded, self.limits, deadline
            )
        finally:
            self._rehearsals.discard(deadline)

    def mask_after(self, grammar: BackendGrammar, text: bytes) -> Words:
        """The text tokens that may follow the bytes, which must be the start of a match."""
        if isinstance(in_force(), LoopBudget):
            raise Late
        matcher = grammar.matcher()
        for byte in text:
            if not matcher.accept_token(self.byte_tokens[byte]):
                raise RuntimeError(f"the backend rejected {text!r}")
        return self.words(matcher)

    def words(self, matcher: BackendMatcher, allowed: Words | None = None) -> Words:
        """The matcher's mask at the logits' width, within `allowed`: by default, the text."""
        words = np.zeros(num_words(self._padded.logits_width), dtype=np.int32)
        matcher.fill_mask(words)
        return words[: len(self.text_words)] & (self.text_words if allowed is None else allowed)

    def releases_gil(self, backend_name: str) -> bool:
        return registry.load(backend_name).releases_gil

    def close(self) -> None:
        """Stop this pool's running compiles, and the helper processes that are idle."""
        for deadline in list(self._rehearsals):
            deadline.cancel()
        sandbox.stop_idle()


def _is_modest(regex: str) -> bool:
    optionals = sum(map(regex.count, ("?", "*", "{0"))) - regex.count("(?:")
    return len(regex) <= _MAX_TRUSTED_REGEX and optionals <= _MAX_TRUSTED_OPTIONALS
