"""A request's tools, and how they may be used."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from structgen.lazy import lazy
from structgen.tool_formats.argument_types import ArgumentTypes, types_of

INPUT = "input"  # the one argument of a tool that takes text


class Grammar(NamedTuple):
    syntax: str  # "lark" or "regex"
    definition: str


@dataclass(eq=False)
class Tool:
    """One that is not `strict` is never refused for its keywords.

    A `grammar` constrains the string `input`. Unless it is `enforced`, any arguments will do.
    """

    name: str
    parameters: Any = None
    strict: bool = False
    grammar: Grammar | None = None
    enforced: bool = True

    @lazy
    def schema(self) -> Any:
        """Clients say "no arguments" with no schema, or with an empty list of properties."""
        given = self.parameters or {}
        lists_none = isinstance(given, dict) and "properties" in given
        if not given or (lists_none and not any(map(_says_more, given.items()))):
            return {"type": "object", "properties": {}, "additionalProperties": False}
        return given

    @lazy
    def types(self) -> ArgumentTypes:
        return types_of(json.dumps(self.schema))

    def takes(self, arguments: Any) -> bool:
        """Whether they are sure to be valid. Only masks can tell that of a grammar."""
        return not self.enforced or (self.grammar is None and self.types.holds(arguments))


def _says_more(entry: tuple[str, Any]) -> bool:
    key, value = entry
    if key in ("properties", "required"):
        return bool(value)
    return key not in ("type", "title", "description", "$schema")


@dataclass(eq=False)
class ToolUse:
    """`family` names a row. Unless a call is `required`, the reply may be free text with calls in
    it or, given an `answer`, either calls or that format of a structural tag.

    `thinking` says that the prompt ends inside the row's thought.
    """

    family: str
    tools: Sequence[Tool]
    required: bool = False
    parallel: bool = True
    answer: dict[str, Any] | None = None
    any_order: bool = True
    thinking: bool = False

    def structural_tag(self) -> str:
        calls = {
            "type": "tool_calls",
            "family": self.family,
            "tools": list(map(_described, self.tools)),
            "required": self.required,
            "parallel": self.parallel,
            "answer": self.answer,
            "any_order": self.any_order,
            "thinking": self.thinking,
        }
        return json.dumps({"type": "structural_tag", "format": calls}, separators=(",", ":"))


def _described(tool: Tool) -> dict[str, Any]:
    if not tool.enforced:
        return {"name": tool.name}
    if tool.grammar:
        return {"name": tool.name, "grammar": tool.grammar._asdict()}
    return {"name": tool.name, "parameters": tool.schema, "strict": tool.strict}
