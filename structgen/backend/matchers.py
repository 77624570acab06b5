"""A backend's grammars and matchers as structgen holds them.

A matcher here is its list of tokens. The backend's own matcher catches up only when there is a
question, and can be replaced at any time: after a failure, or when its process is gone.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol, TypeVar

import numpy as np

from structgen.backend.protocol import BackendGrammar
from structgen.backend.session import Question, Session
from structgen.limits import off_the_clock, tick, uninterrupted
from structgen.vocabulary.mask import Words

T = TypeVar("T")


class HostedGrammar(Protocol):
    size_bytes: int

    def matcher(self) -> "HostedMatcher": ...


class HostedMatcher(ABC):
    """A `BackendMatcher`."""

    def __init__(self) -> None:
        self._tokens: list[int] = []
        self._synced = 0  # how many of them the session is known to have
        self._complete: bool | None = None

    def assume(self, token_ids: Sequence[int]) -> None:
        """Step past tokens that are known to fit. The backend hears of it later."""
        self._tokens += token_ids
        self._complete = None

    def accept_token(self, token_id: int) -> bool:
        return self.accept_tokens([token_id])

    def accept_tokens(self, token_ids: Sequence[int]) -> bool:
        """All or nothing."""
        if accepted := self._ask(Session.accept, token_ids=token_ids):
            self.assume(token_ids)
            self._synced = len(self._tokens)
        return accepted

    def fits(self, token_ids: Sequence[int], to_the_end: bool = False) -> bool:
        """Whether the tokens may follow, and perhaps end the text. The position stays."""
        return self._ask(Session.fits, token_ids=token_ids, to_the_end=to_the_end)

    def rollback(self, num_tokens: int) -> None:
        if num_tokens:
            del self._tokens[-num_tokens:]
            self._synced = min(self._synced, len(self._tokens))
            self._complete = None

    def is_complete(self) -> bool:
        if self._complete is None:
            self._complete = self._ask(Session.is_complete)
        return self._complete

    def fill_mask(self, words: Words) -> None:
        mask, self._complete = self._ask(Session.look, num_words=len(words))
        words[:] = np.frombuffer(mask, np.int32)

    def forced_bytes(self) -> bytes:
        return self._ask(Session.forced_bytes)

    def _ask(self, method: Callable[..., T], **arguments: object) -> T:
        answer = self._answer(partial(method, **arguments))
        self._synced = len(self._tokens)
        return answer

    def _question(self, ask: "partial[T]") -> Question[T]:
        return Question(self._synced, self._tokens[self._synced :], ask)

    @abstractmethod
    def _answer(self, ask: "partial[T]") -> T:
        """A failure counts only on a grammar that nothing has used. Otherwise it tries one."""


@dataclass
class _Built:
    grammar: BackendGrammar
    used: bool = False


class LocalGrammar:
    """In this process. What its matchers share can break for good, and is then built again."""

    data: bytes | None = None  # what the backend dumped, if it was asked to

    def __init__(self, build: Callable[[], BackendGrammar]) -> None:
        self.build = build
        self.built = _Built(build())
        self.size_bytes = int(self.built.grammar.size_bytes)

    def matcher(self) -> "LocalMatcher":
        return LocalMatcher(self)


class LocalMatcher(HostedMatcher):
    def __init__(self, grammar: LocalGrammar) -> None:
        super().__init__()
        self._grammar = grammar
        self._session: Session | None = None

    def answer(self, question: Question[T]) -> T:
        """For a matcher in another process, which this one stands for."""
        self.rollback(len(self._tokens) - question.keep)
        self.assume(question.more)
        result = self._answer(question.ask)
        if question.ask.func is Session.accept and result:
            self.assume(question.ask.keywords["token_ids"])
        self._synced = len(self._tokens)
        return result

    def _answer(self, ask: "partial[T]") -> T:
        tick()
        built = self._grammar.built
        used, built.used = built.used or self._session is not None, True
        try:
            with uninterrupted():  # A backend may call our code, and must not be paused in it.
                self._session = self._session or Session(built.grammar)
                return self._session.answer(self._question(ask))
        except BaseException as error:  # A Rust panic is no Exception.
            self._session, self._synced = None, 0
            if not used or isinstance(error, KeyboardInterrupt | SystemExit):
                raise
        with off_the_clock():
            self._grammar.built = _Built(self._grammar.build())
        return self._answer(ask)
