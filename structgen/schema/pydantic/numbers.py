"""Schemas for numbers: as JSON numbers, and as the strings that keys and decimals are."""

import math
import operator
from fractions import Fraction
from itertools import groupby
from typing import Any

from structgen.schema.numbers import FLOAT_DIGITS
from structgen.schema.pydantic.constraints import Core, common_multiple, exact
from structgen.schema.pydantic.patterns import (
    NEVER,
    ZEROS,
    Schema,
    either,
    numeral_from,
    places_of,
    string_matching,
)

Bounds = dict[str, Fraction]

_KEYWORDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
_OPPOSITE = {"ge": "le", "gt": "lt", "le": "ge", "lt": "gt"}
_DECADES = range(-99, 100)  # the exponents of a text that has bounds or a limit on digits
_PRECISION = 28  # with more digits, a Decimal fails any `multiple_of`
_MAX_ENDINGS = 1000


def number_text(schema: Core, *, distinct: bool = False) -> Schema:
    """A string that holds a number within the bounds. With `distinct`, each has one spelling."""
    bounds, step = _finite_bounds(schema), exact(schema.get("multiple_of") or 0)
    whole, places, digits = _digit_limits(schema)
    if schema["type"] == "float" and distinct:
        digits = FLOAT_DIGITS
    if step:
        places = min(places, places_of(step))
    is_integer = schema["type"] == "int"
    numeral = _numeral(whole, places, digits, padded=not (distinct or is_integer))
    if step:
        numeral = (_on_step(step) or "") + numeral

    def unsigned(bounds: Bounds) -> str:
        plain = ("" if distinct else ZEROS) + _checks(bounds) + numeral
        if distinct or is_integer or (step and step != Fraction(1, 10 ** int(places))):
            return plain
        return either((plain, _scientific(bounds, whole, places, digits)))

    pattern = f"[+-]?{unsigned({})}"
    if bounds or distinct:
        negative = {_OPPOSITE[name]: -bound for name, bound in bounds.items()}
        nonzero = "(?=[0.]*[1-9])" * (distinct or not _has_negatives(bounds))
        plus = "" if distinct else r"\+?"
        pattern = f"{plus}{unsigned(bounds)}|-{nonzero}{unsigned(negative)}"
    return string_matching(pattern, "an integer" if is_integer else "a number")


def has_exact_text(schema: Core) -> bool:
    """Whether `number_text` holds the string to its `multiple_of`."""
    return not schema.get("multiple_of") or _on_step(exact(schema["multiple_of"])) is not None


def _has_negatives(bounds: Bounds) -> bool:
    return all(bound < 0 for name, bound in bounds.items() if name[0] == "g")


def _digit_limits(schema: Core) -> tuple[float, float, float]:
    """The most digits before the point, after it, and in all."""
    digits, places = schema.get("max_digits"), schema.get("decimal_places")
    if schema["type"] == "int":
        places = 0
    if digits is None:
        return math.inf, math.inf if places is None else places, math.inf
    return max(digits - (places or 0), 0), digits if places is None else min(places, digits), digits


def _up_to(count: float, least: int = 0) -> str:
    return f"{{{least},{'' if count == math.inf else int(count)}}}"


def _numeral(whole: float, places: float, digits: float, padded: bool) -> str:
    """Unsigned, with no exponent. `padded` allows `.5`, and trailing zeros, which do not count."""
    fraction = rf"\.[0-9]{_up_to(places - 1)}[1-9]" if places else NEVER
    if padded:
        fraction = rf"\.[0-9]{_up_to(places, 1)}0*" if places else r"\.0+"
    small = f"0?{fraction}" if padded else f"0{fraction}"
    if not whole:
        return small
    body = f"(?:0|[1-9][0-9]{_up_to(whole - 1)})(?:{fraction})?"
    if whole + places > digits:
        body = rf"(?!(?:\.?[0-9]){{{int(digits)}}}\.?0*[1-9]){body}"
    return either((small, body))


def _checks(bounds: Bounds) -> str:
    """Look-aheads that hold an unsigned numeral to the bounds."""
    checks = ""
    for name, bound in bounds.items():
        later = numeral_from(bound, strictly=name in ("gt", "le"))
        checks += f"(?!{later})" if name[0] == "l" else later and f"(?={later})"
    return checks


