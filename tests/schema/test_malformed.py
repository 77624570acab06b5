"""Whatever comes in gives a working grammar or a `ConstraintError`, and nothing else."""

import copy
import json
import math
import random

import pytest

from structgen import ConstraintError, GuidedDecodingParams, compile_grammar
from tests import random_schemas, toy
from tests.schema.keyword_cases import DRAFTS, KEYWORDS
from tests.walks import walk

pytestmark = pytest.mark.filterwarnings("ignore::structgen.ConstraintWarning")

NUMBERS = [
    *(0, -1, -0.0, 1.0, 0.1, 1e-7, 5e-324, 1e308, -1e308, 2**31, 2**53 + 1, 2**64, 10**399),
    *(10**500, math.nan, math.inf, -math.inf),
]
STRINGS = [
    *("", " ", "\x00", "\ud800", "a\udfffb", "\U0010ffff", "~", "%", "(", "[", "\\", "object"),
    *("#", "#/", "##", "#a", "#/%zz", "#/%ed%a0%80", "#/~2", "#/allOf/0", "#/allOf/-1", "#/enum/0"),
    *("#/type", "#/properties", "#/not", "#/allOf/" + "9" * 5000, "a#/b", "urn:a", "//[", "x://["),
    *(
        "STRING",
        "any",
        "list[",
        "list[list[int]]",
        "Optional[]",
        "Optional[int|None]",
        "true",
        "40",
    ),
    *("-0", "1e999", "9" * 500, "/", "//", "/^a$/i", "/^($/", "/^\\1/", "/(?i)^a/", "array"),
    *("../..", "file:///", "date", "email", *DRAFTS.values()),
]
OTHERS = [None, True, False, [], {}, [[]], [{}], [None], {"": {}}, {"a": None}, {"a": ["a"]}]
NAMES = [*KEYWORDS, "$schema", "id", "title", "default", "nullable", "x-validator"]
REGEX_PIECES = r"""
a b é 🦉 . ^ $ | ( ) ( ) [ ] [^ - * + ? *? ++ {2} {0} {,3} {3,1} {2,} { } \ \b \B \d \W \s \A \Z \z
(?: (?= (?! (?<= (?<! (?<n> (?P<n> (?P=n) (?> (?# (?( (?(1) (?i) (?s) (?m) (?x) (?a) (?L) (?i: (?-i:
\1 \0 \777 \x \x4 \x41 \x{ \x{} \x{110000} \u \u{41} \u{zz} \ud800 \ud83e\udd89 \ud8zz\udczz
\U00110000 \N{ \N{DASH} \p \pL \p{} \p{Lu} \p{^Lu} \P{Any} \p{nope} \p{Cs} \c \cJ [:alpha:] [^] []
(?u) (?u: (?a: \ud83d \ude00 [\ud800-\udbff] [\udc00-\udfff] {9} {5,40} {33,} .* (?=^ (?!.{9}) \w \S
""".split()  # noqa: SIM905


def outcome(seed=0, **options):
    """How a short walk ended, or "refused"."""
    try:
        grammar = compile_grammar(GuidedDecodingParams(**options), toy.vocabulary())
        matcher = grammar.matcher(40)
    except ConstraintError as error:
        assert str(error)
        return "refused"
    result = walk(matcher, toy.vocabulary(), random.Random(seed), 12)
    assert result.outcome != "rejected"
    if result.outcome == "stop" and "json" in options:
        json.loads(result.text)
    return result.outcome


def junk(rng):
    value = copy.deepcopy(rng.choice(rng.choice([NUMBERS, STRINGS, OTHERS])))
    shape = rng.random()
    if shape < 0.15:
        return [value, junk(rng)]
    if shape < 0.3:
        return {rng.choice(rng.choice([NAMES, STRINGS])): value}
    return value


def containers(value):
    if isinstance(value, dict | list):
        yield value
        for child in value.values() if isinstance(value, dict) else value:
            yield from containers(child)


def damaged_schema(rng):
    schema = random_schemas.schema(rng, 2, keywords=["type"])
    if rng.random() < 0.7:
        del schema["type"]
    for _ in range(rng.randint(1, 2)):
        target = rng.choice(list(containers(schema)))
        if isinstance(target, list):
            target.insert(0, junk(rng))
        else:
            target[rng.choice(rng.choice([NAMES, [*target, "$ref"]]))] = junk(rng)
    if rng.random() < 0.3:
        schema["$schema"] = rng.choice(list(DRAFTS.values()))
    return schema


def options_of(rng):
    return {
        "extra_keys": rng.random() < 0.5,
        "strict": rng.random() < 0.7,
        "close_on_limit": rng.random() < 0.2,
    }


def damaged_regex(rng):
    source = "".join(rng.choices([*REGEX_PIECES, "\ud800", "\x00", "\n"], k=rng.randint(1, 5)))
    return source + ")" * (source.count("(") - source.count(")")) * (rng.random() < 0.7)


