"""Turns the scheduler's verdicts into finish reasons, and gives offline outputs `.parsed`."""

import weakref
from functools import partial
from typing import Any

from vllm.outputs import RequestError
from vllm.v1.engine import FinishReason

from structgen.errors import IncompleteOutputError
from structgen.params import GuidedDecodingParams
from structgen.vllm.front_end import options
from structgen.vllm.verdict import Verdict

STEERED = "close_on_limit"

# By the id of a live output. An output that held its Pydantic class might no longer pickle.
_constraints: dict[int, GuidedDecodingParams] = {}


def wrap_detokenizer_init(original: Any) -> Any:
    def __init__(self: Any, request: Any) -> None:
        original(self, request)
        if options.is_attached(request.sampling_params):
            # The scheduler looks for them. A stream still holds back what may become one.
            self.stop = []

    return __init__


def wrap_process_outputs(original: Any) -> Any:
    def process_outputs(self: Any, engine_core_outputs: Any, *args: Any, **kwargs: Any) -> Any:
        ending: dict[str, GuidedDecodingParams] = {}
        for output in engine_core_outputs:
            if output.finish_reason is None and output.stop_reason is None:
                continue
            state = self.request_states.get(output.request_id)
            if state is None:
                continue
            guided = getattr(state, "_structgen", None)
            if guided is not None:
                ending[state.external_req_id] = guided
                if output.error is not None:
                    output.stop_reason = output.error.message
            if verdict := Verdict.decode(output.stop_reason):
                _carry_out(verdict, output, state.detokenizer)
        processed = original(self, engine_core_outputs, *args, **kwargs)
        for result in processed.request_outputs if ending else ():
            if result.request_id in ending:
                for completion in result.outputs:
                    _constraints[id(completion)] = ending[result.request_id]
                    weakref.finalize(completion, _constraints.pop, id(completion), None)
        return processed

    return process_outputs


def _carry_out(verdict: Verdict, output: Any, detokenizer: Any) -> None:
    if verdict.kind == "error":
        output.stop_reason = verdict.text
        output.error = RequestError(code="generation_error", message=verdict.text)
    else:
        if verdict.kind == "steered":
            output.finish_reason, output.stop_reason = FinishReason.LENGTH, STEERED
        detokenizer.update = partial(_last_update, detokenizer, verdict)


def _last_update(
    detokenizer: Any, verdict: Verdict, new_token_ids: list[int], stop_terminated: bool
) -> str | None:
    del detokenizer.update
    if verdict.kind == "steered":
        # The last token is an end id, which vLLM keeps out of the text only on "stop".
        detokenizer.update(new_token_ids, True)
        return None
    detokenizer.update(new_token_ids[: verdict.num_tokens], False)
    text = detokenizer.output_text
    detokenizer.output_text = text[: len(text) - verdict.surplus]
    return verdict.text


def parse_with(guided: GuidedDecodingParams, output_processor: Any, request_id: str) -> None:
    for internal_id in output_processor.external_req_ids.get(request_id, ()):
        output_processor.request_states[internal_id]._structgen = guided


def add_parsed(completion_class: Any) -> None:
    completion_class.parsed = property(_parsed)


def _parsed(completion: Any) -> Any:
    """The Pydantic object, plain data or text that a constrained output holds."""
    guided = _constraints.get(id(completion))
    if guided is None:
        raise AttributeError(
            "only the constrained outputs that vllm.LLM returns have .parsed, and not their copies"
        )
    if completion.finish_reason == "stop" or completion.stop_reason == STEERED:
        return guided.parse(completion.text)
    cause = completion.stop_reason or "raise max_tokens, or set close_on_limit=True"
    raise IncompleteOutputError(
        f"the output ended with finish_reason={completion.finish_reason!r} before its "
        f"constraint was complete: {cause}"
    )
