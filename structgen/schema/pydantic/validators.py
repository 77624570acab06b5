"""Finds the code that may refuse a value for reasons that no schema shows."""

import sys
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from structgen.schema.document import VALIDATOR
from structgen.schema.pydantic.constraints import Core

_SEEN_THROUGH = {"pydantic", "pydantic_core", "structgen", *sys.stdlib_module_names}
# Those of Pydantic's own that look at the world, at a checksum or at a user's function.
_BLIND_SPOTS = {
    "PaymentCardNumber.validate": "PaymentCardNumber",
    "PathType.validate_file": "FilePath",
    "PathType.validate_directory": "DirectoryPath",
    "PathType.validate_new": "NewPath",
    "PathType.validate_socket": "SocketPath",
    "import_string": "ImportString",
    "apply_known_metadata.<locals>.val_func": "a Predicate",
}
# Not `fields`: each field has an annotation of its own.
_INNER = (
    *("schema", "json_schema", "lax_schema", "items_schema", "keys_schema", "values_schema"),
    *("extras_schema", "steps", "choices"),
)


def annotation(schema: Core, definitions: Mapping[str, Core]) -> dict[str, str]:
    """For a field or the root. The reader warns of it, with the pointer of its place."""
    names = dict.fromkeys(_names(schema, dict(definitions)))
    return {VALIDATOR: " or ".join(names)} if names else {}


def _names(schema: Core, unvisited: dict[str, Core]) -> Iterator[str]:
    if target := unvisited.pop(schema.get("schema_ref", ""), None):
        yield from _names(target, unvisited)
    functions = [schema.get("function", {}).get("function"), schema.get("discriminator")]
    if schema.get("post_init") and "cls" in schema:
        hooks = ("model_post_init", "__post_init__")
        functions += (getattr(schema["cls"], hook, None) for hook in hooks)
    yield from filter(None, map(_name, filter(callable, functions)))
    if schema["type"] == "json":
        yield "Json"
    for key in _INNER:
        for inner in _schemas(schema.get(key)):
            yield from _names(inner, unvisited)


def _schemas(value: Any) -> Iterator[Core]:
    """One schema, or several: listed, labelled or by tag."""
    if isinstance(value, dict) and isinstance(value.get("type"), str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _schemas(each)


def _name(function: Any) -> str | None:
    while isinstance(function, partial):
        function = function.func
    name = getattr(function, "__qualname__", type(function).__name__)
    if (getattr(function, "__module__", None) or "builtins").partition(".")[0] in _SEEN_THROUGH:
        return _BLIND_SPOTS.get(name)
    return name.rpartition("<locals>.")[2]
