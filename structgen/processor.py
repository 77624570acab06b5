"""Constraints for transformers' own `model.generate`."""

import math
import sys
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from types import FrameType
from typing import Any

import numpy as np
import torch

from structgen.constraint import Constraint
from structgen.errors import ConstraintError, ConstraintWarning
from structgen.grammar import check_constraint, compile_grammar
from structgen.masks import apply_bitmask
from structgen.params import GuidedDecodingParams
from structgen.runtime.guide import Guide, Policy
from structgen.runtime.marker import Marker
from structgen.runtime.mask_sets import MaskSets
from structgen.runtime.reasoning import Reasoning, Start
from structgen.runtime.track import LocalTrack
from structgen.vocabulary import Vocabulary, encoder_of
from structgen.vocabulary.mask import Words, words_of

# Beam search takes this for minus infinity, and `remove_invalid_values` bans with less.
_BANNED = -1e9
# For the next token of a row that cannot be valid, so that any other beam is preferred.
_LAST_RESORT = -1e4
_NO_ASSISTANT = "an assistant model must have the main model's tokenizer and number of logits"
_CUT_OFF = "it was cut off; raise max_new_tokens, or set close_on_limit=True"
# What adding tokens or naming special ones changes.
_TOKENIZER_STATE = ("added_tokens_decoder", "all_special_ids", "eos_token_id")


@dataclass
class _Row:
    """A guide that follows whatever tokens the row turns out to hold."""

    guide: Guide
    error: str | None = None

    def follow(self, token_ids: list[int]) -> bool:
        """False if a token does not fit."""
        guide = self.guide
        kept = len(guide.token_ids)
        if token_ids[:kept] != guide.token_ids:
            # Beam search has moved another beam here, or a draft was turned down.
            pairs = enumerate(zip(token_ids, guide.token_ids, strict=False))
            kept = next((i for i, (new, old) in pairs if new != old), len(token_ids))
        if kept < len(guide.token_ids) or guide.error is not None:
            guide.rewind(kept)
        # What follows an end is padding.
        return all(guide.ending or guide.follow(i) or guide.accept(i) for i in token_ids[kept:])

    def mask_after(self, token_ids: list[int], scores: torch.Tensor) -> Words:
        """Only the end, for a row that cannot go on. Then `error` says why."""
        guide, rows = self.guide, list[Any]()
        try:
            fits = self.follow(token_ids)
            if guide.is_thinking and int(scores.argmax()) in guide.policy.end_ids:
                guide.end_reasoning()  # A sampled token cannot be taken back here.
            if (mask := guide.lookups.mask) is None:
                guide.masks(rows)
        except Exception as error:
            guide.fail(error)
            guide.masks(rows)
            fits, mask = True, None
        if guide.error is None:
            self.error = None
        elif fits:
            self.fail(guide.error)
        else:  # as for a beam that has lost, or for padding after an error
            self.error = self.error or guide.error
        words: Words = (mask or rows[0]).words
        return words

    def fail(self, error: str) -> None:
        """`generate` has no way to end one row with an error."""
        self.error = error
        message = f"an output was ended before it was valid: {error}; see the processor's .errors"
        warnings.warn(message, ConstraintWarning, stacklevel=2)


@dataclass
class _Generation:
    """One `generate`, with the ids and the masked scores of its last step."""

    rows: list[_Row | None]
    vocabulary: Vocabulary
    prompt_length: int
    input_ids: torch.Tensor
    masked: torch.Tensor | None = None

    def shares_prompts(self, input_ids: torch.Tensor, width: int) -> bool:
        start = self.prompt_length
        same_width = width == self.vocabulary.logits_width
        return same_width and torch.equal(input_ids[:, :start], self.input_ids[:, :start])

    def note_cut_off(self, input_ids: torch.Tensor, at_limit: bool) -> None:
        """`input_ids` are the last that `generate` has had, or the candidates of a beam search."""
        beams = len(input_ids) != len(self.rows)
        for index, row in enumerate(self.rows):
            if row is None or row.error or (beams and not at_limit):
                continue
            if not beams:
                row.follow(input_ids[index, self.prompt_length :].tolist())
            elif (
                self.masked is None
                or set(_unbanned(self.masked[index])) <= row.guide.policy.end_ids
            ):
                continue
            if not (row.guide.ending or row.guide.must_end()):
                row.error = _CUT_OFF
                if at_limit:
                    row.fail(_CUT_OFF)


class _Witness:
    """A stopping criterion that stops nothing. It marks one call of `generate` as known, and sees
    its last tokens, for which no logits processor is called.
    """

    def __init__(self, max_length: int | None) -> None:
        self.generation: _Generation | None = None
        self.input_ids: torch.Tensor | None = None
        self._max_length = max_length or math.inf

    def __call__(self, input_ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
        self.input_ids = input_ids
        if self.generation and input_ids.shape[1] >= self._max_length:
            self.generation.note_cut_off(input_ids, at_limit=True)
        return torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)


