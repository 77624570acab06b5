"""Whether a finished value satisfies a formula: the guard's verdict."""

import json
from typing import Any

from structgen.limits import tick
from structgen.schema import algebra
from structgen.schema.shapes import (
    AllOf,
    ArrayShape,
    Atom,
    Conjunction,
    Formula,
    Junction,
    Not,
    NumberShape,
    ObjectShape,
    OneOf,
    Shape,
    StringShape,
)
from structgen.schema.values import canonical, exact, kind_of


def satisfies(conjunction: Conjunction, value: Any) -> bool:
    """True only where every validator agrees, so a formula and its negation can both fail."""
    return _Judge().all(conjunction, value)


class _Judge:
    def __init__(self) -> None:
        self._verdicts: dict[tuple[Formula, int], bool] = {}

    def all(self, conjunction: Conjunction, value: Any) -> bool:
        return all(self.holds(formula, value) for formula in conjunction)

    def holds(self, formula: Formula, value: Any) -> bool:
        key = (formula.resolved, id(value))
        if key not in self._verdicts:
            tick()
            self._verdicts[key] = self._judge(key[0], value)
        return self._verdicts[key]

    def _judge(self, formula: Formula, value: Any) -> bool:
        positive = not isinstance(formula, Not)
        formula = formula if positive else formula.negated
        if isinstance(formula, Atom):
            shape = formula.shapes[kind_of(value)]
            if shape is None:
                return not positive
            options = (shape,) if positive else algebra.complement(shape)
            return any(self._has(option, value) for option in options)
        assert isinstance(formula, Junction)
        if isinstance(formula, OneOf):
            passes = sum(self.holds(part, value) for part in formula.parts)
            fails = sum(self.holds(part.negated, value) for part in formula.parts)
            others = len(formula.parts) - 1
            return passes > 0 and fails >= others if positive else passes > 1 or fails > others
        verdicts = (self.holds(part if positive else part.negated, value) for part in formula.parts)
        return all(verdicts) if isinstance(formula, AllOf) == positive else any(verdicts)

    def _has(self, shape: Shape, value: Any) -> bool:
        match shape:
            case StringShape():
                return algebra.has_string(shape, value)
            case NumberShape():
                number = exact(value)
                return (
                    any(low <= (number, 0) <= high for low, high in shape.intervals)
                    and not (shape.integer and isinstance(value, float))
                    and not (shape.multiple_of and number % shape.multiple_of)
                    and all(number % step for step in shape.not_multiple_of)
                )
            case ArrayShape():
                return self._has_items(shape, value)
            case ObjectShape():
                return self._has_members(shape, value)
        return True

    def _has_items(self, shape: ArrayShape, items: list[Any]) -> bool:
        if not shape.min_items <= len(items) <= shape.max_items:
            return False
        if shape.unique is not None:
            distinct = {canonical(json.dumps(item)) for item in items}
            if shape.unique != (len(distinct) == len(items)):
                return False
        for formula, start, least, most in shape.contains:
            surely = sum(self.holds(formula, item) for item in items[start:])
            maybe = sum(not self.holds(formula.negated, item) for item in items[start:])
            if surely < least or maybe > most:
                return False
        return all(self.all(shape.item(index), item) for index, item in enumerate(items))

    def _has_members(self, shape: ObjectShape, members: dict[str, Any]) -> bool:
        return (
            shape.min_properties <= len(members) <= shape.max_properties
            and shape.required <= members.keys()
            and all(
                self.all(shape.names, name) and self.all(algebra.value_of(shape, name), value)
                for name, value in members.items()
            )
            and all(
                any(
                    self.holds(need.key, name) and self.holds(need.value, value)
                    for name, value in members.items()
                )
                for need in shape.needs
            )
        )
