"""What a backend from outside can rely on."""

import ast
import re
from pathlib import Path

import pytest

import structgen.backend
from tests.backends.support import accepted, grammar_of, on_cursor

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


def test_a_backend_that_takes_only_tags_is_given_them(outside_backends):
    content = {"type": "regex", "pattern": "a+"}
    tag = {"format": {"type": "tag", "begin": "<", "content": content, "end": ">"}}
    grammar = grammar_of(structural_tag=tag, backend="tags-only")
    assert (grammar.backend, on_cursor(grammar)) == ("tags-only", False)
    assert accepted(grammar, ["<aa>", "<>"]) == ["<aa>"]
