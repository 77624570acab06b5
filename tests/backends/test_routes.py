"""Where a grammar runs, alone and inside a tag."""

import json
import random

import pytest

from structgen import ConstraintError
from tests.backends.support import accepted, grammar_of, on_cursor
from tests.cursor.support import checked_walk, of_schema, whole

NESTED = 'root ::= "(" root* ")" | [a-z]+'
UNIQUE = {"type": "array", "items": {"enum": [1, 2]}, "uniqueItems": True}


@pytest.mark.parametrize(
    ("text", "backend", "expected"),
    [
        ('root ::= [a-z] root | "."', "auto", "cursor"),
        ('start: <|call|> %json {"type": "null"}', "auto", "cursor"),
        (NESTED, "auto", "cursor"),
        (NESTED, "guidance", "cursor"),
        ('start: "(" start? ")"', "xgrammar", "xgrammar"),
        ('start: "(" start? ")"\n%ignore " "', "xgrammar", "cursor"),
        ("root[max_tokens=2] ::= [a-z]*", "auto", "xgrammar"),
        ('start: "(" start ")" | %json {}', "auto", "cursor"),
        ('root ::= "a"', "xgrammar", "xgrammar"),
        ("start: %json {}", "guidance", "cursor"),
        (NESTED, "outlines", "cursor"),
    ],
)
def test_route(text, backend, expected):
    grammar = grammar_of(grammar=text, backend=backend)
    assert ("cursor" if on_cursor(grammar) else grammar.backend) == expected


@pytest.mark.parametrize("text", ['root ::= [a-z]+ ("," [a-z]+){3} "."', NESTED])
def test_a_grammar_closes_within_its_budget(text):
    grammar, rng = grammar_of(grammar=text, close_on_limit=True), random.Random(0)
    budget = grammar.min_tokens() + 6
    for _ in range(5):
        output = checked_walk(grammar, grammar.matcher(budget), rng, budget)
        assert accepted(grammar_of(grammar=text, backend="xgrammar"), [output]) == [output]


def beside_a_schema(text):
    elements = [{"type": "grammar", "grammar": text}, of_schema(UNIQUE)]
    return grammar_of(structural_tag=whole({"type": "sequence", "elements": elements}))


def test_a_schema_beside_a_recursive_grammar_is_exact():
    good, bad = ["(a(b))[1,2]"], ["(a(b))[1,1]", "(a[1]"]
    assert accepted(beside_a_schema(NESTED), good + bad) == good


def test_a_schema_beside_a_grammar_that_only_a_backend_reads_is_refused():
    with pytest.raises(ConstraintError, match="/format/elements/1/json_schema"):
        beside_a_schema("root[max_tokens=3] ::= [a-z]+")


def test_gbnf_as_xgrammar_prints_it_runs_on_the_cursor():
    """That is how vLLM states Cohere's tool calls."""
    import xgrammar

    properties = {"id": {"type": "string", "pattern": "^[0-9]+$"}, "more": {"type": "object"}}
    schema = {"type": "object", "properties": properties, "required": ["id"]}
    text = str(xgrammar.Grammar.from_json_schema(json.dumps(schema), strict_mode=False))
    grammar = grammar_of(structural_tag=whole({"type": "grammar", "grammar": text}))
    good, bad = ['{"id": "12", "more": {"a": [1, "\\n", {}]}}'], ['{"id": "x"}', "{}"]
    assert on_cursor(grammar)
    assert accepted(grammar, good + bad) == good
