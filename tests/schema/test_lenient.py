"""Schemas as real tools write them: read for their plain meaning, with a warning by pointer."""

import json

import pytest

from benchmarks.judge import as_meant, judge_of
from structgen import ConstraintError, GuidedDecodingParams
from structgen.grammar import check_constraint
from tests import toy
from tests.schema.keyword_cases import DRAFTS

pytestmark = pytest.mark.filterwarnings("ignore::structgen.ConstraintWarning")

TEXT, COUNT = {"type": "string"}, {"type": "integer"}
# A schema, the pointer of its warning, documents that it takes, and some that it does not.
CASES = [
    ({**TEXT, "nullable": True}, "/nullable", [None, "a"], [1]),
    ({"enum": ["a"], "nullable": True}, "/nullable", [None, "a"], ["b"]),
    ({"allOf": [COUNT], "nullable": True}, "/nullable", [None, 1], ["a"]),
    ({"properties": {"a": COUNT}, "nullable": True}, "/nullable", [None, {"a": 1}], [{"a": ""}]),
    ({"type": "OBJECT", "properties": {"a": COUNT}}, "/type", [{"a": 1}], [[]]),
    ({"type": "String"}, "/type", ["a"], [1]),
    ({"type": ["int", None]}, "/type", [1, None], [1.5]),
    ({"type": "float"}, "/type", [1.5], ["a"]),
    ({"type": "dict"}, "/type", [{"a": 1}], [[]]),
    ({"type": "list", "items": COUNT}, "/type", [[1]], [["a"], {}]),
    ({"type": "Optional[List[str]]"}, "/type", [["a"], None], [[1], "a"]),
    ({"type": "Dict[str, int]"}, "/type", [{"a": 1}], [{"a": "b"}, []]),
    ({"type": "dict[str, Any]"}, "/type", [{"a": [1]}], [[]]),
    ({"type": "uint8"}, "/type", [0, 7], [-1]),
    ({"type": "uint8", "minimum": 3}, "/type", [3], [2]),
    ({"type": "List[int]", "items": {"minimum": 3}}, "/type", [[3]], [[2], [3.5], ["a"]]),
    ({"type": "List[int]", "items": TEXT}, "/type", [["a"]], [[1]]),
    ({"type": "List[Any]"}, "/type", [[1, "a"]], [{}]),
    ({"type": "Union[str, int]"}, "/type", ["a", 1], [1.5]),
    ({"type": "string | number"}, "/type", ["a", 1.5], [None]),
    ({"type": "map[string][]int"}, "/type", [{"a": [1]}], [{"a": 1}]),
    ({"type": "VARCHAR(2)"}, "/type", ["ab"], ["abc"]),
    ({"type": "any"}, "/type", [1, "a"], []),
    ({"anyOf": [COUNT, {"type": None}]}, "/anyOf/1/type", [1, None], ["a"]),
    (
        {"properties": {"a": {**COUNT, "required": True}, "b": COUNT}, "required": ["b"]},
        "/properties/a/required",
        [{"a": 1, "b": 2}],
        [{"a": 1}, {"b": 2}],
    ),
    (
        {"properties": {"a": {"properties": {"b": COUNT}, "required": False}}},
        "/properties/a/required",
        [{}, {"a": {}}],
        [{"a": {"b": ""}}],
    ),
    ({"items": {**COUNT, "required": True}}, "/items/required", [[], [1]], [["a"]]),
    ({**TEXT, "enum": None}, "/enum", ["a"], [None]),
    ({**TEXT, "$ref": None, "$schema": None}, "/$ref", ["a"], [None]),
    ({"type": "object", "required": None}, "/required", [{}], [[]]),
    ({"type": "object", "required": {}}, "/required", [{}], [[]]),
    ({"type": "object", "properties": []}, "/properties", [{}, {"a": 1}], [[]]),
    ({"properties": {"a": []}}, "/properties/a", [{"a": 1}], []),
    ({"type": "object", "properties": {}}, "/properties", [{}, {"a": [1]}], [1]),
    ({**TEXT, "maxLength": "2"}, "/maxLength", ["ab"], ["abc"]),
    ({"type": "number", "minimum": "-1.5"}, "/minimum", [-1.5], [-2]),
    ({"type": "array", "uniqueItems": "true"}, "/uniqueItems", [[1, 2]], [[1, 1]]),
    ({"type": "array", "enum": ["a", "b"]}, "/enum", [[], ["b", "a"]], [["c"], "a"]),
    ({"type": "array", "items": TEXT, "enum": ["a", 1]}, "/enum", [["a"]], [[1]]),
    ({**TEXT, "pattern": "/^[a-z]+$/"}, "/pattern", ["ab"], ["/ab/", "A"]),
    ({**TEXT, "pattern": "/^a|b$/gi"}, "/pattern", ["Ax", "xB"], ["xax"]),
    (
        {"patternProperties": {"/^a/": COUNT}, "additionalProperties": False},
        "/patternProperties/~1^a~1",
        [{"ab": 1}],
        [{"b": 1}],
    ),
    ({"format": "time", "pattern": r"^\d\d:\d\d$"}, "/format", ["09:30"], ["09:30:00Z"]),
    ({"format": "email", "pattern": r"\.c1$"}, "/format", ["a@b.c1"], ["b.c1"]),
]


