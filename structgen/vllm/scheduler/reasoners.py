"""A request's reasoning parser, as the `Reasoning` that a guide follows."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from vllm.reasoning.basic_parsers import BaseThinkingReasoningParser

from structgen.runtime.marker import Marker
from structgen.runtime.reasoning import Reasoning, line_breaks
from structgen.runtime.track import Encode
from structgen.vllm.attachment import MAY_SKIP_REASONING
from structgen.vocabulary import Vocabulary


class _Known(NamedTuple):
    """What a parser of vLLM's does not say of its models.

    Reasoning ends at the text `last`, and `end` is what to write for a model that has to end it.
    A model that may skip its reasoning does not if it writes `start`. One that `may_skip` it writes
    the parser's start itself, or else answers at once.
    """

    end: str | None = None
    last: str | None = None
    start: str | None = None
    may_skip: bool = False


_MUSE = _Known("<|eom|><|start|>assistant to=user<|message|>", "to=user<|message|>")
_KNOWN = {
    "gemma4": _Known(may_skip=True),
    "granite": _Known("Here is my response:", " my response:", "Here is my thought process:"),
    "hunyuan_a13b": _Known("\n</think>\n<answer>\n", "<answer>\n"),
    "inkling": _Known("<|end_message|><|message_model|><|content_text|>", "<|content_text|>"),
    "minimax_m2_append_think": _Known("</think>"),
    "mistral": _Known(may_skip=True),
    "muse": _MUSE,
    "muse_glimmer": _MUSE,
    "musespark": _MUSE,
}
_OPENING = 4  # tokens at a prompt's end, in which a template's start of reasoning lies


class Reasoners:
    """Each request has a parser of its own, whose markers may depend on its template's options."""

    def __init__(self, vllm_manager: Any, vocabulary: Vocabulary, encode: Encode) -> None:
        self._vllm_manager = vllm_manager
        self._vocabulary = vocabulary
        self._encode = encode
        self._line_breaks = line_breaks(encode)
        self._letter = encode("a")
        self._markers: dict[str, Marker | None] = {}  # as many as the parser's class has
        name = vllm_manager.vllm_config.structured_outputs_config.reasoning_parser
        self._known = _KNOWN.get(name, _Known())
        # The operator may have set the text that ends reasoning early.
        config = vllm_manager.vllm_config.reasoning_config
        chosen = config and config.reasoning_end_str and config.reasoning_end_token_ids
        self._chosen_end = tuple(chosen or ())

    def of(self, request: Any) -> Reasoning | None:
        """None if the answer starts with the first token."""
        bounds = self._vllm_manager._get_constraint_bounds
        if not bounds(request, ()).constraint_start:
            return None
        parser = self._vllm_manager._get_reasoner(request)
        known = self._known
        end = self._marker(known.end or parser.reasoning_end_str)
        answer_ids = frozenset(parser.implicit_reasoning_end_token_ids)
        last_ids = frozenset(parser.reasoning_end_token_ids) - answer_ids
        if (
            type(parser).is_reasoning_end_streaming
            is BaseThinkingReasoningParser.is_reasoning_end_streaming
        ):
            last_ids = frozenset([parser.end_token_id])
        # A parser for which a plain first token is the answer lets the model skip its reasoning.
        may_skip = not last_ids and _has_ended(bounds, request, (), self._letter)
        is_raw = MAY_SKIP_REASONING in (request.sampling_params.extra_args or ())
        start = None
        if may_skip or known.may_skip or is_raw or known.start:
            start = self._marker(known.start or parser.reasoning_start_str)
        if may_skip and not (start and end):
            return None
        if start and not (may_skip or known.start):
            prompt = request.prompt_token_ids or []
            if not end or start.token_ids[0] in (prompt if is_raw else prompt[-_OPENING:]):
                start = None  # The prompt has begun the reasoning.
        # A parser looks for one spelling of a marker that is text, and a model has several.
        marker = self._marker(known.last) or (end if end and len(end.token_ids) > 1 else None)
        return Reasoning(
            end_ids=self._chosen_end or tuple(end.token_ids if end else sorted(last_ids)[:1]),
            marker=marker,
            last_ids=last_ids,
            answer_ids=answer_ids,
            confirms_answer=True,
            has_ended=None if last_ids else partial(_has_ended, bounds, request),
            start_ids=tuple(start.token_ids) if start else (),
            line_breaks=self._line_breaks,
        )

    def _marker(self, text: str | None) -> Marker | None:
        if text and text not in self._markers:
            try:
                self._markers[text] = Marker(text, self._vocabulary, self._encode)
            except ValueError:
                self._markers[text] = None
        return self._markers[text] if text else None


def _has_ended(bounds: Any, request: Any, output: Sequence[int], ahead: Sequence[int]) -> bool:
    unseen = [*output[request.num_output_tokens :], *ahead]
    return bool(bounds(request, unseen).constraint_start <= len(unseen))
