"""Puts a row of `tool_formats` in the place of the server's tool parser.

A parser with no row keeps vLLM's tag and vLLM's reading. Its calls are checked against their
schemas afterwards, and the client is told of any that fail. So are calls that a reasoning parser
hands on, since no mask may have held them.
"""

import dataclasses
import json
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

from vllm import envs
from vllm.entrypoints.generate.base.protocol import (
    DeltaFunctionCall,
    DeltaMessage,
    DeltaToolCall,
    FunctionCall,
)
from vllm.parser.metrics import record_tool_parser_invocation
from vllm.renderers.chat_utils import make_tool_call_id
from vllm.tool_parsers.tool_strict_level import ToolStrictLevel
from vllm.utils.mistral import is_mistral_tokenizer

from structgen.tool_formats import FAMILIES, Call, ReplyReader, ToolUse, family_for, family_of
from structgen.vllm.front_end import replies, tools

_Parser: Any = object  # Each class here is put in front of one of vLLM's.
_PROMPT_TAIL = 8  # tokens, in which the opening of a thought is looked for


def reading_calls(stock: Any, name: str | None) -> Any:
    """vLLM's parser class, with ours in front if it reads calls.

    A plugin may have taken the name of one of vLLM's tool parsers, and Harmony ignores it.
    """
    if (kind := stock.tool_parser_cls) is None:
        return stock
    has_row = name in FAMILIES and kind.__module__.startswith("vllm.")
    members = {
        "family_name": name if has_row and "Harmony" not in stock.__name__ else None,
        "reasons": stock.reasoning_parser_cls is not None,
    }
    return type(stock.__name__, (ReadingCalls, stock), members)


@lru_cache(maxsize=8)
def _family(parser: str, tokenizer: Any, call_format: str) -> str:
    return family_for(parser, tokenizer.get_vocab(), {"tool_call_format": call_format})


def _warn(warning: str) -> None:
    if (report := replies.current.get()) is not None:
        report.warn(warning)