def _stopping_criteria() -> Any:
    """Those of the decoding loop that is calling, or None for a loop of the user's own.

    transformers tells a processor nothing of its call, and the ids cannot tell a turned-down draft
    from a new prompt. An assistant's loop runs inside the main model's, so the outermost counts.
    """
    frame: FrameType | None = sys._getframe(1)
    loop = None
    while frame:
        if frame.f_globals.get("__name__", "").startswith("transformers"):
            arguments = frame.f_code.co_varnames[: frame.f_code.co_argcount]
            if "stopping_criteria" in arguments and "input_ids" in arguments:
                loop = frame
        frame = frame.f_back
    return loop and loop.f_locals["stopping_criteria"]


class LogitsProcessor:
    """Pass it as `model.generate(..., logits_processor=[processor])`.

    `params` is one constraint for all prompts, or one a prompt, where None leaves that prompt
    free. `eos_token_ids` takes the generation config's, where the tokenizer does not name them
    all. `close_on_limit` needs the `max_new_tokens` that `generate` is given. With
    `reasoning_end`, the constraint starts after that text, as in `SamplingParams`.

    It can be pickled, and used for one `generate` after another, but not for two at once.
    """

    def __init__(
        self,
        params: GuidedDecodingParams | Sequence[GuidedDecodingParams | None],
        tokenizer: Any,
        *,
        eos_token_ids: int | Iterable[int] | None = None,
        max_new_tokens: int | None = None,
        reasoning_end: str | None = None,
        thinking_token_budget: int | None = None,
    ) -> None:
        each = params if isinstance(params, Sequence) else [params]
        if not each or not all(isinstance(one, GuidedDecodingParams | None) for one in each):
            raise TypeError("params must be a GuidedDecodingParams, or a list with one a prompt")
        self._constraints = [None if one is None else one.constraint() for one in each]
        for constraint in dict.fromkeys(filter(None, self._constraints)):
            if constraint.close_on_limit and max_new_tokens is None:
                raise ConstraintError("close_on_limit needs the processor's max_new_tokens")
            check_constraint(constraint)
        if thinking_token_budget is not None and not reasoning_end:
            raise ValueError("thinking_token_budget needs reasoning_end")
        self._reasoning = reasoning_end, thinking_token_budget
        self._tokenizer = tokenizer
        self._eos_token_ids = (
            tuple(eos_token_ids) if isinstance(eos_token_ids, Iterable) else eos_token_ids
        )
        self._max_new_tokens = max_new_tokens
        self.reset()

    def reset(self) -> None:
        """Start afresh. Only a decoding loop of your own needs this."""
        self._current: _Generation | None = None
        self._witness: _Witness | None = None

    @property
    def errors(self) -> list[str | None]:
        """For each row of the last `generate`, why it ended before its constraint did."""
        if self._current is None:
            return []
        if self._witness and self._witness.input_ids is not None:
            self._current.note_cut_off(self._witness.input_ids, at_limit=False)
        return [row.error if row else None for row in self._current.rows]

    @property
    def answer_starts(self) -> list[int | None]:
        """For each row, the number of new tokens before its answer; None if it has not begun."""
        rows = self._current.rows if self._current else []
        starts = (row.guide.start if row else Start(None, 0) for row in rows)
        return [start.num_tokens if start else None for start in starts]

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_current": None, "_witness": None}

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        input_ids = input_ids.to("cpu", copy=True)
        generation = self._ongoing(input_ids, scores.shape[-1])
        generation = generation or self._start(input_ids, scores.shape[-1])
        generation.input_ids, vocabulary = input_ids, generation.vocabulary
        if input_ids.shape[1] == generation.prompt_length and _forces_opener(scores, vocabulary):
            self._current = None  # The token joins the prompt.
            return scores

        rows = {index: row for index, row in enumerate(generation.rows) if row}
        if not rows:
            return scores
        generated = input_ids[:, generation.prompt_length :].tolist()
        masks = {i: row.mask_after(generated[i], scores[i]) for i, row in rows.items()}
        # `generate` may keep the tensor that it passed, as the raw logits.
        masked = generation.masked = _copy(scores)
        apply_bitmask(masked, np.stack(list(masks.values())), list(masks))
        starved = _is_banned(masked.amax(-1)).tolist()
        for index, row in rows.items():
            # Settings such as `min_new_tokens` hold only while they leave the constraint a token.
            if starved[index] and not row.error:
                left = _unbanned(scores[index])
                if left and set(left) <= set(vocabulary.eos_token_ids):
                    row.fail("generate forced the end, as forced_eos_token_id does at the limit")
                    masks[index] = words_of(left, vocabulary.logits_width)
            if starved[index] or row.error:
                masked[index] = _LAST_RESORT if row.error else _even_score(masks[index])
                apply_bitmask(masked, masks[index][None], [index])
        return masked

    def _vocabulary_of(self, width: int) -> Vocabulary:
        tokenizer = self._tokenizer
        state = repr([getattr(tokenizer, name, None) for name in _TOKENIZER_STATE])
        vocabulary = _read_vocabulary(tokenizer, state, width, self._eos_token_ids)
        if not vocabulary.eos_token_ids:
            raise ConstraintError(
                f"there is no end token among the model's {width} logits",
                hint=f"pass eos_token_ids, and note that {_NO_ASSISTANT}",
            )
        return vocabulary

    def _ongoing(self, input_ids: torch.Tensor, width: int) -> _Generation | None:
        """The generation that this step belongs to, unless it begins one."""
        last, criteria = self._current, _stopping_criteria()
        if criteria is None:
            if self._witness or last is None or not last.shares_prompts(input_ids, width):
                self._witness = None
                return None
            if input_ids.shape[1] == last.prompt_length:
                return None
            if input_ids.shape[1] != last.input_ids.shape[1] + 1:
                raise ValueError(
                    "these ids may go on with the last prompt or begin a new one; call reset()"
                )
        elif self._witness not in criteria:
            self._witness = _Witness(criteria.max_length)
            criteria.append(self._witness)
            return None
        elif last and not last.shares_prompts(input_ids, width):
            self.reset()
            raise ConstraintError("two models take turns in one generate", hint=_NO_ASSISTANT)
        return last

    def _start(self, input_ids: torch.Tensor, width: int) -> _Generation:
        # Beams and `num_return_sequences` repeat each prompt in place.
        repeats, left_over = divmod(len(input_ids), len(self._constraints))
        if left_over:
            raise ValueError(
                f"there are {len(self._constraints)} constraints for {len(input_ids)} rows"
            )
        vocabulary = self._vocabulary_of(width)
        end, marker = self._reasoning[0], None
        if end:
            marker = Marker(end, vocabulary, encoder_of(self._tokenizer))
        constraints = [each for each in self._constraints for _ in range(repeats)]
        rows = [
            _Row(self._guide(constraint, vocabulary, marker, prompt)) if constraint else None
            for constraint, prompt in zip(constraints, input_ids, strict=True)
        ]
        self._current = _Generation(rows, vocabulary, input_ids.shape[1], input_ids)
        if self._witness:
            self._witness.generation = self._current
        return self._current

    def _guide(
        self,
        constraint: Constraint,
        vocabulary: Vocabulary,
        marker: Marker | None,
        prompt: torch.Tensor,
    ) -> Guide:
        reasoning = None
        if marker and not marker.closed_in(prompt.tolist()):
            reasoning = Reasoning.ended_by(marker, self._reasoning[1])
        end_ids = frozenset(vocabulary.eos_token_ids)
        policy = Policy(end_ids, self._max_new_tokens, reasoning=reasoning, able_to_retract=False)
        grammar = compile_grammar(constraint, vocabulary)
        track = LocalTrack(grammar, policy.terms(constraint), vocabulary)
        guide = Guide(constraint, policy, track, grammar._compiler.store.only(MaskSets))
        guide.open()
        return guide


