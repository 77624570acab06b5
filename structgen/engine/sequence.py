"""One output in the making: its tokens, its place in the grammar, and when it ends."""

import random
from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np

from structgen.engine.bad_words import BadWords
from structgen.engine.messages import Ranked, Request, Sampling
from structgen.engine.outputs import CompletionOutput, Delta, FinishReason, Logprob
from structgen.engine.repeats import Repeats
from structgen.engine.text import Increments
from structgen.errors import ConstraintError, printable
from structgen.grammar import Grammar, GrammarManager, Matcher
from structgen.grammar.reasoning import Marker, Reasoning
from structgen.grammar.stop_strings import StopStrings
from structgen.vocabulary import Vocabulary
from structgen.vocabulary.mask import Mask


@dataclass(frozen=True)
class Shared:
    """What all sequences of an engine have in common."""

    vocabulary: Vocabulary
    special_names: dict[int, bytes]
    encode: Callable[[str], list[int]]
    manager: GrammarManager
    max_model_len: int
    bad_words: Callable[[tuple[str, ...]], BadWords]


class Sequence:
    """Construction raises `ConstraintError` if the budget is too small to close in.

    One that `is_late` waits for its matcher, and sits out steps until it `has_caught_up`.
    """

    def __init__(
        self,
        sequence_id: int,
        index: int,
        request: Request,
        grammar: Grammar | None,
        marker: Marker | None,
        seed: int,
        shared: Shared,
    ) -> None:
        self.id = sequence_id
        self.index = index
        self.request = request
        self.token_ids = list(request.prompt_token_ids)
        self.finish_reason: FinishReason | None = None
        self.is_late = False

        self._params = params = request.params
        self._shared = shared
        self._grammar = grammar
        self._random = random.Random(f"{seed}/{index}")
        self._uniform = self._random.random()
        self._repeats = Repeats(params, request.prompt_token_ids)
        self._bad_words = shared.bad_words(tuple(params.bad_words)) if params.bad_words else None
        context_left = shared.max_model_len - len(self.token_ids)
        self._max_tokens = min(params.max_tokens or context_left, context_left)
        self._stop_ids = tuple(params.stop_token_ids or ())
        eos_ids = () if params.ignore_eos and not grammar else shared.vocabulary.eos_token_ids
        self._end_ids = tuple(dict.fromkeys((*eos_ids, *self._stop_ids)))
        self._closes = grammar is not None and grammar.constraint.close_on_limit
        if grammar and not self._end_ids:
            raise ConstraintError(
                "the model has no end-of-sequence token", hint="name one in stop_token_ids"
            )

        self._answer = bytearray()
        self._stops = StopStrings(params.stop or (), params.include_stop_str_in_output, grammar)
        self._logprobs: list[dict[int, Logprob]] = []
        self._stop_reason: str | int | None = None
        self._error: str | None = None
        self._complete = False
        self._increments = Increments(), Increments()
        self._num_reported = len(self.token_ids)

        self._matcher = self._new_matcher()
        self._hurried = False
        self._closing_budget: int | None = None
        self._reasoning = self._thinking = self._start_reasoning(marker) if marker else None

    @property
    def num_generated(self) -> int:
        return len(self.token_ids) - len(self.request.prompt_token_ids)

    @property
    def matcher(self) -> Matcher | None:
        """The matcher that decides the next token, if one does."""
        return None if self._thinking else self._matcher

    def has_caught_up(self) -> bool:
        assert self._matcher is not None
        self.is_late = self._shared.manager.is_late(self._matcher)
        return not self.is_late

    def thinking_mask(self) -> Mask | None:
        try:
            return self._thinking.mask() if self._thinking else None
        except BaseException as error:
            self._fail(error)
            return None

    def sampling(self, mask: Mask | None) -> Sampling:
        params = self._params
        return Sampling(
            temperature=params.temperature,
            top_k=params.top_k,
            top_p=params.top_p,
            uniform=self._uniform,
            banned=self._banned(mask),
            logprobs=params.logprobs,
            min_p=params.min_p,
            penalties=self._repeats.penalties(self.token_ids),
        )

    def advance(self, token_id: int, ranked: Ranked | None) -> None:
        """Take a sampled token."""
        self._uniform = self._random.random()
        try:
            self._append(token_id, ranked)
        except BaseException as error:
            self._fail(error)

    def jump(self) -> int:
        """Take the tokens that need no forward pass. Returns how many there were."""
        before = len(self.token_ids)
        try:
            self._end_at_the_limit()
            while self._jumps() and (forced := self._forced_tokens()):
                for token_id in forced:
                    if not self.finish_reason:
                        self._append(token_id, None)
        except BaseException as error:
            self._fail(error)
        return len(self.token_ids) - before

    def finish(self, reason: FinishReason, error: str | None = None) -> None:
        if not self.finish_reason:
            self.finish_reason, self._error = reason, error
            if self._matcher is not None:
                self._shared.manager.release(self._matcher)

    def delta(self) -> Delta:
        """What has been added since the last call."""
        final = self.finish_reason is not None
        held_back = 0 if final else self._stops.num_held_back()
        answer = bytes(self._answer[: len(self._answer) - held_back])
        thoughts = self._reasoning.text(final) if self._reasoning else b""
        token_ids = self.token_ids[self._num_reported :]
        self._num_reported = len(self.token_ids)
        return Delta(
            index=self.index,
            text=self._increments[0].take(answer, final),
            reasoning=self._increments[1].take(thoughts, final),
            token_ids=token_ids,
            output=self._output(answer, thoughts) if final else None,
        )

    def _banned(self, mask: Mask | None) -> tuple[int, ...]:
        """A ban gives way where the constraint would be left with no token."""
        banned: tuple[int, ...] = ()
        if self.num_generated < self._params.min_tokens and _allows_more(mask, self._end_ids):
            banned = self._end_ids
        if self._bad_words:
            output = self.token_ids[len(self.request.prompt_token_ids) :]
            bad = self._bad_words.banned(output)
            if mask is not None and self.matcher is not None:
                bad |= self._bad_words.doomed(output, mask, self._forced_after)
            if _allows_more(mask, bad := bad.union(banned)):
                banned = tuple(bad)
        return banned

    def _forced_after(self, token_id: int) -> list[int]:
        """Not for a grammar, whose backend may be slow. A time limit would let load change text."""
        matcher, constraint = self.matcher, self.request.constraint
        if matcher is None or constraint is None or constraint.kind == "grammar":
            return []
        try:
            if not matcher.accept_token(token_id):
                return []
            forced = matcher.forced_tokens(self._shared.encode)
            matcher.rollback(1)
        except BaseException as error:
            self._fail(error)
            return []
        return forced

    def _new_matcher(self) -> Matcher | None:
        if self._grammar is None:
            return None
        tokens_left = self._max_tokens - self.num_generated
        return self._grammar.matcher(tokens_left, stop_token_ids=self._stop_ids)

    def _start_reasoning(self, marker: Marker) -> Reasoning:
        budget = self._params.thinking_token_budget
        if self._grammar is None:
            return Reasoning(marker, budget)
        if self._closes:
            least = self._grammar.min_tokens() + len(marker.token_ids)
            if least > self._max_tokens:
                raise ConstraintError(
                    f"closing the reasoning and a valid document take {least} tokens, "
                    f"and the budget is {self._max_tokens}",
                    hint=f"raise max_tokens to at least {least}",
                )
            if budget is None or budget > self._max_tokens - least:
                budget = self._closing_budget = self._max_tokens - least
        return Reasoning(marker, budget, self._opens, self._end_ids)

    def _opens(self, data: bytes) -> bool:
        assert self._matcher is not None
        # A head start could lead where closing takes more tokens than were kept for it.
        if self._closes or not self._matcher.accept_bytes(data):
            return False
        self._matcher.rollback(1)
        return True

    def _jumps(self) -> bool:
        wanted = self._params.jump_forward and self._params.logprobs is None
        return wanted and not (self.finish_reason or self.is_late)

    def _forced_tokens(self) -> list[int]:
        if self._thinking:
            return self._thinking.forced_tokens()
        if self._matcher is None:
            return []
        tokens_left = self._max_tokens - self.num_generated
        forced = self._shared.manager.step_forced(self._matcher, self._shared.encode, tokens_left)
        if forced is None:
            self.is_late = True
            return []
        return forced or (list(self._end_ids[:1]) if self._must_end() else [])

    def _must_end(self) -> bool:
        """False also where it cannot tell yet, and is late."""
        matcher = self.matcher
        if matcher is None or matcher.error or not matcher.is_complete():
            return False
        (mask,) = self._shared.manager.step_masks([matcher])
        self.is_late = mask is None
        return not (matcher.error or _allows_more(mask, self._end_ids))

    def _end_at_the_limit(self) -> None:
        if not (self.finish_reason or self.is_late) and self.num_generated >= self._max_tokens:
            self._complete = self._must_end()
            if not self.is_late:
                self.finish("length")

    def _append(self, token_id: int, ranked: Ranked | None) -> None:
        matcher = self.matcher
        if matcher is not None and not self._shared.manager.accept(matcher, [token_id]):
            self.finish("error", matcher.error or f"the matcher rejected token {token_id}")
            return
        self.token_ids.append(token_id)
        if ranked is not None:
            self._logprobs.append(
                {
                    each: Logprob(logprob, rank, self._piece(each, True).decode(errors="replace"))
                    for each, logprob, rank in ranked
                }
            )

        if token_id in self._end_ids and not (self._thinking and self._grammar):
            self._stop_reason = token_id if token_id in self._stop_ids else None
            if self._params.include_stop_str_in_output and self._grammar is None:
                self._answer += self._piece(token_id, not self._params.skip_special_tokens)
            self._end()
        elif self._thinking:
            self._think(self._thinking, token_id)
        elif self._grammar and not self._shared.vocabulary.tokens[token_id]:
            self._answer += self._piece(token_id, not self._params.skip_special_tokens)
            self._stops.feed_special(token_id)
        else:
            self._write(self._piece(token_id, not self._params.skip_special_tokens))
        self._end_at_the_limit()

    def _think(self, thinking: Reasoning, token_id: int) -> None:
        if self._closing_budget is not None and self.num_generated > self._closing_budget:
            self._hurried = True
        if (after := thinking.accept(token_id)) is None:
            return
        self._thinking = None
        if self._closes:
            self._matcher = self._new_matcher()
        if after and self._matcher is not None and not self._matcher.accept_bytes(after):
            self.finish("error", f"the matcher rejected {after!r}, which followed the reasoning")
            return
        self._write(after)

    def _write(self, data: bytes) -> None:
        self._answer += data
        counts = self.num_generated > self._params.min_tokens
        if self._params.stop and (stop := self._stops.feed(data, counts=counts)):
            del self._answer[len(self._answer) - len(stop.surplus) :]
            self._stop_reason = stop.string
            self._end()

    def _end(self) -> None:
        self._complete = self._grammar is not None
        steered = self._hurried or (self._matcher is not None and self._matcher.steered)
        self.finish("length" if steered else "stop")

    def _fail(self, error: BaseException) -> None:
        """Callers catch everything, since a Rust panic is no `Exception`."""
        if self._matcher is None:
            self.finish("error", printable(f"{type(error).__name__}: {error}"))
        else:
            self._shared.manager.fail(self._matcher, error)
            self.finish("error", self._matcher.error)

    def _piece(self, token_id: int, with_special: bool) -> bytes:
        # A special token that the grammar names is part of the text that satisfies it.
        names = self._grammar.special_tokens if self._grammar else {}
        names = self._shared.special_names if with_special else names
        return self._shared.vocabulary.tokens[token_id] or names.get(token_id, b"")

    def _output(self, answer: bytes, thoughts: bytes) -> CompletionOutput:
        assert self.finish_reason is not None
        token_ids = self.token_ids[len(self.request.prompt_token_ids) :]
        output = CompletionOutput(
            index=self.index,
            text=answer.decode(errors="replace"),
            token_ids=token_ids,
            finish_reason=self.finish_reason,
            stop_reason=self._stop_reason,
            error=self._error,
            complete=self._complete,
        )
        if self._params.reasoning_end is not None:
            output.reasoning = thoughts.decode(errors="replace")
        if self._params.logprobs is not None:
            output.logprobs = self._logprobs
            steps = zip(self._logprobs, token_ids, strict=True)
            output.cumulative_logprob = sum(step[token_id].logprob for step, token_id in steps)
        return output


def _allows_more(mask: Mask | None, token_ids: Collection[int]) -> bool:
    """Whether the mask allows any token but these."""
    if mask is None:
        return True
    allowed = int(np.bitwise_count(mask.words.view(np.uint32)).sum())
    return allowed > len(token_ids) or allowed > sum(token_id in mask for token_id in token_ids)
