"""What a sequence's tokens so far do to its next logits."""

from collections import Counter

from structgen.engine.messages import Penalties
from structgen.sampling_params import SamplingParams


class Repeats:
    """As in vLLM, the repetition penalty counts the prompt too, and the other two do not."""

    def __init__(self, params: SamplingParams, prompt_token_ids: list[int]) -> None:
        self._params = params
        # Within these bounds, a scaled logit stays a finite number.
        self._repetition = min(max(params.repetition_penalty, 1e-9), 1e9)
        self._scales = params.repetition_penalty != 1
        self._charges = bool(params.presence_penalty or params.frequency_penalty)
        self._seen = set(prompt_token_ids if self._scales else ())
        self._counts: Counter[int] = Counter()
        self._num_counted = len(prompt_token_ids)

    def penalties(self, token_ids: list[int]) -> Penalties | None:
        """`token_ids` is the prompt and the output so far."""
        params = self._params
        if not (self._scales or self._charges or params.logit_bias):
            return None
        new, self._num_counted = token_ids[self._num_counted :], len(token_ids)
        if self._scales:
            self._seen.update(new)
        if self._charges:
            self._counts.update(new)
        costs = {
            token_id: params.presence_penalty + count * params.frequency_penalty
            for token_id, count in self._counts.items()
        }
        return Penalties(params.logit_bias or {}, list(self._seen), self._repetition, costs)
