"""What a backend from outside can rely on."""

import ast
import re
from pathlib import Path

import pytest

import structgen.backend
from structgen import ConstraintError
from structgen.backend import registry
from tests.backends.support import accepted, grammar_of, mask_ids, on_cursor

ROOT = Path(__file__).parents[2]
SOURCES = [*ROOT.glob("backends/*/*.py"), ROOT / "tests/fault_backends/fifth_backend.py"]


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: path.name)
def test_a_backend_imports_only_the_public_names(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            assert not [alias for alias in node.names if alias.name.startswith("structgen")]
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("structgen"):
            assert node.module == "structgen.backend"
            assert {alias.name for alias in node.names} <= set(structgen.backend.__all__)


def test_each_public_name_is_documented():
    documented = re.findall(r"`(\w+)", (ROOT / "docs/backends.md").read_text(encoding="utf-8"))
    assert set(structgen.backend.__all__) <= set(documented)


def test_the_example_of_the_first_release_works_unchanged(outside_backends):
    for params in ({"regex": "é[ab]+"}, {"grammar": 'root ::= "é" x+\nx ::= [ab]'}):
        grammar = grammar_of(**params, backend="released")
        assert on_cursor(grammar) == ("regex" in params)
        assert accepted(grammar, ["éab", "é"]) == ["éab"]
        assert mask_ids(grammar.matcher()) == mask_ids(grammar_of(**params).matcher())
    with pytest.raises(ConstraintError, match="takes no recursion"):
        grammar_of(grammar='root ::= "(" root? ")"', backend="released")


def test_a_backend_that_takes_only_tags_is_given_them(outside_backends):
    assert registry.load("tags-only").lark_intersections
    content = {"type": "regex", "pattern": "a+"}
    tag = {"format": {"type": "tag", "begin": "<", "content": content, "end": ">"}}
    grammar = grammar_of(structural_tag=tag, backend="tags-only")
    assert (grammar.backend, on_cursor(grammar)) == ("tags-only", False)
    assert accepted(grammar, ["<aa>", "<>"]) == ["<aa>"]
