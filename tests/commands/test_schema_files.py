import gzip
import json

import pytest

from structgen.commands.files import InputError
from structgen.commands.schemas import load_schema

SCHEMA = {
    "type": "object",
    "properties": {"städte": {"enum": ["Köln", "no"]}, "schema": {"type": "integer"}},
}
TEXT = json.dumps(SCHEMA, indent=2, ensure_ascii=False)
FUNCTION = {"name": "f", "description": "d", "parameters": SCHEMA}
FORMAT = {"type": "json_schema", "json_schema": {"name": "n", "strict": True, "schema": SCHEMA}}


@pytest.fixture
def load(tmp_path):
    def run(content, name="schema.json"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return load_schema(str(tmp_path / name))

    return run


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"]
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(load, encoding, newline):
    assert load(f"\n{TEXT}\n\n".replace("\n", newline).encode(encoding)) == SCHEMA


@pytest.mark.parametrize(
    "wrapper",
    [
        FORMAT,
        FORMAT["json_schema"],
        {"model": "m", "messages": [], "response_format": FORMAT},
        {"text": {"format": {"type": "json_schema", "name": "n", "schema": SCHEMA}}},
        FUNCTION,
        {"type": "function", "function": FUNCTION},
        {"type": "function", **FUNCTION},
        [{"type": "function", "function": FUNCTION}],
        {"tools": [{"name": "f", "input_schema": SCHEMA}]},
        {"guided_json": TEXT},
        TEXT,
    ],
)
def test_wrappers(load, wrapper):
    assert load(json.dumps(wrapper)) == SCHEMA


def test_a_schema_is_not_taken_for_a_wrapper(load):
    for schema in (
        {"type": "string", "format": "date"},
        {"format": "date"},
        {**SCHEMA, "schema": {}},
    ):
        assert load(json.dumps(schema)) == schema


def test_a_markdown_fence(load):
    assert load(f"```json\n{TEXT}\n```\n") == SCHEMA


@pytest.mark.parametrize("name", ["schema.yaml", "schema"])
def test_yaml_keeps_words_dates_and_codes_as_text(load, name):
    text = """
    # A comment.
    ---
    properties:
      on: &base {enum: [yes, no, NO, 2024-01-01, 12:30, 007, 1e3, 1.5, -2, true, null, é]}
      200: {<<: *base, enum: [1]}
    """.replace("\n    ", "\n")
    values = ["yes", "no", "NO", "2024-01-01", "12:30", "007", 1000.0, 1.5, -2, True, None, "é"]
    assert load(text, name) == {"properties": {"on": {"enum": values}, "200": {"enum": [1]}}}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{\n"type": "object",\n}', "line [23].*comma"),
        ('{\n// why\n"type": "object"}', "line 2.*no comments"),
        ("{\n\n'type': 'object'}", "line 3.*double quotes"),
        ('{"type": "object",\n"type": "string"}', "line 2.*'type' appears twice"),
        ('{\n"maximum": NaN}', "line 2.*NaN"),
        ('{"type":\n', "line 2.*ends too early"),
        ("[" * 100_000, "nested too deeply"),
        (TEXT.encode("cp1252"), "line 4.*UTF-8"),
        (gzip.compress(TEXT.encode(), mtime=0), "gzip"),
        (" \n", "is empty"),
        ("type: object\n\tproperties: {}", "line 2.*YAML"),
        ("type: object\ntype: string", "line 2.*appears twice"),
        ("a: 1\n---\nb: 2", "2 YAML documents"),
        ("just some words", "a schema is an object"),
        (json.dumps([FUNCTION, FUNCTION]), "list of 2"),
        ('{"type": "json_schema", "json_schema": {"name": "n"}}', 'no "schema"'),
        ('{"type": "function", "function": {"name": "n"}}', 'no "schema" or "parameters"'),
    ],
    ids=lambda value: str(value)[:24],
)
def test_the_message_names_the_cause_and_the_line(load, content, message):
    with pytest.raises(InputError, match=f"schema.json.*{message}"):
        load(content)
