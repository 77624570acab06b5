"""Two independent validators, with formats checked and nothing fetched."""

import contextlib
import json
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import jsonschema
import jsonschema_rs
import referencing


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