def _scientific(bounds: Bounds, whole: float, places: float, digits: float) -> str:
    """As Python writes a very small or a rounded `Decimal`: `1.5E-7`, `1E+3`, `0E-8`."""
    has_zero = all(getattr(operator, name)(0, bound) for name, bound in bounds.items())
    options = ["0[Ee][+-]?[0-9]{1,2}"] * (has_zero and whole > 0)
    if places == math.inf and all(name[0] == "g" and bound <= 0 for name, bound in bounds.items()):
        nonzero = r"(?:[1-9][0-9]*(?:\.[0-9]+)?|0?\.0*[1-9][0-9]*)"
        return either((*options, f"{nonzero}[Ee][+-]?[0-9]{{1,3}}"))

    def mantissa(decade: int) -> str | None:
        # No more places than a plain numeral has, which would lead a model on to an exponent.
        most = min(places, places + decade, digits - 1)
        scaled = {name: bound / Fraction(10) ** decade for name, bound in bounds.items()}
        lows, highs = ([scaled[name] for name in scaled if name[0] == side] for side in "gl")
        if most < 0 or decade >= whole or max(lows, default=1) >= 10 or min(highs, default=1) < 1:
            return None
        near = {name: bound for name, bound in scaled.items() if 1 <= bound < 10}
        return _checks(near) + "[1-9]" + (rf"(?:\.[0-9]{_up_to(most, 1)})?" if most else "")

    for pattern, group in groupby(_DECADES, mantissa):
        first, *rest = group
        span = {"ge": Fraction(first), "le": Fraction(rest[-1] if rest else first)}
        negative = {_OPPOSITE[name]: -bound for name, bound in span.items()}
        signs = rf"\+?0?(?!0.){_checks(span)}|-0?(?!0){_checks(negative)}"
        options += [f"{pattern}[Ee](?:{signs})[0-9]{{1,2}}"] if pattern else []
    return either(options)


def _on_step(step: Fraction) -> str | None:
    """A look-ahead for the multiples among the numerals with no more places than the step has.

    None unless their last few digits tell them, as they do for 0.05 or 25 and not for 3.
    """
    places = places_of(step)
    count = int(step * 10**places)
    if count == 1:
        return ""
    width = next((n for n in range(places, places + 9) if not 10**n % count), None)
    if width is None or 10**width > _MAX_ENDINGS * count:
        return None
    endings = []
    for units in range(0, 10**width, count):
        text = f"{units:0{width}}"
        last, fraction = text[: width - places], text[width - places :].rstrip("0")
        whole = f"(?:[0-9]*{last}|{int(last) or '0?'})" if last else "[0-9]*"
        endings.append(whole + (rf"\.{fraction}0*" if fraction else r"(?:\.0+)?"))
    return f"(?={either(endings)}$)"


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
    for name, bound in _finite_bounds(schema).items():
        if kind == "integer" and abs(bound) >= 2**53:
            result[_KEYWORDS[name]] = round(bound)
    if step := exact(schema.get("multiple_of") or 0):
        result["multipleOf"] = _plain(step)
    return result


def decimal_number(schema: Core) -> list[Schema]:
    """The JSON numbers within a `Decimal`'s limits. Pydantic reads a fraction through a float."""
    whole, places, digits = _digit_limits(schema)
    step = exact(schema.get("multiple_of") or 0)
    if step:
        places = min(places, places_of(step))
        whole = min(whole, min(digits, _PRECISION) - places)
    if places == math.inf:
        return [bounded_number(schema)]
    splits = [(whole, int(places))]
    if whole + places > digits and digits <= FLOAT_DIGITS + 1:  # no float has more
        splits = [(digits - count, count) for count in range(int(places) + 1)]

    options = []
    for before, after in splits:
        unit = Fraction(1, 10**after)
        option = bounded_number(schema) | {
            "multipleOf": _plain(common_multiple(unit, step) if step else unit)
        }
        if 0 <= before < math.inf:
            limit = 10 ** int(before)
            size: Schema = {"exclusiveMinimum": -limit, "exclusiveMaximum": limit}
            if not before:
                size["not"] = {"const": 0}  # to Pydantic, it has one whole digit
            option["allOf"] = [size]
        options += [option] * (before >= 0)
    return options


def is_within(value: Any, schema: Core) -> bool:
    if not isinstance(value, int | float) or not math.isfinite(value):
        return True
    bounds = _finite_bounds(schema)
    return all(getattr(operator, name)(exact(value), bound) for name, bound in bounds.items())


def _finite_bounds(schema: Core) -> Bounds:
    stated = {name: schema.get(name) for name in _KEYWORDS}
    return {k: exact(v) for k, v in stated.items() if v is not None and abs(v) != math.inf}


def _plain(number: Fraction) -> int | float:
    return int(number) if number.denominator == 1 else float(number)
