"""One request's matcher, in the form that vLLM's scheduler drives."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from vllm.v1.structured_output.backend_types import StructuredOutputGrammar

from structgen.errors import ConstraintError
from structgen.grammar import Grammar, Matcher
from structgen.vllm.scheduler.stop_strings import StopStrings
from structgen.vllm.verdict import Verdict

if TYPE_CHECKING:
    from structgen.vllm.scheduler.host import Host


class RequestGrammar:
    """No method raises, since that would end the engine: a fault ends the request instead.

    `direct` is the matcher once the request's reasoning is over, and None until then.
    If accepting a token is then all there is to do, the request holds the matcher itself as
    `_structgen_plain`, which spares the step loop this object.
    """

    def __init__(self, host: "Host", grammar: Grammar, request: Any) -> None:
        params = request.sampling_params
        self._host = host
        self._manager = host.manager
        self._grammar = grammar
        self._stop_token_ids = tuple(sorted(params.all_stop_token_ids - host.eos_token_ids))
        self._budget: int | None = None
        if grammar.constraint.close_on_limit:
            self._budget = min(request.max_tokens, host.max_model_len - request.num_prompt_tokens)
        self.matcher = grammar.matcher(self._budget, stop_token_ids=self._stop_token_ids)
        self._stops = None
        if params.stop:
            included = params.include_stop_str_in_output
            self._stops = StopStrings(params.stop, included, grammar, host.vocabulary)
        self._num_accepted = 0
        self._forced: tuple[int, list[int]] = (-1, [])
        self.direct: Matcher | None = None
        if not host.waits_for_reasoning:
            self._start_answer(request)

    def _start_answer(self, request: Any) -> None:
        self.direct = self.matcher
        if self._stops is None and self._budget is None:
            request._structgen_plain = self.matcher

    def reserve(self, num_tokens: int, answer: Sequence[int] = ()) -> None:
        """Take reasoning's tokens off the budget. `answer` is what has followed them."""
        if self._budget is None or self.matcher.error or self.matcher.steered:
            return
        try:
            # With too little left, the output is cut off like any other.
            for budget in (self._budget - num_tokens, None):
                with suppress(ConstraintError):
                    matcher = self._new_matcher(budget)
                    if all(map(matcher.accept_token, answer)):
                        self.matcher = matcher
                        return
        except BaseException as error:
            self.fail(error)

    def _new_matcher(self, budget: int | None) -> Matcher:
        return self._grammar.matcher(budget, stop_token_ids=self._stop_token_ids)

    def commit(self, request: Any, token_ids: list[int], vllm_accept: Any) -> bool:
        """Take sampled tokens. `vllm_accept` finds where reasoning ends among them."""
        first = 0
        if self.direct is not None:
            accepted = self._manager.accept(self.matcher, token_ids)
        else:
            accepted = vllm_accept(request, token_ids) and not self.matcher.error
            first = len(token_ids) - self._num_accepted
            if request.structured_output_request.reasoning_ended:
                self.reserve(request.num_output_tokens - self._num_accepted, token_ids[first:])
                self._start_answer(request)
        if not accepted:
            return self.refuse(request, token_ids)
        if self.matcher.steered:
            if self.matcher.is_terminated():
                request.stop_reason = Verdict("steered").encode()
        elif self._stops is not None:
            before = request.num_output_tokens - len(token_ids)
            skipped = request.sampling_params.min_tokens - before
            # An end id is never text, even one that has bytes.
            text_ids = token_ids[:-1] if self.matcher.is_terminated() else token_ids
            try:
                verdict = self._stops.find(text_ids, first, skipped)
            except BaseException as error:
                self.fail(error)
                return self.refuse(request, token_ids)
            if verdict is not None:
                request.stop_reason = verdict.encode()
                self._stops = None
        return True

    def forced(self, encode: Callable[[str], list[int]], limit: int, position: int) -> list[int]:
        """Found once for each `position` in the output."""
        if self.direct is None or self.matcher.error:
            return []
        if self._forced[0] != position:
            try:
                self._forced = position, self.matcher.forced_tokens(encode, limit=limit)
            except BaseException as error:
                self.fail(error)
                return []
        return self._forced[1]

    def refuse(self, request: Any, token_ids: Sequence[int]) -> bool:
        """Always False, at which vLLM ends the request as "error"."""
        message = self.matcher.error or (
            f"tokens {list(token_ids)} break the constraint: allowed_token_ids, bad_words or "
            "another setting may have banned all that it allows"
        )
        request.stop_reason = Verdict("error", message).encode()
        return False

    def fail(self, error: BaseException) -> None:
        """A Rust panic is no `Exception`, so callers catch everything."""
        if isinstance(error, KeyboardInterrupt | SystemExit):
            raise error
        self.matcher.error = self.matcher.error or f"the matcher failed: {error!r}"

    # vLLM calls the rest, for drafts and around the end of reasoning.

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        if tokens and not self._manager.accept(self.matcher, tokens):
            return False
        self._num_accepted += len(tokens)
        return True

    def rollback(self, num_tokens: int) -> None:
        self._num_accepted -= num_tokens
        try:
            self.matcher.rollback(num_tokens)
        except BaseException as error:
            self.fail(error)

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        try:
            return tokens[: self.matcher.validate_tokens(tokens)]
        except BaseException as error:
            self.fail(error)
            return []

    def fill_bitmask(self, bitmask: Any, batch_index: int) -> None:
        """The host reads the mask itself, so that it keeps its id."""
        self._host.filled[batch_index] = self._manager.masks([self.matcher])[0]

    def is_terminated(self) -> bool:
        return self.matcher.is_terminated()


StructuredOutputGrammar.register(RequestGrammar)
