"""From a request's tools to its constraint: ours where the parser has a row, and else vLLM's."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from vllm.parser.abstract_parser import structured_outputs_to_format
from vllm.sampling_params import StructuredOutputsParams
from vllm.tool_parsers.utils import flat_namespace_tool_name, get_function_tools

from structgen.constraint import Constraint
from structgen.errors import ConstraintError, printable
from structgen.schema.document import escape
from structgen.tool_formats import Grammar, Tool, ToolUse, family_of
from structgen.vllm.front_end import options
from structgen.vllm.front_end.refusals import RefusalError

_WHITESPACE = ("whitespace_pattern", "disable_any_whitespace", "disable_additional_properties")


def is_forced(request: Any) -> bool:
    return request.tool_choice not in (None, "none", "auto")


def tools_of(request: Any, enforce_all: bool = True) -> list[Tool]:
    """Those that the model may call, of the chat route or of the Responses route."""
    grammars = dict(_grammars(request.tools))
    choice = getattr(request.tool_choice, "function", request.tool_choice)
    named, found = getattr(choice, "name", None), []
    for tool in get_function_tools(request.tools):
        function = getattr(tool, "function", tool)
        if function.name != printable(function.name):
            raise RefusalError(f"the name of tool {function.name!r} holds a lone surrogate")
        strict, grammar = function.strict is True, grammars.get(function.name)
        enforced = enforce_all or strict or grammar is not None
        if named in (None, function.name):
            # Some gateways pass on an MCP tool's schema under its own name.
            schema = function.parameters or getattr(function, "input_schema", None)
            found.append(Tool(function.name, schema, strict, grammar, enforced))
    return found


def _grammars(tools: Sequence[Any], namespace: str = "") -> Iterator[tuple[str, Grammar]]:
    """vLLM shows a custom tool as a function of one string, and drops its grammar."""
    for tool in tools:
        if tool.type == "namespace":
            yield from _grammars(tool.tools, tool.name)
        elif tool.type == "custom" and getattr(tool.format, "type", None) == "grammar":
            name = flat_namespace_tool_name(namespace, tool.name) if namespace else tool.name
            yield name, Grammar(tool.format.syntax, tool.format.definition)


def describes_calls(request: Any, family: str, tools: Sequence[Tool]) -> bool:
    """Whether the client has written a tag of its own for the calls, which then holds alone."""
    own = request.extract_structured_outputs()
    if own is None or own.structural_tag is None or is_forced(request):
        return False
    try:
        text = json.dumps(json.loads(own.structural_tag), ensure_ascii=False)
    except (ValueError, RecursionError):
        return True  # The compile says what is wrong with it.
    row = family_of(family)
    return any(sign in text for sign in row.triggers or [tool.name for tool in tools])


def constrain(request: Any, family: str, tools: Sequence[Tool], thinking: bool) -> ToolUse:
    """A forced call replaces the request's own constraint. Otherwise that is the other way."""
    if not tools:
        raise RefusalError("tool_choice requires a call, and no tool that it allows is a function")
    forced = is_forced(request)
    own = None if forced else request.extract_structured_outputs()
    answer = own and structured_outputs_to_format(own)
    use = ToolUse(
        family,
        tools,
        required=forced,
        parallel=request.parallel_tool_calls is not False
        and isinstance(request.tool_choice or "", str),
        answer=answer and answer.model_dump(),
        any_order=_in_any_order(request),
        thinking=thinking,
    )
    made = StructuredOutputsParams(structural_tag=use.structural_tag())
    request.structured_outputs = _with_options_of(own, made)
    setattr(request, "response_format" if hasattr(request, "response_format") else "text", None)
    return use


def _with_options_of(own: Any, made: Any) -> Any:
    for name in _WHITESPACE if own is not None else ():
        setattr(made, name, getattr(own, name))
    return made


def _in_any_order(request: Any) -> bool:
    assert options.serving is not None
    try:
        return not options.serving.keeps_declared_order(request.vllm_xargs)
    except ConstraintError as error:
        raise RefusalError.of(error) from None


def mark(request: Any, own: Any, tools: Sequence[Tool]) -> None:
    """Say in a tag of vLLM's which schema is which tool's. `own` is the client's constraint."""
    made = getattr(request, "_parser_structured_outputs", None) or request.structured_outputs
    if made is None or made.structural_tag in (None, own and own.structural_tag):
        return
    tag, any_order = json.loads(made.structural_tag), _in_any_order(request)
    for opening, node in _schemas(tag, ""):
        named = [tool for tool in tools if tool.name in opening]
        named = [tool for tool in named if node["json_schema"] == (tool.parameters or True)]
        if named:
            tool = max(named, key=lambda tool: len(tool.name))
            node["tool"] = {"name": tool.name, "strict": tool.strict}
            node |= {"json_schema": tool.schema, "any_order": any_order}
    _with_options_of(None if is_forced(request) else own, made).structural_tag = json.dumps(tag)


def _schemas(node: Any, opening: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each format that holds a schema, with the `begin` of all the tags around it."""
    if isinstance(node, dict) and "json_schema" in node:
        yield opening, node
    elif isinstance(node, dict | list):
        begin = node.get("begin") if isinstance(node, dict) else None
        for child in node.values() if isinstance(node, dict) else node:
            yield from _schemas(child, opening + begin if isinstance(begin, str) else opening)


def require_text(name: str, node: Any, pointer: str = "") -> None:
    """vLLM cannot copy a tool that has a lone surrogate in a key."""
    if pointer != printable(pointer):
        reason = f"in the parameters of tool {name!r}: a key holds a lone surrogate"
        raise RefusalError(reason, pointer=pointer) from None
    if isinstance(node, dict | list):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            require_text(name, child, f"{pointer}/{escape(str(key))}")


def runs_on(constraint: Constraint) -> bool:
    """Whether it is free text with calls in it, which has no end of its own."""
    with suppress(ValueError, RecursionError, LookupError, TypeError):
        if constraint.kind == "structural_tag":
            calls = json.loads(constraint.text)["format"]
            return calls["type"] == "tool_calls" and not (calls["required"] or calls["answer"])
    return False


def wrap_call_done(original: Any) -> Any:
    """A custom call has no status, so a client would run one that was cut off."""

    def close_current(self: Any, *args: Any, **kwargs: Any) -> Any:
        state, num_items = self.state, len(self.output_items)
        is_cut = state.tool_call_is_custom and _is_unfinished(state.accumulated_text)
        events = original(self, *args, **kwargs)
        if not is_cut or options.serving is None:
            return events
        del self.output_items[num_items:]
        return []

    return close_current


def _is_unfinished(arguments: str) -> bool:
    try:
        json.loads(arguments)
    except (ValueError, RecursionError):
        return arguments.lstrip()[:1] in ("", "{")  # vLLM passes other text on as the input.
    return False


def wrap_xgrammar_supports(original: Any) -> Any:
    def _xgrammar_supports(structured_outputs: Any) -> Any:
        return options.serving is not None or original(structured_outputs)

    return _xgrammar_supports
