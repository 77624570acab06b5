"""Structural tags: their formats, the special tokens they name, and the schemas inside them."""

import json

import jsonschema
import pytest

from structgen import ConstraintError, ConstraintWarning, GuidedDecodingParams
from structgen.grammar import check_constraint
from tests.backends.support import BUILT_IN, grammar_of, mask_ids, small_vocabulary
from tests.cursor.support import (
    TEXT,
    closed_outputs,
    const,
    in_tag,
    of_schema,
    tag,
    taken,
    triggered,
    whole,
)

pytestmark = pytest.mark.filterwarnings("ignore::structgen.ConstraintWarning")
on_both = pytest.mark.parametrize("backend", ["guidance", "xgrammar"])

END, CALL, STOP, TOOL = range(4)


@pytest.mark.parametrize("backend", BUILT_IN)
def test_every_backend_serves_every_format(backend):
    root = {"type": "sequence", "elements": [{"type": "regex", "pattern": "a+"}, const("ab"), TEXT]}
    grammar = grammar_of(structural_tag=whole(root), backend=backend)
    assert (grammar.backend, taken(grammar, ["aab", "ab", "aaab?"])) == (backend, ["aab", "aaab?"])
    assert closed_outputs(grammar, 3)


def test_the_old_form_keeps_at_least_one():
    old = {"structures": [{"begin": "<a", "schema": {"const": 1}, "end": ">"}], "triggers": ["<"]}
    texts = ["", "hi", "<a1>", "<a1> hi", "hi <a1>"]
    assert taken(grammar_of(structural_tag=old), texts) == texts
    assert taken(grammar_of(structural_tag=old | {"at_least_one": True}), texts) == texts[2:4]


def test_a_trigger_is_found_after_a_false_start():
    root = triggered(tag("abc", const("1"), ""), tag("b", const("2"), ""), triggers=["abc", "b"])
    texts = ["ab2", "aab2a", "a", "ab", "abc1", "abx"]
    assert taken(grammar_of(structural_tag=whole(root)), texts) == texts[:3]
    root = triggered(tag("aab", const("1"), ""), triggers=["aa"])
    texts = ["aab1", "baab1a", "aaab1", "aa"]
    assert taken(grammar_of(structural_tag=whole(root)), texts) == texts[:2]


def test_a_number_gives_way_to_an_end_that_looks_like_more_of_it():
    grammar = grammar_of(structural_tag=whole(tag("", of_schema({"type": "number"}), ".e")))
    assert taken(grammar, ["1.e", "1.5.e", "1e5.e", "1.5e"]) == ["1.e", "1.5.e", "1e5.e"]


def test_free_text_is_limited_in_characters_or_in_tokens():
    by_chars = grammar_of(structural_tag=whole(tag("<", TEXT | {"max_chars": 2}, ">")))
    assert taken(by_chars, ["", "é🦉", "abc"], "<{}>") == ["", "é🦉"]
    by_tokens = grammar_of(structural_tag=whole(tag("<", TEXT | {"max_tokens": 2}, ">")))
    hello, end = (small_vocabulary().tokens.index(text) for text in (b"hello", b">"))
    matcher = by_tokens.matcher()
    assert matcher.accept_bytes(b"<")
    assert matcher.validate_tokens([hello] * 3) == 2
    assert matcher.validate_tokens([hello, hello, end, END]) == 4


def specials(matcher):
    found = mask_ids(matcher) & set(range(5))
    assert found == {i for i in range(5) if matcher.validate_tokens([i])}
    return found


@on_both
def test_a_special_token_in_a_literal_is_allowed_there_and_not_inside_a_string(backend):
    call = tag("<|call|>f", of_schema({"type": "string"}), "[TOOL]")
    grammar = grammar_of(
        structural_tag=whole(triggered(call, triggers=["<|call|>"])), backend=backend
    )
    assert grammar.special_tokens == {CALL: b"<|call|>", TOOL: b"[TOOL]"}
    assert taken(grammar, ['<|call|>f""[TOOL]', "<|call|>g"]) == ['<|call|>f""[TOOL]']
    matcher = grammar.matcher()
    assert matcher.accept_token(CALL)
    assert specials(matcher) == set()
    assert matcher.accept_bytes(b'f"a')
    assert specials(matcher) == set()
    assert matcher.accept_bytes(b'"')
    assert specials(matcher) == {TOOL}
    assert matcher.forced_tokens(lambda text: [byte + 5 for byte in text.encode()]) == [TOOL]
    assert matcher.accept_token(TOOL)
    assert matcher.is_complete()
    matcher.rollback(4)
    assert {CALL, END} <= specials(matcher)


@on_both
def test_an_end_token_can_close_a_tag(backend):
    matcher = grammar_of(
        structural_tag=whole(tag("", of_schema({"type": "string"}), "<|stop|>")), backend=backend
    ).matcher()
    assert matcher.accept_bytes(b'"a')
    assert specials(matcher) == set()
    assert matcher.accept_bytes(b'"')
    assert matcher.accept_token(STOP)
    assert matcher.is_terminated()


