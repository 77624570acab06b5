import subprocess
import sys

import pytest

from structgen.backend import registry
from structgen.errors import ConstraintError
from tests.backends.support import BUILT_IN


def test_the_built_in_backends_come_first(outside_backends):
    assert registry.names()[:4] == BUILT_IN
    assert "fifth" in registry.names()


@pytest.mark.parametrize(
    ("kind", "best"),
    [
        ("regex", "guidance"),
        ("gbnf", "xgrammar"),
        ("lark", "guidance"),
        ("structural_tag", "xgrammar"),
    ],
)
def test_a_named_backend_is_kept_or_refused_with_one_that_would_do(kind, best):
    for name in BUILT_IN:
        if kind in registry.load(name).kinds:
            assert registry.route(kind, name) == name
        else:
            with pytest.raises(ConstraintError, match=f"'{name}' does not take .*'{best}'"):
                registry.route(kind, name)


def test_an_unknown_name_lists_the_known():
    with pytest.raises(ConstraintError, match=r"no backend named 'xgramar'.*guidance, xgrammar"):
        registry.route("regex", "xgramar")


@pytest.mark.parametrize(
    ("target", "message"),
    [("no_such_module:Backend", "cannot be imported"), ("json:JSONDecoder", "not a subclass")],
)
def test_a_broken_backend_is_refused_by_name_and_passed_over_by_auto(
    tmp_path, monkeypatch, outside_backends, target, message
):
    info = tmp_path / "broken-0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: broken\nVersion: 0\n")
    (info / "entry_points.txt").write_text(f"[structgen.backends]\nbroken = {target}\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ConstraintError, match=message):
        registry.load("broken")
    assert "broken" not in registry.candidates("regex")


def test_a_backend_is_imported_when_first_chosen():
    code = (
        "import sys; from structgen.backend import registry\n"
        "heavy = {'llguidance', 'xgrammar', 'outlines_core', 'lmformatenforcer', 'torch'}\n"
        "registry.names(); print(heavy & sys.modules.keys())\n"
        "registry.route('regex'); print(heavy & sys.modules.keys())"
    )
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert output.splitlines() == ["set()", "{'llguidance'}"]
