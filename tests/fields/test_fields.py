"""Probabilities from made-up tokens, where the right number can be worked out on paper."""

import json
from typing import Literal

import pytest
from pydantic import BaseModel
from pytest import approx

from structgen import GuidedDecodingParams, Quote
from structgen.fields import FieldInfo, Token, fields_of


def token(step):
    """Text that was forced, or a dict of probabilities whose first entry was written."""
    if isinstance(step, str):
        return Token(step.encode())
    (own, share), *others = step.items()
    others.sort(key=lambda other: -other[1])
    return Token(own.encode(), share, [t.encode() for t, _ in others], [p for _, p in others])


def fields(steps, whole=True, text=None, **kind):
    tokens = list(map(token, steps))
    text = b"".join(each.data for each in tokens).decode() if text is None else text
    return fields_of(GuidedDecodingParams(**kind).constraint(), text, whole, tokens)


def member(schema, *steps):
    return fields(['{"a', *steps], json={"properties": {"a": schema}, "required": ["a"]})["/a"]


@pytest.mark.parametrize(
    ("schema", "steps", "probability", "rivals"),
    [
        (  # Whitespace, quotes, and how the rest of a word is split count for nothing.
            {"enum": ["positive", "negative", "neutral"]},
            [
                {'":': 0.5, '"': 0.5},
                {' "': 0.4, '"': 0.3, " ": 0.3},
                {"pos": 0.5, "positive": 0.1, "neg": 0.2, "neut": 0.1, "ne": 0.1},
                {"itive": 0.3, "it": 0.7},
                {'"}': 0.2, '"': 0.8},
            ],
            0.6,
            {"negative": 0.8 / 3, "neutral": 0.4 / 3},
        ),
        (
            {"enum": ["refund", "refund and replace", "other"]},
            ['": "', {"refund": 0.8, "other": 0.2}, {'"}': 0.5, '"': 0.25, " and": 0.25}],
            0.6,
            {"refund and replace": 0.2, "other": 0.2},
        ),
        (  # The rival is decided by a token that comes before the value's first byte.
            {"type": "boolean"},
            ['":', {" ": 0.1, " true": 0.6, " false": 0.3}, {"true": 0.5, "false": 0.5}, "}"],
            0.65,
            {False: 0.35},
        ),
        (
            {"type": ["string", "null"]},
            [{'":': 0.6, '":"': 0.4}, {"null": 0.5, '"': 0.25, " ": 0.25}, "}"],
            0.4,
            {},
        ),
        (
            {"type": ["string", "null"]},
            [
                '":',
                {' "': 0.75, " null": 0.25},
                {"Ada": 0.5, "Bo": 0.4},
                {'"}': 0.3, '"': 0.5, " L": 0.2},
            ],
            0.3,
            {None: 0.25},
        ),
        (  # That a number ends is part of it. Which mark follows is not.
            {"type": "integer"},
            ['":', " ", {"4": 0.5, "5": 0.5}, {"}": 0.2, "\n": 0.4, "8": 0.4}],
            0.3,
            {},
        ),
        (
            {"enum": [1, 12, 30]},
            ['": ', {"1": 0.8, "3": 0.2}, {"2": 0.75, "}": 0.25}, "}"],
            0.6,
            {1: 0.2, 30: 0.2},
        ),
        (
            {"type": "string", "pattern": "^ORDER-[0-9]$"},
            [
                '": "',
                {"OR": 0.1, "O": 0.2, "ORDER": 0.7},
                {"DER-": 0.5, "D": 0.5},
                {"7": 0.9, "1": 0.1},
                {'"}': 0.1, '"': 0.9},
            ],
            0.9,
            {},
        ),
        (  # A space that stands alone leads to a number.
            {"type": ["integer", "null"]},
            ['":', {" null": 0.3, " ": 0.45, "\n": 0.25}, "}"],
            0.4,
            {},
        ),
        ({"enum": [1, 2, None]}, ['":', {" null": 0.4, " ": 0.6}, "}"], 0.4, {1: 0.3, 2: 0.3}),
        ({"const": "same"}, ['": "', {"sa": 0.1, "s": 0.2}, {'me"}': 0.1}], 1, {}),
        ({"type": "array"}, ['": ', {"[]": 0.5, "[": 0.2, '["': 0.5 * 0.6}, "}"], 0.625, {}),
    ],
)
def test_the_probability_of_a_value(schema, steps, probability, rivals):
    info = member(schema, *steps)
    assert info.probability == approx(probability)
    assert info.rivals == approx(rivals)
    assert list(info.rivals.values()) == sorted(info.rivals.values(), reverse=True)
    assert FieldInfo.from_json(json.loads(json.dumps(info.as_json()))) == info


