"""Constraints for transformers' own `model.generate`."""

import math
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from structgen.errors import ConstraintError, ConstraintWarning
from structgen.grammar import Matcher, check_constraint, compile_grammar
from structgen.masks import apply_bitmask
from structgen.params import GuidedDecodingParams
from structgen.vocabulary import Vocabulary
from structgen.vocabulary.mask import Words, words_of

# Beam search takes this for minus infinity, and `remove_invalid_values` bans with less.
_BANNED = -1e9
# For the next token of a row that cannot be valid, so that any other beam is preferred.
_LAST_RESORT = -1e4
_NO_ASSISTANT = "an assistant model must have the main model's tokenizer and number of logits"


@dataclass
class _Row:
    """A matcher that follows whatever tokens the row turns out to hold."""

    matcher: Matcher
    accepted: list[int] = field(default_factory=list)
    error: str | None = None

    def mask_after(self, token_ids: list[int]) -> Words | None:
        """None if the row cannot go on, and then `error` says why."""
        kept = len(self.accepted)
        if token_ids[:kept] != self.accepted:
            # Beam search has moved another beam here, or a draft was turned down.
            pairs = enumerate(zip(token_ids, self.accepted, strict=False))
            kept = next((i for i, (new, old) in pairs if new != old), len(token_ids))
            self.matcher.rollback(len(self.accepted) - kept)
            del self.accepted[kept:]
        for token_id in token_ids[kept:]:
            if self.matcher.is_terminated():
                break  # The rest is padding.
            if not self.matcher.accept_token(token_id):
                self.error = self.error or f"token {token_id} is outside the constraint"
                return None
            self.accepted.append(token_id)
        mask = self.matcher.mask()
        self.error = None
        if mask.is_empty():
            self.fail("the constraint allows no token here")
        return None if self.error else mask.words

    def fail(self, error: str) -> None:
        """`generate` has no way to end one row with an error."""
        self.error = error
        message = f"an output was ended before it was valid: {error}; see the processor's .errors"
        warnings.warn(message, ConstraintWarning, stacklevel=2)


@dataclass
class _Generation:
    """One `generate`, known only by the ids of its last step."""

    rows: list[_Row | None]
    vocabulary: Vocabulary
    prompt_length: int
    input_ids: torch.Tensor

    def goes_on_with(self, input_ids: torch.Tensor, width: int) -> bool:
        """Whether every row is one token more than the start of a row of the last step."""
        previous, start = self.input_ids, self.prompt_length
        if width != self.vocabulary.logits_width or len(previous) != len(input_ids):
            return False
        length = input_ids.shape[1] - 1
        if not start - 1 <= length <= previous.shape[1]:
            return False
        if not torch.equal(input_ids[:, :start], previous[:, :start]):
            return False
        new, old = input_ids[:, start:length], previous[:, start:length]
        return torch.equal(new, old) or bool((new[:, None] == old).all(-1).any(-1).all())


class LogitsProcessor:
    """Pass it as `model.generate(..., logits_processor=[processor])`.

    `params` is one constraint for all prompts, or one a prompt, where None leaves that prompt
    free. `eos_token_ids` takes the generation config's, where the tokenizer does not name them
    all. `close_on_limit` needs the `max_new_tokens` that `generate` is given.

    It can be pickled, and used for one `generate` after another, but not for two at once.
    """

    def __init__(
        self,
        params: GuidedDecodingParams | Sequence[GuidedDecodingParams | None],
        tokenizer: Any,
        *,
        eos_token_ids: int | Iterable[int] | None = None,
        max_new_tokens: int | None = None,
    ) -> None:
        each = params if isinstance(params, Sequence) else [params]
        if not each or not all(isinstance(one, GuidedDecodingParams | None) for one in each):
            raise TypeError("params must be a GuidedDecodingParams, or a list with one a prompt")
        self._constraints = [None if one is None else one.constraint() for one in each]
        for constraint in dict.fromkeys(filter(None, self._constraints)):
            if constraint.close_on_limit and max_new_tokens is None:
                raise ConstraintError("close_on_limit needs the processor's max_new_tokens")
            check_constraint(constraint)
        self._tokenizer = tokenizer
        self._eos_token_ids = (
            tuple(eos_token_ids) if isinstance(eos_token_ids, Iterable) else eos_token_ids
        )
        self._max_new_tokens = max_new_tokens
        self._vocabularies: dict[int, Vocabulary] = {}
        self.reset()

    def reset(self) -> None:
        """Start afresh. Needed only if the next prompt is exactly the last whole output."""
        self._current: _Generation | None = None
        self._interrupted: _Generation | None = None  # by logits of another width

    @property
    def errors(self) -> list[str | None]:
        """For each row of the last step, why it had to end before its constraint did."""
        return [row.error if row else None for row in self._current.rows] if self._current else []

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_current": None, "_interrupted": None}

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        input_ids = input_ids.to("cpu", copy=True)
        generation = self._current
        if generation is None or not generation.goes_on_with(input_ids, scores.shape[-1]):
            generation = self._start(input_ids, scores.shape[-1])
        generation.input_ids, vocabulary = input_ids, generation.vocabulary
        if input_ids.shape[1] == generation.prompt_length and _forces_opener(scores, vocabulary):
            self._current = None  # The token joins the prompt.
            return scores

        rows = {index: row for index, row in enumerate(generation.rows) if row}
        if not rows:
            return scores
        generated = input_ids[:, generation.prompt_length :].tolist()
        masks = {index: _mask(row, generated[index], vocabulary) for index, row in rows.items()}
        # `generate` may keep the tensor that it passed, as the raw logits.
        masked = scores.clone()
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
        if width not in self._vocabularies:
            vocabulary = Vocabulary.from_tokenizer(self._tokenizer, width, self._eos_token_ids)
            if not vocabulary.eos_token_ids:
                raise ConstraintError(
                    f"there is no end token among the model's {width} logits",
                    hint=f"pass eos_token_ids, and note that {_NO_ASSISTANT}",
                )
            self._vocabularies[width] = vocabulary
        return self._vocabularies[width]

    def _start(self, input_ids: torch.Tensor, width: int) -> _Generation:
        # transformers passes us an assistant's steps too, and nothing says which model is which.
        earlier, last = self._interrupted, self._current
        if (
            earlier
            and input_ids.shape[1] > earlier.prompt_length
            and earlier.goes_on_with(input_ids, width)
        ):
            self.reset()
            raise ConstraintError("two models take turns in one generate", hint=_NO_ASSISTANT)
        if last and last.vocabulary.logits_width != width:
            self._interrupted = last
        # Beams and `num_return_sequences` repeat each prompt in place.
        repeats, left_over = divmod(len(input_ids), len(self._constraints))
        if left_over:
            raise ValueError(
                f"there are {len(self._constraints)} constraints for {len(input_ids)} rows"
            )
        vocabulary = self._vocabulary_of(width)
        rows = [
            None
            if constraint is None
            else _Row(compile_grammar(constraint, vocabulary).matcher(self._max_new_tokens))
            for constraint in self._constraints
            for _ in range(repeats)
        ]
        self._current = _Generation(rows, vocabulary, input_ids.shape[1], input_ids)
        return self._current


def _mask(row: _Row, token_ids: list[int], vocabulary: Vocabulary) -> Words:
    """Only the end, for a row that cannot go on."""
    try:
        words = row.mask_after(token_ids)
    except ConstraintWarning:
        raise
    except Exception as error:
        words = None
        row.fail(f"the matcher failed: {type(error).__name__}: {error}")
    return words_of(vocabulary.eos_token_ids, vocabulary.logits_width) if words is None else words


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
