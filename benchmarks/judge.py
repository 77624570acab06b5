"""Two independent validators, with formats checked and nothing fetched."""

import contextlib
import json
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import jsonschema
import jsonschema_rs
import referencing

from structgen import ConstraintError, GuidedDecodingParams
from structgen.grammar import check_constraint

_APPLY_TO_NULL = ("type", "enum", "const", "$ref", "allOf", "anyOf", "oneOf", "not")


class _Number(float):
    """A float that remembers its digits."""

    def __init__(self, text: str) -> None:
        self.text = text


def _exact(number: float) -> Fraction:
    return Fraction(getattr(number, "text", repr(number)))


def _multiple_of(validator, step, instance, schema):
    """python-jsonschema divides floats, and so finds that 0.07 is no multiple of 0.01."""
    if validator.is_type(instance, "number") and _exact(instance) % _exact(step):
        yield jsonschema.ValidationError(f"{instance} is not a multiple of {step}")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")
    return dict(pairs)


def _no_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


def _no_fetching(uri: str) -> None:
    raise LookupError(f"{uri} is outside the schema")


def refers_outside(schema: Any) -> bool:
    asked = []
    with contextlib.suppress(Exception):
        jsonschema_rs.validator_for(schema, retriever=lambda uri: _no_fetching(asked.append(uri)))
    return bool(asked)


def as_meant(schema: Any) -> Any:
    """The schema in standard keywords, wherever structgen warns that it reads one for its meaning.

    The warnings give only the places and their readings. The validators then judge as usual.
    """
    try:
        warnings = check_constraint(GuidedDecodingParams(json=schema).constraint()).warnings
    except ConstraintError:
        return schema
    schema = json.loads(json.dumps(schema))
    readings = [line.split(": read as ", 1) for line in warnings if ": read as " in line]
    # The deepest first, and `nullable` last at its place, since it moves keywords.
    readings.sort(key=lambda each: (-each[0].count("/"), each[0].endswith("/nullable")))
    for pointer, reading in readings:
        steps = [step.replace("~1", "/").replace("~0", "~") for step in pointer.split("/")[1:]]
        path = [schema]
        for step in steps[:-1]:
            path.append(path[-1][int(step) if isinstance(path[-1], list) else step])
        _respell(path, steps, reading)
    return schema


def _respell(path: list[Any], steps: list[str], reading: str) -> None:
    place, keyword = path[-1], steps[-1]
    if reading.startswith(("absent", "any type", "loosely", "the property being")):
        del place[keyword]
        if reading.endswith("being required") and path[-3].get("required") in (None, True, False):
            path[-3].setdefault("allOf", []).append({"required": [steps[-2]]})
        elif reading.endswith("being required"):
            path[-3]["required"] = list(dict.fromkeys([*path[-3]["required"], steps[-2]]))
    elif reading.startswith("allowing null"):
        moved = {key: place.pop(key) for key in _APPLY_TO_NULL if key in place}
        place["anyOf"] = [{"type": "null"}, moved]
    elif reading.startswith("the values of the items"):
        place.setdefault("allOf", []).append({"items": {"enum": place.pop("enum")}})
    elif reading.startswith("the regex between"):
        is_key = steps[-2:-1] == ["patternProperties"]
        body, _, flags = (keyword if is_key else place[keyword])[1:].rpartition("/")
        regex = "".join(f"(?{flag})" for flag in "ims" if flag in flags) + body
        place.update({regex: place.pop(keyword)} if is_key else {keyword: regex})
    elif not reading.startswith("a free object"):
        value = json.loads(reading)
        place.update(value if keyword == "type" and isinstance(value, dict) else {keyword: value})


def judge_of(schema: Any) -> Callable[[bytes], tuple[str, str]]:
    """A function from a document to its verdict and the reason.

    The verdict is `valid` or `invalid` where the validators agree, and `disputed` where they do
    not. One that cannot load or run the schema abstains; if both do, it is `unjudged`.
    """
    base = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
    # With `$schema` in place, a reference to the root would go back to the class unextended.
    root = schema if isinstance(schema, bool) else {k: schema[k] for k in schema if k != "$schema"}
    python = jsonschema.validators.extend(base, {"multipleOf": _multiple_of})(
        root, format_checker=base.FORMAT_CHECKER, registry=referencing.Registry()
    )
    validators = {"python-jsonschema": (python, _Number)}
    with contextlib.suppress(Exception):
        rust = jsonschema_rs.validator_for(schema, validate_formats=True, retriever=_no_fetching)
        validators["jsonschema-rs"] = (rust, float)

    def judge(data: bytes) -> tuple[str, str]:
        try:
            text = data.decode()
            json.loads(text, object_pairs_hook=_object, parse_constant=_no_constant)
        except ValueError as error:
            return "invalid", str(error)
        errors = {}
        for name, (validator, number) in validators.items():
            with contextlib.suppress(Exception):
                document = json.loads(text, parse_float=number)
                errors[name] = next(iter(validator.iter_errors(document)), None)
        reasons = [f"{name}: {error.message[-200:]}" for name, error in errors.items() if error]
        if not reasons:
            return "valid" if errors else "unjudged", ""
        return "invalid" if len(reasons) == len(errors) else "disputed", "; ".join(reasons)

    return judge
