"""Schemas for dates and times. JSON Schema has no bounds for them, but a pattern can have some.

Bounds become look-aheads, since texts of one layout sort as their values do. Moments are counted
in microseconds from the day before the year 1, and times of day from midnight.
"""

from datetime import date, datetime, time, timedelta
from typing import Any

from pydantic import TypeAdapter

from structgen.schema import formats
from structgen.schema.pydantic.constraints import Core
from structgen.schema.pydantic.patterns import (
    NEVER,
    Schema,
    either,
    starts_at_least,
    string_matching,
    with_commas,
)

Bounds = list[tuple[str, Any]]

MICROSECOND = timedelta(microseconds=1)
_MINUTE = 60 * 10**6
_DAY = 24 * 60 * _MINUTE
_SEPARATOR = "[Tt ]"
_CLOCK = rf"{formats.MINUTE}(?::[0-5][0-9](?:\.[0-9]{{1,9}})?)?"
_MIDNIGHT = r"00:00(?::00(?:\.0{1,9})?)?"
_ANY_OFFSET = "(?:[Zz]|[+-](?:[01][0-9]|2[0-3]):?[0-5][0-9])"
# In minutes: every offset from UTC that is in use today, and the half hours between them.
_OFFSETS = (*range(-12 * 60, 14 * 60 + 1, 30), 345, 525, 765, 825)
_WORDS = {"gt": "above", "ge": "at least", "lt": "below", "le": "at most"}


def date_schema(schema: Core, alone: bool) -> Schema:
    """Unless the date must stand `alone`, midnight may follow it."""
    bounds = bounds_of(schema, date)
    if operator := schema.get("now_op"):
        bounds.append(("lt" if operator == "past" else "gt", date.today()))
    checks = "".join(
        look_ahead(name, _day_from(bound.toordinal() + (name in ("gt", "le"))))
        for name, bound in bounds
    )
    clock = "" if alone else f"(?:{_SEPARATOR}{_MIDNIGHT}{_ANY_OFFSET}?)?"
    return string_matching(checks + formats.DATE + clock, summary("date", bounds))


def datetime_schema(schema: Core, strict: bool) -> Schema:
    bounds = bounds_of(schema, datetime)
    if operator := schema.get("now_op"):
        # The schema is in use until the hour ends. Within that hour, validation decides.
        hour = datetime.now().astimezone().replace(minute=0, second=0, microsecond=0)
        bounds.append(("lt", hour + timedelta(hours=1)) if operator == "past" else ("gt", hour))
    zoned = schema.get("tz_constraint") not in (None, "naive")
    clock = f"(?:{_SEPARATOR}{_CLOCK}{_zone(schema)})" + ("" if zoned or strict else "?")
    checks = _checks(bounds, schema, dated=True)
    return string_matching(with_commas(checks + formats.DATE + clock), summary("date-time", bounds))


def time_schema(schema: Core) -> Schema:
    bounds = bounds_of(schema, time)
    checks = _checks(bounds, schema, dated=False)
    return string_matching(with_commas(checks + _CLOCK + _zone(schema)), summary("time", bounds))


def _zone(schema: Core) -> str:
    constraint = schema.get("tz_constraint")
    if isinstance(constraint, int):
        return _offset(constraint // 60)
    return {None: f"{_ANY_OFFSET}?", "naive": "", "aware": _ANY_OFFSET}[constraint]


def _offset(minutes: int) -> str:
    if not minutes:
        return "(?:[Zz]|[+-]00:?00)"
    sign = "-" if minutes < 0 else r"\+"
    return "{}{:02}:?{:02}".format(sign, *divmod(abs(minutes), 60))


def _checks(bounds: Bounds, schema: Core, dated: bool) -> str:
    """Where the bound or the value has no offset, Pydantic compares the clocks' readings."""
    checks = ""
    for name, bound in bounds:
        seconds = (bound.hour * 60 + bound.minute) * 60 + bound.second
        first = seconds * 10**6 + bound.microsecond + (name in ("gt", "le"))
        first += bound.toordinal() * _DAY if dated else 0
        later = _reading_from(first, dated)
        if bound.utcoffset() is not None and schema.get("tz_constraint") != "naive":
            no_offset = f"(?={'.{10}' * dated}[^Zz+-]*$)"
            instant = first - bound.utcoffset() // MICROSECOND
            later = f"{no_offset}{later}|{_instant_from(instant, name[0] == 'g', dated)}"
        checks += look_ahead(name, later)
    return checks


def _instant_from(instant: int, is_lower: bool, dated: bool) -> str:
    """Texts with an offset that are not before the instant, which is in UTC.

    Each of `_OFFSETS` has a threshold of its own. Any other must be a whole day within the bound.
    """
    thresholds = {_offset(minutes): instant + minutes * _MINUTE for minutes in _OFFSETS}
    other = f"(?!{either(thresholds)}){_ANY_OFFSET}"
    thresholds[other] = instant + (_DAY if is_lower else -_DAY)
    by_day: dict[int, dict[str, int]] = {}
    for offset, threshold in thresholds.items():
        by_day.setdefault(threshold // _DAY, {})[offset] = threshold % _DAY
    options = []
    for day, times in by_day.items():
        if dated:
            options.append(f"{_day_from(day + 1)}.*{either(times)}$")
            start = f"{date.fromordinal(day)}{_SEPARATOR}" if _is_day(day) else NEVER
        else:
            options += [f".*{either(times)}$"] * (day < 0)
            start = NEVER if day else ""
        if start != NEVER:
            clocks = (f"{_reading_from(at, False)}.*{offset}$" for offset, at in times.items())
            options.append(start + either(clocks))
    return either(options)


def _reading_from(moment: int, dated: bool) -> str:
    """Matches the start of the texts whose clock reads this or later. Seconds may be left out."""
    day, rest = divmod(moment, _DAY)
    if not (_is_day(day) if dated else day == 0):
        return NEVER if day > 0 else ""
    clock = (datetime.min + rest * MICROSECOND).time().isoformat(timespec="microseconds")
    text = clock.rstrip("0").rstrip(".").removesuffix(":00")
    if dated:
        text = f"{date.fromordinal(day)}T{text}".removesuffix("T00:00")
    return starts_at_least(text).replace("T", _SEPARATOR)


def _day_from(day: int) -> str:
    return _reading_from(day * _DAY, dated=True)


def _is_day(day: int) -> bool:
    return 1 <= day <= date.max.toordinal()


def look_ahead(name: str, later: str) -> str:
    """For a lower bound, that the text matches `later`; for an upper one, that it does not."""
    return f"(?={later})" if name[0] == "g" else f"(?!{later})"


def summary(kind: str, bounds: Bounds) -> str:
    return "; ".join((kind, *(f"{_WORDS[name]} {bound}" for name, bound in bounds)))


def bounds_of(schema: Core, kind: type) -> Bounds:
    """Pydantic takes a bound in any form that it would take a value in."""
    stated = [(name, schema[name]) for name in _WORDS if schema.get(name) is not None]
    return [
        (name, bound if type(bound) is kind else TypeAdapter(kind).validate_python(bound))
        for name, bound in stated
    ]
