"""Loading, drift, the doctor, and which of SGLang's tool parsers have a row."""

import json
import subprocess
import sys

import pytest

from tests.sglang.servers import environment


@pytest.fixture(scope="module")
def found():
    command = [sys.executable, "-m", "tests.sglang.probes"]
    run = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout.splitlines()[-1])


def test_without_the_flag_only_the_flag_is_watched_for(found):
    assert found["starts"] == [None] * 3
    assert found["patched"] == ["runtime_context:_configure_context"]


def test_the_doctor_finds_every_seam(found):
    fits, report = found["doctor"]
    assert fits and "DRIFT" not in report and "on, with --grammar-backend" in report, report


def test_a_seam_that_differs_stops_the_start_and_patches_nothing(found):
    assert "OpenAIServingBase.handle_request takes (self request" in found["drift"]
    assert found["patched after drift"] == found["patched"]
    fits, report = found["drifted doctor"]
    assert not fits and "DRIFT entrypoints" in report


def test_a_mode_that_is_not_served_stops_the_start(found):
    assert "does not work with --pp-size" in found["pipeline"]


@pytest.mark.parametrize("reader", ["stock reads", "we read"])
def test_each_row_is_the_format_of_the_parser_that_it_replaces(found, reader):
    assert found[reader] and [name for name, same in found[reader].items() if not same] == []


def test_a_parser_without_a_row_has_its_calls_checked_and_leaves_a_document_alone(found):
    (calls, warning), (beside_a_schema, reason) = found["without a row"]
    assert calls == 1 and "do not satisfy its parameters" in warning
    assert beside_a_schema == 0 and "no tool can be called" in reason


def test_a_thought_that_the_prompt_opened_may_end_before_a_forced_call(found):
    assert found["thinks first"]
