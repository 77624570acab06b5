"""Schemas for dates, times and durations. JSON Schema has no bounds for them, but patterns do."""

from datetime import UTC, date, datetime, time, timedelta, timezone
from fractions import Fraction
from typing import Any

from pydantic import TypeAdapter

from structgen.schema import formats
from structgen.schema.pydantic.constraints import Core
from structgen.schema.pydantic.numbers import (
    NEVER,
    Schema,
    Span,
    starts_at_least,
    string_matching,
    unsigned_text,
    whole_number,
)

_MICROSECOND = timedelta(microseconds=1)
_SOME_DAY = date(2000, 1, 2)
_UNDER_60 = "[1-5]?[0-9]"
_AFTER_MINUTES = f"(?:{_UNDER_60}S)?"
_AFTER_HOURS = f"(?:{_UNDER_60}M{_AFTER_MINUTES})?"
# Each unit: what precedes and follows its count, its seconds, and the smaller units after it.
_UNITS = (
    ("P", "D", 86400, f"(?:T(?:1?[0-9]|2[0-3])H{_AFTER_HOURS})?"),
    ("PT", "H", 3600, _AFTER_HOURS),
    ("PT", "M", 60, _AFTER_MINUTES),
    ("PT", "S", 1, ""),
)


def date_schema(schema: Core) -> Schema:
    bounds = _bounds(schema, date)
    if operator := schema.get("now_op"):
        bounds.append(("lt" if operator == "past" else "gt", date.today()))
    result = {"type": "string", "format": "date"}
    checks = _checks(bounds, timedelta(days=1), date.isoformat)
    return result | {"pattern": f"^{checks}"} if checks else result


def datetime_schema(schema: Core, distinct: bool) -> Schema:
    bounds = _bounds(schema, datetime)
    if operator := schema.get("now_op"):
        # The schema is in use until the hour ends, and the output is validated later still.
        hour = datetime.now().replace(minute=0, second=0, microsecond=0)
        if schema.get("tz_constraint") != "naive":
            hour = hour.astimezone(UTC)
        bounds.append(("lt", hour) if operator == "past" else ("gt", hour + timedelta(hours=2)))
    return _clock_schema(schema, bounds, distinct, "date-time")


def time_schema(schema: Core, distinct: bool) -> Schema:
    bounds = [(name, datetime.combine(_SOME_DAY, each)) for name, each in _bounds(schema, time)]
    return _clock_schema(schema, bounds, distinct, "time")


def _clock_schema(
    schema: Core, bounds: list[tuple[str, datetime]], distinct: bool, name: str
) -> Schema:
    """Texts sort like instants only within one offset, so an aware bound fixes it to its own.

    Where the bound or the value is naive, Pydantic compares the clocks' readings.
    """
    constraint = schema.get("tz_constraint")
    offsets = [offset for _, bound in bounds if (offset := bound.utcoffset()) is not None]
    if isinstance(constraint, int):
        offsets.insert(0, timedelta(seconds=constraint))
    if constraint == "naive":
        suffix = ""
    elif offsets or distinct:
        zone = timezone(offsets[0] if offsets and not offsets[0].seconds % 60 else timedelta())
        bounds = [(key, each.astimezone(zone) if each.tzinfo else each) for key, each in bounds]
        suffix = time(tzinfo=zone).isoformat()[8:].replace("+", r"\+")
        if zone == UTC:
            suffix = "Z" if distinct else f"(?:Z|{suffix})"
    elif bounds:
        suffix = formats.OFFSET
    else:
        return {"type": "string", "format": name}

    def text_of(moment: datetime) -> str:
        text = moment.replace(tzinfo=None).isoformat(timespec="microseconds")
        if name == "time":
            day = moment.date()
            text = text[11:] if day == _SOME_DAY else "00:00:00." if day < _SOME_DAY else "24."
        return text.rstrip("0").rstrip(".")

    day = f"{formats.DATE}T" if name == "date-time" else ""
    clock = formats.WHOLE_SECONDS if distinct else formats.LOCAL_TIME
    return string_matching(_checks(bounds, _MICROSECOND, text_of) + day + clock + suffix)


def _checks(bounds: list[tuple[str, Any]], unit: timedelta, text_of: Any) -> str:
    """Look-aheads that hold for the texts within the bounds."""
    checks = ""
    for name, bound in bounds:
        try:
            first = starts_at_least(text_of(bound + unit if name in ("gt", "le") else bound))
        except OverflowError:
            first = NEVER
        checks += f"(?={first})" if name[0] == "g" else f"(?!{first})"
    return checks


def timedelta_schema(schema: Core, distinct: bool) -> Schema:
    bounds = {name: bound // _MICROSECOND for name, bound in _bounds(schema, timedelta)}
    span = Span.of(bounds, Fraction(1))
    if span.high is None and (span.low or 0) <= 1 and not distinct:
        result = {"type": "string", "format": "duration"}
        return result | {"pattern": "[1-9]"} if span.low == 1 else result
    options = _durations(max(span.low or 0, 0), span.high, distinct)
    if (span.low or 0) < 0 or (span.high or 0) < 0 or span.high == 0:
        high = None if span.low is None else -span.low
        options += [f"-{each}" for each in _durations(max(-(span.high or 0), 1), high, distinct)]
    return string_matching("|".join(options) or NEVER)


def _durations(low: int, high: int | None, distinct: bool) -> list[str]:
    """Patterns for the durations from `low` to `high` microseconds."""
    options = []
    for before, letter, seconds, smaller in _UNITS[-1:] if distinct else _UNITS:
        unit = seconds * 10**6
        first, last = -(-low // unit), None if high is None else high // unit
        count = whole_number(6 if letter in "HM" else 8)
        if last is None or first <= last:
            options.append(f"{before}{unsigned_text(Span(first, last), count)}{letter}")
        # Smaller units may follow a count whose whole unit is within the bounds.
        if smaller and (last is None or first < last):
            counts = Span(first, None if last is None else last - 1)
            options.append(f"{before}{unsigned_text(counts, count)}{letter}{smaller}")
    if low % 10**6 > 1 or (high or 0) % 10**6 not in (0, 999_999) or not options:
        fraction = rf"{whole_number(8)}\.[0-9]{{0,5}}[1-9]"
        options.append(f"PT{unsigned_text(Span(low, high), fraction, 6)}S")
    return options


def _bounds(schema: Core, kind: type) -> list[tuple[str, Any]]:
    """Pydantic takes a bound in any form that it would take a value in."""
    stated = [(name, schema[name]) for name in ("gt", "ge", "lt", "le") if name in schema]
    return [
        (name, bound if type(bound) is kind else TypeAdapter(kind).validate_python(bound))
        for name, bound in stated
        if bound is not None
    ]
