"""`structgen_confidence`: each value's probability, from vLLM's logprobs, which follow the mask.

The engine is asked for more logprobs than the client wants, and the client gets only its own.
"""

from copy import deepcopy
from dataclasses import replace
from typing import Any
from weakref import WeakValueDictionary

from vllm.logprobs import create_sample_logprobs

from structgen.constraint import Constraint
from structgen.fields import FieldInfo, Token, fields_of
from structgen.fields.pieces import Pieces
from structgen.vllm import attachment
from structgen.vllm.front_end import replies
from structgen.vllm.front_end.refusals import RefusalError

OPTION = "structgen_confidence"
_NUM_LOGPROBS = 20

# By id, since a request's parameters hold only plain data.
_pieces: WeakValueDictionary[int, Pieces] = WeakValueDictionary()


def ask(params: Any, pieces: Pieces, model_config: Any) -> None:
    """Change the request's own `SamplingParams`, once its constraint is attached."""
    if model_config.logprobs_mode != "raw_logprobs":
        raise RefusalError(f"{OPTION} needs a server with --logprobs-mode raw_logprobs")
    if getattr(params, "logprob_token_ids", None):
        raise RefusalError(f"{OPTION} does not go with logprob_token_ids")
    _pieces[id(pieces)] = pieces
    params.extra_args = {**(params.extra_args or {}), OPTION: [id(pieces), params.logprobs]}
    if params.logprobs != -1:
        limit = model_config.max_logprobs
        wanted = _NUM_LOGPROBS if limit == -1 else min(_NUM_LOGPROBS, limit)
        params.logprobs = max(params.logprobs or 0, wanted)


def warn_if_asked(params: Any) -> None:
    """For a request that has no constraint."""
    if (getattr(params, "extra_args", None) or {}).get(OPTION) and (
        report := replies.current.get()
    ):
        report.warn(f"{OPTION} has no effect without a constraint")


class Weighing:
    """Stands in for an output's `LogprobsProcessor`, and feeds one of its own beside that."""

    def __init__(self, processor: Any, params: Any) -> None:
        key, wanted = params.extra_args[OPTION]
        self._pieces = _pieces[key]
        self._constraint: Constraint = attachment.attached(params)
        rows, prompts = create_sample_logprobs(True), deepcopy(processor.prompt_logprobs)
        self._own = replace(processor, tokenizer=None, logprobs=rows, prompt_logprobs=prompts)
        self._clients = processor
        processor.num_logprobs = wanted or 0
        if wanted is None:
            self.logprobs = self.cumulative_logprob = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._clients, name)

    def update_from_output(self, *args: Any) -> None:
        self._own.update_from_output(*args)
        self._clients.update_from_output(*args)

    def fields(self, answer: str, is_whole: bool) -> dict[str, FieldInfo]:
        """This may compile the constraint, so it is not for the event loop."""
        tokens = []
        for step in self._own.logprobs:
            own, *others = zip(self._pieces.of(list(step)), step.values(), strict=True)
            top = [(data, each.logprob) for data, each in others]
            tokens.append(Token.from_logprobs((own[0], own[1].logprob), top))
        return fields_of(self._constraint, answer, is_whole, tokens)
