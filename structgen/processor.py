"""Constraints for transformers' own `model.generate`."""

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

# Below any real score, and still finite after division by a temperature.
_LAST_RESORT = -1e20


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
        self.error = "the constraint allows no token here" if mask.is_empty() else None
        if self.error:
            _warn_of(self.error)
        return None if self.error else mask.words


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
        self._vocabulary: Vocabulary | None = None
        self.reset()

    def reset(self) -> None:
        """Start afresh. Needed only if the next prompt is exactly the last whole output."""
        self._rows: list[_Row | None] = []
        self._prompt_length = 0
        self._previous: torch.Tensor | None = None

    @property
    def errors(self) -> list[str | None]:
        """For each row of the last step, why it had to end before its constraint did."""
        return [row.error if row else None for row in self._rows]

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_rows": [], "_previous": None}

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        input_ids = input_ids.to("cpu", copy=True)
        vocabulary = self._vocabulary_of(scores.shape[-1])
        if not self._continues(input_ids):
            self._start(input_ids, vocabulary)
        self._previous = input_ids

        indices, masks = [], []
        generated = input_ids[:, self._prompt_length :].tolist()
        for index, row in enumerate(self._rows):
            if row is not None:
                indices.append(index)
                masks.append(self._mask(row, generated[index], vocabulary))
        if not masks:
            return scores
        # `generate` may keep the tensor that it passed, as the raw logits.
        scores = scores.clone()
        # `min_new_tokens` holds back the end only while the constraint allows something else.
        ends = torch.tensor(indices)[:, None], torch.tensor(vocabulary.eos_token_ids)
        scores[ends] = scores[ends].clamp(min=max(_LAST_RESORT, torch.finfo(scores.dtype).min))
        apply_bitmask(scores, np.stack(masks), indices)
        return scores

    def _mask(self, row: _Row, token_ids: list[int], vocabulary: Vocabulary) -> Words:
        try:
            words = row.mask_after(token_ids)
        except ConstraintWarning:
            raise
        except Exception as error:
            words, row.error = None, f"the matcher failed: {type(error).__name__}: {error}"
            _warn_of(row.error)
        return (
            words_of(vocabulary.eos_token_ids, vocabulary.logits_width) if words is None else words
        )

    def _vocabulary_of(self, width: int) -> Vocabulary:
        if self._vocabulary is None or self._vocabulary.logits_width != width:
            self.reset()
            vocabulary = Vocabulary.from_tokenizer(self._tokenizer, width, self._eos_token_ids)
            if not vocabulary.eos_token_ids:
                raise ConstraintError("there is no end token", hint="pass eos_token_ids")
            self._vocabulary = vocabulary
        return self._vocabulary

    def _continues(self, input_ids: torch.Tensor) -> bool:
        """Whether every row is one token more than the start of a row of the last call."""
        previous, start = self._previous, self._prompt_length
        if previous is None or len(previous) != len(input_ids):
            return False
        length = input_ids.shape[1] - 1
        if not start - 1 <= length <= previous.shape[1]:
            return False
        if not torch.equal(input_ids[:, :start], previous[:, :start]):
            return False
        new, old = input_ids[:, start:length], previous[:, start:length]
        return torch.equal(new, old) or bool((new[:, None] == old).all(-1).any(-1).all())

    def _start(self, input_ids: torch.Tensor, vocabulary: Vocabulary) -> None:
        # Beams and `num_return_sequences` repeat each prompt in place.
        repeats, left_over = divmod(len(input_ids), len(self._constraints))
        if left_over:
            raise ValueError(
                f"there are {len(self._constraints)} constraints for {len(input_ids)} rows"
            )
        self._prompt_length = input_ids.shape[1]
        self._rows = [
            None
            if constraint is None
            else _Row(compile_grammar(constraint, vocabulary).matcher(self._max_new_tokens))
            for constraint in self._constraints
            for _ in range(repeats)
        ]


def _warn_of(error: str) -> None:
    """`generate` has no way to end one row with an error."""
    message = f"an output was ended before it was valid: {error}; see the processor's .errors"
    warnings.warn(message, ConstraintWarning, stacklevel=2)
