"""The schema of a `timedelta`: ISO 8601 as in `-P1DT1.5S`, or a clock as in `1 day, 2:30:00`.

Amounts are in microseconds.
"""

import math
from datetime import timedelta
from fractions import Fraction
from typing import NamedTuple

from structgen.schema.pydantic.constraints import Core
from structgen.schema.pydantic.patterns import (
    NEVER,
    Schema,
    either,
    numeral_from,
    starts_at_least,
    string_matching,
    with_commas,
)
from structgen.schema.pydantic.temporal import MICROSECOND, bounds_of, summary

_SECOND = 10**6
_HOUR = 3600 * _SECOND
_DAY = 24 * _HOUR
_FRACTION = r"(?:\.[0-9]{1,6})?"
_SIXTY = "[0-5]?[0-9]"
_DAYS = " ?(?:[Dd](?:ays?)?|DAYS?)"


class _Unit(NamedTuple):
    letter: str
    size: int
    digits: str  # about as large as Pydantic can hold


_DATE_UNITS = (
    _Unit("Y", 365 * _DAY, "(?:[01]?[0-9]{1,6}|2[0-6][0-9]{5}|27[0-3][0-9]{4})"),
    _Unit("M", 30 * _DAY, "[0-9]{1,7}"),
    _Unit("W", 7 * _DAY, "[0-9]{1,7}"),
    _Unit("D", _DAY, "[0-9]{1,9}"),
)
_TIME_UNITS = (
    _Unit("H", _HOUR, "[0-9]{1,6}"),
    _Unit("M", 60 * _SECOND, "[0-9]{1,7}"),
    _Unit("S", _SECOND, "[0-9]{1,9}"),
)
_UNITS = (*_DATE_UNITS, *_TIME_UNITS)
_AFTER_HOURS = rf":[0-5][0-9](?::[0-5][0-9]{_FRACTION})?"
_CLOCK = either(
    (
        f"[0-9]{{2,6}}{_AFTER_HOURS}",
        rf"[0-9]:[0-5][0-9]:[0-5][0-9]{_FRACTION}",
        f"(?:0|[1-9][0-9]{{0,8}}){_DAYS}"
        f"(?:,? (?:(?:[01][0-9]|2[0-3]){_AFTER_HOURS}|[0-9]:[0-5][0-9]:[0-5][0-9]{_FRACTION}))?",
    )
)


def timedelta_schema(schema: Core) -> Schema:
    bounds = bounds_of(schema, timedelta)
    amounts = [(name, bound // MICROSECOND) for name, bound in bounds]
    low = max((n + (name == "gt") for name, n in amounts if name[0] == "g"), default=-math.inf)
    high = min((n - (name == "lt") for name, n in amounts if name[0] == "l"), default=math.inf)
    pattern = (r"\+?" if bounds else "[+-]?") + _unsigned(low, high)
    if bounds and low < 0:
        pattern = f"{pattern}|-{_unsigned(-high, -low)}"
    return string_matching(with_commas(pattern), summary("duration", bounds))


def _unsigned(low: float, high: float) -> str:
    if high < max(low, 0):
        return NEVER
    above = f"(?={_at_least(int(low))})" if low > 0 else ""
    below = f"(?!{_at_least(int(high) + 1)})" if high < math.inf else ""
    return f"{above}{below}(?:P{_iso(carried=high < math.inf)}|{_CLOCK})"


def _iso(carried: bool) -> str:
    """What follows the `P`. Only the last count may have a fraction.

    If `carried`, the smaller units after one amount to less than one of it, as in `PT1H59M` and
    not `PT1H60M`. Only such texts can be held to an upper bound unit by unit.
    """
    if not carried:
        whole = "".join(f"(?:{unit.digits}{unit.letter})?" for unit in _DATE_UNITS)
        return either((_counts(_DATE_UNITS), f"{whole}T{_counts(_TIME_UNITS)}"))
    hours, minutes, seconds = _TIME_UNITS
    minutes, seconds = minutes._replace(digits=_SIXTY), seconds._replace(digits=_SIXTY)
    in_day = (hours._replace(digits="(?:[01]?[0-9]|2[0-3])"), minutes, seconds)
    years, months, weeks, days = _DATE_UNITS
    in_month = days._replace(digits="[0-2]?[0-9]")
    in_year = days._replace(digits="(?:[0-2]?[0-9]{1,2}|3[0-5][0-9]|36[0-4])")
    dates = (
        (years, in_year),
        (years, months._replace(digits="(?:0?[0-9]|1[01])"), in_month),
        (months, in_month),
        (weeks, days._replace(digits="0?[0-6]")),
        (days,),
    )
    times = (_TIME_UNITS[0], minutes, seconds), (_TIME_UNITS[1], seconds), _TIME_UNITS[2:]
    whole = either(
        first.digits + first.letter + "".join(f"(?:{unit.digits}{unit.letter})?" for unit in rest)
        for first, *rest in dates
    )
    return either((*map(_led, dates), f"{whole}T{_counts(in_day)}", f"T{either(map(_led, times))}"))


def _counts(units: tuple[_Unit, ...]) -> str:
    """One or more of the units, in order."""
    first, *rest = units
    return either((_led(units), _counts(tuple(rest)))) if rest else _led((first,))


def _led(units: tuple[_Unit, ...]) -> str:
    """The first of the units, and any of the others."""
    first, rest = units[0], units[1:]
    others = f"|{first.letter}{_counts(rest)}" if rest else ""
    return f"{first.digits}(?:{_FRACTION}{first.letter}{others})"


def _at_least(amount: int) -> str:
    """Matches the start of the texts that are sure to amount to so much, which is more than 0."""
    days, rest = divmod(amount, _DAY)
    equal = f"|{days}{_DAYS},? {_clock_at_least(rest)}" if rest else ""
    by_days = f"(?={numeral_from(Fraction(days + bool(rest)))})[0-9]+{_DAYS}{equal}"
    return f"P{_iso_at_least(amount, 0)}|{by_days}|{_clock_at_least(amount)}"


def _iso_at_least(amount: int, index: int) -> str:
    """By the count of `_UNITS[index]`, or where that does not decide, by the smaller units."""
    unit, start = _UNITS[index], "T" * (index == len(_DATE_UNITS))
    least = Fraction(math.ceil(Fraction(amount, unit.size) * 10**6), 10**6)
    options = [f"0*(?=[1-9]|0[^0-9])(?={numeral_from(least)})[0-9.,]+{unit.letter}"]
    if index + 1 < len(_UNITS):
        count, rest = divmod(amount, unit.size)
        options.append(f"(?:0+{unit.letter})?{_iso_at_least(amount, index + 1)}")
        if count and rest:
            options.append(f"0*{count}{unit.letter}{_iso_at_least(rest, index + 1)}")
    return start + either(options)


def _clock_at_least(amount: int) -> str:
    hours, rest = divmod(amount, _HOUR)
    minutes, rest = divmod(rest, 60 * _SECOND)
    text = f"{minutes:02}:{rest // _SECOND:02}.{rest % _SECOND:06}".rstrip("0").rstrip(".")
    more = f"0*(?=[1-9])(?={numeral_from(Fraction(hours + 1))})[0-9]+:"
    return f"(?:{more}|0*{hours}:{starts_at_least(text.removesuffix(':00'))})"
