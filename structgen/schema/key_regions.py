"""The keys that an object does not name, split by which `patternProperties` they match."""

from math import inf
from typing import NamedTuple

from structgen.regex.patterns import Pattern
from structgen.schema import algebra
from structgen.schema.forms import string_form
from structgen.schema.shapes import NEVER, Conjunction, Rule, StringShape

# Past so many, keys that match several patterns at once are not generated.
_MAX_OVERLAPS = 64


class Region(NamedTuple):
    keys: StringShape
    matched: frozenset[Pattern]

    def value(self, rules: tuple[Rule, ...]) -> Conjunction:
        return tuple(
            rule.value
            for rule in rules
            if (
                rule.pattern in self.matched
                if rule.pattern
                else self.matched.isdisjoint(rule.unless)
            )
        )


def regions(keys: StringShape, rules: tuple[Rule, ...]) -> list[Region]:
    """Leaves out those whose keys are forbidden."""
    patterns = dict.fromkeys(
        pattern for rule in rules for pattern in (rule.pattern, *rule.unless) if pattern
    )
    found = [Region(keys, frozenset())]
    for pattern in patterns:
        split = []
        for region in found:
            overlaps = _narrowed(region.keys, pattern, True)
            if overlaps is None:
                split.append(region)
                continue
            if not region.matched or len(found) < len(patterns) + _MAX_OVERLAPS:
                split.append(Region(_simplified(overlaps, pattern), region.matched | {pattern}))
            if rest := _narrowed(region.keys, pattern, False):
                split.append(Region(rest, region.matched))
        found = split
    return [
        region
        for region in found
        if not any(formula.resolved is NEVER for formula in region.value(rules))
    ]


def _narrowed(keys: StringShape, pattern: Pattern, positive: bool) -> StringShape | None:
    shape = algebra.intersect(keys, StringShape(patterns=frozenset({(pattern, positive)})))
    return shape if isinstance(shape, StringShape) and string_form(shape).measure() < inf else None


def _simplified(keys: StringShape, pattern: Pattern) -> StringShape:
    """Drop the patterns to avoid that this one avoids anyway: a backend can then do it all."""
    alone = StringShape(patterns=frozenset({(pattern, True)}))
    needed = (
        (other, positive)
        for other, positive in keys.patterns
        if positive or _narrowed(alone, other, True)
    )
    return keys._replace(patterns=frozenset(needed))
