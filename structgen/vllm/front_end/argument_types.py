"""The types by which vLLM's parsers read a call's arguments.

They take whatever has no `type` or `enum` of its own for a string, so an argument that is a
`$ref`, as Pydantic writes a nested model, would come back as text.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

from vllm.tool_parsers.utils import get_function_tools

from structgen.errors import ConstraintError
from structgen.schema.document import Document, Place
from structgen.vllm.front_end import options

_BRANCHES = ("allOf", "anyOf", "oneOf")
_TYPE_OF = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string"}
_TYPE_OF |= {list: "array", dict: "object"}
_IMPLIED = {"properties": "object", "items": "array", "prefixItems": "array"}


def wrap_find_properties(original: Any) -> Any:
    def find_tool_properties(tools: Any, tool_name: str) -> Any:
        for tool in get_function_tools(tools or ()) if options.serving else ():
            function = getattr(tool, "function", tool)
            if function.name == tool_name:
                with suppress(ConstraintError, RecursionError):
                    return _properties(json.dumps(function.parameters))
        return original(tools, tool_name)

    return find_tool_properties


@lru_cache(256)
def _properties(parameters: str) -> dict[str, Any]:
    """Cached, since a stream asks for them at every token."""
    document = Document(json.loads(parameters))
    declared: dict[str, list[Place]] = {}
    for place in _parts(document, [document.root], set()):
        for name, member in _members(document, place).items():
            declared.setdefault(name, []).append(member)
    return _known({name: _typed(document, places) for name, places in declared.items()})


def _known(schemas: dict[str, Any]) -> dict[str, Any]:
    """A value that is left out stays as it was written."""
    return {name: schema for name, schema in schemas.items() if schema["type"]}


def _members(document: Document, place: Place) -> dict[str, Place]:
    members = place.value.get("properties")
    if not isinstance(members, dict):
        return {}
    return {name: document.enter(place, "", member) for name, member in members.items()}


def _parts(document: Document, places: list[Place], seen: set[int]) -> Iterator[Place]:
    """The schemas, and all that they refer to or branch into for the same value."""
    for place in places:
        schema = place.value
        if not isinstance(schema, dict) or id(schema) in seen:
            continue
        seen.add(id(schema))
        yield place
        branches = [schema[key] for key in _BRANCHES if isinstance(schema.get(key), list)]
        inner = [document.enter(place, "", branch) for group in branches for branch in group]
        if isinstance(reference := schema.get("$ref"), str):
            with suppress(LookupError):
                inner += filter(None, [document.resolve(place, reference)])
        yield from _parts(document, inner, seen)


def _typed(document: Document, places: list[Place]) -> dict[str, Any]:
    """A schema with only what a parser reads. What lies behind a reference is left as written."""
    types = {name for part in _parts(document, places, set()) for name in _types(part.value)}
    typed: dict[str, Any] = {"type": sorted(types)}
    if len(places) == 1 and isinstance((place := places[0]).value, dict):
        if members := _members(document, place):
            typed["properties"] = _known({k: _typed(document, [at]) for k, at in members.items()})
        if isinstance(items := place.value.get("items"), dict) and "prefixItems" not in place.value:
            typed |= _known({"items": _typed(document, [document.enter(place, "", items)])})
    return typed


def _types(schema: dict[str, Any]) -> list[str]:
    if isinstance(named := schema.get("type"), str | list):
        names = [named] if isinstance(named, str) else named
        nullable = ["null"] if schema.get("nullable") is True else []
        return [name for name in names if isinstance(name, str)] + nullable
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if isinstance(values, list):
        return [_TYPE_OF[type(value)] for value in values]
    return [name for keyword, name in _IMPLIED.items() if keyword in schema]
