"""One request's record in the scheduler: its matcher, its reasoning, and why it ends."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from vllm.v1.structured_output.backend_types import StructuredOutputGrammar

from structgen.constraint import Constraint
from structgen.errors import ConstraintError
from structgen.grammar import Grammar, GrammarManager, Matcher
from structgen.grammar.shortcut import Shortcut
from structgen.grammar.stop_strings import StopStrings
from structgen.vllm.messages import Failed, Refused, Steered, StoppedAtString, Verdict
from structgen.vllm.scheduler.stop_strings import TokenStops
from structgen.vocabulary import Vocabulary

NO_ANSWER = "the model ended its output while it was still reasoning, so there is no answer"


@dataclass(frozen=True)
class Shared:
    """What is the same for all requests of one scheduler.

    `reasoning_end` is the tokens that end reasoning: empty where vLLM does not know them, and
    None where no constraint waits for that. With a scheduler on each rank the engine is
    `in_unison`: all must decide alike, so nothing may depend on how long something took.
    """

    manager: GrammarManager
    vocabulary: Vocabulary
    model_config: Any
    reasoning_end: tuple[int, ...] | None
    in_unison: bool
    # The most tokens that a step can sample for one request.
    stride: int
    # Set where jump-forward is on.
    encode: Callable[[str], list[int]] | None

    @property
    def steps_plainly(self) -> bool:
        """Whether no matcher is asked about tokens that it may not keep."""
        return self.stride == 1 and self.reasoning_end is None and not self.in_unison


class RequestGrammar(Shortcut):
    """A request holds this as `_structgen`. Once it is bound no method raises, since that would
    end the engine: a fault ends the request instead.
    """

    matcher: Matcher
    # The matcher again, once accepting a token is all there is to do at a step.
    plain: Matcher | None = None
    # Whether the constraint has started, which it does where reasoning ends.
    answering = False
    # The position in the output from which the end of reasoning is forced.
    leaves_reasoning_at: int | None = None
    # The first of this step's rows that has no mask, though its drafts may all be accepted.
    unmasked_from: int | None = None
    # While there is a compile to wait for, and afterwards how long that took.
    compiling: Future[Grammar] | None = None
    compile_seconds: float | None = None
    verdict: Verdict | None = None
    grammar: Grammar | None = None

    _budget: int | None = None
    _hurried = _released = False
    _stops: TokenStops | None = None
    _stops_in_reasoning: TokenStops | None = None
    _forced: tuple[int, list[int]] = (-1, [])

    def __init__(self, shared: Shared, constraint: Constraint) -> None:
        super().__init__()
        self._shared = shared
        self._manager = shared.manager
        self.constraint = constraint

    def bind(self, grammar: Grammar, request: Any) -> None:
        """Raises `ConstraintError` for a budget that is too small."""
        shared, params = self._shared, request.sampling_params
        self._stop_token_ids = params.all_stop_token_ids
        if grammar.closes:
            room = shared.model_config.max_model_len - request.num_prompt_tokens
            self._budget = min(request.max_tokens, room)
        self.matcher = grammar.matcher(self._budget, stop_token_ids=self._stop_token_ids)
        if params.stop:
            stops = StopStrings(params.stop, params.include_stop_str_in_output, grammar)
            self._stops = TokenStops(stops, shared.vocabulary)
        self.grammar = grammar
        if self._released:  # It was aborted as its compile ended.
            self.release()
        if shared.reasoning_end is None:
            self.start_answer()
        elif shared.reasoning_end:
            if params.stop:
                stops = StopStrings(params.stop, False, None)
                self._stops_in_reasoning = TokenStops(stops, shared.vocabulary)
            if self._budget is not None:
                last = self._budget - grammar.min_tokens() - len(shared.reasoning_end)
                self.leaves_reasoning_at = last if last >= 0 else None
                self._hurried = last >= 0

    def refuse(self, error: Exception) -> ConstraintError:
        """Note why the request cannot start."""
        if not isinstance(error, ConstraintError):
            error = ConstraintError(f"the compile failed: {error!r}")
        self.verdict = Refused(error.reason, error.pointer, error.hint)
        return error

    def start_answer(self, position: int = 0) -> None:
        """`position` is the number of tokens before it."""
        self.answering = True
        self._hurried = self._hurried and position > (self.leaves_reasoning_at or 0)
        if self._stops is None:
            self.plain = self.matcher

    def reserve(self, num_tokens: int, answer: Sequence[int]) -> None:
        """Take reasoning's tokens off the budget. `answer` is what has followed them."""
        if self._budget is None or self.grammar is None or self.matcher.error:
            return
        try:
            # With too little left, the output is cut off like any other.
            for budget in (self._budget - num_tokens, None):
                with suppress(ConstraintError):
                    matcher = self.grammar.matcher(budget, stop_token_ids=self._stop_token_ids)
                    if matcher.validate_tokens(answer) == len(answer):
                        self.matcher = matcher
                        return
        except BaseException as error:
            self._manager.fail(self.matcher, error)

    def leave_reasoning(self, position: int) -> bool:
        """Have the end of reasoning written from there on. False if that cannot be done."""
        at = self.leaves_reasoning_at
        if not self._shared.reasoning_end or (at is not None and at <= position):
            return False
        self.leaves_reasoning_at, self._hurried = position, False
        return True

    def commit(self, request: Any, token_ids: list[int], first: int) -> bool:
        """Take a step's tokens, of which the answer's start at `first`: past them, if not yet."""
        before = request.num_output_tokens - len(token_ids)
        skipped = request.sampling_params.min_tokens - before
        if first > len(token_ids):
            stops = self._stops_in_reasoning
            if stops is not None and stops.find(token_ids, 0, skipped):
                self.leave_reasoning(request.num_output_tokens)
            return True
        if not self.answering:
            self.reserve(before + first, token_ids[first : first + 1])
            self.start_answer(before + first)
        if not self._manager.accept(self.matcher, token_ids[first:]):
            return self.reject(token_ids)
        if self._stops is not None and not self.matcher.steered:
            # An end id is never text, even one that has bytes.
            text_ids = token_ids[:-1] if self.matcher.is_terminated() else token_ids
            try:
                self.verdict = self._stops.find(text_ids, first, skipped)
            except BaseException as error:
                self._manager.fail(self.matcher, error)
                return self.reject(token_ids)
            if self.verdict is not None:
                self._stops = None
        return True

    def reject(self, token_ids: Sequence[int]) -> bool:
        """Always False, at which vLLM ends the request as "error"."""
        self.verdict = Failed(
            self.matcher.error
            or f"tokens {list(token_ids)} break the constraint: allowed_token_ids, bad_words or "
            "another setting may have banned all that it allows"
        )
        return False

    def judge_stop(self) -> None:
        """vLLM has seen an end id, and is about to report "stop"."""
        if isinstance(self.verdict, StoppedAtString):
            return
        if not self.matcher.is_terminated():
            self.verdict = Failed(NO_ANSWER)
        elif self._budget is not None and (self._hurried or self.matcher.steered):
            self.verdict = Steered()

    def forced(self, position: int) -> list[int] | None:
        """For jump-forward: the tokens that must follow, as many as one step can sample.

        They are found once for each `position` in the output. None says that they are late.
        """
        encode, limit = self._shared.encode, self._shared.stride
        if encode is None or not self.answering or self.matcher.error:
            return []
        if self._forced[0] != position:
            token_ids: list[int] | None
            try:
                if self._shared.in_unison:
                    token_ids = self.matcher.forced_tokens(encode, limit)
                else:
                    token_ids = self._manager.step_forced(self.matcher, encode, limit)
            except BaseException as error:
                self._manager.fail(self.matcher, error)
                return []
            if token_ids is None:
                return None
            self._forced = position, token_ids
        return self._forced[1]

    def is_ready(self, position: int) -> bool:
        """Whether a step could have all that it needs of this request at once."""
        return not self.answering or (
            self.forced(position) is not None
            and self._manager.step_masks([self.matcher])[0] is not None
        )

    def release(self) -> None:
        """The request has ended: stop the work that is being done for it."""
        self._released = True
        if (compiling := self.compiling) is not None:
            compiling.cancel()
        if self.grammar is not None:
            self._manager.release(self.matcher)

    # vLLM calls these two, about drafts and about tokens that may end reasoning.

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        manager, matcher = self._manager, self.matcher
        if self.answering and not self._shared.in_unison:
            return tokens[: manager.validate(matcher, tokens)]
        count = 0
        while count < len(tokens) and manager.accept(matcher, tokens[count : count + 1]):
            count += 1
        manager.rollback(matcher, count)
        return tokens[:count]

    def is_terminated(self) -> bool:
        return self.grammar is None or self.matcher.is_terminated()


StructuredOutputGrammar.register(RequestGrammar)
