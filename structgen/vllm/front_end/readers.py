"""The ways to read an answer, whole or in pieces. `parsers.py` picks one for each reply."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from vllm.entrypoints.generate.base.protocol import (
    DeltaFunctionCall,
    DeltaMessage,
    DeltaToolCall,
    FunctionCall,
)
from vllm.parser.metrics import record_tool_parser_invocation
from vllm.renderers.chat_utils import make_tool_call_id

from structgen.runtime.replies import StreamedCalls, check_calls, check_reading
from structgen.tool_formats import Call, ReplyReader
from structgen.vllm.front_end import tools

Parsed = tuple[str | None, str | None, list[Any] | None]  # reasoning, content and calls


class Reader(Protocol):
    def whole(self, text: str, token_ids: Sequence[int], auto_tools: bool) -> Parsed: ...

    def piece(self, text: str, token_ids: list[int], prompt: Any, finished: bool) -> Any:
        """A `DeltaMessage`, or None."""


class Document:
    """The client's own constraint held, so the text is content, whatever markers it spells."""

    def whole(self, text: str, token_ids: Sequence[int], auto_tools: bool) -> Parsed:
        return None, text, []

    def piece(self, text: str, token_ids: list[int], prompt: Any, finished: bool) -> Any:
        return DeltaMessage(content=text) if text else None


class ByRow:
    """Calls, read with the row that made their constraint. `end` is the text of the last token."""

    def __init__(self, reader: ReplyReader, request: Any, end: str) -> None:
        self._reader = reader
        self._request = request
        self._end = end

    def whole(self, text: str, token_ids: Sequence[int], auto_tools: bool) -> Parsed:
        reply = self._reader.read(text.removesuffix(self._end))
        calls = [FunctionCall(id=c.id, name=c.name, arguments=c.arguments) for c in reply.calls]
        record_tool_parser_invocation(
            is_tool_called=bool(calls), is_streaming=False, request=self._request
        )
        check_reading(self._reader)
        return reply.reasoning or None, reply.content or None, calls

    def piece(self, text: str, token_ids: list[int], prompt: Any, finished: bool) -> Any:
        piece = self._reader.feed(
            text.removesuffix(self._end) if finished else text, final=finished
        )
        record_tool_parser_invocation(
            is_tool_called=bool(piece.calls), is_streaming=True, request=self._request
        )
        if finished:
            check_reading(self._reader)
        fields: dict[str, Any] = {}
        if piece.reasoning and self._request.include_reasoning:
            fields["reasoning"] = piece.reasoning
        if piece.content:
            fields["content"] = piece.content
        if piece.calls:
            fields["tool_calls"] = list(map(_as_delta, piece.calls))
        return DeltaMessage(**fields) if fields else None


def _as_delta(call: Call) -> Any:
    if call.name is None:
        return DeltaToolCall(index=call.index, function=DeltaFunctionCall(arguments=call.arguments))
    function = DeltaFunctionCall(name=call.name, arguments=call.arguments)
    call_id = call.id or make_tool_call_id()
    return DeltaToolCall(index=call.index, id=call_id, type="function", function=function)


class ByVllm:
    """vLLM's own parser. No mask may have held its calls, so the client is told of invalid ones.

    Once its reasoning parser has handed a stream on, the `rest` goes straight to that reader.
    """

    rest: Reader | None = None

    def __init__(self, parser: Any, request: Any) -> None:
        self._parser = parser
        self._request = request
        self._streamed = StreamedCalls()

    def whole(self, text: str, token_ids: Sequence[int], auto_tools: bool) -> Parsed:
        parsed: Parsed = self._parser.parse(text, self._request, auto_tools, token_ids)
        if parsed[2]:
            self._check((call.name, call.arguments) for call in parsed[2])
        return parsed

    def piece(self, text: str, token_ids: list[int], prompt: Any, finished: bool) -> Any:
        if self.rest:
            delta = self.rest.piece(text, token_ids, prompt, finished)
        else:
            delta = self._parser.parse_delta(
                text, token_ids, self._request, prompt, finished=finished
            )
        for part in delta.tool_calls if delta else ():
            if function := part.function:
                self._streamed.add(part.index, function.name, function.arguments)
        if finished and (calls := self._streamed.joined()):
            self._check(calls)
        return delta

    def _check(self, calls: Iterable[tuple[str, str]]) -> None:
        request = self._request
        if request.tools and request.tool_choice != "none":
            check_calls(tools.tools_of(request), calls)


class WithCitations:
    """Cohere's parser finds citations in the text around the calls, so it still gets that."""

    def __init__(self, calls: Reader, text: Reader) -> None:
        self._calls = calls
        self._text = text

    def whole(self, text: str, token_ids: Sequence[int], auto_tools: bool) -> Parsed:
        _, content, calls = self._calls.whole(text, token_ids, auto_tools)
        return *self._text.whole(content or "", (), auto_tools)[:2], calls

    def piece(self, text: str, token_ids: list[int], prompt: Any, finished: bool) -> Any:
        delta = self._calls.piece(text, token_ids, prompt, finished)
        rest = self._text.piece((delta and delta.content) or "", [], None, finished)
        if delta and delta.tool_calls:
            rest = rest or DeltaMessage()
            rest.tool_calls = delta.tool_calls
        return rest
