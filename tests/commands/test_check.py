"""`structgen check` over many files and lists of tools, as a project's CI would run it."""

import json

import pytest

SOUND = {"type": "object", "properties": {"a": {"type": "integer"}}}
OUTSIDE = {"type": "object", "properties": {"a": {"$ref": "other.json"}}}
TOOLS = [
    {"type": "function", "function": {"name": "sound", "parameters": SOUND}},
    {"name": "outside", "input_schema": OUTSIDE},
    {"type": "function", "name": "bare"},
]


@pytest.fixture(autouse=True)
def files(tmp_path):
    answer = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SOUND}}
    documents = {"sound": SOUND, "outside": OUTSIDE, "tools": TOOLS, "numbers": [1, 2]}
    documents["request"] = {"messages": [], "tools": TOOLS[:1], "response_format": answer}
    for name, document in documents.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(document))


def test_every_file_and_every_tool_is_reported(structgen):
    names = ["tools.json", "missing.json", "numbers.json", "request.json", "sound.json"]
    status, out, _ = structgen("check", "--json", *names)
    findings = json.loads(out)
    assert [(each["source"], each["tool"], each["status"]) for each in findings] == [
        ("tools.json", "sound", "ok"),
        ("tools.json", "outside", "refused"),
        ("tools.json", "bare", "ok"),
        ("missing.json", None, "unreadable"),
        ("numbers.json", None, "unreadable"),
        ("request.json", None, "ok"),
        ("request.json", "sound", "ok"),
        ("sound.json", None, "ok"),
    ]
    assert findings[1]["pointer"] == "/properties/a/$ref" and status == 2


def test_the_text_names_the_file_and_the_tool(structgen):
    status, out, _ = structgen("check", "sound.json", "tools.json")
    assert status == 1 and "tools.json, tool outside\n  refused: at /properties/a/$ref" in out


def test_warnings_fail_only_on_request(structgen):
    lenient = ("check", "sound.json", "outside.json", "--no-strict")
    assert structgen(*lenient)[0] == 0
    status, out, _ = structgen(*lenient, "--fail-on-warnings", "--json")
    assert status == 1 and [each["status"] for each in json.loads(out)] == ["ok", "warned"]
    assert structgen("check", "sound.json", "--fail-on-warnings")[0] == 0


def test_a_quote_is_checked_with_its_source(structgen, tmp_path):
    (tmp_path / "source.txt").write_text("The ferry left.")
    check = ("check", '{"type": "string", "x-quote": true}', "--fail-on-warnings")
    assert structgen(*check)[0] == 1
    assert structgen(*check, "--source-file", str(tmp_path / "source.txt"))[0] == 0


@pytest.mark.parametrize("text", ['<expr> ::= "a"', '// one letter\nroot ::= "a"'])
def test_a_grammar_that_is_nearly_gbnf_is_told_how_to_be(structgen, text):
    status, out, _ = structgen("check", "--grammar", text)
    assert status == 1 and "has no <> around names, and comments with #" in out


def test_a_lenient_reading_is_not_listed_as_unenforced(structgen):
    out = structgen("check", '{"type": "str"}')[1]
    assert 'read leniently:\n  /type: read as "string"\nnot enforced: nothing' in out


def test_closing_that_finds_no_way_is_refused_here_too(structgen):
    schema = {"prefixItems": [{"enum": [1, 2]}, {"const": 1}], "minItems": 2, "uniqueItems": True}
    assert structgen("check", json.dumps(schema))[0] == 0
    status, out, _ = structgen("check", json.dumps(schema), "--close-on-limit")
    assert status == 1 and "dead end" in out


PERSON = {
    "properties": {
        "name": {"type": "string", "maxLength": 5},
        "age": {"type": "integer", "maximum": 120},
        "team": {"enum": ["red", "green", "grün"]},
    },
    "required": ["name", "age"],
}


@pytest.mark.parametrize(
    ("flags", "text", "expected"),
    [
        ([], '{"name": "Zoë", "age": 3}\r\n', None),
        ([], '{"name": "Zoë",\n "age": 130}', (2, 11, ["','", "'}'", "whitespace"], None)),
        ([], '{"name":"","age":1,"team":"x"}', (1, 28, ["'green\"'", "'grün\"'", "'red\"'"], None)),
        ([], '{"age": 3, "name": ""}', (1, 3, ["'name\"'"], "it can be with --key-order any")),
        ([], '{"name": ""', (1, 12, ["','", "whitespace"], None)),
        (["--regex", "[0-9]{2,3}"], "12a", (1, 3, ["one of [0-9]", "the end"], None)),
        (["--regex", "a\n"], "a\n", None),
        (["--regex", "a*"], "", None),
        (["--choice=yes", "--choice=no"], "maybe", (1, 1, ["'no'", "'yes'"], None)),
        (["--grammar", 'root ::= "(" root* ")"'], "(()", (1, 4, ["'('", "')'"], None)),
        (["--grammar", 'start: "a" <|x|> "b"'], "a<|x|>b", None),
    ],
)
def test_whether_a_text_can_be_generated(structgen, tmp_path, flags, text, expected):
    (tmp_path / "text.txt").write_bytes(text.encode())
    command = ("check", *(flags or [json.dumps(PERSON)]), "--text", "text.txt")
    status, out, _ = structgen(*command, "--json")
    ((obstacle, generable),) = ((each["obstacle"], each["generable"]) for each in json.loads(out))
    assert generable == (expected is None) == (status == 0)
    if expected:
        assert tuple(obstacle[key] for key in ("line", "column", "allowed", "hint")) == expected
        _, shown, mark, *_ = structgen(*command)[1].splitlines()
        assert shown[mark.index("^") :] == obstacle["found"]


@pytest.mark.parametrize(
    ("regex", "data", "says"),
    [
        (r"ab\r\n", b"ab\r\n", None),
        ("ab", b"ab\r\n", None),
        (r"ab\r\ncd", b"ab\ncd", "line 1, column 3"),
        (r"([a-z]+\n)+", b"ab\r\ncd\r\n", "LF line endings, it can be generated"),
        (r"([a-z]+\n)+", b"ab\r\n", "LF line endings, it can be generated"),
        (r"([a-z]+\n)+", b"ab\r\n12\r\n", "carriage return"),
    ],
)
def test_line_endings_are_judged_as_saved(structgen, tmp_path, regex, data, says):
    (tmp_path / "text.txt").write_bytes(data)
    status, out, _ = structgen("check", "--regex", regex, "--text", "text.txt")
    assert status == bool(says) and (says or "can be generated") in out and "\r" not in out


def test_a_text_that_a_validator_refuses(structgen, tmp_path):
    (tmp_path / "lucky.py").write_text(
        "import pydantic\n"
        "class Lucky(pydantic.BaseModel):\n"
        "    n: int\n"
        "    @pydantic.field_validator('n')\n"
        "    def check(cls, n):\n"
        "        assert n != 13, 'unlucky'\n"
        "        return n\n"
    )
    command = ("check", "lucky.py:Lucky", "--text", "text.txt")
    (tmp_path / "text.txt").write_text('{"n": 12}')
    assert structgen(*command)[:2] == (0, "the text can be generated\n")
    (tmp_path / "text.txt").write_text('{"n": 13}')
    assert "refuses it: n: unlucky" in structgen(*command)[1]
    status, out, _ = structgen(*command, "--json", "--fail-on-warnings")
    assert status == 1 and json.loads(out)[0]["objection"] == "n: unlucky"
