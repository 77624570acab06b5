"""Puts a row of `tool_formats` in the place of SGLang's tool parser, where it has one.

Calls that no row has held are checked afterwards, and the client is told of any that fail.
"""

import json
from dataclasses import replace
from functools import lru_cache
from typing import Any

from sglang.srt.entrypoints.openai.protocol import ToolChoice
from sglang.srt.function_call.base_format_detector import BaseFormatDetector
from sglang.srt.function_call.core_types import StreamingParseResult, ToolCallItem

from structgen.runtime import replies
from structgen.sglang.fields import is_chosen
from structgen.sglang.reasoning import TEMPLATES
from structgen.sglang.requests import HAS_NO_END, KEEPS_STOP, KINDS
from structgen.sglang.routes import Exchange
from structgen.tool_formats import Grammar, Reply, ReplyReader, Tool, ToolUse, family_for, family_of

_ROW = "row"  # a kind of tool constraint that only `wrap_to_sampling_params` sees
_THOUGHT = {"type": "tag", "begin": "", "content": {"type": "any_text"}, "end": "</think>"}


_SAME_NAME = (
    "dots gemma4 gigachat3 glm47 granite_toolcall_parser hermes kimi_k2 lfm2 ling3 mimo minicpm5 "
    "mistral poolside_v1 pythonic qwen3_coder qwen4 step3 step3p5 step5"
)
# SGLang's name for a parser, and its row.
ROWS = {name: name for name in _SAME_NAME.split()} | {
    "apertus2509": "apertus",
    "deepseekv3": "deepseek_v3",
    "deepseekv31": "deepseek_v31",
    "deepseekv32": "deepseek_v32",
    "deepseekv4": "deepseek_v4",
    "deepseekv41": "deepseek_v41",
    "flint": "glm47",
    "glm": "glm45",
    "hunyuan": "hy_v3",
    "interns1": "internlm",
    "llama3": "llama3_json",
    "minimax-m2": "minimax_m2",
    "minimax-m3": "minimax_m3",
    "nanbeige": "qwen3_coder",
    "qwen": "hermes",
    "zyphra_xml": "zaya_xml",
}


class RowDetector(BaseFormatDetector):  # type: ignore[misc]
    """Reads one reply."""

    def __init__(self, use: ToolUse) -> None:
        super().__init__()
        self.use = use
        self._reader = ReplyReader(use, unwraps=False)

    def has_tool_call(self, text: str) -> bool:
        reader = ReplyReader(self.use, unwraps=False)
        return bool(reader.feed(text, final=True).calls or reader.in_call or reader.invalid)

    def detect_and_parse(self, text: str, tools: Any) -> Any:
        reader = ReplyReader(self.use, unwraps=False)
        return _last_result(reader.read(text), reader)

    def parse_streaming_segments(self, new_text: str, tools: Any) -> list[Any]:
        return [_result(self._reader.feed(new_text))]

    def finish(self, tools: Any) -> Any:
        return _last_result(self._reader.feed("", final=True), self._reader)

    def structure_info(self) -> Any:
        raise NotImplementedError("the row makes the tag")


def _result(reply: Reply) -> Any:
    calls = [
        ToolCallItem(tool_index=call.index, name=call.name, parameters=call.arguments)
        for call in reply.calls
    ]
    return StreamingParseResult(normal_text=reply.content, calls=calls)


def _last_result(reply: Reply, reader: ReplyReader) -> Any:
    replies.check_reading(reader)
    return _result(reply)


def _offered(tools: Any) -> list[Tool]:
    functions = (tool.function for tool in tools)
    return [Tool(each.name, each.parameters, bool(each.strict)) for each in functions]


@lru_cache(maxsize=8)
def _family(row: str, tokenizer: Any) -> str:
    return family_for(row, tokenizer.get_vocab(), {}) if tokenizer else row


def wrap_init(original: Any) -> Any:
    def __init__(
        self: Any, tools: Any, tool_call_parser: str, tokenizer: Any = None, *args: Any, **more: Any
    ) -> None:
        original(self, tools, tool_call_parser, tokenizer, *args, **more)
        exchange: Exchange | None = replies.current.get()
        if exchange and exchange.use:
            self.detector = RowDetector(exchange.use)
        elif exchange and exchange.is_document and tool_call_parser not in TEMPLATES:
            exchange.warn("no tool can be called beside a JSON Schema, under this tool parser")
            self.tools = []
        elif tools and (row := ROWS.get(tool_call_parser)) and is_chosen():
            use = ToolUse(_family(row, tokenizer), _offered(tools))
            if all(family_of(use.family).carries(tool.name) for tool in use.tools):
                self.detector = RowDetector(use)

    return __init__


