import copy
import json
import pickle
from types import MappingProxyType

import pydantic
import pytest

from structgen import ConstraintError, GuidedDecodingParams
from structgen.params import OPTIONS


class Person(pydantic.BaseModel):
    name: str
    age: int


def circular():
    schema = {}
    schema["items"] = schema
    return schema


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "got none"),
        ({"json_object": False}, "got none"),
        ({"json": {}, "regex": "a"}, "got json and regex"),
        ({"regex": b"a"}, "regex must be a string"),
        ({"grammar": 1}, "grammar must be a string"),
        ({"choice": "ab"}, "choice must be a list"),
        ({"choice": []}, "choice must be a list"),
        ({"choice": ["a", 1]}, "choice must be a list"),
        ({"json_object": "yes"}, "json_object must be True"),
        ({"json": {}, "backend": 1}, "backend must be a string"),
        ({"json": {}, "key_order": "sorted"}, "key_order must be 'flexible', 'declared' or 'any'"),
        ({"json": {}, "extra_keys": "false"}, "extra_keys must be True or False"),
        ({"json": {}, "strict": None}, "strict must be True or False"),
        ({"json": {}, "whitespace_pattern": " ", "disable_any_whitespace": True}, "not both"),
    ],
)
def test_bad_options_are_refused_at_once(options, message):
    with pytest.raises(ConstraintError, match=message):
        GuidedDecodingParams(**options)


def test_a_change_after_construction_is_checked_too():
    params = GuidedDecodingParams(regex="a")
    params.choice = ["a"]
    with pytest.raises(ConstraintError, match="exactly one"):
        params.constraint()


@pytest.mark.parametrize("schema", [{"enum": {1, 2}}, {"const": b"a"}, {(1,): {}}, circular()])
def test_a_schema_that_is_not_json_data_is_refused(schema):
    with pytest.raises(ConstraintError, match="json is not JSON data"):
        GuidedDecodingParams(json=schema).constraint()


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"json": {}}, "json"),
        ({"json": False}, "json"),
        ({"regex": ""}, "regex"),
        ({"choice": ("",), "json_object": False}, "choice"),
    ],
)
def test_empty_values_are_constraints(options, kind):
    assert GuidedDecodingParams(**options).constraint().kind == kind


def test_each_way_to_give_a_schema_is_one_constraint():
    schema = {"type": "object"}
    ways = [{"json": form} for form in (schema, json.dumps(schema), MappingProxyType(schema))]
    ways += [{"json_object": True}, {"json": schema, "backend": None}]
    assert len({GuidedDecodingParams(**way).constraint() for way in ways}) == 1


def test_every_option_reaches_the_constraint():
    options = {
        "backend": "outlines",
        "extra_keys": True,
        "key_order": "any",
        "whitespace_pattern": " ?",
        "disable_any_whitespace": True,
        "close_on_limit": True,
        "strict": False,
        "source": "text",
    }
    assert set(options) == set(OPTIONS)
    quote = {"x-quote": True}
    plain = vars(GuidedDecodingParams(json=quote).constraint())
    for name, value in options.items():
        changed = GuidedDecodingParams(json=quote, **{name: value}).constraint()
        assert vars(changed) == {**plain, name: value} != plain


@pytest.mark.parametrize(
    ("options", "text", "parsed"),
    [
        ({"json": Person}, '{"name":"A","age":3}', Person(name="A", age=3)),
        ({"json": tuple[int, str]}, '[1,"a"]', (1, "a")),
        ({"json": {}}, '{"a":[1]}', {"a": [1]}),
        ({"json": '{"type":"string"}'}, '"1"', "1"),
        ({"json_object": True}, "{}", {}),
        ({"regex": "[0-9]"}, "1", "1"),
        ({"choice": ["null"]}, "null", "null"),
    ],
)
def test_params_survive_pickling_and_parse_their_outputs(options, text, parsed):
    params = GuidedDecodingParams(**options)
    constraint = params.constraint()
    twin = pickle.loads(pickle.dumps(params))
    assert twin == params
    assert pickle.loads(pickle.dumps(constraint)) == twin.constraint()
    assert twin.parse(text) == parsed


def test_the_constraint_of_a_local_class_is_plain_data():
    class Local(pydantic.BaseModel):
        value: int

    constraint = pickle.loads(pickle.dumps(GuidedDecodingParams(json=Local).constraint()))
    assert json.loads(constraint.text)["required"] == ["value"]


@pytest.mark.parametrize("duplicate", [copy.copy, lambda error: pickle.loads(pickle.dumps(error))])
def test_an_error_keeps_its_pointer_across_processes(duplicate):
    error = duplicate(ConstraintError("no good", pointer="/a/0", hint="try b"))
    assert isinstance(error, ValueError)
    assert str(error) == "at /a/0: no good; try b"
    assert (error.reason, error.pointer, error.hint) == ("no good", "/a/0", "try b")


@pytest.mark.parametrize("given", [{"json": "schemas/person.json"}, {"grammar": "sql.gbnf"}])
def test_a_path_in_place_of_the_text_is_told(given):
    with pytest.raises(ConstraintError, match="looks like a path"):
        GuidedDecodingParams(**given)


def test_a_model_can_be_a_tags_schema():
    class Cat(pydantic.BaseModel):
        lives: int

    tag = {"structures": [{"begin": "<c>", "schema": Cat, "end": "</c>"}], "triggers": ["<c>"]}
    text = GuidedDecodingParams(structural_tag=tag).constraint().text
    assert json.loads(text)["structures"][0]["schema"]["required"] == ["lives"]
