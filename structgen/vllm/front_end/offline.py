"""What only `vllm.LLM` needs: refusals as exceptions, and beam search."""

import dataclasses
import warnings
from typing import Any

import torch

from structgen.backend import registry
from structgen.constraint import Constraint
from structgen.errors import ConstraintError, ConstraintWarning
from structgen.grammar import Grammar, check_constraint, compile_grammar
from structgen.grammar.compiler import NATIVE_KINDS
from structgen.vllm.attachment import KINDS
from structgen.vllm.front_end import outputs
from structgen.vllm.front_end.inputs import FrontEnd, is_constrained
from structgen.vllm.front_end.refusals import RefusalError, for_extra_args
from structgen.vocabulary.mask import num_words


def wrap_add_request(original: Any) -> Any:
    def add_request(
        self: Any, request_id: str, prompt: Any, params: Any, *args: Any, **kwargs: Any
    ) -> Any:
        front_end: FrontEnd | None = self.input_processor._structgen
        if front_end is None or not is_constrained(params):
            return original(self, request_id, prompt, params, *args, **kwargs)
        structured = params.structured_outputs
        try:
            guided, constraint = front_end.options.resolve(structured, params.extra_args)
            _check(constraint)
            if constraint.close_on_limit:
                budget = _budget(self.model_config.max_model_len, prompt, params)
                compile_grammar(constraint, front_end.vocabulary).matcher(budget)
        except ConstraintError as error:
            raise _refusal(error, request_id, structured) from None
        added = original(self, request_id, prompt, params, *args, **kwargs)
        outputs.parse_with(guided, self.output_processor, request_id)
        return added

    return add_request


def _refusal(error: ConstraintError, request_id: str, structured: Any) -> RefusalError:
    """It ends a whole call of `generate`, so a note says which request it is for."""
    source = getattr(structured, "guided_decoding", structured)
    hint = for_extra_args(error.hint) if source is structured else error.hint
    refusal = RefusalError(error.reason, pointer=error.pointer, hint=hint)
    given = [f"{kind}={it!r:.200}" for kind in KINDS if (it := getattr(source, kind)) is not None]
    refusal.add_note(f"In request {request_id}: {', '.join(given) or 'json_object=True'}")
    return refusal


def _check(constraint: Constraint) -> None:
    if constraint.kind in NATIVE_KINDS and constraint.backend != "auto":
        # To check it is to compile it, and a backend that hangs or crashes must fail alone.
        registry.load(constraint.backend)
        return
    for warning in check_constraint(constraint).warnings:
        warnings.warn(warning, ConstraintWarning, stacklevel=2)


def _budget(max_model_len: int, prompt: Any, params: Any) -> int:
    """The scheduler checks again, with the length of a prompt that is not tokenised yet."""
    token_ids = prompt.get("prompt_token_ids") if isinstance(prompt, dict) else None
    room = max_model_len - len(token_ids or ())
    return min(room, params.max_tokens or room)


def wrap_beam_search(original: Any) -> Any:
    def _init_beam_search_structured_output(
        self: Any, structured_outputs: Any, tokenizer: Any
    ) -> Any:
        front_end: FrontEnd | None = self.llm_engine.input_processor._structgen
        if front_end is None:
            return original(self, structured_outputs, tokenizer)
        try:
            _, constraint = front_end.options.resolve(structured_outputs, None)
            # vLLM does not say how long a beam may grow.
            constraint = dataclasses.replace(
                constraint, close_on_limit=False, close_if_possible=False
            )
            grammar = compile_grammar(constraint, front_end.vocabulary)
        except ConstraintError as error:
            raise RefusalError.of(error) from None
        words = num_words(front_end.vocabulary.logits_width)
        return _BeamBackend(), (None, grammar), torch.zeros((1, words), dtype=torch.int32)

    return _init_beam_search_structured_output


class _BeamBackend:
    def compile_grammar(self, request_type: None, grammar: Grammar) -> "_Beam":
        return _Beam(grammar)

    def destroy(self) -> None:
        """The grammar belongs to the compile cache."""


class _Beam:
    """vLLM replays each beam from its start, at every step."""

    def __init__(self, grammar: Grammar) -> None:
        self._matcher = grammar.matcher()

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        return all(map(self._matcher.accept_token, tokens))

    def is_terminated(self) -> bool:
        return self._matcher.is_terminated()

    def fill_bitmask(self, bitmask: torch.Tensor, row: int) -> None:
        self._matcher.fill_bitmask(bitmask.numpy(), row)