def places(schema):
    return [w.partition(": ")[0] for w in toy.compiled(schema).warnings if ": read as " in w]


@pytest.mark.parametrize(("schema", "pointer", "good", "bad"), CASES, ids=[c[1] for c in CASES])
def test_the_plain_meaning_is_enforced_and_named(schema, pointer, good, bad):
    grammar = toy.compiled(schema)
    assert [each for each in good + bad if toy.under_masks(grammar, toy.data_of(each))] == good
    assert pointer in places(schema)
    assert check_constraint(grammar.constraint).warnings == grammar.warnings
    referred = {"$ref": "#/$defs/a", "$defs": {"a": schema}}
    assert f"/$defs/a{pointer}" in places(referred)


@pytest.mark.parametrize(("schema", "pointer", "good", "bad"), CASES, ids=[c[1] for c in CASES])
def test_validators_agree_once_the_schema_is_respelled_as_warned(schema, pointer, good, bad):
    judge = judge_of(as_meant({key: schema[key] for key in schema if key != "$schema"}))
    assert all(judge(toy.data_of(each))[0] == "valid" for each in good)
    # A format that is read loosely is dropped there.
    assert pointer == "/format" or all(judge(toy.data_of(each))[0] == "invalid" for each in bad)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"const": None}, None, 1),
        ({**TEXT, "nullable": False}, "a", None),
        ({**TEXT, "nullable": True, "$schema": DRAFTS[7]}, "a", None),
        ({**TEXT, "nullable": True, "$schema": DRAFTS[2020]}, "a", None),
        ({"type": "array", "enum": [["a"], "b"]}, ["a"], ["b"]),
        ({"type": ["array", "string"], "enum": ["a"]}, "a", ["a"]),
        ({**TEXT, "pattern": "/v[0-9]/"}, "/v1/", "v1"),
        ({**TEXT, "format": "date", "pattern": "^2"}, "2024-01-01", "2"),
        ({"properties": {}, "additionalProperties": False}, {}, {"a": 1}),
        ({"properties": {"required": True, "nullable": True, "type": TEXT}}, {}, None),
        ({"enum": [{"type": "str", "minimum": "1"}]}, {"type": "str", "minimum": "1"}, {}),
    ],
)
def test_what_has_a_meaning_as_written_keeps_it(schema, good, bad):
    grammar = toy.compiled(schema)
    assert toy.generable(grammar, good)
    assert not toy.generable(grammar, bad)
    assert not places(schema)


@pytest.mark.parametrize(
    ("schema", "keyword", "meant"),
    [
        ({**COUNT, "min": 1}, "min", "minimum"),
        ({**TEXT, "x-nullable": True}, "x-nullable", "nullable"),
        ({"type": "array", "maxLength": 2}, "maxLength", "maxItems"),
        ({**TEXT, "minItems": 2}, "minItems", "minLength"),
    ],
)
def test_what_may_mean_something_else_is_warned_of(schema, keyword, meant):
    (warning,) = toy.compiled(schema).warnings
    assert warning.startswith(f"/{keyword}: not enforced") and f"was {meant} meant" in warning


@pytest.mark.parametrize(
    "member",
    [{**COUNT, "enum": ["1"]}, {**TEXT, "enum": [1]}, {**COUNT, "minimum": 5, "maximum": 1}],
)
def test_an_optional_property_that_a_slip_leaves_no_value_is_warned_of(member):
    (warning,) = toy.compiled({"properties": {"a": member}}).warnings
    assert warning.startswith("/properties/a") and "no value is possible" in warning


def test_a_quoted_flag_still_asks_for_a_quote():
    grammar = toy.compiled({**TEXT, "x-quote": "true"}, source="a bc")
    assert toy.generable(grammar, "bc") and not toy.generable(grammar, "ac")


def test_empty_properties_do_not_open_an_object_that_lists_others():
    grammar = toy.compiled({"properties": {}, "allOf": [{"properties": {"a": COUNT}}]})
    assert toy.generable(grammar, {"a": 1})
    assert not toy.generable(grammar, {"b": 1})


@pytest.mark.parametrize(
    ("schema", "pointer"),
    [
        ({"type": "Person"}, "/type"),
        ({"type": "list[Person]"}, "/type"),
        ({"maxLength": "-4"}, "/maxLength"),
        ({"maximum": "1e999"}, "/maximum"),
        ({"properties": {"a": COUNT}, "required": True}, "/required"),
        ({"pattern": "/^(a$/"}, "/pattern"),
        ({"nullable": True, "items": {"type": "STRING", "maxLength": -1}}, "/items/maxLength"),
    ],
)
def test_the_rest_is_refused_at_its_place_as_written(schema, pointer):
    with pytest.raises(ConstraintError) as refusal:
        check_constraint(GuidedDecodingParams(json=json.dumps(schema)).constraint())
    assert refusal.value.pointer == pointer
