"""Schemas for numbers: as JSON numbers, and as the strings that keys and decimals are."""

import math
import operator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Self

from structgen.schema.pydantic.constraints import Core, common_multiple, exact

Schema = dict[str, Any]

NEVER = "(?!)"
# Pydantic reads a JSON number through a float, which keeps this many digits.
_FLOAT_DIGITS = 15
_DEFAULT_WHOLE_DIGITS = 20
_DEFAULT_PLACES = 12
_KEYWORDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}


def string_matching(pattern: str) -> Schema:
    return {"type": "string", "pattern": f"^(?:{pattern})$"}


def starts_at_least(text: str) -> str:
    """Matches the start of any text of the same layout that does not sort before this one.

    A fraction at its end may be cut short, so it must have no trailing zeros.
    """
    pattern = ""
    for character in reversed(text):
        if character in "012345678":
            pattern = f"(?:[{int(character) + 1}-9]|{character}{pattern})"
        else:
            pattern = character.replace(".", r"\.") + pattern
    return pattern


@dataclass(frozen=True)
class Span:
    """The multiples of a unit that a type's bounds allow, counted in that unit."""

    low: int | None
    high: int | None

    @classmethod
    def of(cls, bounds: Core, unit: Fraction) -> Self:
        scaled = {name: value / unit for name, value in _finite_bounds(bounds).items()}
        lows = [math.ceil(scaled["ge"])] if "ge" in scaled else []
        lows += [math.floor(scaled["gt"]) + 1] if "gt" in scaled else []
        highs = [math.floor(scaled["le"])] if "le" in scaled else []
        highs += [math.ceil(scaled["lt"]) - 1] if "lt" in scaled else []
        return cls(max(lows, default=None), min(highs, default=None))


def unsigned_text(span: Span, body: str, places: int = 0) -> str:
    """The texts of `body`, which has no leading zeros, whose value is in the span."""

    def at_least(units: int) -> str:
        whole, fraction = divmod(units, 10**places)
        text = f"{whole}.{fraction:0{places}}".rstrip("0").rstrip(".")
        digits = len(str(whole))
        return f"[0-9]{{{digits + 1}}}|(?=[0-9]{{{digits}}}){starts_at_least(text)}"

    low = max(span.low or 0, 0)
    if span.high is not None and span.high < low:
        return NEVER
    above = f"(?={at_least(low)})" if low else ""
    below = "" if span.high is None else f"(?!{at_least(span.high + 1)})"
    return f"{above}{below}(?:{body})"


def whole_number(max_digits: int) -> str:
    return f"(?:0|[1-9][0-9]{{0,{max_digits - 1}}})"


def number_text(schema: Core, *, integer: bool = False, distinct: bool = False) -> Schema:
    """A string that holds a number within the bounds. With `distinct`, each has one spelling."""
    max_digits, places = schema.get("max_digits"), schema.get("decimal_places")
    bounds = _finite_bounds(schema).values()
    whole = max([_DEFAULT_WHOLE_DIGITS, *(len(str(abs(int(each)))) + 1 for each in bounds)])
    if max_digits is not None:
        whole = max(max_digits - (places or 0), 0)
    elif schema["type"] == "float":
        max_digits = _FLOAT_DIGITS
    if places is None:
        places = max([_DEFAULT_PLACES, *(_places(each) + 1 for each in bounds)])
    places = 0 if integer else min(places, max_digits or places)
    step = exact(schema.get("multiple_of") or 0)
    if step:
        places = min(places, _places(step))

    digits = f"[0-9]{{0,{places - 1}}}[1-9]" if distinct else f"[0-9]{{1,{places}}}"
    fraction = rf"\.{digits}" if places else NEVER
    if not whole:
        body = f"0{fraction}"
    elif max_digits is None or whole + places <= max_digits:
        body = whole_number(whole) + (f"(?:{fraction})?" if places else "")
    else:
        short = rf"(?!(?:\.?[0-9]){{{max_digits + 1}}})"
        body = f"0{fraction}|{short}{whole_number(whole)}(?:{fraction})?"

    unit = Fraction(1, 10**places)
    span = Span.of(schema, unit)
    if step and (count := (step / unit).numerator) > 1:
        return _multiples(span, count, places, body)
    negative = Span(max(-(span.high or 0), 1), None if span.low is None else -span.low)
    return string_matching(
        f"{unsigned_text(span, body, places)}|-{unsigned_text(negative, body, places)}"
    )