@lru_cache(4)
def _read_vocabulary(
    tokenizer: Any, state: str, width: int, eos_token_ids: int | tuple[int, ...] | None
) -> Vocabulary:
    """Processors share it: to read a tokenizer takes as long as a thousand steps."""
    return Vocabulary.from_tokenizer(tokenizer, width, eos_token_ids)


def _copy(scores: torch.Tensor) -> torch.Tensor:
    if scores.is_cpu and scores.dtype == torch.float32 and not scores.requires_grad:
        # numpy asks for huge pages, which spares a large batch most of its page faults.
        return torch.from_numpy(scores.numpy().copy())
    return scores.clone()


def _is_banned(scores: torch.Tensor) -> torch.Tensor:
    return scores <= max(_BANNED, torch.finfo(scores.dtype).min)


def _unbanned(scores: torch.Tensor) -> list[int]:
    return (~_is_banned(scores)).nonzero()[:, 0].tolist()


def _even_score(words: Words) -> float:
    """The model's own scores are gone. Beams add this one up, so it is a log-probability."""
    return -math.log(np.bitwise_count(words.view(np.uint32)).sum())


def _forces_opener(scores: torch.Tensor, vocabulary: Vocabulary) -> bool:
    """As `forced_bos_token_id` does: BART's start token, or the language to translate into."""
    left = _unbanned(scores.amax(0))
    return (
        len(left) == 1
        and vocabulary.tokens[left[0]] is None
        and left[0] not in vocabulary.eos_token_ids
    )
