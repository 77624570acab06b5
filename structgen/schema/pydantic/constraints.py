"""Field constraints that Pydantic checks in a function, moved to the type that they bound.

It falls back on such a function for a union, an alias, or a type behind a validator, and then
writes `gt` or `max_digits` into the JSON Schema, where they mean nothing.
"""

import math
from collections.abc import Callable, Mapping
from fractions import Fraction
from functools import partial
from typing import Any

from pydantic import SecretBytes, SecretStr

from structgen.schema.pydantic.patterns import utf8_up_to

Core = Mapping[str, Any]

_TIGHTER: dict[str, Callable[[Any, Any], Any]] = {
    **dict.fromkeys(("gt", "ge", "min_length"), max),
    **dict.fromkeys(("lt", "le", "max_length", "max_digits", "decimal_places"), min),
    "multiple_of": lambda first, second: common_multiple(exact(first), exact(second)),
}
_ANNOUNCED = {*_TIGHTER, "minLength", "maxLength", "minItems", "maxItems"}
_INNER = ("schema", "json_schema", "lax_schema", "strict_schema")


def exact(number: Any) -> Fraction:
    """A float counts as the decimal that it is written as."""
    return Fraction(repr(number) if isinstance(number, float) else number)


def common_multiple(first: Fraction, second: Fraction) -> Fraction:
    numerator = math.lcm(first.numerator, second.numerator)
    return Fraction(numerator, math.gcd(first.denominator, second.denominator))


def with_constraints_inside(schema: Core, definitions: Mapping[str, Core]) -> Core:
    """The schema itself, unless it is such a function."""
    function = schema["function"]["function"] if schema["type"] == "function-after" else None
    if not (
        isinstance(function, partial)
        and getattr(function.func, "__module__", "").startswith("pydantic.")
        and function.keywords
        and function.keywords.keys() <= _TIGHTER.keys()
    ):
        return schema
    metadata = dict(schema.get("metadata", {}))
    announced = metadata.get("pydantic_js_updates", {})
    updates = {key: value for key, value in announced.items() if key not in _ANNOUNCED}
    if secret := _secret_type(schema):
        # Its JSON Schema comes from its own copy of the inner type, which we cannot reach.
        updates |= {key: announced[key] for key in ("minLength", "maxLength") if key in announced}
        if issubclass(secret, SecretBytes) and "maxLength" in updates:
            updates |= utf8_up_to(updates["maxLength"])
    metadata["pydantic_js_updates"] = updates
    inner = _pushed(schema["schema"], function.keywords, definitions)
    return {**schema, "schema": inner, "metadata": metadata}


def _secret_type(schema: Core) -> type | None:
    while inner := next((schema[key] for key in _INNER if key in schema), None):
        function = schema.get("function", {}).get("function")
        if isinstance(function, type) and issubclass(function, SecretStr | SecretBytes):
            return function
        schema = inner
    return None


def _pushed(schema: Core, constraints: Core, definitions: Mapping[str, Core]) -> Core:
    if schema["type"] == "definition-ref":
        name = schema["schema_ref"]
        if name not in definitions:
            return schema
        others = {key: value for key, value in definitions.items() if key != name}
        return _pushed(definitions[name], constraints, others)

    # A copy with other bounds is no longer the definition that the name stands for.
    copy = {key: value for key, value in schema.items() if key != "ref"}
    push = partial(_pushed, constraints=constraints, definitions=definitions)
    if schema["type"] == "union":
        choices = schema["choices"]
        copy["choices"] = [push(each[0] if isinstance(each, tuple) else each) for each in choices]
    elif schema["type"] == "chain":
        copy["steps"] = [push(schema["steps"][0]), *schema["steps"][1:]]
    elif (inner := [key for key in _INNER if key in schema]) and schema["type"] != "json":
        copy.update({key: push(schema[key]) for key in inner})
    else:
        for name, value in constraints.items():
            copy[name] = value if copy.get(name) is None else _TIGHTER[name](copy[name], value)
    return copy
