"""One output in the making: its tokens, its place in the grammar, and when it ends."""

import math
import random
from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np

from structgen.engine.bad_words import BadWords
from structgen.engine.messages import Ranked, Request, Sampling
from structgen.engine.outputs import CompletionOutput, Delta, FinishReason, Logprob
from structgen.engine.repeats import Repeats
from structgen.engine.text import Increments
from structgen.engine.weights import Weights
from structgen.errors import ConstraintError
from structgen.limits import Late
from structgen.runtime.guide import Policy
from structgen.runtime.manager import Manager
from structgen.runtime.marker import Marker
from structgen.runtime.reasoning import Reasoning
from structgen.vocabulary import Vocabulary
from structgen.vocabulary.mask import Mask

_MAX_FORCED = 256  # tokens in one jump


@dataclass(frozen=True)
class Shared:
    """What all sequences of an engine have in common."""

    vocabulary: Vocabulary
    special_names: dict[int, bytes]
    manager: Manager
    max_model_len: int
    bad_words: Callable[[tuple[str, ...]], BadWords]


class Sequence:
    """`open`, `prepare` and `catch_up` are for `Manager.run`. One that `is_late` sits out steps."""

    def __init__(
        self,
        sequence_id: int,
        index: int,
        request: Request,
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
        self.num_sampled = self.num_retracted = 0  # of the model's own tokens: kept, and not

        self._params = params = request.params
        self._shared = shared
        self._random = random.Random(f"{seed}/{index}")
        self._uniform = self._random.random()
        self._repeats = Repeats(params, request.prompt_token_ids)
        self._bad_words = shared.bad_words(tuple(params.bad_words)) if params.bad_words else None
        context_left = shared.max_model_len - len(self.token_ids)
        self._max_tokens = min(params.max_tokens or context_left, context_left)
        self._stop_ids = tuple(params.stop_token_ids or ())
        constraint, width = request.constraint, shared.vocabulary.logits_width
        eos_ids = () if params.ignore_eos and not constraint else shared.vocabulary.eos_token_ids
        self._end_ids = tuple(dict.fromkeys((*eos_ids, *self._stop_ids)))
        if constraint and not self._end_ids:
            raise ConstraintError(
                "the model has no end-of-sequence token", hint="name one in stop_token_ids"
            )

        self._marker = marker
        self._jumps = params.jump_forward and params.logprobs is None
        policy = Policy(
            end_ids=frozenset(i for i in self._end_ids if 0 <= i < width),
            max_tokens=self._max_tokens,
            min_tokens=params.min_tokens,
            stop=params.stop or (),
            include_stop=params.include_stop_str_in_output,
            reasoning=Reasoning.ended_by(marker, params.thinking_token_budget) if marker else None,
            max_forced=_MAX_FORCED if self._jumps or self._bad_words else 0,
        )
        self.guide = shared.manager.guide(constraint, policy)
        self.mask: Mask | None = None  # the step's, set by `prepare`
        self._banned: tuple[int, ...] = ()
        self._pending: list[int] = []  # tokens for the guide, the next one last
        self._ranked: list[Ranked | None] = []  # one entry, while the first of those is sampled
        self.weights: Weights | None = None  # the last step's, with `confidence`
        self._weights: dict[int, Weights] = {}

        self._thoughts = bytearray()
        self._answer = bytearray()
        self._num_written = 0  # the tokens whose text is in those two
        self._logprobs: list[dict[int, Logprob]] = []
        self._stop_reason: str | int | None = None
        self._error: str | None = None
        self._complete = False
        self._increments = Increments(), Increments()
        self._num_reported = len(self.token_ids)

    @property
    def num_generated(self) -> int:
        return len(self.token_ids) - len(self.request.prompt_token_ids)

    def open(self) -> None:
        self.guide.open()

    def prepare(self) -> None:
        """Find the mask and the bans for the next token."""
        guide, rows = self.guide, list[Mask]()
        if (mask := guide.lookups.mask) is None:
            guide.masks(rows)
            mask = rows[0]
        self.mask = mask
        if guide.error is not None:
            self.finish("error", guide.error)
        elif self._bad_words:
            self._banned = self._bad_tokens(self._bad_words, mask)

    def sampling(self) -> Sampling:
        params = self._params
        return Sampling(
            temperature=params.temperature,
            top_k=params.top_k,
            top_p=params.top_p,
            uniform=self._uniform,
            banned=self._banned,
            logprobs=params.logprobs,
            min_p=params.min_p,
            weigh=params.confidence,
            penalties=self._repeats.penalties(self.token_ids),
        )

    def advance(self, token_id: int, ranked: Ranked | None) -> None:
        """Note a sampled token, for `catch_up`."""
        self._uniform = self._random.random()
        self._pending, self._ranked = [token_id], [ranked]

    def catch_up(self) -> None:
        """Take the sampled token, and then the tokens that need no forward pass."""
        guide, pending = self.guide, self._pending
        while not self.finish_reason:
            if guide.error is not None:
                self.finish("error", guide.error)
            elif self.num_generated >= self._max_tokens:
                self._complete = guide.must_end()
                self.finish("length")
            elif pending:
                accepted = guide.follow(pending[-1]) or guide.accept(pending[-1])
                token_id, sampled, self._ranked = pending.pop(), self._ranked, []
                if accepted:
                    self.num_sampled += len(sampled)
                    if sampled and self.weights:
                        self._weights[self.num_generated] = self.weights
                    self._append(token_id, sampled[0] if sampled else None)
                else:
                    self.num_retracted += 1
            elif self._jumps and (forced := guide.forced() or self._end_ids[: guide.must_end()]):
                pending += reversed(forced)
            else:
                guide.track.look()  # A worker starts on the next mask.
                return

    def finish(self, reason: FinishReason, error: str | None = None) -> None:
        if not self.finish_reason:
            self.finish_reason, self._error = reason, error
            self._shared.manager.release(self.guide)

    def delta(self) -> Delta:
        """What has been added since the last call."""
        final = self.finish_reason is not None
        held_back = 0 if final else self.guide.num_held_back()
        answer = bytes(self._answer[: len(self._answer) - held_back])
        thoughts = self._marker.thoughts(bytes(self._thoughts), final) if self._marker else b""
        token_ids = self.token_ids[self._num_reported :]
        self._num_reported = len(self.token_ids)
        return Delta(
            index=self.index,
            text=self._increments[0].take(answer, final),
            reasoning=self._increments[1].take(thoughts, final),
            token_ids=token_ids,
            output=self._output(answer, thoughts) if final else None,
        )

    def _bad_tokens(self, bad_words: BadWords, mask: Mask) -> tuple[int, ...]:
        """A ban gives way where the constraint would be left with no token."""
        output, late = self.guide.token_ids, []

        def forced_after(token_id: int) -> list[int]:
            try:
                return list(self.guide.forced(after=token_id))
            except Late:  # The worker gets all the questions at once.
                late.append(token_id)
                return []

        bad = bad_words.banned(output)
        if self.guide.constraint and self.guide.start:
            bad |= bad_words.doomed(output, mask, forced_after)
        if late:
            raise Late
        return tuple(bad) if _allows_more(mask, bad) else ()

    def _append(self, token_id: int, ranked: Ranked | None) -> None:
        """For a token that the guide has accepted."""
        self.token_ids.append(token_id)
        if ranked is not None:
            self._logprobs.append(
                {
                    each: Logprob(logprob, rank, self._piece(each, True).decode(errors="replace"))
                    for each, logprob, rank in ranked
                }
            )
        guide, ending = self.guide, self.guide.ending
        by_id = ending is not None and ending.stop_string is None
        keeps_end = self._params.include_stop_str_in_output and guide.constraint is None
        if self._marker and (guide.reasoning_end or math.inf) >= len(guide.token_ids):
            self._thoughts += b"" if by_id else self._marker.piece(token_id)
        if (start := guide.start) is not None:
            if self._num_written < start.num_tokens:
                self._num_written = start.num_tokens
                self._answer += start.overlap
            for each in guide.token_ids[
                self._num_written : len(guide.token_ids) - (by_id > keeps_end)
            ]:
                self._answer += self._piece(each, not self._params.skip_special_tokens)
            self._num_written = len(guide.token_ids)
        if ending is not None:
            del self._answer[len(self._answer) - len(ending.cut) :]
            self._stop_reason = (
                token_id if by_id and token_id in self._stop_ids else ending.stop_string
            )
            self._complete = guide.constraint is not None
            self.finish("length" if ending.steered else "stop")

    def _piece(self, token_id: int, with_special: bool) -> bytes:
        # A special token that the grammar names is part of the text that satisfies it.
        opened = self.guide.opened
        names = opened.special_tokens if opened and not with_special else self._shared.special_names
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
            steered=self.guide.ending.pointers if self.guide.ending else (),
            _weights=self._weights,
        )
        if self._params.reasoning_end is not None:
            output.reasoning = thoughts.decode(errors="replace")
        if self._params.logprobs is not None:
            output.logprobs = self._logprobs
            steps = zip(self._logprobs, token_ids, strict=True)
            output.cumulative_logprob = sum(step[token_id].logprob for step, token_id in steps)
        return output


def _allows_more(mask: Mask, token_ids: Collection[int]) -> bool:
    """Whether the mask allows any token but these."""
    allowed = int(np.bitwise_count(mask.words.view(np.uint32)).sum())
    return allowed > len(token_ids) or allowed > sum(token_id in mask for token_id in token_ids)
