"""Carries out what the scheduler says of an output, and gives offline outputs `.parsed`."""

import weakref
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

from vllm.outputs import RequestError
from vllm.v1.engine import FinishReason

from structgen.errors import ConstraintError, IncompleteOutputError, printable
from structgen.fields import FieldInfo
from structgen.params import GuidedDecodingParams
from structgen.vllm import attachment, messages
from structgen.vllm.front_end import confidence, metrics, replies
from structgen.vllm.front_end.answers import Offsets, WithAnswer
from structgen.vllm.front_end.refusals import for_a_client
from structgen.vllm.messages import (
    AnswerStarted,
    Failed,
    Message,
    ReasoningEnded,
    Refused,
    Steered,
    StoppedAtString,
    Tally,
    Warned,
)

STEERED = "close_on_limit"


class Record:
    """vLLM's state of a constrained output holds this as `_structgen`.

    It has a `report` if a route asked for the output, and is `guided` if `vllm.LLM` did.
    """

    guided: GuidedDecodingParams | None = None
    # By index, the records of the request's `n` outputs, which `vllm.LLM` returns together.
    siblings: Mapping[int, "Record"] = {}
    steered: tuple[str, ...] = ()
    offsets: Offsets | None = None
    started: AnswerStarted | None = None
    # In the output's text.
    answer_start = 0
    weighing: confidence.Weighing | None = None
    # Once an output that is weighed has ended.
    fields: Callable[[], dict[str, FieldInfo]] | None = None

    def __init__(self, state: Any) -> None:
        self.report = replies.current.get()
        self.choice = state.external_req_id, state.request_index
        if self.report is not None:
            self.report.expect(self.choice)


# By the id of a live output. An output that held its Pydantic class might no longer pickle.
_records: dict[int, Record] = {}


def wrap_add_request(original: Any) -> Any:
    def add_request(self: Any, request: Any, *args: Any, **kwargs: Any) -> None:
        original(self, request, *args, **kwargs)
        params = request.sampling_params
        state = None if request.resumable else self.request_states.get(request.request_id)
        if state is not None and params is not None and attachment.is_attached(params):
            state._structgen = record = Record(state)
            if record.report is not None and record.report.is_raw:
                params.extra_args = {**(params.extra_args or {}), attachment.MAY_SKIP_REASONING: 1}
            if confidence.OPTION in (params.extra_args or ()):
                record.weighing = confidence.Weighing(state.logprobs_processor, params)
                state.logprobs_processor = record.weighing

    return add_request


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
        ending: dict[str, Mapping[int, Record]] = {}
        for output in engine_core_outputs:
            if output.finish_reason is None and output.stop_reason is None:
                continue
            state = self.request_states.get(output.request_id)
            record: Record | None = state and state._structgen
            for message in messages.take(output):
                if isinstance(message, Tally):
                    metrics.add(message)
                    continue
                if state is not None:
                    _carry_out(message, output, state)
                if record is not None:
                    _note(message, record, state.detokenizer)
            if record is not None and record.weighing and output.finish_reason is not None:
                _weigh(record, record.weighing, output, state.detokenizer)
            if record is not None and record.guided is not None:
                ending[state.external_req_id] = record.siblings
        processed = original(self, engine_core_outputs, *args, **kwargs)
        for result in processed.request_outputs if ending else ():
            if records := ending.get(result.request_id):
                for completion in result.outputs:
                    _records[id(completion)] = records[completion.index]
                    weakref.finalize(completion, _records.pop, id(completion), None)
        return processed

    return process_outputs


def _note(message: Message, record: Record, detokenizer: Any) -> None:
    match message:
        case Warned(warnings) if record.report is not None:
            record.report.warn(*warnings)
        case Steered(pointers):
            record.steered = tuple(pointers)
            if record.report is not None:
                record.report.tell(record.choice, steered=list(pointers))
        case ReasoningEnded() | AnswerStarted() if hasattr(detokenizer, "decode_next"):
            record.offsets = record.offsets or Offsets(detokenizer)
            if isinstance(message, AnswerStarted):
                record.started = message
                detokenizer.get_next_output_text = partial(_text_with_answer, detokenizer, record)


def _weigh(record: Record, weighing: confidence.Weighing, output: Any, detokenizer: Any) -> None:
    """The work is left for later, when vLLM has added the output's last tokens."""
    if output.finish_reason in (FinishReason.ERROR, FinishReason.ABORT) or detokenizer is None:
        return
    is_whole = output.finish_reason == FinishReason.STOP or output.stop_reason == STEERED

    @cache
    def fields() -> dict[str, FieldInfo]:
        return weighing.fields(detokenizer.output_text[record.answer_start :], is_whole)

    def as_json() -> dict[str, Any]:
        return {"fields": {pointer: info.as_json() for pointer, info in fields().items()}}

    record.fields = fields
    if record.report is not None:
        record.report.tell_later(record.choice, as_json)


def _text_with_answer(detokenizer: Any, record: Record, finished: bool, delta: bool) -> str:
    assert record.started is not None
    num_tokens = record.started.num_tokens
    if record.offsets is not None:
        record.answer_start = record.offsets.start_of(num_tokens, record.started.overlap)
        record.offsets = None
        if record.report is not None and record.report.is_raw and record.answer_start:
            record.report.tell(record.choice, answer_start=record.answer_start)
    start = record.answer_start - (detokenizer._last_output_text_offset if delta else 0)
    text: str = type(detokenizer).get_next_output_text(detokenizer, finished, delta)
    # A stream holds back what may become a stop string.
    if start > len(text) and not finished:
        return text
    del detokenizer.get_next_output_text
    return text if record.report is None else WithAnswer.of(text, start, num_tokens)


def _carry_out(verdict: Message, output: Any, state: Any) -> None:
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
    states = output_processor.request_states
    internal_ids = output_processor.external_req_ids.get(request_id, ())
    records = [record for each in internal_ids if (record := states[each]._structgen)]
    siblings = {record.choice[1]: record for record in records}
    for record in records:
        record.guided, record.siblings = guided, siblings


def add_properties(completion_class: Any) -> None:
    completion_class.parsed = property(_parsed)
    completion_class.steered = property(lambda completion: _record_of(completion).steered)
    completion_class.fields = property(_fields)


def _record_of(completion: Any) -> Record:
    if (record := _records.get(id(completion))) is None:
        raise AttributeError(
            "only the constrained outputs that vllm.LLM returns have .parsed and .steered, "
            "and not their copies"
        )
    return record


def _fields(completion: Any) -> dict[str, FieldInfo]:
    if (record := _record_of(completion)).weighing is None:
        raise AttributeError(f'.fields needs extra_args={{"{confidence.OPTION}": True}}')
    return record.fields() if record.fields else {}


def _parsed(completion: Any) -> Any:
    """The Pydantic object, plain data or text that a constrained output holds after reasoning."""
    record = _record_of(completion)
    assert record.guided is not None
    if completion.finish_reason == "stop" or completion.stop_reason == STEERED:
        return record.guided.parse(completion.text[record.answer_start :])
    cause = completion.stop_reason or "raise max_tokens, or set close_on_limit=True"
    raise IncompleteOutputError(
        f"the output ended with finish_reason={completion.finish_reason!r} before its "
        f"constraint was complete: {cause}"
    )
