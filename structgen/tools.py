"""Python functions and Pydantic models as a constraint for a tool call."""

import inspect
import typing
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Annotated, Any, Literal, Union

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, create_model

from structgen.errors import ConstraintError
from structgen.params import GuidedDecodingParams
from structgen.schema.pydantic import schema_of

Tool = Callable[..., Any]

_CLOSED = ConfigDict(extra="forbid")
_NO_ANSWER: Any = object()


@dataclass(frozen=True)
class ToolCall:
    """What `.parsed` gives for a tool call. Nothing runs until it is called.

    Calling it returns the function's result, or for a Pydantic model, its instance.
    """

    name: str
    arguments: dict[str, Any]
    _run: Callable[[], Any] = field(repr=False, compare=False)

    def __call__(self) -> Any:
        return self._run()


def tool_call(
    tools: Tool | Iterable[Tool] | Mapping[str, Tool], *, answer: Any = _NO_ANSWER, **options: Any
) -> GuidedDecodingParams:
    """A constraint for `{"name": ..., "arguments": {...}}`, whose `.parsed` is a `ToolCall`.

    With `answer`, a type such as `str` or a Pydantic model, the output may instead be
    `{"answer": ...}`, and `.parsed` is then that value. A mapping gives tools other names than
    their own. The `options` are those of `GuidedDecodingParams`.
    """
    if isinstance(tools, Mapping):
        named = list(tools.items())
    else:
        named = [(_name_of(tool), tool) for tool in ([tools] if callable(tools) else tools)]
    names = [name for name, _ in named]
    if not names:
        raise ConstraintError("there are no tools to call")
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise ConstraintError(f"two tools are named {twice!r}", hint="pass a dict of new names")

    branches = [_cached(_call_type, name, tool) for name, tool in named]
    if answer is not _NO_ANSWER and answer is not None:
        branches.append(_cached(_answer_type, answer))
    return GuidedDecodingParams(json=Union[tuple(branches)], **options)  # noqa: UP007


def tool_spec(tool: Tool | Mapping[str, Any]) -> Mapping[str, Any]:
    """The tool as OpenAI's API and chat templates describe one. A dict is taken to be that."""
    if isinstance(tool, Mapping):
        return tool
    name = _name_of(tool)
    documented = getattr(tool, "func", tool)
    function = {
        "name": name,
        "description": inspect.cleandoc(documented.__doc__ or ""),
        "parameters": schema_of(_cached(_arguments_model, name, tool)),
    }
    return {"type": "function", "function": function}


def _cached(make: Any, *arguments: Any) -> Any:
    """The same type for the same tool, so that its schema is worked out once."""
    try:
        hash(arguments)
    except TypeError:
        return make.__wrapped__(*arguments)
    return make(*arguments)


def _name_of(tool: Any) -> str:
    if not callable(tool):
        raise ConstraintError(f"a tool is a function or a Pydantic model, not {tool!r:.80}")
    name = getattr(getattr(tool, "func", tool), "__name__", "")
    if not name.isidentifier():
        raise ConstraintError(f"{tool!r} has no name", hint='pass the tools as {"name": tool}')
    return str(name)


def _is_model(tool: Any) -> bool:
    return isinstance(tool, type) and issubclass(tool, BaseModel)


@lru_cache(256)
def _call_type(name: str, tool: Tool) -> Any:
    arguments_model = _cached(_arguments_model, name, tool)

    def to_call(call: Any) -> ToolCall:
        if _is_model(tool):
            return ToolCall(name, dict(call.arguments), lambda: call.arguments)
        fields = arguments_model.model_fields
        values = {fields[key].alias: value for key, value in call.arguments}
        return ToolCall(name, values, lambda: _invoke(tool, values))

    members: dict[str, Any] = {"name": Literal[name], "arguments": arguments_model}
    model = create_model(f"{name}_call", __config__=_CLOSED, **members)
    return Annotated[model, AfterValidator(to_call)]


@lru_cache(256)
def _answer_type(answer: Any) -> Any:
    model = create_model("final_answer", __config__=_CLOSED, answer=answer)
    return Annotated[model, AfterValidator(lambda value: value.answer)]


@lru_cache(256)
def _arguments_model(name: str, tool: Any) -> Any:
    if _is_model(tool):
        return tool
    try:
        fields: dict[str, Any] = {}
        for index, parameter in enumerate(_parameters(tool)):
            annotation = _resolved(parameter, tool)
            default = ... if parameter.default is parameter.empty else parameter.default
            # By alias, since a parameter may have a name that a Pydantic field may not.
            fields[f"field_{index}"] = Annotated[annotation, Field(alias=parameter.name)], default
        return create_model(f"{name}_arguments", __config__=_CLOSED, **fields)
    except Exception as error:
        cause = str(error).partition("\n")[0]
        raise ConstraintError(f"the parameters of tool {name!r} have no schema: {cause}") from error


def _parameters(tool: Tool) -> list[inspect.Parameter]:
    """All that have a name of their own, but for those that a `functools.partial` has fixed."""
    fixed = getattr(tool, "keywords", None) or {}
    return [
        parameter
        for parameter in inspect.signature(tool).parameters.values()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        and parameter.name not in fixed
    ]


def _resolved(parameter: inspect.Parameter, tool: Any) -> Any:
    """One annotation at a time: that of the result need not be importable."""
    if parameter.annotation is parameter.empty:
        return Any
    function = inspect.unwrap(getattr(tool, "func", tool))
    namespace = getattr(function, "__globals__", None) or vars(inspect.getmodule(function))
    holder = type("Holder", (), {"__annotations__": {"value": parameter.annotation}})
    return typing.get_type_hints(holder, namespace, include_extras=True)["value"]


def _invoke(tool: Tool, values: Mapping[str, Any]) -> Any:
    keywords = dict(values)
    positional = [
        keywords.pop(parameter.name)
        for parameter in _parameters(tool)
        if parameter.kind is parameter.POSITIONAL_ONLY
    ]
    return tool(*positional, **keywords)
