"""A backend's grammars and matchers as the host holds them.

A matcher here is its list of tokens. The backend's own matcher catches up only when there is a
question, and can be replaced at any time: after a failure, or when its process is busy or gone.
"""

import itertools
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np

from structgen.backend import sandbox
from structgen.backend.protocol import BackendGrammar
from structgen.backend.sandbox_main import Failed, Server, Source
from structgen.backend.session import Question, Session
from structgen.limits import (
    Deadline,
    Late,
    Limits,
    LoopBudget,
    StepDeadline,
    in_force,
    off_the_clock,
)
from structgen.vocabulary.mask import Words

T = TypeVar("T")

# A question that took longer than this of late is not asked inside the step loop.
_BRIEF_SECONDS = 0.0005
_FADING = 0.9
# An automaton that is built on demand grows with the time spent in questions that are not brief.
_WORN_SECONDS = 0.5
_MAX_SPARE_COPIES = 4

_keys = itertools.count()


class HostedMatcher(ABC):
    """A `BackendMatcher`. Under a `LoopBudget`, a question that may take long raises `Late`."""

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
class _Copy:
    grammar: BackendGrammar
    used: bool = False
    wear: float = 0.0


class LocalGrammar:
    """For a bounded backend, in this process.

    Each matcher has a copy of the grammar to itself, since what a copy's matchers share can
    break for good, and makes them wait for each other. A sound copy passes to the next matcher.
    """

    def __init__(self, build: Callable[[], BackendGrammar]) -> None:
        first = build()
        self.build = build
        self.size_bytes = first.size_bytes
        self.spare = deque([_Copy(first)], _MAX_SPARE_COPIES)
        self.costs: dict[object, float] = {Session.look: _BRIEF_SECONDS}

    def matcher(self) -> HostedMatcher:
        return _LocalMatcher(self)


class _LocalMatcher(HostedMatcher):
    def __init__(self, grammar: LocalGrammar) -> None:
        super().__init__()
        self._grammar = grammar
        self._copy: _Copy | None = None
        self._session: Session | None = None
        self._wants_new = False

    def _answer(self, ask: "partial[T]") -> T:
        deadline, costs = in_force(), self._grammar.costs
        if isinstance(deadline, LoopBudget):
            deadline.check()
            if costs.get(ask.func, 0) >= _BRIEF_SECONDS:
                costs[ask.func] *= _FADING**0.1  # Some are asked nowhere else.
                raise Late
        copy = self._copy or self._take_copy(deadline)
        used, copy.used = copy.used, True
        if deadline:
            deadline.step_aside()
        began = time.thread_time()
        try:
            self._session = self._session or Session(copy.grammar)
            return self._session.answer(self._question(ask))
        except BaseException as error:  # A Rust panic is no Exception.
            self._copy, self._session, self._synced, self._wants_new = None, None, 0, True
            if not used or isinstance(error, KeyboardInterrupt | SystemExit):
                raise
        finally:
            spent = time.thread_time() - began
            costs[ask.func] = _FADING * costs.get(ask.func, 0) + (1 - _FADING) * spent
            copy.wear += max(spent - 10 * _BRIEF_SECONDS, 0)
        return self._answer(ask)

    def _take_copy(self, deadline: Deadline | None) -> _Copy:
        try:
            copy = None if self._wants_new else self._grammar.spare.pop()
        except IndexError:
            copy = None
        if copy is None:
            if isinstance(deadline, LoopBudget):
                raise Late
            with off_the_clock():
                copy = _Copy(self._grammar.build())
        self._copy, self._wants_new = copy, False
        return copy

    def __del__(self) -> None:
        if self._copy and self._copy.wear < _WORN_SECONDS:
            self._grammar.spare.append(self._copy)


class RemoteGrammar:
    """For any other backend. Helper processes hold it, for as long as this object lives."""

    def __init__(
        self, place: sandbox.Place, source: Source, limits: Limits, deadline: Deadline
    ) -> None:
        self.place = place
        self.limits = limits
        self.key = key = next(_keys)
        data, size_bytes = sandbox.run(
            place, deadline, lambda helper: helper.compile(place, source, limits, deadline, key)
        )
        self.source = source._replace(data=data)
        self.size_bytes = size_bytes + len(data or b"")

    def matcher(self) -> HostedMatcher:
        return _RemoteMatcher(self)

    def __del__(self) -> None:
        sandbox.forget(self.key)


HostedGrammar = LocalGrammar | RemoteGrammar


class _RemoteMatcher(HostedMatcher):
    def __init__(self, grammar: RemoteGrammar) -> None:
        super().__init__()
        self._grammar = grammar
        self._key = next(_keys)
        self._helper: sandbox.Helper | None = None  # the one whose session is up to date

    def _answer(self, ask: "partial[T]") -> T:
        grammar = self._grammar
        deadline = in_force() or StepDeadline(grammar.limits.mask_seconds)
        if isinstance(deadline, LoopBudget):
            raise Late

        def put(helper: sandbox.Helper) -> T | Failed:
            return self._put(ask, deadline, helper)

        answer = sandbox.run(grammar.place, deadline, put, self._helper)
        if isinstance(answer, Failed) and not answer.on_new_grammar:
            answer = sandbox.run(grammar.place, deadline, put)
        if isinstance(answer, Failed):
            raise RuntimeError(answer.message)
        return answer

    def _put(self, ask: "partial[T]", deadline: Deadline, helper: sandbox.Helper) -> T | Failed:
        grammar = self._grammar
        if helper is not self._helper:
            self._synced = 0
        self._helper = None
        if self._key not in helper.keys and grammar.key not in helper.keys:
            again = _Borrowed(grammar.limits.compile_seconds, deadline)
            helper.compile(grammar.place, grammar.source, grammar.limits, again, grammar.key)
        helper.switches += self._key in helper.keys and self._key != helper.last_matcher
        helper.last_matcher = self._key
        helper.keys.add(self._key)
        answer: T | Failed = helper.call(
            deadline, Server.answer, grammar.key, self._key, self._question(ask)
        )
        if isinstance(answer, Failed):
            helper.keys -= {grammar.key, self._key}
        else:
            self._helper = helper
        return answer

    def __del__(self) -> None:
        sandbox.forget(self._key)


class _Borrowed(Deadline):
    """For a compile in a further helper, which is no part of the mask that needs it."""

    def __init__(self, seconds: float, owner: Deadline) -> None:
        super().__init__(seconds)
        self._owner = owner

    def charge(self, seconds: float) -> None:
        self._owner.charge(0)
        super().charge(seconds)