def wrap_get_structure_constraint(original: Any) -> Any:
    def get_structure_constraint(
        self: Any,
        tool_choice: Any,
        parallel_tool_calls: bool = True,
        thinking_mode: bool = False,
        allow_auto_structural_tag: bool = True,
    ) -> Any:
        if not isinstance(self.detector, RowDetector):
            # SGLang allows that tag only to xgrammar, by name.
            allowed = allow_auto_structural_tag or is_chosen()
            return original(self, tool_choice, parallel_tool_calls, thinking_mode, allowed)
        if tool_choice == "none":
            return None
        named = tool_choice.function.name if isinstance(tool_choice, ToolChoice) else None
        tools = [tool for tool in self.detector.use.tools if named in (None, tool.name)]
        parallel = parallel_tool_calls is not False and named is None
        use = ToolUse(self.detector.use.family, tools, tool_choice != "auto", parallel)
        # The prompt has opened a thought that no parser waits for. GLM's is claimed regardless.
        return _ROW, (use, thinking_mode and use.family != "glm47")

    return get_structure_constraint


def wrap_to_sampling_params(original: Any) -> Any:
    def to_sampling_params(
        self: Any, *args: Any, tool_call_constraint: Any = None, **others: Any
    ) -> Any:
        exchange: Exchange = replies.current.get() or Exchange({})
        exchange.is_placed = True
        if tool_call_constraint and tool_call_constraint[0] == _ROW:
            params, (use, thinks) = original(self, *args, **others), tool_call_constraint[1]
            exchange.place_constraint(params)
            _constrain(params, _with_grammars(use, self.tools), thinks, exchange)
            return params
        params = original(self, *args, tool_call_constraint=tool_call_constraint, **others)
        if not tool_call_constraint or self.tool_choice in ("auto", "none"):
            exchange.place_constraint(params)
        if self.tools and self.tool_choice != "none":
            for name in _grammars(self.tools):
                exchange.warn(f"tool {name!r}: not enforced: its grammar, under this tool parser")
            exchange.is_document = self.tool_choice == "auto" and "json_schema" in params
        return params

    return to_sampling_params


def _grammars(tools: Any) -> dict[str, Grammar]:
    """SGLang shows a custom tool as a function of one string, and drops its grammar."""
    return {
        tool.name: Grammar(form.get("syntax", ""), form.get("definition", ""))
        for tool in tools or ()
        if tool.type == "custom" and (form := tool.format or {}).get("type") == "grammar"
    }


def _with_grammars(use: ToolUse, tools: Any) -> ToolUse:
    grammars = _grammars(tools)
    return replace(use, tools=[replace(t, grammar=grammars.get(t.name)) for t in use.tools])


def _constrain(params: dict[str, Any], use: ToolUse, thinks: bool, exchange: Exchange) -> None:
    """A forced call replaces the request's own constraint. Otherwise that is the other way."""
    if params.get("structural_tag") and not use.required:
        return  # The client's own tag says where calls may stand.
    own = {kind: text for kind, field in KINDS.items() if (text := params.pop(field, None))}
    answer = None
    if "json" in own:
        answer = {"type": "json_schema", "json_schema": json.loads(own["json"])}
    elif "regex" in own:
        answer = {"type": "regex", "pattern": own["regex"]}
    elif "grammar" in own:
        answer = {"type": "grammar", "grammar": own["grammar"]}
    any_order = exchange.options.get("key_order") in (None, "any")
    exchange.use = replace(use, answer=None if use.required else answer, any_order=any_order)
    tag = exchange.use.structural_tag()
    if thinks:
        formats = {"type": "sequence", "elements": [_THOUGHT, json.loads(tag)["format"]]}
        tag = json.dumps({"type": "structural_tag", "format": formats})
    params |= {"structural_tag": tag, "spaces_between_special_tokens": False}
    stops = [stop] if isinstance(stop := params.get("stop"), str) else stop
    params["custom_params"] = (params.get("custom_params") or {}) | {
        HAS_NO_END: not (use.required or answer),
        KEEPS_STOP: bool(stops and all(map(family_of(use.family).ends_a_call, stops))),
    }


def _is_unheld(parser: Any) -> bool:
    exchange: Exchange | None = replies.current.get()
    return bool(exchange and exchange.use is None and parser.tools)


def wrap_parse_non_stream(original: Any) -> Any:
    def parse_non_stream(self: Any, *args: Any, **kwargs: Any) -> Any:
        text, calls = original(self, *args, **kwargs)
        if calls and _is_unheld(self):
            replies.check_calls(_offered(self.tools), [(c.name, c.parameters) for c in calls])
        return text, calls

    return parse_non_stream


def wrap_parse_stream_segments(original: Any) -> Any:
    def parse_stream_segments(self: Any, text: str, *, finished: bool = False, **more: Any) -> Any:
        segments = original(self, text, finished=finished, **more)
        if _is_unheld(self):
            calls = self._structgen = self._structgen or replies.StreamedCalls()
            for part in (part for _, parts in segments for part in parts):
                calls.add(part.tool_index, part.name, part.parameters)
            if finished:
                replies.check_calls(_offered(self.tools), calls.joined())
        return segments

    return parse_stream_segments
