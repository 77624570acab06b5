"""The HTTP routes: the `guided_*` fields, `structgen_describe`, and errors that name a cause."""

import dataclasses
import json
import logging
from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing, suppress
from typing import Any

from openai.types.responses import ResponseErrorEvent
from pydantic import ValidationError
from vllm.exceptions import GenerationError, VLLMValidationError
from vllm.sampling_params import StructuredOutputsParams

from structgen.describe import with_description
from structgen.errors import ConstraintError
from structgen.vllm.front_end import options
from structgen.vllm.front_end.outputs import Failure

_KINDS = ("json", "regex", "choice", "grammar", "json_object")


def wrap_extract(original: Any) -> Any:
    def extract_structured_outputs(self: Any) -> Any:
        structured = original(self)
        if not (fields := self.model_extra):
            return structured
        if fields.get("guided_decoding") is not None:
            raise VLLMValidationError(
                "guided_decoding is an argument of SamplingParams; here use structured_outputs",
                parameter="guided_decoding",
            )
        try:
            if given := _pop_constraint(fields, structured):
                # From here on it is like any other, which a tool parser may build on.
                if structured is None:
                    structured = StructuredOutputsParams(**given)
                else:
                    structured = dataclasses.replace(structured, json_object=None, **given)
                self.structured_outputs, self.response_format = structured, None
            return None if structured is None else _with_settings(structured, fields)
        except ValidationError as error:
            first = error.errors()[0]
            field = f"guided_{first['loc'][0]}"
            raise VLLMValidationError(f"{field}: {first['msg']}", parameter=field) from None

    return extract_structured_outputs


def _pop_constraint(fields: dict[str, Any], other: Any) -> dict[str, Any]:
    """What an old field adds to `other`. A client may send both, to suit old and new servers."""
    kinds = [kind for kind in _KINDS if _is_given(kind, fields.get(f"guided_{kind}"))]
    names = [f"guided_{kind}" for kind in kinds]
    given = {kind: fields.pop(name) for kind, name in zip(kinds, names, strict=True)}
    if other is not None and len(given) == 1:
        if _repeats(kinds[0], given[kinds[0]], other):
            return {}
        if not ("json" in given and other.json_object):
            names.append("another from structured_outputs, response_format or tools")
    if len(names) > 1:
        raise VLLMValidationError(
            f"a request takes one constraint, and this has {' and '.join(names)}",
            parameter=names[0],
        )
    return given


def _is_given(kind: str, value: Any) -> bool:
    return bool(value) if kind == "json_object" else value is not None


def _repeats(kind: str, value: Any, other: Any) -> bool:
    if kind == "json_object":
        return bool(other.json_object) or other.json is not None
    if kind == "json" and other.json is not None:
        with suppress(ValueError, RecursionError):
            return _canonical(value) == _canonical(other.json)
    return bool(value == getattr(other, kind))


def _canonical(schema: Any) -> str:
    return json.dumps(json.loads(schema) if isinstance(schema, str) else schema, sort_keys=True)


def _with_settings(structured: Any, fields: dict[str, Any]) -> Any:
    if (pattern := fields.get("guided_whitespace_pattern")) is not None:
        structured = dataclasses.replace(structured, whitespace_pattern=pattern)
    if (backend := fields.get("guided_decoding_backend")) is not None:
        vars(structured).update(options.from_old_backend(backend))
    return structured


def drop_ignored_warning(logger: logging.Logger) -> None:
    logger.addFilter(lambda record: "removed guided-decoding field" not in str(record.msg))


def wrap_validate_tag(original: Any) -> Any:
    def validate_structural_tag_payload(payload: Any, *, parameter: str) -> None:
        if options.serving is None:
            original(payload, parameter=parameter)

    return validate_structural_tag_payload


def wrap_render_chat(original: Any) -> Any:
    async def render_chat(self: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        server = options.serving
        if server is not None and (server.describe or request.vllm_xargs):
            with suppress(ConstraintError):  # The request is refused for it a little later.
                _describe(request, server)
        return await original(self, request, *args, **kwargs)

    return render_chat


def _describe(request: Any, server: options.ServerOptions) -> None:
    """The request's own constraint. Its tools are the chat template's to show."""
    wanted = options.request_options(request.vllm_xargs).get("describe", server.describe)
    request.vllm_xargs = options.without_describe(request.vllm_xargs)
    is_replaced = request.tools and request.tool_choice not in (None, "none", "auto")
    if not wanted or is_replaced or (structured := request.extract_structured_outputs()) is None:
        return
    if all(isinstance(message, Mapping) for message in request.messages):
        _, constraint = server.resolve(structured, request.vllm_xargs)
        request.messages = with_description(request.messages, constraint)


def wrap_raise_if_error(original: Any) -> Any:
    def _raise_if_error(self: Any, finish_reason: str | None, request_id: str) -> None:
        if isinstance(finish_reason, Failure):
            raise GenerationError(finish_reason.cause)
        original(self, finish_reason, request_id)

    return _raise_if_error


def wrap_responses_failure(original: Any) -> Any:
    def _convert_generation_error_to_streaming_response(self: Any, e: Exception) -> str:
        raise e  # for the stream's wrapper

    return _convert_generation_error_to_streaming_response


def wrap_responses_stream(original: Any) -> Any:
    async def responses_stream_generator(
        self: Any, *args: Any, **kwargs: Any
    ) -> AsyncIterator[Any]:
        number = 0
        try:
            async with aclosing(original(self, *args, **kwargs)) as events:
                async for event in events:
                    yield event
                    number += 1
        except (VLLMValidationError, GenerationError) as error:
            body = self.create_error_response(error).error
            yield ResponseErrorEvent(
                type="error",
                code=str(body.code),
                message=body.message,
                param=body.param,
                sequence_number=number,
            )

    return responses_stream_generator
