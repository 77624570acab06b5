"""The HTTP routes: a request's options on the way in, and what its client is told."""

from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any

from fastapi import HTTPException
from starlette.responses import Response, StreamingResponse

from structgen.describe import with_description
from structgen.errors import ConstraintError
from structgen.params import OPTIONS, GuidedDecodingParams
from structgen.runtime import replies
from structgen.runtime.options import NAME
from structgen.sglang.fields import Body, body_of, constraint_in, is_chosen, options_in
from structgen.sglang.requests import KINDS, covers_reasoning
from structgen.tool_formats import ToolUse


class Exchange(replies.Report):
    """One client's request, as its route, its parsers and the engine's outputs share it."""

    use: ToolUse | None = None  # its tools, once a row's constraint holds them
    kind: str | None = None  # of its constraint, unless that covers the reasoning too
    is_document = False  # the answer is JSON of the client's own schema, and cannot be a call

    is_ollama = False

    def __init__(self, body: Body) -> None:
        super().__init__()
        self.options = options_in(body)
        self._constraint = constraint_in(body)
        self.is_placed = False  # its constraint has been settled, beside that of its tools
        # What the scheduler has told of each output in the engine's last result.
        self.outputs: list[Mapping[str, Any]] = []

    def place_constraint(self, params: dict[str, Any]) -> None:
        """In place of SGLang's reading of it."""
        if self._constraint:
            for field in (*KINDS.values(), "ebnf_full_assistant"):
                params.pop(field, None)
            params |= self._constraint

    def note(self, result: Any) -> None:
        outputs = result if isinstance(result, list) else [result]
        self.outputs = [output["meta_info"].get(NAME, {}) for output in outputs]
        for number, (output, told) in enumerate(zip(outputs, self.outputs, strict=True)):
            self.warn(*told.get("warnings", ()))
            reason = output["meta_info"].get("finish_reason")
            if self.is_ollama and reason and reason["type"] == "length":  # It says "stop".
                self.warn("the output was cut off by num_predict")
            if "steered" in told:
                index = output.get("index", number)
                for choice in range(index + 1):
                    self.expect(choice)
                self.tell(index, steered=told["steered"])


def wrap_route(original: Any) -> Any:
    async def route(self: Any, request: Any, raw_request: Any = None) -> Any:
        # Embeddings and uploads come by the same handler, and one route may call another.
        generates = any(hasattr(request, field) for field in ("messages", "prompt", "instructions"))
        if not (generates and raw_request and is_chosen()) or replies.current.get():
            return await original(self, request, raw_request)
        try:
            exchange = raw_request.scope[NAME] = Exchange(await body_of(raw_request))
        except ConstraintError as error:
            raise HTTPException(400, str(error)) from None
        exchange.is_ollama = hasattr(request, "format")
        with exchange.as_current():
            reply = await original(self, request, raw_request)
        if isinstance(reply, AsyncGenerator):
            return exchange.added_to_stream(reply)
        if isinstance(reply, StreamingResponse):
            reply.body_iterator = exchange.added_to_stream(reply.body_iterator)  # type: ignore[arg-type]
        elif not isinstance(reply, Response):
            return await exchange.added_to(reply)
        elif exchange.news:
            reply.body = await exchange.added_to(reply.body)
            reply.headers["content-length"] = str(len(reply.body))
        return reply

    return route


def wrap_responses_full_generator(original: Any) -> Any:
    async def responses_full_generator(self: Any, *args: Any, **kwargs: Any) -> Any:
        plain, exchange = await original(self, *args, **kwargs), replies.current.get()
        if exchange is None or isinstance(plain, Response):
            return plain
        response = await exchange.added_to(plain)
        if self.response_store.get(plain.id) is plain:
            self.response_store[plain.id] = response
        return response

    return responses_full_generator


def wrap_convert_chat(original: Any) -> Any:
    def _convert_to_internal_request(self: Any, request: Any, raw_request: Any = None) -> Any:
        exchange: Exchange | None = raw_request and getattr(raw_request, "scope", {}).get(NAME)
        if not exchange:
            return original(self, request, raw_request)
        if exchange.options.get("describe"):
            exchange.options["describe"] = False
            _describe(request, exchange)
        with exchange.as_current():  # This runs on a thread of a pool.
            return original(self, request, raw_request)

    return _convert_to_internal_request


def _describe(request: Any, exchange: Exchange) -> None:
    """The request's own constraint. Its tools are the chat template's to show."""
    exchange.place_constraint(params := dict[str, Any]())
    kinds = {kind: params[field] for kind, field in KINDS.items() if params.get(field)}
    if kinds and not (request.tools and request.tool_choice not in ("none", "auto")):
        own = {name: value for name, value in exchange.options.items() if name in OPTIONS}
        messages = [message.model_dump(exclude_unset=True) for message in request.messages]
        messages = with_description(messages, GuidedDecodingParams(**kinds, **own).constraint())
        request.messages = type(request)(model=request.model, messages=messages).messages


def wrap_generate_request(original: Any) -> Any:
    def generate_request(self: Any, obj: Any, request: Any = None) -> Any:
        exchange: Exchange | None = replies.current.get()
        if exchange is None or not isinstance(params := getattr(obj, "sampling_params", 0), dict):
            return original(self, obj, request)
        if not exchange.is_placed:
            exchange.place_constraint(params)
        if not (kind := next((kind for kind, field in KINDS.items() if params.get(field)), None)):
            return original(self, obj, request)
        if exchange.options:
            params["custom_params"] = (params.get("custom_params") or {}) | {NAME: exchange.options}
        if not covers_reasoning(params.get("custom_params"), params.get("ebnf_full_assistant")):
            exchange.kind = kind
        return _noted(original(self, obj, request), exchange)

    return generate_request


async def _noted(results: Any, exchange: Exchange) -> AsyncGenerator[Any, None]:
    async with aclosing(results):
        async for result in results:
            exchange.note(result)
            yield result
