"""The backends of one vocabulary, each built when it is first chosen."""

import threading

import numpy as np

from structgen.errors import ConstraintError
from structgen.grammar import registry
from structgen.grammar.backend import Backend, BackendGrammar, BackendMatcher
from structgen.grammar.mask import Words, num_words, pack
from structgen.limits import Deadline, Limits
from structgen.vocabulary import Vocabulary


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
        self._text = pack(np.array([token is not None for token in vocabulary.tokens]))
        self._backends: dict[str, Backend] = {}
        self._locks: dict[str, threading.Lock] = {}

    def backend(self, name: str) -> Backend:
        """Building one takes up to a second, so a host may ask for its default at start-up."""
        if name not in self._backends:
            build = registry.load(name)
            with self._locks.setdefault(name, threading.Lock()):
                if name not in self._backends:
                    self._backends[name] = build(self._padded)
        return self._backends[name]

    def compile(
        self, backend_name: str, kind: str, text: str, deadline: Deadline
    ) -> BackendGrammar:
        """Every failure is a `ConstraintError`."""
        deadline.check()
        try:
            return self.backend(backend_name).compile(kind, text)
        except ConstraintError:
            raise
        except Exception as error:
            raise ConstraintError(f"backend {backend_name!r} failed: {error!r}") from error

    def words(self, matcher: BackendMatcher, allowed: Words | None = None) -> Words:
        """The matcher's mask at the logits' width, within `allowed`: by default, the text."""
        words = np.zeros(num_words(self._padded.logits_width), dtype=np.int32)
        matcher.fill_mask(words)
        return words[: len(self._text)] & (self._text if allowed is None else allowed)

    def releases_gil(self, backend_name: str) -> bool:
        return registry.load(backend_name).releases_gil

    def close(self) -> None:
        self._backends.clear()