def test_a_long_string():
    steps = [{"word ": 0.999, '"': 0.001}, "\\", {'"': 0.999, "n": 0.001}] * 200
    info = member({"type": "string"}, '": "', *steps, {'"': 0.5, '"}': 0.25, " ": 0.25}, "}")
    assert info.probability == approx(0.999**400 * 0.75)


def test_rivals_are_those_that_were_legal_there():
    class Cat(BaseModel):
        kind: Literal["cat"]
        sounds: set[Literal["purr", "hiss", "mew"]]

    class Dog(BaseModel):
        kind: Literal["dog"]
        sounds: set[Literal["bark", "growl"]]

    found = fields(['{"kind": "cat", "sounds": ["hiss", "mew"]}'], json=Cat | Dog)
    assert {pointer: set(info.rivals) for pointer, info in found.items()} == {
        "/kind": {"dog"},
        "/sounds/0": {"purr", "mew"},
        "/sounds/1": {"purr"},
    }


def test_text_that_is_no_json_is_one_value():
    steps = [{"Think": 0.1}, "</think>", {"yes": 0.7, "no": 0.3}, {"": 0.5, ", but": 0.5}]
    (info,) = fields(steps, text="yes", choice=["yes", "yes, but", "no"]).values()
    assert (info.probability, info.rivals) == (approx(0.35), approx({"yes, but": 0.35, "no": 0.3}))
    steps = [{"No": 0.2, "N": 0.8}, ". ", {"4": 0.5, "7": 0.5}, {"": 0.8, "2": 0.2}]
    assert fields(steps, regex=r"No\. [0-9]+")[""].probability == approx(0.4)
    steps = [{"(": 0.5}, {")": 0.5, "(": 0.5}, ""]
    assert fields(steps, grammar='root ::= "(" root* ")"')[""].probability == approx(0.5)


def test_the_documents_of_a_tag_are_numbered():
    content = {"type": "json_schema", "json_schema": {"properties": {"on": {"type": "boolean"}}}}
    call = {"type": "tag", "begin": "<a>", "content": content, "end": "</a>"}
    tag = {"format": {"type": "triggered_tags", "triggers": ["<a>"], "tags": [call]}}
    steps = ['Not {"on": 1} but <a>{"on":', {" true": 0.7, " false": 0.3}, "}</a><a>{}</a>"]
    found = fields(steps, structural_tag={"type": "structural_tag", **tag})
    assert list(found) == ["/0/on", "/1"] and found["/0/on"].rivals == approx({False: 0.3})


def test_pointers_and_values_that_are_not_finished():
    text = '{"a/b": [1, {"~": "x\\"]"}, [ ], null], "": {}, "n": 12'
    found = fields([text], whole=False, json_object=True)
    assert list(found) == ["/a~1b/0", "/a~1b/1/~0", "/a~1b/2", "/a~1b/3", "/"]
    assert fields(["1", {"2": 0.5}, {"": 0.5}], json=int)[""].probability == approx(0.25)


def test_a_quote_says_where_it_is():
    class Note(BaseModel):
        who: list[Quote]
        free: str

    source = '😀 Annabel told Anna: "José Núñez"\nleft.'
    quotes = ["Anna", '"José Núñez"\nleft']
    text = json.dumps({"who": quotes, "free": "Anna"}, ensure_ascii=False)
    found = fields_of(GuidedDecodingParams(json=Note, source=source).constraint(), text, True)
    assert found == {
        "/who/0": FieldInfo(span=(15, 19)),
        "/who/1": FieldInfo(span=(21, 38)),
        "/free": FieldInfo(),
    }


def test_rivals_tell_numbers_from_booleans():
    written = {"null": 0.4, "1": 0.3, "true": 0.15, "false": 0.1, "0": 0.05}
    info = member({"enum": [1, True, 0, False, None]}, '": ', written, "}")
    assert list(map(repr, info.rivals)) == ["1", "True", "False", "0"]
    assert (info.rivals[1], info.rivals[True]) == approx((0.3, 0.15))
    assert FieldInfo.from_json(json.loads(json.dumps(info.as_json()))) == info
