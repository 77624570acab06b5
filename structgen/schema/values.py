"""JSON values: their equality, and the shapes that hold exactly them."""

import json
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

from structgen.schema.shapes import (
    ANY_VALUE,
    NEVER,
    AnyOf,
    ArrayShape,
    Atom,
    Exact,
    Formula,
    Interval,
    Kind,
    NumberShape,
    ObjectShape,
    Rule,
    Shape,
    StringShape,
)


def exact(number: int | float) -> Exact:
    """The decimal that was written. Past 2**53, validators compare with the float itself."""
    if isinstance(number, int) or number.is_integer():
        return int(number)
    return Fraction(repr(number))


def kind_of(value: Any) -> Kind:
    if value is None:
        return Kind.NULL
    if isinstance(value, bool):
        return Kind.TRUE if value else Kind.FALSE
    if isinstance(value, int | float):
        return Kind.NUMBER
    if isinstance(value, str):
        return Kind.STRING
    return Kind.ARRAY if isinstance(value, list) else Kind.OBJECT


def canonical(text: bytes | str) -> bytes:
    """JSON text respelled so that equal values are equal bytes."""
    value = json.loads(text, parse_float=_whole_if_possible)
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()


def _whole_if_possible(text: str) -> int | float:
    number = float(text)
    return int(number) if number.is_integer() else number


def one_of_values(pointer: str, values: Iterable[Any]) -> Formula:
    by_kind: dict[Kind, list[Any]] = {}
    for value in values:
        by_kind.setdefault(kind_of(value), []).append(value)
    options: list[Formula] = [
        Atom.only(pointer, _container(pointer, value))
        for kind in (Kind.ARRAY, Kind.OBJECT)
        for value in by_kind.pop(kind, ())
    ]
    if by_kind or not options:
        options.append(Atom.only(pointer, *(_scalars(*group) for group in by_kind.items())))
    return options[0] if len(options) == 1 else AnyOf(pointer, options)


def _scalars(kind: Kind, values: list[Any]) -> Shape:
    if kind is Kind.STRING:
        return StringShape(words=frozenset(values))
    if kind is Kind.NUMBER:
        points = sorted(set(map(exact, values)))
        return NumberShape(tuple(Interval((point, 0), (point, 0)) for point in points))
    return ANY_VALUE[kind]


def _container(pointer: str, value: list[Any] | dict[str, Any]) -> Shape:
    if isinstance(value, list):
        prefix = tuple((one_of_values(pointer, [item]),) for item in value)
        return ArrayShape(prefix, min_items=len(value), max_items=len(value))
    properties = {name: (one_of_values(pointer, [item]),) for name, item in value.items()}
    return ObjectShape({**properties}, frozenset(value), (Rule(NEVER),), speaks_of_others=True)