class ReadingCalls(_Parser):  # type: ignore[misc]
    """One for each request that is adjusted, and for each choice of a reply."""

    family_name: str | None = None
    reasons = False  # the server has a reasoning parser
    _prompt_tail: Sequence[int] = ()
    _is_ours = False  # vLLM is to make no tag
    _reader: ReplyReader | None = None
    _reads_alone = False  # no parser of vLLM's sees the stream
    _finished = False
    _streamed: dict[int, list[str]] | None = None  # the name and pieces of vLLM's calls

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._template_options = kwargs.get("chat_template_kwargs") or {}

    def set_prompt_token_ids(self, prompt_token_ids: Sequence[int]) -> None:
        self._prompt_tail = prompt_token_ids[-_PROMPT_TAIL:]
        super().set_prompt_token_ids(prompt_token_ids)

    def adjust_request(self, request: Any) -> Any:
        if not request.tools or request.tool_choice == "none":
            return super().adjust_request(request)
        own, level = request.extract_structured_outputs(), self.tool_strict_level
        forced = tools.is_forced(request)
        # vLLM reads these parsers' forced calls as plain JSON, and enforces them at any level.
        is_plain = forced and self.tool_parser.supports_required_and_named
        offered = tools.tools_of(request, is_plain or level >= ToolStrictLevel.PARAMETER)
        family = self._row()
        fits = [tool for tool in offered if family and family_of(family).carries(tool.name)]
        if (is_plain and not family) or (forced and family and len(fits) < len(offered)):
            family = "json"
        elif family:
            for name in (tool.name for tool in offered if tool not in fits):
                _warn(f"tool {name!r} cannot be called: this model has no way to write its name")
            offered = fits
        wanted = forced or level > ToolStrictLevel.AUTO or request.parallel_tool_calls is False
        wanted = wanted or any(tool.enforced for tool in offered)
        if family and wanted and (offered or forced):
            self._is_ours = True
            if not tools.describes_calls(request, family, offered):
                self._constrain(request, family, offered)
        try:
            request = super().adjust_request(request)
        except ValueError:  # Only now is it worth a look at all the keys.
            for tool in offered:
                tools.require_text(tool.name, tool.parameters)
            raise
        if not self._is_ours:
            tools.mark(request, own, offered)
        if request._structgen.tool_use is None:
            for tool in (tool for tool in offered if tool.grammar):
                _warn(f"tool {tool.name!r}: not enforced: its grammar, under this tool parser")
        return request

    def _row(self) -> str | None:
        if self.family_name is None or not envs.VLLM_ENFORCE_STRICT_TOOL_CALLING:
            return None
        call_format = str(self._template_options.get("tool_call_format"))
        return _family(self.family_name, self.model_tokenizer, call_format)

    def _constrain(self, request: Any, family: str, offered: Any) -> None:
        row, thinking = family_of(family), False
        if row.whole_turn and row.thought:
            tail = self.model_tokenizer.decode(list(self._prompt_tail), skip_special_tokens=False)
            thinking = tail.rstrip().endswith(row.thought.begin)
            request._grammar_from_parser = True
        stops = [request.stop] if isinstance(request.stop, str) else request.stop
        if stops and all(map(row.ends_a_call, stops)):
            request.include_stop_str_in_output = True  # Without it the call would not be whole.
        use = tools.constrain(request, family, offered, thinking)
        request._structgen = dataclasses.replace(request._structgen, tool_use=use)
        # Mistral's tokenizers keep the markers of a call in any case.
        if not is_mistral_tokenizer(self.model_tokenizer):
            request.skip_special_tokens = request.spaces_between_special_tokens = False

    def _apply_structural_tag(self, request: Any) -> Any:
        return request if self._is_ours else super()._apply_structural_tag(request)

    def _new_reader(self, use: ToolUse) -> ReplyReader:
        row = family_of(use.family)
        return ReplyReader(use, unwraps=not _cites(use) and (self.reasons or bool(row.framing)))

    def _reads_all(self, use: ToolUse) -> bool:
        """Whether the text has no reasoning in it that only vLLM's parser can find."""
        return self.reasoning_parser is None or family_of(use.family).whole_turn

    def _without_end(self, text: str, request: Any) -> str:
        end = getattr(self.model_tokenizer, "eos_token", None)
        return text.removesuffix(end) if end and request.include_stop_str_in_output else text

    def parse(
        self,
        model_output: str,
        request: Any,
        enable_auto_tools: bool = False,
        model_output_token_ids: Sequence[int] = (),
    ) -> Any:
        use = request._structgen.tool_use
        if use is not None and self._reads_all(use):
            reasoning, content, calls = self._read(model_output, request)
            if _cites(use):
                reasoning, content, _ = super().parse(content or "", request, enable_auto_tools)
            return reasoning, content, calls
        parsed = super().parse(model_output, request, enable_auto_tools, model_output_token_ids)
        if parsed[2]:
            _check(request, ((call.name, call.arguments) for call in parsed[2]))
        return parsed

    def _extract_tool_calls(
        self, content: str | None, request: Any, enable_auto_tools: bool = False
    ) -> Any:
        if request._structgen.tool_use is None:
            return super()._extract_tool_calls(content, request, enable_auto_tools)
        _, content, calls = self._read(content or "", request)
        return calls, content

    def _read(self, text: str, request: Any) -> tuple[str | None, str | None, list[Any]]:
        reader = self._new_reader(request._structgen.tool_use)
        reply = reader.read(self._without_end(text, request))
        calls = [FunctionCall(id=c.id, name=c.name, arguments=c.arguments) for c in reply.calls]
        _note(request, reader, bool(calls), streaming=False, finished=True)
        return reply.reasoning or None, reply.content or None, calls

    def parse_delta(
        self,
        delta_text: str,
        delta_token_ids: list[int],
        request: Any,
        prompt_token_ids: list[int] | None = None,
        *,
        finished: bool,
    ) -> Any:
        self._finished = finished
        if self._reads_alone:
            return self._read_piece(delta_text, request)
        use = request._structgen.tool_use
        if use is not None and self._reads_all(use):
            delta = self._read_piece(delta_text, request)
            if not _cites(use):
                self._reads_alone = True
                return delta
            text = (delta and delta.content) or ""
            rest = super().parse_delta(text, [], request, finished=finished)
            if delta and delta.tool_calls:
                rest = rest or DeltaMessage()
                rest.tool_calls = delta.tool_calls
            return rest
        token_ids = delta_token_ids, request, prompt_token_ids
        if self._reader:
            delta = self._read_piece(delta_text, request)
        else:
            delta = super().parse_delta(delta_text, *token_ids, finished=finished)
        if request.tools:
            self._gather(delta, request)
        return delta

    def _extract_tool_calls_streaming(
        self, *, delta_text: str, request: Any, **others: Any
    ) -> tuple[Any, bool]:
        if request._structgen.tool_use is not None:
            return self._read_piece(delta_text, request), False
        stock = super()._extract_tool_calls_streaming
        return stock(delta_text=delta_text, request=request, **others)  # type: ignore[no-any-return]

    def _read_piece(self, text: str, request: Any) -> Any:
        reader = self._reader = self._reader or self._new_reader(request._structgen.tool_use)
        text = self._without_end(text, request) if self._finished else text
        piece = reader.feed(text, final=self._finished)
        _note(request, reader, bool(piece.calls), streaming=True, finished=self._finished)
        fields: dict[str, Any] = {}
        if piece.reasoning and request.include_reasoning:
            fields["reasoning"] = piece.reasoning
        if piece.content:
            fields["content"] = piece.content
        if piece.calls:
            fields["tool_calls"] = list(map(_as_delta, piece.calls))
        return DeltaMessage(**fields) if fields else None

    def _gather(self, delta: Any, request: Any) -> None:
        calls = self._streamed = self._streamed or {}
        for part in delta.tool_calls if delta else ():
            if function := part.function:
                pieces = calls.setdefault(part.index, [""])
                pieces[0] += function.name or ""
                pieces.append(function.arguments or "")
        if self._finished and calls:
            _check(request, ((name, "".join(pieces)) for name, *pieces in calls.values()))