def _multiples(span: Span, step: int, places: int, body: str) -> Schema:
    """Divisibility makes a huge pattern, so these are listed: the thousand nearest to zero."""
    low = -math.inf if span.low is None else -(-span.low // step)
    high = math.inf if span.high is None else span.high // step
    first = int(max(low, min(-500, high - 1000)))
    texts = []
    for units in range(first * step, int(min(high, first + 1000)) * step + 1, step):
        whole, fraction = divmod(abs(units), 10**places)
        texts.append(f"{'-' * (units < 0)}{whole}.{fraction:0{places}}".rstrip("0").rstrip("."))
    return {**string_matching(f"-?(?:{body})"), "enum": texts}


def bounded_number(schema: Core) -> Schema:
    """Bounds that no float holds exactly are rounded inwards."""
    result: Schema = {"type": "number"}
    for name, bound in _finite_bounds(schema).items():
        value = float(bound)
        if bound.denominator == 1 and abs(bound) < 2**53:
            value = int(bound)
        elif (Fraction(value) if schema["type"] == "fraction" else exact(value)) != bound:
            value = math.nextafter(value, math.inf if name[0] == "g" else -math.inf)
        result[_KEYWORDS[name]] = value
    return result


def plain_number(schema: Core, kind: str) -> Schema:
    result = bounded_number(schema) | {"type": kind}
    if kind == "integer":
        span = Span.of(schema, Fraction(1))
        for name, bound in (("minimum", span.low), ("maximum", span.high)):
            if bound is not None and abs(bound) >= 2**53:
                result.pop(f"exclusive{name.title()}", None)
                result[name] = bound
    if step := exact(schema.get("multiple_of") or 0):
        result["multipleOf"] = _plain(step)
        if kind == "number":
            # Pydantic's test allows an error of 1e-9, which large floats exceed by rounding.
            is_exact = Fraction(float(step)) == step
            _limit(result, schema, 2**53 // step.denominator if is_exact else 10**6)
    return result


def decimal_number(schema: Core) -> list[Schema]:
    """The JSON numbers that reach a `Decimal` unchanged, where its digits are constrained."""
    max_digits, places = schema.get("max_digits"), schema.get("decimal_places")
    step = exact(schema.get("multiple_of") or 0)
    if max_digits is None and places is None and not step:
        return [bounded_number(schema)]
    if places is not None:
        splits = [min(places, max_digits or places)]
    elif step:
        splits = [_places(step)]
    else:
        splits = [count for count in (0, 1, 2, 3, 4, 6) if count <= (max_digits or 0)]

    options = []
    for count in splits:
        unit = Fraction(1, 10**count)
        unit = common_multiple(unit, step) if step else unit
        whole = _FLOAT_DIGITS - _places(unit)
        whole = min(whole, whole if max_digits is None else max_digits - count)
        if whole >= 0:
            digits: Schema = {"exclusiveMinimum": -(10**whole), "exclusiveMaximum": 10**whole}
            if not whole:
                digits["not"] = {"const": 0}  # to Pydantic, it has one whole digit
            options.append(
                {**bounded_number(schema), "multipleOf": _plain(unit), "allOf": [digits]}
            )
    return options


def is_within(value: Any, schema: Core) -> bool:
    if not isinstance(value, int | float) or not math.isfinite(value):
        return True
    bounds = _finite_bounds(schema)
    return all(getattr(operator, name)(exact(value), bound) for name, bound in bounds.items())


def _limit(result: Schema, schema: Core, limit: int) -> None:
    """Keep the number within ±limit, unless its bounds lie outside."""
    span = Span.of(schema, Fraction(1))
    if (span.low or 0) < limit and (span.high or 0) > -limit:
        result["minimum"] = max(result.get("minimum", -limit), -limit)
        result["maximum"] = min(result.get("maximum", limit), limit)


def _finite_bounds(schema: Core) -> dict[str, Fraction]:
    stated = {name: schema.get(name) for name in _KEYWORDS}
    return {k: exact(v) for k, v in stated.items() if v is not None and abs(v) != math.inf}


def _plain(number: Fraction) -> int | float:
    return int(number) if number.denominator == 1 else float(number)


def _places(number: Fraction) -> int:
    return next((count for count in range(40) if (number * 10**count).denominator == 1), 40)
