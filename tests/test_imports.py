"""The order of the packages, as docs/architecture.md gives it. Every import counts."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import structgen

ROOT = Path(structgen.__file__).parent
LAYERS = [
    {"errors", "lazy", "untracked", "constraint", "limits", "memo", "seams", "subprocesses"},
    {"vocabulary"},
    {"regex"},
    {"cfg"},
    {"schema"},
    {"params", "sampling_params", "tools", "describe"},
    {"tool_formats"},
    {"cursor"},
    {"runtime.workers"},
    {"backend"},
    {"grammar"},
    {"runtime"},
    {"masks", "fields"},
    {"engine", "processor"},
    {"vllm", "sglang"},
    {"commands", "cli", "__main__"},
]
PATHS = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.rglob("*.py")
    if path != ROOT / "__init__.py"
}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"a relative import in {path}"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in PATHS else node.module for name in names)


IMPORTS = {module: set(imports_of(path)) for module, path in PATHS.items()}


def layer(module):
    prefixes = {".".join(module.split(".")[1:end]) for end in (2, 3)}
    return min(index for index, names in enumerate(LAYERS) if prefixes & names)


def test_imports_point_down_the_layers():
    pairs = [(module, other) for module in IMPORTS for other in IMPORTS[module] & PATHS.keys()]
    assert pairs
    assert [(module, other) for module, other in pairs if layer(other) > layer(module)] == []


def test_no_modules_import_each_other():
    graph = {module: others & PATHS.keys() for module, others in IMPORTS.items()}
    assert set(TopologicalSorter(graph).static_order()) == PATHS.keys()


@pytest.mark.parametrize("server", ["vllm", "sglang"])
def test_only_its_plugin_imports_a_server(server):
    users = {m for m, others in IMPORTS.items() if any(o.split(".")[0] == server for o in others)}
    assert {module.split(".")[1] for module in users} == {server}