@pytest.mark.parametrize("triggers", [False, True])
def test_token_formats(triggers):
    root = tag({"type": "token", "token": "<|call|>"}, const("a"), {"type": "token", "token": TOOL})
    if triggers:
        root = {"type": "token_triggered_tags", "trigger_tokens": ["<|call|>"], "tags": [root]}
    check_constraint(GuidedDecodingParams(structural_tag=whole(root)).constraint())
    matcher = grammar_of(structural_tag=whole(root)).matcher()
    assert CALL in specials(matcher)
    assert matcher.accept_token(CALL)
    assert matcher.accept_bytes(b"a")
    assert mask_ids(matcher) == {TOOL}


INTEGER, STRING = {"type": "integer"}, {"type": "string"}
PAIR = {"type": "object", "properties": {"a": INTEGER, "b": STRING}}
REWRITTEN = [
    (
        PAIR | {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"a": 1}, {"a": 1, "b": ""}],
        [{}, [1], {"b": 7}],
    ),
    (
        PAIR | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"b": ""}],
        [{"a": 1, "b": ""}],
    ),
    (PAIR | {"dependentRequired": {"b": ["a"]}, "minProperties": 1}, [{"a": 1}], [{"b": ""}, {}]),
    (PAIR | {"additionalProperties": {"type": "null"}}, [{"a": 1, "ab": None}], [{"a": None}]),
    ({"allOf": [{"minimum": 3}, INTEGER, {"maximum": 30, "multipleOf": 7}]}, [7, 28], [0, 8, 35]),
    ({"type": "number", "exclusiveMinimum": -1.5, "maximum": 0.25}, [-1.49, 0.25], [-1.5, 0.3]),
    ({"enum": ["é\x7f", "a\nb", 1, None, [2]], "not": {"const": 1}}, ["é\x7f", "a\nb", [2]], [1]),
    (STRING | {"minLength": 2, "maxLength": 5}, ['a"\n', "🦉" * 5], ["a", "abcdef"]),
    (STRING | {"pattern": "^a.b$"}, ['a"b'], ["ab"]),
    (STRING | {"format": "date"}, ["2024-02-29"], ["2023-02-29"]),
    ({"type": "array", "items": {"$ref": "#"}, "maxItems": 2}, [[[], [[]]]], [[[], [], []], [1]]),
    (
        {"type": "array", "prefixItems": [STRING], "items": INTEGER, "minItems": 3},
        [["", 1, 2], ["", 1, 2, 3]],
        [["", 1], [1, 1, 1]],
    ),
    (
        {"type": "array", "items": {"enum": [1, 2]}, "contains": {"const": 2}, "maxContains": 1},
        [[1, 2, 1]],
        [[1], [2, 2]],
    ),
]


@on_both
@pytest.mark.parametrize(("schema", "good", "bad"), REWRITTEN)
def test_a_schema_gets_the_rewrites(backend, schema, good, bad):
    grammar = in_tag(schema, backend=backend)
    for indent in (None, 2):
        texts = [json.dumps(value, ensure_ascii=False, indent=indent) for value in good + bad]
        assert taken(grammar, texts, "<{}>") == texts[: len(good)]
    for output in closed_outputs(in_tag(schema, backend=backend, close_on_limit=True), 4):
        jsonschema.validate(json.loads(output[1:-1]), schema)


@on_both
@pytest.mark.parametrize(
    ("options", "extra"),
    [
        ({}, ['{"a": 1}', '{ "a" : 1 }']),
        ({"extra_keys": True}, ['{"a": 1}', '{ "a" : 1 }', '{"a":1,"c":2}']),
        ({"key_order": "any"}, ['{"a": 1}', '{ "a" : 1 }', '{"b":"","a":1}']),
        ({"disable_any_whitespace": True}, []),
        ({"whitespace_pattern": "( )?"}, ['{"a": 1}', '{ "a" : 1 }']),
    ],
)
def test_a_schema_gets_the_options(backend, options, extra):
    grammar = in_tag(PAIR | {"required": ["a"]}, backend=backend, **options)
    texts = ['{"a":1,"b":""}', '{"a": 1}', '{ "a" : 1 }', '{"a":1,"c":2}', '{"b":"","a":1}']
    texts += ['{"b":""}', '{"a":1,"a":1}', '{"a":' + " " * 200 + "1}", '{"a":' + "1" * 5000 + "}"]
    assert taken(grammar, texts, "<{}>") == [texts[0], *extra]


def test_many_keys_come_in_any_order():
    schema = {"type": "object", "properties": {f"k{n}": INTEGER for n in range(40)}}
    texts = ['{"k3":1,"k39":1}', '{"k39":1,"k3":1}', '{"k3":1,"k3":1}']
    assert taken(in_tag(schema, key_order="any"), texts, "<{}>") == texts[:2]
    assert (
        taken(grammar_of(structural_tag=whole(of_schema(schema, any_order=True))), texts)
        == texts[:2]
    )


