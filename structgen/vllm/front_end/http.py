"""The HTTP routes: `structgen_describe`, and errors that name a cause."""

import logging
from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing, suppress
from typing import Any

from openai.types.responses import ResponseErrorEvent
from vllm.exceptions import GenerationError, VLLMValidationError

from structgen.describe import with_description
from structgen.errors import ConstraintError
from structgen.runtime.options import request_options
from structgen.vllm.front_end import options
from structgen.vllm.front_end.outputs import Failure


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
    wanted = request_options(request.vllm_xargs).get("describe", server.describe)
    request.vllm_xargs = options.without_describe(request.vllm_xargs)
    is_replaced = request.tools and request.tool_choice not in (None, "none", "auto")
    if not wanted or is_replaced or (structured := request.extract_structured_outputs()) is None:
        return
    if all(isinstance(message, Mapping) for message in request.messages):
        _, constraint = server.resolve(structured, request.vllm_xargs)
        request.messages = with_description(request.messages, constraint)


def wrap_render_responses(original: Any) -> Any:
    async def render_responses(self: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        is_forced = request.tools and request.tool_choice not in (None, "none", "auto")
        if is_forced and not self.use_harmony and not getattr(self.parser, "tool_parser_cls", None):
            raise VLLMValidationError(
                "a call cannot be required of a server that was started without "
                "--enable-auto-tool-choice and --tool-call-parser; for JSON, use text.format",
                parameter="tool_choice",
            )
        return await original(self, request, *args, **kwargs)

    return render_responses


def wrap_reasoning_ended(original: Any) -> Any:
    def resolve_reasoning_ended(self: Any, *args: Any, **kwargs: Any) -> Any:
        if options.serving is not None and not self.include_reasoning:
            self = self.model_copy(update={"include_reasoning": True})
        return original(self, *args, **kwargs)

    return resolve_reasoning_ended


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
