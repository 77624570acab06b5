"""A sequence that is told what to write, and notes how likely the model finds it."""

import numpy as np

from structgen.engine.messages import Ranked, Sampling
from structgen.engine.outputs import CompletionOutput
from structgen.engine.sequence import Sequence


class Scoring(Sequence):
    """Writes one of its request's `continuations`, and then ends with any end id.

    Its output's `cumulative_logprob` is of all that.
    """

    _logprob = 0.0

    def sampling(self) -> Sampling:
        return Sampling(scored=self._next_ids() or self._end_ids)

    def advance(self, token_id: int, ranked: Ranked | None) -> None:
        if ranked:
            self._logprob += float(np.logaddexp.reduce([logprob for _, logprob, _ in ranked]))
        if next_ids := self._next_ids():
            self.token_ids += next_ids
        else:
            self.finish("stop")

    def _next_ids(self) -> tuple[int, ...]:
        done = self.num_generated
        return tuple(self.request.continuations[self.index][done : done + 1])

    def _output(self, answer: bytes, thoughts: bytes) -> CompletionOutput:
        output = super()._output(answer, thoughts)
        output.cumulative_logprob = self._logprob
        return output
