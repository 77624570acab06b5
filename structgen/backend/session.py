"""A backend's own matcher, and what it can be asked."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

import numpy as np

from structgen.backend.protocol import BackendGrammar

T = TypeVar("T")


class Session:
    """After an exception its position is unknown, and it is thrown away."""

    def __init__(self, grammar: BackendGrammar) -> None:
        self._matcher = grammar.matcher()
        self._depth = 0

    def answer(self, question: "Question[T]") -> T:
        self._go_back_to(question.keep)
        if not self.accept(question.more):
            raise RuntimeError("the backend rejected a token that it had allowed")
        return question.ask(self)

    def accept(self, token_ids: Sequence[int]) -> bool:
        """All or nothing."""
        depth = self._depth
        for token_id in token_ids:
            if not self._matcher.accept_token(token_id):
                self._go_back_to(depth)
                return False
            self._depth += 1
        return True

    def fits(self, token_ids: Sequence[int], to_the_end: bool) -> bool:
        if not to_the_end and (accepts_all := getattr(self._matcher, "accepts_all", None)):
            return bool(accepts_all(token_ids))
        depth = self._depth
        fits = self.accept(token_ids) and (not to_the_end or self.is_complete())
        self._go_back_to(depth)
        return fits

    def look(self, num_words: int) -> tuple[bytes, bool]:
        """The mask, and `is_complete`."""
        words = np.zeros(num_words, dtype=np.int32)
        self._matcher.fill_mask(words)
        return words.tobytes(), self.is_complete()

    def is_complete(self) -> bool:
        return bool(self._matcher.is_complete())

    def forced_bytes(self) -> bytes:
        return bytes(self._matcher.forced_bytes())

    def _go_back_to(self, depth: int) -> None:
        if depth < self._depth:
            self._matcher.rollback(self._depth - depth)
            self._depth = depth


@dataclass(slots=True)
class Question(Generic[T]):
    """Asked after the first `keep` of the session's tokens, and then `more`."""

    keep: int
    more: list[int]
    ask: "partial[T]"
