"""Tool calls: says in vLLM's structural tag which schema is which tool's, and keeps tags coming.

A format that holds a tool's parameters gets `"tool": {"name": ..., "strict": ...}`, with the
client's own strict mark, and `"any_order": true`. A `response_format` beside them gets
`"beside_calls"`.
"""

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from vllm.sampling_params import StructuredOutputsParams
from vllm.tool_parsers.utils import get_function_tools, require_function_tools

from structgen.errors import ConstraintError, printable
from structgen.schema.document import escape
from structgen.vllm.front_end import options, replies
from structgen.vllm.front_end.refusals import RefusalError

Format = dict[str, Any]

_WHITESPACE = ("whitespace_pattern", "disable_any_whitespace", "disable_additional_properties")
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_SAY_NOTHING = {"type", "properties", "required", "title", "description", "$schema", "$defs"}
_BUILDER_FAULTS = (AttributeError, KeyError, TypeError)
# Families whose tag allows any text after a required call, while their parser then returns none.
_SEPARATORS = {"llama": "; "}


class _Tool(NamedTuple):
    name: str
    parameters: Any
    strict: bool


def _read(tool: Any) -> _Tool:
    """One of the chat route's tools, or of the Responses route's."""
    function = getattr(tool, "function", tool)
    return _Tool(function.name, function.parameters, function.strict is True)


def _takes_no_arguments(parameters: Any) -> bool:
    """This is how LangChain and MCP servers say so. Elsewhere such a schema is a free object."""
    return not parameters or (
        parameters.get("properties") == {}
        and not parameters.get("required")
        and parameters.keys() <= _SAY_NOTHING
    )


def wrap_adjust_request(original: Any) -> Any:
    def adjust_request(self: Any, request: Any) -> Any:
        if options.serving is None or not request.tools:
            return original(self, request)
        tools = [_read(tool) for tool in get_function_tools(request.tools)]
        for tool in tools:
            if tool.name != printable(tool.name):
                raise RefusalError(f"the name of tool {tool.name!r} holds a lone surrogate")
        own = request.extract_structured_outputs()
        try:
            request = original(self, request)
        except ValueError:  # Only now is it worth a look at all the keys.
            for tool in tools:
                _require_text(tool.name, tool.parameters, "")
            raise
        made = getattr(request, "_parser_structured_outputs", None) or request.structured_outputs
        if made is None or made.structural_tag in (None, own and own.structural_tag):
            return request
        tag = json.loads(made.structural_tag)
        root = tag.get("format")
        if own is not None and request.tool_choice == "auto":
            for name in _WHITESPACE:
                setattr(made, name, getattr(own, name))
            if root and root["type"] == "or":
                *root, answer = root["elements"]
                if "json_schema" in answer:
                    answer["beside_calls"] = [opening for opening, _ in _schemas(root, "")]
        try:
            any_order = not options.serving.keeps_declared_order(request.vllm_xargs)
        except ConstraintError as error:
            raise RefusalError.of(error) from None
        _mark(root, tools, any_order)
        for tool in tools:
            if (escaped := json.dumps(tool.name, ensure_ascii=False)) != f'"{tool.name}"':
                _respell(root, f'"name": "{tool.name}"', f'"name": {escaped}')
        made.structural_tag = json.dumps(tag)
        return request

    return adjust_request


def _mark(root: Any, tools: Sequence[_Tool], any_order: bool) -> None:
    """In every family, a tool's name stands in the text that opens its call."""
    schemas = [(opening, node) for opening, node in _schemas(root, "") if "tool" not in node]
    openings = {opening for opening, _ in schemas}
    for opening, node in schemas:
        named = [tool for tool in tools if tool.name in opening]
        named = [tool for tool in named if tool.parameters == node["json_schema"]] or named
        if len(named) > 1:
            # A name that is part of another, or of the markup, stands in more of the openings.
            named.sort(key=lambda tool: (sum(tool.name in o for o in openings), -len(tool.name)))
        if named:
            node["tool"] = {"name": named[0].name, "strict": named[0].strict}
            if _takes_no_arguments(named[0].parameters):
                node["json_schema"] = _NO_ARGUMENTS
    for _, node in _schemas(root, ""):
        if "tool" in node:
            node["any_order"] = any_order


def _require_text(name: str, node: Any, pointer: str) -> None:
    """vLLM cannot copy a tool that has a lone surrogate in a key."""
    if pointer != printable(pointer):
        reason = f"in the parameters of tool {name!r}: a key holds a lone surrogate"
        raise RefusalError(reason, pointer=pointer) from None
    if isinstance(node, dict | list):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            _require_text(name, child, f"{pointer}/{escape(str(key))}")