def test_the_guard_and_look_around_hold_in_a_tag():
    tags = {"type": "array", "items": STRING, "uniqueItems": True}
    name = STRING | {"pattern": "^(?!a)[a-c]+$", "maxLength": 2}
    grammar = in_tag({"type": "object", "properties": {"t": tags, "n": name}})
    texts = ['{"t":["a","b"],"n":"ba"}', '{"t":["a","a"]}', '{"n":"ab"}', '{"n":"bab"}']
    assert (taken(grammar, texts, "<{}>"), grammar.warnings) == (texts[:1], ())


ECHO = {"type": "object", "properties": {"a": STRING | {"pattern": r"^(.)\1$"}, "b": INTEGER}}


def test_what_cannot_be_enforced_is_refused_or_named_by_pointer():
    old = {"structures": [{"begin": "<", "schema": ECHO, "end": ">"}], "triggers": ["<"]}
    pointer = "/structures/0/schema/properties/a/pattern"
    with pytest.raises(ConstraintError) as caught:
        grammar_of(structural_tag=old)
    assert caught.value.pointer == pointer
    with pytest.warns(ConstraintWarning, match="not enforced"):
        grammar = grammar_of(structural_tag=old, strict=False)
    assert [warning.partition(":")[0] for warning in grammar.warnings] == [pointer]
    assert check_constraint(grammar.constraint).warnings == grammar.warnings


def tool(schema, strict, **more):
    return grammar_of(
        structural_tag=whole(of_schema(schema, tool={"name": "echo", "strict": strict}, **more))
    )


def test_a_refusal_names_the_tool():
    with pytest.raises(ConstraintError, match="tool 'echo'") as caught:
        tool(ECHO, True)
    assert caught.value.pointer == "/properties/a/pattern"


@pytest.mark.parametrize(
    "bad",
    [
        ECHO["properties"]["a"],
        {"type": "timestamp"},
        {"minLength": -1},
        {"$ref": "#/nowhere"},
        {"$ref": "#/properties/a"},
        {"type": "integer", "minimum": 2, "maximum": 1},
        {"anyOf": [7]},
        7,
    ],
)
def test_a_tool_that_is_not_strict_keeps_all_that_can_be_read(bad):
    schema = {"type": "object", "properties": {"a": bad, "b": INTEGER}, "required": ["a", "b"]}
    grammar = tool(schema, False)
    texts = ['{"a":"x","b":1}', '{"a":"x","b":"1"}', '{"a":"x"}']
    assert taken(grammar, texts) == texts[:1]
    assert grammar.warnings[0].startswith("tool 'echo' /properties/a")


def test_a_tool_with_no_readable_schema_takes_any_object():
    grammar = tool(False, False)
    assert taken(grammar, ['{"a":[1]}', "1"]) == ['{"a":[1]}']
    assert grammar.warnings[0].startswith("tool 'echo': not enforced")


def test_a_json_string_holds_its_tags_end_only_escaped():
    for schema in (STRING, STRING | {"pattern": "^.*$"}, {"enum": ["a", "</call>"]}):
        grammar = grammar_of(structural_tag=whole(tag("<call>", of_schema(schema), "</call>")))
        assert taken(grammar, ['"a"', '"</call>"'], "<call>{}</call>") == ['"a"']
        assert "pattern" in schema or grammar.accepts(rb'<call>"\u003c/call>"</call>')


def test_excludes_hold_for_values_and_keys_as_written():
    schema = {
        "type": "object",
        "additionalProperties": {"anyOf": [STRING | {"maxLength": 4}, {"enum": ["a note"]}]},
    }
    grammar = grammar_of(structural_tag=whole(of_schema(schema, excludes=["note"])))
    texts = [
        '{"not":"not"}',
        '{"a":"note"}',
        '{"note":""}',
        r'{"a":"\note"}',
        '{"a":"a note"}',
        '{"a":"12345"}',
    ]
    assert taken(grammar, texts) == texts[:1]


@pytest.mark.parametrize(
    ("document", "pointer", "message"),
    [
        ({"tags": []}, "", "'format', or with 'structures'"),
        (whole({"type": "tagg"}), "/format/type", "'tagg' is not one of"),
        (whole({"type": "or", "elements": [const(1)]}), "/format/elements/0/value", "cannot be 1"),
        (whole(triggered(tag("x", TEXT, ">"))), "/format/tags/0/begin", "one of the triggers"),
        (whole({"type": "token", "token": "<|x|>"}), "/format/token", "no token"),
        (whole(of_schema({"type": "text"})), "/format/json_schema/type", "text"),
        (whole(of_schema(False)), "/format/json_schema", "no value satisfies"),
        ({"structures": [{"begin": "<"}], "triggers": []}, "/structures/0", "'end' is missing"),
    ],
)
def test_errors_name_the_place(document, pointer, message):
    with pytest.raises(ConstraintError, match=message) as caught:
        grammar_of(structural_tag=document)
    assert caught.value.pointer == pointer
