import json
import random
from itertools import permutations

import pytest

from benchmarks.judge import judge_of
from structgen import ConstraintError, ConstraintWarning
from structgen.regex.lexeme import Lex
from tests import toy
from tests.walks import walk

INTEGER = {"type": "integer"}
LISTED = {"type": "object", "properties": {"b": INTEGER, "a": INTEGER}}
NESTED = {"a": [1, {"b": []}, {}], "c": "x y"}


def test_an_object_that_lists_its_properties_gets_no_others_by_default():
    assert toy.generable(toy.compiled(LISTED), {"b": 1, "a": 2})
    assert not toy.generable(toy.compiled(LISTED), {"b": 1, "c": 2})
    assert toy.generable(toy.compiled(LISTED, extra_keys=True), {"c": 2, "b": 1, "d": 3})
    assert not toy.generable(toy.compiled(LISTED, extra_keys=True), {"b": "x"})


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object"},
        {**LISTED, "additionalProperties": True},
        {**LISTED, "additionalProperties": INTEGER},
        {**LISTED, "unevaluatedProperties": INTEGER},
        {**LISTED, "patternProperties": {"^c": INTEGER}},
        {**LISTED, "required": ["c"]},
        {"allOf": [LISTED, {"properties": {"c": INTEGER}}]},
    ],
)
def test_keys_that_the_schema_speaks_of_are_not_extra(schema):
    assert toy.generable(toy.compiled(schema), {"b": 1, "c": 2})


@pytest.mark.parametrize(
    "schema",
    [
        {**LISTED, "minProperties": 3},
        {**LISTED, "not": {"propertyNames": {"enum": ["a", "b"]}}},
        {**LISTED, "required": ["a"], "dependentRequired": {"a": ["c"]}},
        {"allOf": [LISTED, {"properties": {"a": {}, "b": {}}}], "required": ["a", "b"]},
        {"type": "integer", "minimum": 10**60},
        {"type": "number", "exclusiveMinimum": 0, "maximum": 1e-40},
        {"type": "number", "exclusiveMinimum": 1, "exclusiveMaximum": 1.000001},
    ],
)
def test_defaults_never_make_a_schema_unsatisfiable(schema):
    grammar = toy.compiled(schema, close_on_limit=True)
    result = walk(grammar.matcher(80), toy.vocabulary(), random.Random(0))
    assert result.outcome == "stop"
    assert judge_of(schema)(result.data) == ("valid", "")


@pytest.mark.parametrize("extra_keys", [False, True])
def test_key_order(extra_keys):
    schema = {**LISTED, "required": ["a"]}
    declared = toy.compiled(schema, extra_keys=extra_keys, key_order="declared")
    free = toy.compiled(schema, extra_keys=extra_keys, key_order="any")
    for document in ({"b": 1, "a": 2}, {"a": 2}):
        assert toy.generable(declared, document)
        assert toy.generable(free, document)
    assert not toy.generable(declared, {"a": 2, "b": 1})
    assert toy.generable(free, {"a": 2, "b": 1})
    assert not toy.generable(free, {"b": 1})


def needing(names, listed=""):
    listing = {"properties": dict.fromkeys(listed, INTEGER)} if listed else {}
    return {"required": list(names), **listing}


@pytest.mark.parametrize("nullable", [False, True])
@pytest.mark.parametrize(
    ("keywords", "always"),
    [
        ({"dependentRequired": {"a": ["c"]}}, ""),
        ({"dependentRequired": {"c": ["a"], "d": ["c"]}, "required": ["b"]}, "b"),
        ({"dependentSchemas": {"b": needing("a", "ad")}}, ""),
        ({"anyOf": [needing("a"), needing("c")]}, ""),
        ({"anyOf": [needing("a"), needing("c")], "maxProperties": 2}, ""),
        ({"anyOf": [needing("a"), needing("c")], "dependentRequired": {"a": ["b"]}}, ""),
        ({"anyOf": [needing("ab"), needing("bc")]}, "b"),
        ({"oneOf": [needing("a", "a"), needing("c", "c")]}, ""),
        ({"if": needing("c"), "then": needing("a"), "else": needing("b")}, ""),
        ({"not": {"properties": {"a": {"const": 0}, "b": {"const": 0}}}}, ""),
        ({"allOf": [needing("b"), {"if": needing("d"), "then": needing("a")}]}, "b"),
    ],
)
def test_only_a_key_that_is_always_required_holds_back_later_ones(keywords, always, nullable):
    schema = {"type": "object", **needing("", "abcd"), **keywords}
    schema = {"anyOf": [schema, {"type": "null"}]} if nullable else schema
    flexible, declared = toy.compiled(schema), toy.compiled(schema, key_order="declared")
    judge = judge_of(schema)
    for keys in (keys for count in range(5) for keys in permutations("abcd", count)):
        data = toy.data_of(dict.fromkeys(keys, 1))
        valid = judge(data)[0] == "valid"
        ahead = (first in keys[:i] for i, key in enumerate(keys) for first in always if first < key)
        assert toy.under_masks(flexible, data) == (valid and all(ahead)), keys
        assert declared.accepts(data) == (valid and list(keys) == sorted(keys)), keys