def _cites(use: ToolUse) -> bool:
    """Cohere's parser finds citations in the text around the calls, so it still gets that."""
    return use.family.startswith("cohere")


def _as_delta(call: Call) -> Any:
    if call.name is None:
        return DeltaToolCall(index=call.index, function=DeltaFunctionCall(arguments=call.arguments))
    function = DeltaFunctionCall(name=call.name, arguments=call.arguments)
    call_id = call.id or make_tool_call_id()
    return DeltaToolCall(index=call.index, id=call_id, type="function", function=function)


def _note(request: Any, reader: ReplyReader, called: bool, streaming: bool, finished: bool) -> None:
    record_tool_parser_invocation(is_tool_called=called, is_streaming=streaming, request=request)
    if finished and reader.in_call:
        _warn("the reply ends inside a tool call, which is not finished")


def _check(request: Any, calls: Iterable[tuple[str, str]]) -> None:
    if not request.tools or request.tool_choice == "none":
        return
    offered = {tool.name: tool for tool in reversed(tools.tools_of(request))}
    for name, arguments in calls:
        try:
            fails = name in offered and offered[name].types.fails(json.loads(arguments))
        except (ValueError, RecursionError):
            fails = True
        if name not in offered:
            _warn(f"tool {name!r} was called, and is not on offer")
        elif fails:
            _warn(f"tool {name!r} was called with arguments that do not satisfy its parameters")
