"""What a backend provides. docs/backends.md shows how to write one."""

from abc import ABC, abstractmethod
from collections.abc import Set
from typing import ClassVar, Protocol

import numpy as np

from structgen.errors import ConstraintError
from structgen.vocabulary import Vocabulary
from structgen.vocabulary.mask import Words, num_words, token_ids_of


class BackendMatcher(Protocol):
    """One output's position in a grammar. Used by one thread at a time."""

    def accept_token(self, token_id: int) -> bool:
        """Step past the token. On False the position has not moved."""

    def rollback(self, num_tokens: int) -> None:
        """Undo that many accepted tokens."""

    def is_complete(self) -> bool:
        """Whether the text so far is in the language."""

    def fill_mask(self, words: Words) -> None:
        """Set bit t % 32 of word t // 32 for exactly the tokens t that would be accepted.

        `words` arrives zeroed, with a bit for each token of the backend's vocabulary.
        """

    def forced_bytes(self) -> bytes:
        """Bytes that every continuation starts with. May be fewer than there are, or none."""


class BackendGrammar(Protocol):
    """A compiled grammar, shared by threads."""

    @property
    def size_bytes(self) -> int:
        """About how much memory it holds."""

    def matcher(self) -> BackendMatcher:
        """A matcher at the start. It is called often, and should be cheap."""


class Backend(ABC):
    """Turns grammars into token masks for one vocabulary. It knows nothing of end-of-sequence.

    The vocabulary has a token for each of the 256 bytes, so it may be wider than the logits.
    """

    kinds: ClassVar[Set[str]]
    """What `compile` takes. "regex" alone serves JSON Schema, regexes and choices."""

    self_limiting: ClassVar[bool] = False
    """Whether compiling any regex is quick and safe, so that no worker has to try it first."""

    bounded: ClassVar[bool] = False
    """Whether every step and mask ends soon, cannot crash, and releases the GIL. Only then do
    matchers run in the process that calls `compile_grammar`. A subclass must say so again."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary

    @abstractmethod
    def compile(self, kind: str, text: str) -> BackendGrammar:
        """Raise `ConstraintError` for what cannot be enforced. Called from several threads."""

    def dump(self, grammar: BackendGrammar) -> bytes | None:
        """Serialise in a worker, for `load` in another process. On None that compiles again."""
        return None

    def load(self, kind: str, text: str, data: bytes) -> BackendGrammar:
        """Rebuild in the host what `dump` wrote."""
        return self.compile(kind, text)


def refusal(name: str, error: BaseException) -> ConstraintError:
    """Whatever a backend raised, as a plain `ConstraintError` that any process can unpickle."""
    if isinstance(error, ConstraintError):
        return ConstraintError(error.reason, pointer=error.pointer, hint=error.hint)
    if isinstance(error, RecursionError):
        return ConstraintError(f"the constraint is nested too deeply for backend {name!r}")
    return ConstraintError(f"backend {name!r} failed: {type(error).__name__}: {str(error)[:600]}")


def try_out(grammar: BackendGrammar, vocabulary: Vocabulary) -> None:
    """Take a first step. Some grammars compile, and fail or hang only once they are run."""
    matcher = grammar.matcher()
    words = np.zeros(num_words(vocabulary.logits_width), dtype=np.int32)
    matcher.fill_mask(words)
    if words.any():
        if matcher.accept_token(token_ids_of(words).item(0)):
            matcher.rollback(1)
    elif not matcher.is_complete():
        raise ConstraintError("no text matches the grammar")