@pytest.mark.parametrize("union", ["anyOf", "oneOf"])
@pytest.mark.parametrize("common", [{}, needing("", "z"), {"dependentRequired": {"c": ["a"]}}])
def test_each_model_of_a_union_keeps_its_order(union, common):
    models = [needing("ab", "abc"), {"allOf": [needing("", "de"), needing("de")]}]
    grammar = toy.compiled({"type": "object", union: models, **common})
    for keys in ("ab", "abc", "de", "ba", "acb", "ed"):
        assert toy.generable(grammar, dict.fromkeys(keys, 1)) == (list(keys) == sorted(keys)), keys


def test_a_conditional_key_does_not_hold_back_unlisted_keys():
    schema = {**needing("", "ab"), "anyOf": [needing("a"), needing("b")]}
    grammar = toy.compiled(schema | {"additionalProperties": INTEGER})
    assert toy.generable(grammar, {"x": 1, "b": 2})
    assert not toy.generable(grammar, {"x": 1})


@pytest.mark.parametrize("backend", toy.BACKENDS)
@pytest.mark.parametrize("key_order", ["flexible", "declared", "any"])
@pytest.mark.parametrize("schema", [{}, LISTED, {"patternProperties": {"^[a-c]+$": INTEGER}}])
def test_no_key_appears_twice(schema, key_order, backend):
    grammar = toy.compiled(schema, extra_keys=True, key_order=key_order, backend=backend)
    assert toy.under_masks(grammar, b'{"a":1,"ab":2,"c":3}')
    for text in (
        '{"a":1,"a":1}',
        '{"ab":1,"c":1,"ab":2}',
        '{"a":1,"\\u0061":1}',
        '{"/":1,"\\/":1}',
        '{"é":1,"\\u00e9":1}',
        '{"":1,"":1}',
    ):
        assert not toy.under_masks(grammar, text.encode()), text


def test_each_object_has_its_own_keys():
    assert toy.under_masks(toy.compiled({}), b'[{"a":{"a":1,"b":2},"b":3},{"a":1}]')


def test_json_object_is_any_object():
    grammar = toy.compiled(json_object=True)
    assert toy.generable(grammar, NESTED)
    assert not any(toy.generable(grammar, other) for other in ([], 1, "a", None))


@pytest.mark.parametrize(
    "style", [{"separators": (",", ":")}, {}, {"indent": 2}, {"indent": 8}, {"indent": "\t"}]
)
def test_usual_layouts_pass_by_default(style):
    data = toy.data_of(NESTED, **style)
    assert toy.under_masks(toy.compiled({}), data)
    assert toy.under_masks(toy.compiled({}), data.replace(b"\n", b"\r\n"))


@pytest.mark.parametrize("blank", [" ", "\t", "\n", "\r\n", " \n"])
@pytest.mark.parametrize("before", ["", "{", '{"a"', '{"a":', '{"a":[1', '{"a":[1,', "{}", "1"])
def test_whitespace_runs_end(before, blank):
    matcher = toy.after(toy.compiled({}), before)
    assert matcher.validate_tokens(blank.encode() * 200) <= 20
    assert matcher.validate_tokens(b"\n" + blank.encode() * 200) <= 150


@pytest.mark.parametrize("before", ["1", "-1", "0.", "1.5", "1e", "1e-"])
@pytest.mark.parametrize("digit", [b"0", b"7"])
def test_digit_runs_end(before, digit):
    matcher = toy.after(toy.compiled({"type": "number"}), before)
    count = matcher.validate_tokens(digit * 400)
    assert 0 < count < 300
    assert matcher.accept_bytes(digit * count)
    assert toy.END in matcher.mask()


@pytest.mark.parametrize(
    ("options", "good", "bad"),
    [
        ({"disable_any_whitespace": True}, '{"a":[1,"x y"]}', '{"a":  1}'),
        ({"whitespace_pattern": ""}, '{"a":[1,2]}', '{"a": 1}'),
        ({"whitespace_pattern": " ?"}, '{ "a": [1,2]}', '{"a":\n1}'),
        ({"whitespace_pattern": " ?"}, '{"a" :[ ]}', '{"a":[  ]}'),
        ({"whitespace_pattern": r"\s*"}, '{"a":' + "\n" * 300 + "1}", '{"a":\f1}'),
        ({"whitespace_pattern": " "}, '{ "a" : 1 }', '{"a":1}'),
    ],
)
def test_whitespace_options(options, good, bad):
    grammar = toy.compiled({"type": "object"}, **options)
    assert toy.under_masks(grammar, good.encode())
    assert not toy.under_masks(grammar, bad.encode())
    for seed in range(3):
        result = walk(grammar.matcher(), toy.vocabulary(), random.Random(seed), 40)
        assert result.outcome == "length" or isinstance(json.loads(result.text), dict)


