"""Arguments in markup, written here as each model's template writes them."""

import json

import pytest
from jsonschema import Draft202012Validator

from structgen import ConstraintError
from tests.backends.support import grammar_of
from tests.cursor.support import closed_outputs, of_schema, tag, taken, whole

KINDS = {str: "string", int: "number", bool: "boolean", list: "array", dict: "object"}
M3 = "]<]minimax[>["


def raw(value):
    return value if isinstance(value, str) else json.dumps(value)


def dsml(gap):
    def member(key, value):
        flag, name = json.dumps(isinstance(value, str)), f"｜DSML｜{gap}parameter"
        return f'<{name} name="{key}" string="{flag}">{raw(value)}</{name}>'

    return member


def nested(member, value):
    if isinstance(value, dict):
        return "".join(member(*item) for item in value.items())
    return "".join(member(None, item) for item in value) if isinstance(value, list) else raw(value)


def cohere(key, value):
    kind = {str: "raw", list: "list", dict: "dict"}.get(type(value), "json")
    name = f' name="{key}"' if key else ""
    return f'<cofl:value{name} type="{kind}">{nested(cohere, value)}</cofl:value>'


def minimax_m3(key, value):
    return f"{M3}<{key or 'item'}>{nested(minimax_m3, value)}{M3}</{key or 'item'}>"


def gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{gemma(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(gemma, value))}]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else raw(value)


MEMBERS = {
    "qwen_xml": lambda key, value: f"<parameter={key}>\n{raw(value)}\n</parameter>\n",
    "minimax_xml": lambda key, value: f'<parameter name="{key}">{raw(value)}</parameter>',
    "glm_xml": lambda key, value: f"<arg_key>{key}</arg_key><arg_value>{raw(value)}</arg_value>",
    "deepseek_xml": dsml(""),
    "deepseek_v4_1_xml": dsml(" "),
    "kimi_k3_xml": lambda key, value: (
        f'<|open|>argument key="{key}" type="{KINDS[type(value)]}"<|sep|>{raw(value)}'
        "<|close|>argument<|sep|>"
    ),
    "cohere_xml": cohere,
    "minimax_m3_xml": minimax_m3,
}
STYLES = [*MEMBERS, "gemma", "python"]
SCHEMA = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "pattern": "^a+$", "maxLength": 3},
        "size": {"enum": ["s", "x l"]},
        "count": {"type": "integer", "multipleOf": 4},
        "list": {"type": "array", "items": {"type": "boolean"}, "maxItems": 1},
        "spot": {"type": "object", "properties": {"x": {"const": 1}}, "required": ["x"]},
    },
    "required": ["code"],
    "additionalProperties": False,
}
CHANGES = {
    "code": ["aaa", "aaaa", "", " a", "a\n", "b"],
    "size": ["s", "x l", "s ", "m"],
    "count": [-8, 6],
    "list": [[], [True], [True, False], [3]],
    "spot": [{"x": 1}, {"x": 2}, {}],
    "other": ["a"],
}


def write(style, value):
    if style == "gemma":
        return gemma(value)
    if style == "python":
        return ", ".join(f"{key}={each!r}" for key, each in value.items())
    return "".join(MEMBERS[style](*item) for item in value.items())


def in_markup(style, schema=SCHEMA, begin="(\n", any_order=False, **options):
    content = of_schema(schema, style=style, any_order=any_order)
    return grammar_of(structural_tag=whole(tag(begin, content, ")")), **options)


@pytest.mark.parametrize("style", STYLES)
def test_a_style_takes_just_the_valid_arguments(style):
    grammar, judge = in_markup(style), Draft202012Validator(SCHEMA)
    values = [{"code": "a", key: each} for key, options in CHANGES.items() for each in options]
    for value in ({}, {"size": "s"}, *values):
        # Python's `$` also matches before a last newline, and JSON Schema's does not.
        valid = judge.is_valid(value) and "\n" not in value["code"]
        assert grammar.accepts(f"(\n{write(style, value)})".encode()) == valid, value


@pytest.mark.parametrize("style", STYLES)
def test_masks_are_exact_and_budgets_are_kept(style):
    grammar = in_markup(style, any_order=True, close_on_limit=True)
    for output in closed_outputs(grammar, 2):
        assert grammar.accepts(output.encode())
        assert "code" in output


@pytest.mark.parametrize("style", ["qwen_xml", "glm_xml"])
def test_order_and_repeats(style):
    code, size = write(style, {"code": "a"}), write(style, {"size": "s"})
    texts = [code + size, size + code, code + code, code + size + size]
    assert taken(in_markup(style), texts, "(\n{})") == texts[:1]
    assert taken(in_markup(style, any_order=True), texts, "(\n{})") == texts[:2]


