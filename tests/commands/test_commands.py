import json
import re
import subprocess
import sys

import jsonschema
import pytest

from tests.engine.support import STORY, TAGS, Person

MODELS = """
from __future__ import annotations
from pydantic import BaseModel

class Door(BaseModel):
    open: bool

class House(BaseModel):
    door: Door
"""


def test_a_schema_file(generate, tmp_path):
    (tmp_path / "tags.json").write_text(json.dumps(TAGS), encoding="utf-16")
    status, out, _ = generate("--schema", "tags.json", "Ada")
    assert status == 0
    jsonschema.validate(json.loads(out), TAGS)


@pytest.mark.parametrize("source", ["house_models:House", "house_models.py:House"])
def test_a_class(generate, tmp_path, source):
    (tmp_path / "house_models.py").write_text(MODELS)
    status, out, _ = generate("--schema", source, "--system", "Be brief.", "Ada")
    assert status == 0 and isinstance(json.loads(out)["door"]["open"], bool)


def test_the_other_kinds(generate, tmp_path):
    (tmp_path / "g.gbnf").write_bytes(b'\xef\xbb\xbfroot ::= "<" digit ">"\r\ndigit ::= [0-9]\r\n')
    (tmp_path / "tag.yaml").write_text(
        "type: structural_tag\nformat: {type: tag, begin: <a>, end: </a>,"
        " content: {type: json_schema, json_schema: {type: boolean}}}"
    )
    (tmp_path / "prompt.txt").write_text("Ada\r\n", encoding="utf-16")
    for flags, pattern in (
        (["--regex", "[0-9]{3}é"], "[0-9]{3}é"),
        (["--choice", "a, b", "--choice", "c.*", "--backend", "xgrammar"], r"a, b|c\.\*"),
        (["--grammar", "g.gbnf"], "<[0-9]>"),
        (["--structural-tag", "tag.yaml"], r"<a>\s*(true|false)\s*</a>"),
        (["--json-object", "--close-on-limit", "--max-tokens", 20], r"(?s)\s*\{.*\}\s*"),
    ):
        status, out, _ = generate(*flags, "--raw", "--prompt-file", "prompt.txt")
        assert status == 0 and re.fullmatch(pattern, out.removesuffix("\n"))


def test_flags_that_steer_the_answer(generate):
    choices = ("--choice", "maple", "--choice", "birch", "Ada")
    first = generate(*choices)[1].strip()
    assert {first, generate("--bad-words", first, *choices)[1].strip()} == {"maple", "birch"}
    letters = ("--regex", "[a-z]{20}", "Ada")
    flags = [(), ("--describe",), ("--repetition-penalty", 9), ("--logit-bias", '{"70": 100}')]
    assert len({generate(*each, *letters)[1] for each in flags}) == 4


def test_confidence_and_retries(generate, tmp_path):
    status, out, _ = generate("--choice=red", "--choice=green", "--confidence", "Ada")
    record = json.loads(out)
    info = record["fields"][""]
    assert status == 0 and {record["text"], info["rivals"][0]["value"]} == {"red", "green"}
    assert info["probability"] + info["rivals"][0]["probability"] == pytest.approx(1)

    (tmp_path / "picky.py").write_text(
        "import itertools, typing, pydantic\n"
        "tries = itertools.count(1)\n"
        "def third(value):\n    assert next(tries) >= 3, 'not yet'\n"
        "Picky = typing.Annotated[bool, pydantic.AfterValidator(third)]"
    )
    (tmp_path / "in.jsonl").write_text('{"prompt": "Ada", "confidence": 0.9, "retries": "many"}')
    status, out, _ = generate("--schema=picky.py:Picky", "--retries=5", "--input=in.jsonl")
    assert status == 0 and json.loads(out)["tries"] == 3 and "fields" not in json.loads(out)


def test_a_cut_off_document_fails(generate):
    status, out, err = generate("--schema", json.dumps(STORY), "--max-tokens", 4, "Ada")
    assert status == 1 and out.strip() and "cut off" in err


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--schema", "missing.json", "Hi"], 2, "cannot read missing.json"),
        (["--schema", "json:Nothing", "Hi"], 2, "json has no Nothing"),
        (["--schema", "no_such_module:A", "Hi"], 2, "cannot import no_such_module"),
        (["--schema", '{"$ref": "other.json"}', "Hi"], 1, "refused: at /$ref"),
        (["--top-p", "3", "Hi"], 2, "top_p"),
        (["--close-on-limit", "Hi"], 2, "needs a constraint"),
        (["--image", "missing.png", "Hi"], 2, "missing.png"),
        (["--audio", "missing.wav", "Hi"], 2, "missing.wav"),
        (["--video", __file__, "Hi"], 2, "cannot decode"),
        (["--template", "{text}", "Hi"], 2, "go with --input"),
        (["--input", "missing.jsonl"], 2, "cannot read missing.jsonl"),
        ([], 2, "exactly one of"),
        (["Hi"], 2, "cannot load"),
    ],
)
def test_bad_input_is_named_before_the_model_is(structgen, tmp_path, arguments, status, message):
    result = structgen("generate", "--model", tmp_path, "--in-process", *arguments)
    assert result[0] == status and message in result[2]


def test_check(structgen, tmp_path):
    (tmp_path / "tags.json").write_text(json.dumps(TAGS))
    status, out, _ = structgen("check", "tags.json", "--backend", "xgrammar")
    assert status == 0 and out.startswith("backend: xgrammar\n")
    assert "/properties/tags/uniqueItems" in out
    assert structgen("check", "--regex", "a+")[0] == 0
    assert structgen("check", f"{Person.__module__}:Person")[0] == 0
    assert structgen("check")[0] == structgen("check", "tags.json", "--regex", "a")[0] == 2

    remote = '{"properties": {"a": {"$ref": "other.json"}}}'
    status, out, _ = structgen("check", remote)
    assert status == 1 and out.startswith("refused: at /properties/a/$ref")
    status, out, _ = structgen("check", remote, "--no-strict")
    assert status == 0 and "/properties/a/$ref" in out.partition("not enforced:")[2]


def test_the_command_starts_without_torch():
    code = "import sys, structgen.cli; print({'torch', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