@pytest.mark.parametrize("pattern", ["[ x]*", ".?", "(", "\f"])
def test_a_whitespace_pattern_that_would_break_json_is_refused(pattern):
    with pytest.raises(ConstraintError, match="whitespace_pattern"):
        toy.compiled({}, whitespace_pattern=pattern)


@pytest.mark.parametrize(
    "pattern", [" {1000000}", "( {1000}){1000}", r"\s?|\s{99999}", r"(?=\s{0,99999}$).*"]
)
def test_a_whitespace_pattern_with_a_huge_count_is_refused(pattern):
    with pytest.raises(ConstraintError, match=r"whitespace_pattern .* limit of 256 blanks"):
        toy.compiled({}, whitespace_pattern=pattern)


def test_a_huge_maximum_of_whitespace_builds_no_state_for_each_blank():
    before = Lex.created
    assert toy.under_masks(toy.compiled({}, whitespace_pattern=r"\s{0,1000000}"), b"[   1]")
    assert Lex.created - before < 1000


@pytest.mark.parametrize(
    ("keyword", "value"), [("pattern", r"(a)\1"), ("$ref", "https://example.com/a.json")]
)
def test_without_strict_the_rest_is_enforced_and_the_gap_is_named(keyword, value):
    schema = {"properties": {"a": {keyword: value, "type": "string", "maxLength": 2}}}
    with pytest.raises(ConstraintError, match="strict=False"):
        toy.compiled(schema)
    with pytest.warns(ConstraintWarning, match=f"^/properties/a/.?{keyword[1:]}: not enforced"):
        grammar = toy.compiled(schema, strict=False)
    assert len(grammar.warnings) == 1
    assert toy.generable(grammar, {"a": "xy"})
    assert not toy.generable(grammar, {"a": "xyz"})
    assert not toy.generable(grammar, {"a": 1})


@pytest.mark.parametrize("gap", [{"pattern": r"(a)\1"}, {"$ref": "other.json"}])
def test_a_gap_under_a_negation_shuts_nothing_out(gap):
    with pytest.warns(ConstraintWarning):
        grammar = toy.compiled({"type": "string", "not": gap}, strict=False)
    assert toy.generable(grammar, "b")


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({}, r'"\u00e9\/\ud83e\udd89\b"', r'"\ud83e"'),
        ({}, '"\x7fé🦉"', '"\t"'),
        ({"maxLength": 2}, r'"\ud83e\udd89\n"', r'"\ud83e\udd89\na"'),
        ({"minLength": 2}, '"🦉🦉"', r'"\ud83e\udd89"'),
        ({"pattern": "^é\n$"}, r'"\u00E9\u000a"', r'"\u00e8\n"'),
        ({"const": "é\x01/"}, r'"\u00E9\u0001\/"', r'"\u00e8\u0001/"'),
    ],
)
def test_how_strings_are_spelled(schema, good, bad):
    grammar = toy.compiled({"type": "string", **schema})
    assert toy.under_masks(grammar, good.encode())
    assert not toy.under_masks(grammar, bad.encode())


@pytest.mark.parametrize(
    "data", [b"\xff", b"\xc3", b"\xc0\x80", b"\xed\xa0\x80", b"\xf4\x90\x80\x80"]
)
def test_strings_hold_only_utf8(data):
    assert not toy.under_masks(toy.compiled({"type": "string"}), b'"' + data + b'"')


@pytest.mark.parametrize(
    ("schema", "meant"),
    [({"properties": {"a": {"type": "integer"}}}, {"a": 1}), ({"items": {"const": 1}}, [1])],
)
def test_by_default_a_schema_without_a_type_gets_the_type_that_it_describes(schema, meant):
    assert toy.generable(toy.compiled(schema), meant)
    assert not toy.generable(toy.compiled(schema), 10)
    assert toy.generable(toy.compiled(schema, extra_keys=True), 10)


def test_a_wrapper_in_place_of_a_schema_is_warned_of():
    with pytest.warns(ConstraintWarning, match="any JSON is allowed.*under 'schema'"):
        toy.compiled({"name": "person", "schema": {"type": "object"}})


def test_a_misspelt_keyword_is_warned_of():
    with pytest.warns(ConstraintWarning, match="/properties/b/max_length: .* was maxLength meant"):
        toy.compiled({"properties": {"b": {"type": "string", "max_length": 3}}})


def test_a_malformed_keyword_is_refused_even_beside_another_type():
    with pytest.raises(ConstraintError, match="at /properties/b/required: required must be an arr"):
        toy.compiled({"properties": {"b": {"type": "string", "required": "b"}}})
