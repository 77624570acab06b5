"""Structural tags: their formats, the special tokens they name, and the schemas inside them."""

import json
import random

import jsonschema
import pytest

from structgen import ConstraintError, ConstraintWarning, GuidedDecodingParams
from structgen.grammar import check_constraint
from tests.backends.support import grammar_of, mask_ids, random_output, small_vocabulary

pytestmark = pytest.mark.filterwarnings("ignore::structgen.ConstraintWarning")
on_both = pytest.mark.parametrize("backend", ["guidance", "xgrammar"])

END, CALL, STOP, TOOL = range(4)
TEXT = {"type": "any_text"}


def whole(root):
    return {"type": "structural_tag", "format": root}


def const(value):
    return {"type": "const_string", "value": value}


def tag(begin, content, end):
    return {"type": "tag", "begin": begin, "content": content, "end": end}


def of_schema(schema, **more):
    return {"type": "json_schema", "json_schema": schema, **more}


def triggered(*tags, triggers=("<",), **more):
    return {"type": "triggered_tags", "triggers": list(triggers), "tags": list(tags), **more}


def in_tag(schema, **options):
    return grammar_of(structural_tag=whole(tag("<", of_schema(schema), ">")), **options)


def taken(grammar, texts, around="{}"):
    return [text for text in texts if grammar.accepts(around.format(text).encode())]


A, B = tag("<a", const("1"), ">"), tag("<b", TEXT, [">", "1"])


@pytest.mark.parametrize(
    "root",
    [
        triggered(A, B),
        triggered(A, B, at_least_one=True),
        triggered(A, B, stop_after_first=True),
        triggered(A, B, at_least_one=True, stop_after_first=True),
        triggered(A, B, triggers=["<a", "<b"], excludes=["ba"]),
        {"type": "tags_with_separator", "tags": [A, B], "separator": "a"},
        {"type": "tags_with_separator", "tags": [A], "separator": "", "at_least_one": True},
        {"type": "sequence", "elements": [tag("", TEXT, "1>"), const("a"), triggered(A)]},
        {"type": "or", "elements": [const("a"), const("ab"), {"type": "plus", "content": A}]},
        {"type": "repeat", "min": 1, "max": 2, "content": {"type": "optional", "content": B}},
        TEXT | {"excludes": ["ab", "<"]},
    ],
)
def test_guidance_reads_a_format_as_xgrammar_does(root):
    ours, theirs = (
        grammar_of(structural_tag=whole(root), backend=name) for name in ("guidance", "xgrammar")
    )
    rng, pieces = random.Random(0), ["<a1>", "<a1>", "<b", "<", "a", "b", "1", ">", "1>"]
    texts = sorted({"".join(rng.choices(pieces, k=rng.randint(0, 5))) for _ in range(900)})
    assert 0 < len(taken(theirs, texts)) < len(texts)
    assert taken(ours, texts) == taken(theirs, texts)


def test_auto_moves_on_and_a_named_backend_does_not():
    root = {"type": "sequence", "elements": [{"type": "regex", "pattern": "a+"}, const("ab")]}
    params = GuidedDecodingParams(structural_tag=whole(root))
    assert check_constraint(params.constraint()).backend == "xgrammar"
    grammar = grammar_of(structural_tag=whole(root))
    assert (grammar.backend, taken(grammar, ["aab", "ab"])) == ("xgrammar", ["aab"])
    with pytest.raises(ConstraintError, match=r"'regex'.*backend='xgrammar'") as caught:
        grammar_of(structural_tag=whole(root), backend="guidance")
    assert caught.value.pointer == "/format/elements/0"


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
    assert matcher.forced_tokens(lambda text: [byte + 5 for byte in text.encode()]) == []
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
    rng = random.Random(0)
    walks = (random_output(grammar, small_vocabulary(), rng, 60) for _ in range(6))
    for output in filter(None, walks):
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
    texts += ['{"b":""}', '{"a":1,"a":1}', '{"a":' + " " * 200 + "1}", '{"a":' + "1" * 200 + "}"]
    assert taken(grammar, texts, "<{}>") == [texts[0], *extra]


def test_many_keys_keep_one_order_and_say_so():
    schema = {"type": "object", "properties": {f"k{n}": INTEGER for n in range(40)}}
    grammar = in_tag(schema, key_order="any")
    assert taken(grammar, ['{"k3":1,"k39":1}', '{"k3":1,"k3":1}'], "<{}>") == ['{"k3":1,"k39":1}']
    assert "keys keep one" in grammar.warnings[0]


def test_what_stays_unenforced_is_named_by_pointer():
    tags = {"type": "array", "items": STRING, "uniqueItems": True}
    name = STRING | {"pattern": "^(?!a)[a-c]+$"}
    schema = {"type": "object", "properties": {"tags": tags, "name": name, "n": INTEGER}}
    legacy = {"structures": [{"begin": "<", "schema": schema, "end": ">"}], "triggers": ["<"]}
    with pytest.warns(ConstraintWarning, match="not enforced inside a structural tag"):
        grammar = grammar_of(structural_tag=legacy)
    assert [warning.partition(":")[0] for warning in grammar.warnings] == [
        "/structures/0/schema/properties/tags/uniqueItems",
        "/structures/0/schema/properties/name",
    ]
    assert check_constraint(grammar.constraint).warnings == grammar.warnings


def test_a_length_beside_a_pattern_is_enforced_or_warned_of():
    schema = STRING | {"pattern": "^a+b$", "maxLength": 3}
    exact, loose = in_tag(schema, backend="guidance"), in_tag(schema, backend="xgrammar")
    assert (taken(exact, ["aab", "aaab"], '<"{}">'), exact.warnings) == (["aab"], ())
    assert "a length beside a pattern" in loose.warnings[0]


def test_another_style_gets_the_rewritten_schema():
    count = {"allOf": [INTEGER, {"maximum": 5}]}
    rows = {"type": "array", "items": {"$ref": "#/$defs/rows"}, "uniqueItems": True}
    schema = {
        "allOf": [{"type": "object", "properties": {"a": count}}, {"required": ["a"]}],
        "properties": {"a": True, "b": STRING, "c": {"$ref": "#/$defs/rows"}},
        "$defs": {"rows": rows},
    }
    grammar = grammar_of(structural_tag=whole(of_schema(schema, style="qwen_xml")))
    a, b, c = (f"<parameter={key}>{{}}</parameter>".format for key in "abc")
    texts = [a(5), a(5) + b('say "hi"') + c("[[], [[]]]"), a(6), b("x"), a(5) + c("[1]")]
    assert [text for text in texts if grammar.accepts(text.encode())] == texts[:2]
    assert grammar.warnings[0].startswith("/format/json_schema/$defs/rows/uniqueItems: ")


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
