"""What a matcher drives: the cursor's grammars and the backends' own look alike from here."""

from collections.abc import Sequence
from typing import Protocol

from structgen.vocabulary.mask import Mask


class Recognizer(Protocol):
    """One output's way through a grammar. It knows nothing of end-of-sequence ids."""

    def mask(self) -> Mask:
        """The tokens that may follow, at the logits' width."""

    def ready_mask(self) -> Mask | None:
        """`mask`, if it is known without any work."""

    def advance(self, token_id: int) -> bool:
        """Take one step, if the token is in the mask. On False nothing has moved."""

    def advance_bytes(self, data: bytes) -> bool:
        """Take one step over bytes that need not be a token. On False nothing has moved."""

    def rollback(self, num_steps: int) -> None: ...

    def is_complete(self) -> bool:
        """Whether the output satisfies the constraint if it ends here."""

    def forced_bytes(self) -> bytes:
        """Bytes that every continuation starts with. May be fewer than there are."""


class Compiled(Protocol):
    """A compiled constraint, shared by requests and threads."""

    @property
    def backend(self) -> str: ...

    @property
    def warnings(self) -> Sequence[str]:
        """What is not enforced, each by pointer."""

    @property
    def size_bytes(self) -> int: ...

    def start(self) -> Recognizer: ...
