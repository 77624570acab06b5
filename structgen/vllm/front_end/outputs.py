"""Turns the scheduler's verdicts into finish reasons, and gives offline outputs `.parsed`."""

import weakref
from functools import partial
from typing import Any

from vllm.outputs import RequestError
from vllm.v1.engine import FinishReason

from structgen.errors import ConstraintError, IncompleteOutputError, printable
from structgen.params import GuidedDecodingParams
from structgen.vllm import attachment, messages
from structgen.vllm.front_end import metrics
from structgen.vllm.front_end.refusals import for_a_client
from structgen.vllm.messages import Failed, Refused, Steered, StoppedAtString, Tally, Verdict

STEERED = "close_on_limit"

# By the id of a live output. An output that held its Pydantic class might no longer pickle.
_constraints: dict[int, GuidedDecodingParams] = {}


def wrap_detokenizer_init(original: Any) -> Any:
    def __init__(self: Any, request: Any) -> None:
        original(self, request)
        if attachment.is_attached(request.sampling_params):
            # The scheduler looks for them. A stream still holds back what may become one.
            self.stop = []

    return __init__


class Failure(str):
    """The finish reason "error" with its cause, since vLLM's routes look at nothing else."""

    cause = ""


def wrap_process_outputs(original: Any) -> Any:
    def process_outputs(self: Any, engine_core_outputs: Any, *args: Any, **kwargs: Any) -> Any:
        ending: dict[str, GuidedDecodingParams] = {}
        for output in engine_core_outputs:
            if output.finish_reason is None and output.stop_reason is None:
                continue
            state = self.request_states.get(output.request_id)
            if state is not None and state._structgen is not None:
                ending[state.external_req_id] = state._structgen
            for message in messages.take(output):
                if isinstance(message, Tally):
                    metrics.add(message)
                elif state is not None and isinstance(message, Verdict):
                    _carry_out(message, output, state)
        processed = original(self, engine_core_outputs, *args, **kwargs)
        for result in processed.request_outputs if ending else ():
            if result.request_id in ending:
                for completion in result.outputs:
                    _constraints[id(completion)] = ending[result.request_id]
                    weakref.finalize(completion, _constraints.pop, id(completion), None)
        return processed

    return process_outputs


def _carry_out(verdict: Verdict, output: Any, state: Any) -> None:
    has_client = state.queue is not None
    match verdict:
        case Refused(reason, pointer, hint):
            hint = for_a_client(hint) if has_client else hint
            output.stop_reason = str(ConstraintError(reason, pointer=pointer, hint=hint))
            # As vLLM does for a grammar that fails to compile: nothing has run.
            output.error = RequestError(code="validation_error", message=output.stop_reason)
        case Failed(cause):
            output.finish_reason, output.stop_reason = FinishReason.ERROR, printable(cause)
            if has_client:
                state._new_completion_output = partial(_failed_output, state)
        case Steered():
            output.finish_reason, output.stop_reason = FinishReason.LENGTH, STEERED
            state.detokenizer.update = partial(_update_to_the_end, state.detokenizer)
        case StoppedAtString():
            state.detokenizer.update = partial(_update_to_a_string, state.detokenizer, verdict)


def _failed_output(state: Any, *args: Any) -> Any:
    del state._new_completion_output
    completion = state._new_completion_output(*args)
    completion.finish_reason = failure = Failure(completion.finish_reason)
    failure.cause = completion.stop_reason
    return completion


def _update_to_the_end(detokenizer: Any, new_token_ids: list[int], stop_terminated: bool) -> None:
    del detokenizer.update
    # The last token is an end id, which vLLM keeps out of the text only on "stop".
    detokenizer.update(new_token_ids, True)


def _update_to_a_string(
    detokenizer: Any, stop: StoppedAtString, new_token_ids: list[int], stop_terminated: bool
) -> str:
    del detokenizer.update
    detokenizer.update(new_token_ids[: stop.num_tokens], False)
    text = detokenizer.output_text
    detokenizer.output_text = text[: len(text) - stop.surplus]
    return stop.string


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