def test_damaged_schemas():
    outcomes = []
    for seed in range(300):
        rng = random.Random(seed)
        outcomes.append(outcome(seed, json=damaged_schema(rng), **options_of(rng)))
    assert 30 < outcomes.count("refused") < 270


def test_damaged_regexes():
    outcomes = []
    for seed in range(300):
        source = damaged_regex(random.Random(seed))
        places = [
            {"regex": source},
            {"json": {"not": {"pattern": source}}},
            {"json": {"type": "object", "patternProperties": {source: {"type": "null"}}}},
            {"json": {"type": "array"}, "whitespace_pattern": source},
            {"json": {"type": "string", "format": "date", "pattern": source}},
        ]
        outcomes.append(outcome(seed, **places[seed % 5]))
    assert 30 < outcomes.count("refused") < 270


@pytest.mark.parametrize(
    ("kind", "keyword"),
    [
        *(("number", k) for k in ("minimum", "exclusiveMaximum", "multipleOf", "const")),
        *(("integer", k) for k in ("maximum", "exclusiveMinimum", "multipleOf")),
        *(("string", k) for k in ("minLength", "maxLength")),
        *(("array", k) for k in ("minItems", "maxItems", "minContains", "maxContains")),
        *(("object", k) for k in ("minProperties", "maxProperties")),
    ],
)
def test_odd_numbers(kind, keyword):
    for number in NUMBERS:
        schema = {"type": kind, "contains": {"const": 1}, keyword: number}
        found = outcome(json=schema)
        assert found == "refused" or abs(number) < math.inf
        assert found != "dead end", number


def nest(depth, wrap, value):
    for _ in range(depth):
        value = wrap(value)
    return value


# As text, since `json.dumps` itself would stop at these depths.
DEEP = {
    "items": lambda n: {"json": '{"minItems":1,"type":"array","items":' * n + "{}" + "}" * n},
    "not": lambda n: {"json": '{"not":' * n + "{}" + "}" * n},
    "anyOf": lambda n: {"json": '{"anyOf":[{"type":"null"},' * n + "{}" + "]}" * n},
    "const": lambda n: {"json": '{"const":' + "[" * n + "]" * n + "}"},
    "enum": lambda n: {"json": '{"enum":[' + '{"a":' * n + "1" + "}" * n + "]}"},
    "default": lambda n: {"json": '{"default":' + "[" * n + "]" * n + "}"},
    "wrong type": lambda n: {"json": '{"type":' + "[" * n + "]" * n + "}"},
    "dict": lambda n: {"json": nest(n, lambda inner: {"properties": {"a": inner}}, {})},
    "references": lambda n: {
        "json": {
            "$ref": "#/$defs/0",
            "$defs": {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(n)} | {str(n): {}},
        }
    },
    "required chain": lambda n: {
        "json": {
            "$ref": "#/$defs/0",
            "$defs": {
                str(i): {"type": "array", "minItems": 1, "items": {"$ref": f"#/$defs/{i + 1}"}}
                for i in range(n)
            }
            | {str(n): {}},
        }
    },
    "groups": lambda n: {"regex": "(a" * n + ")" * n},
    "repeats": lambda n: {"regex": "(?:a" * n + ")?" * n},
    "branches": lambda n: {"regex": "(?:a|b" * n + ")" * n},
    "look-aheads": lambda n: {"regex": "(?=a" * n + ")" * n + "a*"},
    "optionals": lambda n: {"regex": "a?" * min(n, 300)},
    "literal": lambda n: {"regex": "ab" * n},
    "prefixes": lambda n: {"choice": ["a" * i for i in range(min(n, 1200))]},
}


@pytest.mark.parametrize("name", DEEP)
def test_deep_nesting(name):
    assert outcome(**DEEP[name](20)) != "refused" or name == "wrong type"
    for depth in (120, 300, 1500):
        assert outcome(**DEEP[name](depth), close_on_limit=depth != 120) != "dead end"


@pytest.mark.parametrize(
    "source",
    [
        *("a{4294967295}", "a{99999999999999999999}", "a{" + "9" * 5000 + "}", "a{0,1000000000}"),
        *("a{1000000000}", "(?:a{1000}){1000}", "(?:){1000000000}", "(?a)(?u)a", "[\\P{Any}]"),
    ],
    ids=lambda source: source[:24],
)
def test_huge_repeats_and_odd_flags(source):
    assert outcome(regex=source) != "dead end"


@pytest.mark.parametrize(
    "text",
    ["", "{", "[]", "1", "null", '"a"', "{}{}", "\ud800", '{"const":' + "9" * 5000 + "}"],
    ids=lambda text: ascii(text[:12]),
)
def test_text_that_is_no_schema_is_refused(text):
    assert outcome(json=text) == "refused"


def test_numbers_with_more_digits_than_python_prints():
    steps = [{"multipleOf": 10**399 + offset} for offset in range(13)]
    for schema in ({"const": 10**4299}, {"type": "integer", "minimum": 1, "allOf": steps}):
        assert outcome(json=schema) in ("refused", "length")
