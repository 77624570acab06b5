"""Puts a row of `tool_formats` in the place of SGLang's tool parser, where it has one."""

import json
from typing import Any

from sglang.srt.entrypoints.openai.protocol import ToolChoice
from sglang.srt.function_call.base_format_detector import BaseFormatDetector
from sglang.srt.function_call.core_types import StreamingParseResult, ToolCallItem
from sglang.srt.runtime_context import get_server_args

from structgen.runtime.options import NAME
from structgen.tool_formats import Reply, ReplyReader, Tool, ToolUse, family_of

_SAME_NAME = (
    "dots gemma4 glm47 hermes kimi_k2 lfm2 ling3 mimo minicpm5 poolside_v1 pythonic qwen3_coder "
    "step3 step3p5 step5"
)
# SGLang's name for a parser, and its row.
ROWS = {name: name for name in _SAME_NAME.split()} | {
    "apertus2509": "apertus",
    "deepseekv3": "deepseek_v3",
    "deepseekv31": "deepseek_v31",
    "deepseekv32": "deepseek_v32",
    "deepseekv4": "deepseek_v4",
    "deepseekv41": "deepseek_v41",
    "glm": "glm45",
    "llama3": "llama3_json",
    "minimax-m2": "minimax_m2",
    "minimax-m3": "minimax_m3",
    "qwen": "hermes",
}


class RowDetector(BaseFormatDetector):  # type: ignore[misc]
    """Reads one reply."""

    def __init__(self, use: ToolUse) -> None:
        super().__init__()
        self.use = use
        self._reader = ReplyReader(use, unwraps=False)

    def has_tool_call(self, text: str) -> bool:
        reader = ReplyReader(self.use, unwraps=False)
        return bool(reader.feed(text, final=True).calls) or reader.in_call

    def detect_and_parse(self, text: str, tools: Any) -> Any:
        return _result(ReplyReader(self.use, unwraps=False).read(text))

    def parse_streaming_segments(self, new_text: str, tools: Any) -> list[Any]:
        return [_result(self._reader.feed(new_text))]

    def finish(self, tools: Any) -> Any:
        return _result(self._reader.feed("", final=True))

    def structure_info(self) -> Any:
        raise NotImplementedError("the row makes the tag")


def _result(reply: Reply) -> Any:
    calls = [
        ToolCallItem(tool_index=call.index, name=call.name, parameters=call.arguments)
        for call in reply.calls
    ]
    return StreamingParseResult(normal_text=reply.content, calls=calls)


class _Tag:
    """In the place of a Pydantic model of a structural tag."""

    def __init__(self, use: ToolUse) -> None:
        self._use = use

    def model_dump(self, **options: Any) -> Any:
        return json.loads(self._use.structural_tag())


def _is_chosen() -> bool:
    """A process may start another engine later, without the flag."""
    return bool(get_server_args().grammar_backend == NAME)


def wrap_init(original: Any) -> Any:
    def __init__(self: Any, tools: Any, tool_call_parser: str, *args: Any, **kwargs: Any) -> None:
        original(self, tools, tool_call_parser, *args, **kwargs)
        if tools and (row := ROWS.get(tool_call_parser)) and _is_chosen():
            functions = (tool.function for tool in tools)
            offered = [Tool(each.name, each.parameters, bool(each.strict)) for each in functions]
            if all(family_of(row).carries(tool.name) for tool in offered):
                self.detector = RowDetector(ToolUse(row, offered))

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
            allowed = allow_auto_structural_tag or _is_chosen()
            return original(self, tool_choice, parallel_tool_calls, thinking_mode, allowed)
        if tool_choice == "none":
            return None
        named = tool_choice.function.name if isinstance(tool_choice, ToolChoice) else None
        tools = [tool for tool in self.detector.use.tools if named in (None, tool.name)]
        parallel = parallel_tool_calls is not False and named is None
        use = ToolUse(self.detector.use.family, tools, tool_choice != "auto", parallel)
        return "structural_tag", _Tag(use)

    return get_structure_constraint
