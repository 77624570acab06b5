import copy
import json
from enum import Enum
from typing import Literal

import pytest
from pydantic import BaseModel, Field

from structgen import ConstraintError, GuidedDecodingParams
from structgen.describe import description_of, with_description

CHOICE = GuidedDecodingParams(choice=["yes", "né"]).constraint()
SAID = description_of(CHOICE)


def described(**constraint):
    """Without the opening line."""
    return description_of(GuidedDecodingParams(**constraint).constraint()).partition("\n")[2]


class Deck(Enum):
    UPPER = "upper"
    LOWER = "lower"


class Port(BaseModel):
    name: str


class Crossing(BaseModel):
    """One trip
    of a ferry."""

    ship: str = Field(description="Its name", max_length=20)
    email: str | None
    deck: Deck
    start: Port
    stops: list[Port]
    kind: Literal["día"] = "día"


def test_names_meanings_choices_and_limits_are_shown():
    assert described(json=Crossing).splitlines() == [
        "{ (One trip of a ferry)",
        '  "ship": string (Its name; at most 20 characters),',
        '  "email": string or null,',
        '  "deck": "upper" or "lower",',
        '  "start": Port,',
        '  "stops": [Port, ...],',
        '  "kind": "día" (optional)',
        "}",
        'where Port is {"name": string}',
    ]


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ({"type": "object"}, "object"),
        (True, "any value"),
        ({"type": "STRING", "nullable": True}, "string or null"),
        ({"type": "array", "enum": ["a", "b"]}, '["a" or "b", ...]'),
        ({"type": "array", "prefixItems": [{"type": "integer"}], "items": False}, "[integer]"),
        ({"oneOf": [{"const": 1, "description": "low"}, {"const": 2}]}, "1 (low) or 2"),
        ({"type": "object", "additionalProperties": {"type": "number"}}, "{any key: number}"),
        ({"properties": {"a": False, "b": {"required": True}}}, '{"b": any value}'),
        ({"type": "string", "x-quote": True}, "string (an exact quote from the text)"),
        ({"items": {"$ref": "#"}}, "Answer\nwhere Answer is [Answer, ...]"),
    ],
    ids=str,
)
def test_schemas(schema, expected):
    assert described(json=schema) == expected


def test_the_other_kinds():
    assert described(choice=["yes", "né"]) == "yes\nné"
    assert described(regex=r"\d+") == r"\d+"
    assert described(grammar='root ::= "a"\n') == 'root ::= "a"'
    schema = {"properties": {"n": {"type": "integer"}}, "required": ["n"]}
    tag = {"begin": "<f>", "end": "</f>"}
    content = {"type": "json_schema", "json_schema": schema}
    new = {"type": "triggered_tags", "triggers": ["<f"], "tags": [tag | {"content": content}]}
    for form in ({"format": new}, {"structures": [tag | {"schema": schema}], "triggers": ["<f"]}):
        text = described(structural_tag={"type": "structural_tag", **form})
        assert text == '<f>{"n": integer}</f>'


def test_shared_definitions_do_not_multiply():
    definitions = {
        f"d{n}": {"properties": {key: {"$ref": f"#/$defs/d{n + 1}"} for key in "ab"}}
        for n in range(60)
    }
    schema = {"$ref": "#/$defs/d0", "$defs": definitions | {"d60": {"type": "null"}}}
    assert len(described(json=schema)) < len(json.dumps(schema))


@pytest.mark.parametrize("value", [None, 3, "#/no", [], [[1]], {"a": 1}, True], ids=str)
def test_what_is_malformed_is_left_to_the_compiler(value):
    for keyword in ("properties", "required", "items", "anyOf", "$ref", "description", "minimum"):
        assert described(json={"type": ["object", "array", "null"], keyword: value})
    assert described(structural_tag={"format": {"begin": value, "end": value, "content": value}})


def test_what_cannot_be_read_is_refused():
    with pytest.raises(ConstraintError, match="not valid JSON"):
        described(json='{"type": ')
    with pytest.raises(ConstraintError, match="too deeply"):
        described(json='{"items":' * 900 + "{}" + "}" * 900)


def test_it_follows_the_system_prompt_and_changes_nothing_given():
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    before = copy.deepcopy(messages)
    system, user = with_description(messages, CHOICE)
    assert system == {"role": "system", "content": f"Be brief.\n\n{SAID}"}
    assert user == before[1] and messages == before


def test_a_later_turn_keeps_the_prefix():
    turns = [{"role": role, "content": "Hi"} for role in ("user", "assistant", "user")]
    first = with_description(turns[:1], CHOICE)
    assert first == [{"role": "user", "content": f"{SAID}\n\nHi"}]
    assert with_description(turns, CHOICE) == first + turns[1:]


def test_content_in_parts_stays_in_parts():
    image = {"type": "image_url", "image_url": {"url": "a.png"}}
    (message,) = with_description([{"role": "user", "content": [image]}], CHOICE)
    assert message["content"] == [{"type": "text", "text": SAID}, image]
