"""Bounds and steps against exact arithmetic."""

import json
import operator
import random
from decimal import Decimal
from fractions import Fraction

import pytest

from structgen import ConstraintError
from tests import toy
from tests.walks import walk

RELATIONS = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
    "multipleOf": lambda value, step: value % step == 0,
}


def holds(schema, value):
    return (
        (schema.get("type") != "integer" or value.denominator == 1)
        and all(RELATIONS[k](value, Fraction(repr(schema[k]))) for k in RELATIONS if k in schema)
        and not ("not" in schema and holds(schema["not"], value))
    )


def random_schema(rng):
    def number():
        return json.loads(f"{Decimal(rng.randint(-1200, 1200)).scaleb(rng.randint(-3, 2)):f}")

    low, high = sorted((number(), number()))
    schema = {"type": rng.choice(["integer", "number"])}
    if rng.random() < 0.8:
        schema[rng.choice(["minimum", "exclusiveMinimum"])] = low
    if rng.random() < 0.8:
        schema[rng.choice(["maximum", "exclusiveMaximum"])] = high
    if rng.random() < 0.5:
        schema["multipleOf"] = rng.choice([2, 7, 15, 1000, 0.01, 0.25, 0.3, 1.5])
    if rng.random() < 0.2:
        schema["not"] = {"multipleOf": rng.choice([1, 3, 0.5])}
    return schema


def near_the_edges(schema):
    step = Decimal(repr(schema.get("multipleOf", 1)))
    edges = [0, *(Decimal(repr(schema[k])) for k in RELATIONS if k in schema)]
    values = {
        start + sign * Decimal(offset)
        for edge in edges
        for start in (edge, edge // step * step, edge * 10, -edge)
        for sign in (1, -1)
        for offset in (0, "0.0001", "0.1", 1, step)
    }
    return sorted(f"{value.normalize():f}" if value else "0" for value in values)


def check_random_schema(seed):
    rng = random.Random(seed)
    schema = random_schema(rng)
    texts = near_the_edges(schema)
    expected = [text for text in texts if holds(schema, Fraction(text))]
    try:
        grammar = toy.compiled(schema)
    except ConstraintError:
        assert not expected, schema
        return
    assert [text for text in texts if grammar.accepts(text.encode())] == expected, schema
    for _ in range(4):
        result = walk(grammar.matcher(), toy.vocabulary(), rng)
        assert result.outcome == "stop", (schema, result.data)
        assert holds(schema, Fraction(result.text)), (schema, result.text)
        # The bounds hold for a reader of floats too.
        bounds = {k: v for k, v in schema.items() if k not in ("multipleOf", "not")}
        assert holds(bounds, Fraction(repr(json.loads(result.text)))), (schema, result.text)


@pytest.mark.parametrize("seed", range(40))
def test_bounds_and_steps(seed):
    check_random_schema(seed)


@pytest.mark.parametrize("seed", range(30))
def test_an_exponent_is_taken_exactly_where_the_value_is_within_bounds(seed):
    rng = random.Random(seed)
    mantissas = ["1", "1.0", "1.2", "1.19", "1.25", "1.251", "2.5", "7", "7.001", "9.99"]
    bounds = sorted(
        float(f"{rng.choice('++-')}{rng.choice(mantissas)}e{rng.randint(-2, 2) * (seed % 3)}")
        for _ in range(2)
    )
    keywords = rng.choice(["minimum", "exclusiveMinimum"]), "maximum"
    schema = {"type": "number", **dict(zip(keywords, bounds, strict=True))}
    texts = [f"{s}{m}e{e}" for s in ("", "-") for m in mantissas for e in range(-5, 6)]
    rng.shuffle(texts)  # whichever prefix comes first stands for all that share its state
    expected = [text for text in texts if holds(schema, Fraction(text))]
    grammar = toy.compiled(schema)
    assert expected
    assert [text for text in texts if grammar.accepts(text.encode())] == expected, schema
    for _ in range(4):
        result = walk(grammar.matcher(), toy.vocabulary(), rng)
        assert result.outcome == "stop", (schema, result.data)
        assert holds(schema, Fraction(result.text)), (schema, result.text)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "number"}, "0 -0.5 1.50 1e5 1E+05 2.5e-7", "01 +1 .5 1. 1e - NaN Infinity 1e999"),
        ({"type": "integer"}, f"0 -7 {2**256} {'9' * 300}", "1.0 1e2 007 " + "9" * 301),
        ({"type": "integer", "multipleOf": 7, "minimum": 1}, str(7 * 2**256), str(2**256)),
        ({"type": "number"}, f"{2**256} 1234567890123456.0 0.{'0' * 33}662607015", "9" * 301),
        ({"type": "number"}, "1e308 1.7976931348623157e+308 5e-324", "1.8e308 2e308 10e308"),
        ({"exclusiveMinimum": 0}, "5e-324 1e-323", "1e-324 2e-324 5e-325"),
        ({"multipleOf": 1e-8}, "1e-8 2.5e-7 2e6 1e+16", "1e-9 2.5e-8"),
        ({"multipleOf": 3}, "3e6 12e1", "1e6 3e-1 3e25"),
        (
            {"uniqueItems": True, "items": {"type": "number"}},
            "[1e-5,1e-6,2.5e+16] [0.00001,1.1e-5]",
            "[1e-5,1.0E-05] [1e-5,0.00001] [0.00001,1e-5] [1e16,10000000000000000]",
        ),
        ({"type": "number", "minimum": 0}, "0 1e-7 1e20", "-0 -1e-7"),
        ({"type": "number", "multipleOf": 0.01}, "0.07 2500000.00 3 2.5e6", "0.075 1e-3 1.100"),
        ({"enum": [1, 20]}, "1 20", "1.0 2e1 2"),
        ({"enum": [1.5, 2]}, "1.5 2 2.0", "1.500 1"),
        ({"minimum": 0, "maximum": 1}, "3e-4 1e0 2.5E-05 0.5e0 0e0 1e-300", "3 2e0 1.1e0 85e-2"),
        ({"minimum": 1e-6, "maximum": 1}, "1e-6 470e-8 0.01e-4", "9.9e-7 0.01e-5 0e0 1e1"),
        ({"minimum": -5e-3, "exclusiveMaximum": 0}, "-5e-3 -1e-99", "-5.1e-3 -0e0 1e-9"),
        ({"minimum": 1e23, "maximum": 1e30}, "1e23 6.02e+23 1e30", "9e22 1.1e30"),
        ({"maximum": 2**53 + 3}, "9.007199254740994e15", "9.007199254740995e15"),
        ({"enum": [1e-3, 2.5e-4, 20]}, "1e-3 2.5e-04 0.001 20", "1e-4 2e1 1.00e-3"),
        ({"maximum": 2**64 - 1}, str(2**64 - 1), str(2**64)),
        ({"minimum": 2**53 + 1}, "9007199254740993", "9007199254740993.0"),
        ({"exclusiveMinimum": 2**53}, "9007199254740993", "9007199254740993.0"),
        ({"exclusiveMaximum": 1}, "0.999999", "0.99999999999999999999"),
        ({"type": "integer", "minimum": 10**50}, str(10**50), str(10**50 - 1)),
    ],
)
def test_how_numbers_are_spelled(schema, good, bad):
    grammar = toy.compiled(schema)
    texts = f"{good} {bad}".split()
    assert [text for text in texts if toy.under_masks(grammar, text.encode())] == good.split()
