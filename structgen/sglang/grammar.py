"""One request's grammar object, and the waiting for its masks."""

import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from sglang.srt.constrained.base_grammar_backend import BaseGrammarObject, InvalidGrammarObject

from structgen.errors import ConstraintError
from structgen.masks import MaskLedger, MaskTable
from structgen.runtime.guide import Guide
from structgen.runtime.hints import for_http
from structgen.runtime.manager import Manager
from structgen.runtime.options import NAME
from structgen.sglang.stop_patterns import StopPatterns

_POLL_SECONDS = 0.05
# A request may hold up its batch for `mask_seconds` in all, and so much more for each token.
_WAIT_SECONDS_PER_TOKEN = 0.02


class Runner:
    """What the requests of one scheduler share. SGLang cannot leave one out of a step."""

    def __init__(self, manager: Manager) -> None:
        self.manager = manager
        width = manager.masks.vocabulary.logits_width
        self.ledger = MaskLedger(width, everything=manager.masks.everything)
        self.table = MaskTable()
        self.rank_groups: list[Any] = []  # of the ranks that run the same batches
        self.put_off: dict[Grammar, int] = {}  # tokens that are no lookups, and end no output
        self.ended: list[Guide] = []  # The collector may add to it at any time.

    def take_tokens(self) -> None:
        """Have the guides accept the tokens that were put off, all in one run."""
        if tokens := self.put_off:
            self.put_off = {}
            self.run(list(tokens), lambda grammar: grammar.guide.accept(tokens[grammar]))

    def begin_step(self) -> None:
        self.take_tokens()
        while self.ended:
            self.manager.release(self.ended.pop())
        self.manager.begin_step()

    def run(self, grammars: Sequence["Grammar"], work: Callable[["Grammar"], object]) -> None:
        """`Manager.run`, until none is late. One that keeps the batch waiting fails."""
        manager = self.manager
        late = manager.run(grammars, work)
        while late:
            began = time.monotonic()
            manager.wait(_POLL_SECONDS)
            share = (time.monotonic() - began) / len(late)
            due, waiting = list[Grammar](), list[Grammar]()
            for grammar in late:
                grammar.note_wait(share)
                is_waiting = grammar.guide.error is None and manager.is_waiting(grammar.guide)
                (waiting if is_waiting else due).append(grammar)
            late = waiting + manager.run(due, work)


class Grammar(BaseGrammarObject):  # type: ignore[misc]
    """A fault is kept in the guide, and becomes the request's `failure` on all ranks at once."""

    failure: str | None = None
    has_told_start = False  # the front end knows where the answer starts

    def __init__(self, guide: Guide, runner: Runner, patterns: StopPatterns | None) -> None:
        super().__init__()
        self.guide = guide
        self.runner = runner
        self._patterns = patterns
        self._waited = 0.0
        # SGLang drops an aborted request in many places, and tells its grammar in none.
        self.release = weakref.finalize(self, runner.ended.append, guide)

    def accept_token(self, token: int) -> None:
        guide, runner = self.guide, self.runner
        if self in runner.put_off:
            runner.take_tokens()
        if not guide.follow(token):
            runner.put_off[self] = token
            if guide.policy.stop or token in guide.policy.end_ids:  # SGLang asks at once.
                runner.take_tokens()
        if patterns := self._patterns:
            runner.take_tokens()
            vocabulary = runner.manager.masks.vocabulary
            runner.run([self], lambda _: patterns.end_at_match(guide, vocabulary))

    def is_terminated(self) -> bool:
        return self.guide.ending is not None

    def note_wait(self, seconds: float) -> None:
        self._waited += seconds
        allowed = self.runner.manager.limits.mask_seconds
        allowed += _WAIT_SECONDS_PER_TOKEN * len(self.guide.token_ids)
        if self._waited > allowed and self.guide.error is None:
            self.guide.fail(TimeoutError(f"its masks held up the batch for over {allowed:.1f} s"))


class Opening(Future[Any]):
    """A compile, which gets on whenever SGLang's loop asks about it."""

    def __init__(self, grammar: Grammar, on_open: Callable[[Guide], None]) -> None:
        super().__init__()
        self._grammar = grammar
        self._on_open = on_open

    def done(self) -> bool:
        if super().done():
            return True
        grammar, manager = self._grammar, self._grammar.runner.manager
        guide = grammar.guide
        manager.wait(0)
        if manager.is_moving_to_host(guide):
            manager.begin_step(busy=False)  # SGLang sleeps between its questions in any case.
        is_due = not (manager.is_waiting(guide) or manager.is_moving_to_host(guide))
        if not is_due or manager.run([grammar], lambda _: guide.open()):
            manager.flush()
            return False
        self._on_open(guide)
        if refusal := guide.refusal:
            hint = for_http(refusal.hint, f"custom_params.{NAME}.")
            refusal = ConstraintError(refusal.reason, pointer=refusal.pointer, hint=hint)
        self.set_result(InvalidGrammarObject(str(refusal)) if refusal else grammar)
        return True
