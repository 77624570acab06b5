"""Intersection and complement of shapes of one kind. Both keep the set of values exactly."""

import math
from collections.abc import Iterable, Iterator
from fractions import Fraction
from math import inf

from structgen.limits import tick
from structgen.regex import terms
from structgen.regex.automaton import automaton_of
from structgen.regex.patterns import Pattern
from structgen.regex.terms import Term
from structgen.schema.shapes import (
    ANY_VALUE,
    NEVER,
    ArrayShape,
    Atom,
    Conjunction,
    Contains,
    Exact,
    Interval,
    Need,
    NumberShape,
    ObjectShape,
    Rule,
    Shape,
    StringShape,
    all_of,
)


def intersect(first: Shape, second: Shape) -> Shape | None:
    """None if it is plain that no value has both shapes."""
    if first is ANY_VALUE[first.kind] or first is second:
        return second
    if second is ANY_VALUE[first.kind]:
        return first
    match first, second:
        case StringShape(), StringShape():
            return _strings(first, second)
        case ObjectShape(), ObjectShape():
            return _objects(first, second)
        case NumberShape(), NumberShape():
            return _numbers(first, second)
        case ArrayShape(), ArrayShape():
            return _arrays(first, second)
    return first


def complement(shape: Shape) -> Iterator[Shape]:
    """The ways in which a value of the shape's kind can fail to have it."""
    match shape:
        case StringShape():
            yield from _other_strings(shape)
        case ObjectShape():
            yield from _other_objects(shape)
        case NumberShape():
            yield from _other_numbers(shape)
        case ArrayShape():
            yield from _other_arrays(shape)


def _joined(first: Conjunction, second: Conjunction) -> Conjunction:
    return tuple(dict.fromkeys(first + second)) if first and second else first or second


def merge_intervals(intervals: Iterable[Interval]) -> tuple[Interval, ...]:
    merged: list[Interval] = []
    for interval in sorted(intervals):
        if merged and interval.low <= merged[-1].high:
            merged[-1] = Interval(merged[-1].low, max(merged[-1].high, interval.high))
        else:
            merged.append(interval)
    return tuple(merged)


def _numbers(first: NumberShape, second: NumberShape) -> NumberShape | None:
    intervals, left, right = [], 0, 0
    while left < len(first.intervals) and right < len(second.intervals):
        one, other = first.intervals[left], second.intervals[right]
        common = Interval(max(one.low, other.low), min(one.high, other.high))
        if common.low <= common.high:
            intervals.append(common)
        left, right = (left + 1, right) if one.high < other.high else (left, right + 1)
    step = common_multiple(first.multiple_of, second.multiple_of)
    avoided = first.not_multiple_of | second.not_multiple_of
    if not intervals or (step and any(step % other == 0 for other in avoided)):
        return None
    return NumberShape(tuple(intervals), step, avoided, first.integer or second.integer)


def common_multiple(first: Exact | None, second: Exact | None) -> Exact | None:
    if not first or not second:
        return first or second
    (a, b), (c, d) = first.as_integer_ratio(), second.as_integer_ratio()
    return Fraction(math.lcm(a, c), math.gcd(b, d))


def _other_numbers(shape: NumberShape) -> Iterator[NumberShape]:
    lows = [(-inf, 0), *((high, nudge + 1) for _, (high, nudge) in shape.intervals)]
    highs = [*((low, nudge - 1) for (low, nudge), _ in shape.intervals), (inf, 0)]
    gaps = tuple(Interval(low, high) for low, high in zip(lows, highs, strict=True) if low <= high)
    if gaps:
        yield NumberShape(gaps)
    if shape.multiple_of:
        yield NumberShape(not_multiple_of=frozenset((shape.multiple_of,)))
    for step in shape.not_multiple_of:
        yield NumberShape(multiple_of=step)


def term_of(shape: StringShape) -> Term:
    """The shape's strings, lengths aside."""
    if shape.words is not None:
        return terms.words(shape.words)
    parts = [pattern.term(positive) for pattern, positive in shape.patterns]
    return terms.both((*parts, terms.negate(terms.words(shape.excluded))))


def longest(shape: StringShape) -> float:
    bounds = (pattern.max_length for pattern, positive in shape.patterns if positive)
    return min((shape.max_length, *bounds))


def has_string(shape: StringShape, text: str) -> bool:
    if shape.words is not None:
        return text in shape.words
    return (
        shape.min_length <= len(text) <= longest(shape)
        and text not in shape.excluded
        and (shape.source is None or shape.source.span(text) is not None)
        and all(_matches(pattern, positive, text) for pattern, positive in shape.patterns)
    )


def _matches(pattern: Pattern, positive: bool, text: str) -> bool:
    return automaton_of(pattern.narrow if positive else pattern.wide).matches(text) == positive


def _strings(first: StringShape, second: StringShape) -> StringShape | None:
    if first.words is None or (second.words is not None and len(second.words) < len(first.words)):
        first, second = second, first
    if first.words is not None:
        words = frozenset(word for word in first.words if has_string(second, word))
        return StringShape(words) if words else None
    low, high = max(first.min_length, second.min_length), min(first.max_length, second.max_length)
    patterns = first.patterns | second.patterns
    if low > high:
        return None
    excluded = first.excluded | second.excluded
    return StringShape(None, excluded, patterns, low, high, first.source or second.source)


