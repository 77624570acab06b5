"""Quotes, judged by Python's `in` and `re` and by jsonschema."""

import json
import random
import re
from typing import Annotated

import jsonschema
import pytest
from pydantic import BaseModel, Field

from structgen import ConstraintError, ConstraintWarning, GuidedDecodingParams, Quote
from structgen.regex.quotes import Source, _sorted_suffixes
from tests.backends.support import grammar_of
from tests.cursor.support import closed_outputs, of_schema, tag, whole

SOURCE = 'She said "ab\\ba",\r\n\tthen é, 日本 and 😀.\x01 </b> ab 1141 ab'
QUOTE = {"type": "string", "x-quote": True}
LIMITS = [
    {},
    {"minLength": 3, "maxLength": 5},
    {"minLength": len(SOURCE) - 2},
    {"pattern": "^[0-9]+$"},
    {"pattern": "本", "minLength": 6, "maxLength": 9},
    {"not": {"enum": ["", "ab"]}},
    {"enum": ["ab", "abc"]},
]


def spelled(value):
    return json.dumps(value, ensure_ascii=False).encode()


def test_suffixes_are_sorted():
    rng = random.Random(0)
    for size in (0, 1, 2, 7, 300):
        for alphabet in (b"a", b"ab", bytes(range(250))):
            data = bytes(rng.choices(alphabet, k=size)) + b"\xff"
            expected = sorted(range(len(data)), key=lambda i, data=data: data[i:])
            assert _sorted_suffixes(data).tolist() == expected


def is_quote(text, where):
    if where == "anywhere":
        return text in SOURCE
    between_words = "(?:(?<![a-zA-Zé0-9])|(?![a-zA-Zé0-9]))"
    return bool(re.search(between_words + re.escape(text) + between_words, SOURCE))


@pytest.mark.parametrize("where", [True, "anywhere"])
@pytest.mark.parametrize("more", LIMITS, ids=json.dumps)
def test_just_the_stretches_that_fit_are_taken(more, where):
    schema = QUOTE | more | {"x-quote": where}
    grammar = grammar_of(json=schema, source=SOURCE, close_on_limit=True)
    judge = jsonschema.Draft202012Validator(schema)
    stretches = {SOURCE[i:j] for j in range(len(SOURCE) + 1) for i in range(j + 1)}
    for text in stretches | {text + "b" for text in stretches} | {"n", "u0001", "abc", "r\n"}:
        expected = is_quote(text, where) and judge.is_valid(text)
        assert grammar.accepts(spelled(text)) == expected, text
        assert text.isascii() or grammar.accepts(json.dumps(text).encode()) == expected, text
    for value in map(json.loads, closed_outputs(grammar, 6, spare=4)):
        assert is_quote(value, where) and judge.is_valid(value)


@pytest.mark.parametrize(
    ("source", "good", "bad"),
    [
        ("José Núñez's 12.5 kg", ["José Núñez", "Núñez", "12.5"], ["José Nú", "osé", "2.5"]),
        ("Vie\u0323\u0302t Nam", ["Vie\u0323\u0302t"], ["Vie", "Vie\u0323", "t Nam"]),
        ("नमस्ते दुनिया", ["नमस्ते"], ["नमस", "नमस्"]),
        ("他在Oban港工作。コーヒー", ["Oban", "港", "他在", "コー"], ["他在Ob"]),
        ("ไปที่ตลาด", ["ตลาด", "ที่"], ["ไปท"]),
    ],
)
def test_a_quote_begins_and_ends_between_words(source, good, bad):
    grammar = grammar_of(json=QUOTE, source=source)
    assert [text for text in good + bad if grammar.accepts(spelled(text))] == good


def test_a_length_limit_leaves_room_for_a_whole_word():
    source = "thereabouts " * 40 + "then " + "thenceforth " * 40
    grammar = grammar_of(json=QUOTE | {"minLength": 2, "maxLength": 4}, source=source)
    assert grammar.accepts(b'"then"')
    assert not grammar.matcher().accept_bytes(b'"ther')