def test_only_a_parser_that_trims_gets_padding():
    texts, around = ["a", "\na\n", "\n\na", " a"], "<parameter=code>{}</parameter>)"
    assert taken(in_markup("qwen_xml"), texts, "(\n" + around) == texts[:2]
    assert taken(in_markup("qwen_xml", begin="("), texts, "(" + around) == texts[:1]


def test_a_string_holds_all_but_its_closer():
    schema = {"properties": {"v": {"type": ["string", "integer", "null"], "maxLength": 30}}}
    texts = ["x", "7", "null", "a</b>", "007", "NULL", "</ parameter >", "</parameter>"]
    around = '(\n<parameter name="v">{}</parameter>)'
    assert taken(in_markup("minimax_xml", schema), texts, around) == texts[:-1]


def test_free_keys_come_once():
    grammar = in_markup("glm_xml", {"type": "object", "additionalProperties": {"type": "integer"}})
    one, two = write("glm_xml", {"a": 1}), write("glm_xml", {"b": 2})
    texts = ["", one + two, one + one, write("glm_xml", {"a": "x"})]
    assert taken(grammar, texts, "(\n{})") == texts[:2]


def in_array(style, items, **more):
    schema = {"properties": {"v": {"type": "array", "items": items, **more}}, "required": ["v"]}
    return schema, lambda values: f"(\n{write(style, {'v': values})})".encode()


@pytest.mark.parametrize("style", ["cohere_xml", "minimax_m3_xml", "gemma", "python"])
@pytest.mark.parametrize(
    ("items", "a", "b"),
    [
        ({"enum": ["a", "ab"]}, "a", "ab"),
        ({"type": "string", "maxLength": 1}, "a", "b"),
        ({"type": "string"}, "a b", "ab"),
        ({"type": "boolean"}, True, False),
        ({"type": "integer", "minimum": 1, "maximum": 11}, 1, 11),
        ({"properties": {"a": {"enum": [1, 2]}}, "required": ["a"]}, {"a": 1}, {"a": 2}),
    ],
)
def test_unique_items_in_markup(style, items, a, b):
    schema, text = in_array(style, items, uniqueItems=True, minItems=2, maxItems=3)
    grammar = in_markup(style, schema, close_on_limit=True)
    arrays = [[a, b], [b, a], [a, a], [a, b, a], [a, b, b]]
    assert [each for each in arrays if grammar.accepts(text(each))] == arrays[:2]
    if items != {"type": "string"} and (style in ("gemma", "python") or a == 1):
        assert all(grammar.accepts(output.encode()) for output in closed_outputs(grammar, 1))


NESTING = ["cohere_xml", "minimax_m3_xml", "gemma", "python"]


@pytest.mark.parametrize("style", NESTING)
@pytest.mark.parametrize(("a", "b"), [(1, 2), ("1", "1.0")])
def test_a_value_is_judged_when_it_closes(style, a, b):
    schema, text = in_array(style, {"enum": [a, b]}, maxItems=3, **{"not": {"uniqueItems": True}})
    grammar = in_markup(style, schema, close_on_limit=True)
    assert grammar.accepts(text([a, b, a])) and not grammar.accepts(text([a, b]))


@pytest.mark.parametrize("style", NESTING)
def test_no_mask_leads_into_an_item_with_its_keys_in_another_order(style):
    members = {"a": {"enum": ["x", "y"]}, "b": {"const": [True]}}
    schema, text = in_array(
        style, {"properties": members, "required": [*members]}, uniqueItems=True
    )
    grammar = in_markup(style, schema, key_order="any")
    first = {"a": "x", "b": [True]}
    good, bad = (text([first, {"b": [True], "a": value}]) for value in "yx")
    assert grammar.accepts(good)
    place = next(n for n in range(len(bad)) if bad[n] != good[n])
    assert not grammar.matcher().accept_bytes(bad[: place + 1])


def test_pythons_keys_come_once_with_or_without_a_space():
    schema = {"properties": {"a": {"const": 1}}, "additionalProperties": {"type": "integer"}}
    texts = ["a=1, b=2,c=3", "\n  b=2,\n  a=1\n", "b=2, b=2", " b=2,b=2", "b=2, a=2", "a=1, a=1"]
    assert taken(in_markup("python", schema, begin="("), texts, "({})") == texts[:2]
    grammar = in_markup("python", schema, begin="(", disable_any_whitespace=True)
    assert grammar.accepts(b"(a=1, b=2)")


def test_what_markup_cannot_enforce_is_refused():
    with pytest.raises(ConstraintError, match="no closer of its own"):
        in_markup("cohere_xml", {"type": "array", "not": {"uniqueItems": True}})
    with pytest.raises(ConstraintError, match="no way to write the key 'a>b'"):
        in_markup("qwen_xml", {"properties": {"a>b": {}}})