def _other_strings(shape: StringShape) -> Iterator[StringShape]:
    if shape.words is not None:
        yield StringShape(excluded=shape.words)
    if shape.excluded:
        yield StringShape(shape.excluded)
    for pattern, positive in shape.patterns:
        yield StringShape(patterns=frozenset({(pattern, not positive)}))
    if shape.min_length:
        yield StringShape(max_length=shape.min_length - 1)
    if shape.max_length < inf:
        yield StringShape(min_length=int(shape.max_length) + 1)


def _arrays(first: ArrayShape, second: ArrayShape) -> ArrayShape | None:
    low, high = max(first.min_items, second.min_items), min(first.max_items, second.max_items)
    if low > high or {first.unique, second.unique} == {True, False}:
        return None
    length = max(len(first.prefix), len(second.prefix))
    return ArrayShape(
        tuple(_joined(first.item(index), second.item(index)) for index in range(length)),
        _joined(first.rest, second.rest),
        low,
        high,
        second.unique if first.unique is None else first.unique,
        tuple(dict.fromkeys(first.contains + second.contains)),
        _joined(first.checks, second.checks),
    )


def _other_arrays(shape: ArrayShape) -> Iterator[ArrayShape]:
    if shape.min_items:
        yield ArrayShape(max_items=shape.min_items - 1)
    if shape.max_items < inf:
        yield ArrayShape(min_items=int(shape.max_items) + 1)
    for index, item in enumerate(shape.prefix):
        if item:
            yield ArrayShape((*[()] * index, (all_of(item).negated,)), min_items=index + 1)
    if shape.rest:
        failing = all_of(shape.rest).resolved.negated
        yield ArrayShape(contains=(Contains(failing, len(shape.prefix)),))
    if shape.unique is not None:
        yield ArrayShape(unique=not shape.unique, min_items=2 if shape.unique else 0)
    for formula, start, least, most in shape.contains:
        if least == 1:
            yield ArrayShape(((),) * start, (formula.negated,))
        elif least:
            yield ArrayShape(contains=(Contains(formula, start, 0, least - 1),))
        if most < inf:
            yield ArrayShape(contains=(Contains(formula, start, int(most) + 1),))


def rule_applies(rule: Rule, name: str) -> bool:
    """Where dialects disagree on a match, a rule applies: that can only narrow."""
    if rule.pattern:
        return not _matches(rule.pattern, False, name)
    return not any(_matches(pattern, True, name) for pattern in rule.unless)


def value_of(shape: ObjectShape, name: str) -> Conjunction:
    if name in shape.properties:
        return shape.properties[name]
    return tuple(rule.value for rule in shape.rules if rule_applies(rule, name))


def _objects(first: ObjectShape, second: ObjectShape) -> ObjectShape | None:
    tick()
    required = first.required | second.required
    low = max(first.min_properties, second.min_properties)
    high = min(first.max_properties, second.max_properties)
    if max(low, len(required)) > high:
        return None
    properties = dict(first.properties)
    for name in (first.properties | second.properties) if second.rules else second.properties:
        properties[name] = _joined(value_of(first, name), value_of(second, name))
    if any(NEVER in properties[name] for name in required):
        return None
    stated = (first.required - first.by_negation) | (second.required - second.by_negation)
    always = (first.required - first.conditional) | (second.required - second.conditional)
    return ObjectShape(
        properties,
        required,
        tuple(dict.fromkeys(first.rules + second.rules)),
        _joined(first.names, second.names),
        tuple(dict.fromkeys(first.needs + second.needs)),
        low,
        high,
        _joined(first.checks, second.checks),
        tuple(dict.fromkeys(first.listings + second.listings)),
        first.speaks_of_others or second.speaks_of_others,
        required - stated,
        required - always,
    )


def without_key(name: str) -> ObjectShape:
    return ObjectShape({name: (NEVER,)})


def _other_objects(shape: ObjectShape) -> Iterator[ObjectShape]:
    for name in sorted(shape.required):
        yield without_key(name)
    if shape.min_properties:
        yield ObjectShape(max_properties=shape.min_properties - 1)
    if shape.max_properties < inf:
        yield ObjectShape(min_properties=int(shape.max_properties) + 1)
    for name, value in shape.properties.items():
        if value and (failing := all_of(value).resolved.negated) is not NEVER:
            present = frozenset((name,))
            yield ObjectShape({name: (failing,)}, present, by_negation=present)
    for rule in shape.rules:
        if (failing := rule.value.resolved.negated) is not NEVER:
            patterns = [(rule.pattern, True)] if rule.pattern else [(p, False) for p in rule.unless]
            key = StringShape(None, frozenset(shape.properties), frozenset(patterns))
            yield ObjectShape(needs=(Need(Atom.only(rule.value.pointer, key), failing),))
    if shape.names:
        yield ObjectShape(needs=(Need(all_of(shape.names).negated, NEVER.negated),))