def _respell(node: Any, raw: str, escaped: str) -> None:
    """vLLM writes a tool's name into JSON as it stands."""
    if isinstance(node, dict) and "json_schema" not in node:
        if isinstance(begin := node.get("begin"), str):
            node["begin"] = begin.replace(raw, escaped)
        node = list(node.values())
    for child in node if isinstance(node, list) else ():
        _respell(child, raw, escaped)


def _schemas(node: Any, opening: str) -> Iterator[tuple[str, Format]]:
    """Each format that holds a schema, with the `begin` of all the tags around it."""
    if isinstance(node, list):
        for child in node:
            yield from _schemas(child, opening)
    elif isinstance(node, dict):
        if "json_schema" in node:
            yield opening, node
            return
        if isinstance(begin := node.get("begin"), str):
            opening += begin
        for child in node.values():
            if isinstance(child, dict | list):
                yield from _schemas(child, opening)


def wrap_plain_json(original: Any) -> Any:
    def adjust_request(self: Any, request: Any) -> Any:
        if options.serving is not None and request.tools and self.supports_required_and_named:
            own = request.structured_outputs
            if not (own and own.structural_tag) and (root := _as_plain_json(request)):
                # vLLM keeps a tag that it finds.
                tag = json.dumps({"type": "structural_tag", "format": root})
                request.structured_outputs = StructuredOutputsParams(structural_tag=tag)
                is_chat = "response_format" in type(request).model_fields
                setattr(request, "response_format" if is_chat else "text", None)
        return original(self, request)

    return adjust_request


def _as_plain_json(request: Any) -> Format | None:
    """What vLLM reads without a parser's help: a named tool's arguments, or a list of calls."""

    def arguments(tool: _Tool) -> Format:
        schema = _NO_ARGUMENTS if _takes_no_arguments(tool.parameters) else tool.parameters
        mark = {"name": tool.name, "strict": tool.strict}
        return {"type": "json_schema", "json_schema": schema, "tool": mark}

    choice = request.tool_choice
    if choice != "required":
        name = getattr(getattr(choice, "function", choice), "name", None)
        tools = map(_read, get_function_tools(request.tools))
        return next((arguments(tool) for tool in tools if tool.name == name), None)
    calls = {
        "type": "tags_with_separator",
        "tags": [
            {
                "type": "tag",
                "begin": f'{{"name": {json.dumps(tool.name, ensure_ascii=False)}, "parameters": ',
                "content": arguments(tool),
                "end": "}",
            }
            for tool in map(_read, require_function_tools(request.tools))
        ],
        "separator": ", ",
        "at_least_one": True,
        "stop_after_first": request.parallel_tool_calls is False,
    }
    return {"type": "tag", "begin": "[", "content": calls, "end": "]"}


def wrap_model_tag(original: Any) -> Any:
    def get_model_structural_tag(
        model: str, tools: Any, tool_choice: Any, *args: Any, **kwargs: Any
    ) -> Any:
        def build(tools: Any, tool_choice: Any) -> Any:
            return original(model, tools, tool_choice, *args, **kwargs)

        if options.serving is None:
            return build(tools, tool_choice)
        try:
            tag = build(tools, tool_choice)
        except _BUILDER_FAULTS:
            readable = []
            for tool in get_function_tools(tools):
                try:
                    build([tool], "required")
                except _BUILDER_FAULTS as error:
                    tool = _with_names_alone(tool, f"vLLM cannot write them as {model}: {error}")
                readable.append(tool)
            tag = build(readable, tool_choice)
        if model in _SEPARATORS and tag and getattr(tag.format, "at_least_one", False):
            calls = tag.format.model_dump(include={"tags", "at_least_one", "stop_after_first"})
            calls |= {"type": "tags_with_separator", "separator": _SEPARATORS[model]}
            tag = tag.model_validate({"format": calls})
        return tag

    return get_model_structural_tag


def _with_names_alone(tool: Any, cause: str) -> Any:
    name, parameters, strict = _read(tool)
    if strict:
        raise RefusalError(f"the parameters of tool {name!r} are no valid schema, and {cause}")
    warning = f"of the parameters of tool {name!r} only the names are enforced: {cause}"
    if (report := replies.current.get()) is not None:
        report.warn(warning)
    names, required = parameters.get("properties"), parameters.get("required")
    properties: dict[str, Any] = {key: {} for key in names} if isinstance(names, dict) else {}
    required = [key for key in properties if isinstance(required, list) and key in required]
    tool = tool.model_copy(deep=True)
    schema = {"type": "object", "properties": properties, "required": required}
    getattr(tool, "function", tool).parameters = schema
    return tool


def wrap_xgrammar_supports(original: Any) -> Any:
    def _xgrammar_supports(structured_outputs: Any) -> Any:
        return options.serving is not None or original(structured_outputs)

    return _xgrammar_supports