def test_a_span_is_where_the_words_stand_whole():
    source = Source("Obanside, é Oban")
    assert (source.span("Oban"), source.anywhere.span("Oban")) == ((12, 16), (0, 4))
    assert source.span("Oba") is None


def test_unique_quotes_and_quoted_keys():
    letters = QUOTE | {"minLength": 1, "x-quote": "anywhere"}
    items = {"type": "array", "items": letters, "uniqueItems": True, "minItems": 3}
    for output in closed_outputs(grammar_of(json=items, source="ab", close_on_limit=True), 5):
        assert sorted(json.loads(output)) == ["a", "ab", "b"]
    keys = {"propertyNames": QUOTE, "additionalProperties": {"const": 1}, "minProperties": 2}
    grammar = grammar_of(json=keys | {"type": "object"}, source=SOURCE, close_on_limit=True)
    for value in map(json.loads, closed_outputs(grammar, 5)):
        assert len(value) >= 2 and all(key in SOURCE for key in value)


@pytest.mark.parametrize("style", ["json", "qwen_xml", "minimax_xml"])
def test_in_a_tag(style):
    schema = {"type": "object", "properties": {"q": QUOTE | {"minLength": 2}}, "required": ["q"]}
    root = whole(tag("<b>\n", of_schema(schema, style=style), "</b>"))
    for output in closed_outputs(
        grammar_of(structural_tag=root, source=SOURCE, close_on_limit=True), 8
    ):
        if style == "json":
            value = json.loads(output.removeprefix("<b>").removesuffix("</b>"))["q"]
        else:
            value = re.search(r"<parameter[^>]*>(.*)</parameter>", output, re.DOTALL)[1]
            value = value.removeprefix("\n").removesuffix("\n") if style == "qwen_xml" else value
        assert len(value) >= 2 and value in SOURCE and "</b>" not in value


class Evidence(BaseModel):
    claim: str
    short: Annotated[Quote, Field(max_length=4)]
    maybe: Quote | None
    several: list[Quote]


def test_the_pydantic_type():
    params = GuidedDecodingParams(json=Evidence, source=SOURCE)
    grammar = grammar_of(json=Evidence, source=SOURCE)
    good = {"claim": "new", "short": "said", "maybe": None, "several": ["日本", '"ab']}
    assert grammar.accepts(spelled(good))
    assert params.parse(json.dumps(good)).model_dump() == good
    for change in ({"short": "then "}, {"short": "new"}, {"maybe": "new"}, {"several": ["new"]}):
        assert not grammar.accepts(spelled(good | change))


def test_each_source_has_its_own_quotes():
    for source, other in (("one", "two"), ("two", "one"), ("", "one")):
        grammar = grammar_of(json=QUOTE, source=source)
        assert grammar.accepts(spelled(source)) and not grammar.accepts(spelled(other))
    assert grammar_of(json={"type": "string"}, source="a") is grammar_of(json={"type": "string"})


def test_without_a_source_it_is_refused_unless_strictness_is_off():
    schema = {"type": "array", "items": QUOTE}
    with pytest.raises(ConstraintError, match="no source") as refusal:
        grammar_of(json=schema)
    assert refusal.value.pointer == "/items/x-quote"
    with pytest.warns(ConstraintWarning, match="/items/x-quote: not enforced: no source"):
        assert grammar_of(json=schema, strict=False).accepts(b'["new"]')
    with pytest.warns(ConstraintWarning, match="only a string"):
        grammar_of(json={"type": "array", "x-quote": True}, source="a")


@pytest.mark.parametrize(
    ("schema", "source", "message"),
    [
        (QUOTE | {"minLength": 4}, "abc", "no stretch of the source"),
        (QUOTE | {"pattern": "z"}, "abc", "no stretch of the source"),
        (QUOTE | {"x-quote": "yes"}, "abc", "x-quote must be true or false"),
        (QUOTE, "a\ud800", "character 1 of the source"),
        (QUOTE, b"abc", "source must be a string"),
    ],
)
def test_refusals(schema, source, message):
    with pytest.raises(ConstraintError, match=message):
        grammar_of(json=schema, source=source)
