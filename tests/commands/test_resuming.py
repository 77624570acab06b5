"""A job resumes from its own results, and from no other's."""

import json
import shutil
from pathlib import Path

import pytest

from tests.commands.test_batch import DIGITS, FILES, numbered, records, write_rows
from tests.engine.models import save_tiny
from tests.engine.support import STORY

FORMAT_1 = ("--input", "prompts.jsonl", "--output", "results.jsonl")


def test_another_job_is_refused_with_what_differs(generate, structgen, tiny_model, tmp_path):
    write_rows(tmp_path, numbered(2))
    assert generate(*DIGITS, *FILES)[0] == 0
    before = (tmp_path / "out.jsonl").read_bytes()
    retrained = save_tiny(tmp_path / "new" / Path(tiny_model).name, initializer_range=0.2)
    for flags, cause in (
        (("--regex", "[0-9]+"), 'regex was "[0-9]{3}" and is now "[0-9]+"'),
        (("--schema", json.dumps(STORY)), "schema was not set"),
        ((*DIGITS, "--model", "no/such-model"), 'is now "no/such-model"'),
        ((*DIGITS, "--model", retrained), "model was"),
        ((*DIGITS, "--system", "Be brief."), "system was"),
        ((*DIGITS, "--template", "Say {prompt}"), "template was"),
        ((*DIGITS, "--temperature", 1, "--retry-failed"), "temperature was"),
        ((*DIGITS, "--describe"), "describe was"),
        ((*DIGITS, "--raw"), "raw was"),
    ):
        status, _, err = generate(*flags, *FILES)
        assert status == 2 and cause in err
    assert structgen("classify", "--model", tiny_model, "--label=a", "--label=b", *FILES)[0] == 2

    moved = shutil.copytree(tiny_model, tmp_path / Path(tiny_model).name)
    same = ("--model", moved, "--max-num-seqs", 3, "--top-p", 1, "--max-tokens", 50)
    assert "2 done in an earlier run" in generate(*DIGITS, *FILES, *same)[2]
    assert (tmp_path / "out.jsonl").read_bytes() == before


def test_a_new_limit_matters_to_the_rows_that_reached_the_old(generate, tmp_path):
    write_rows(tmp_path, [{"prompt": "Ada", "regex": "a"}, {"prompt": "Ada", "ignore_eos": True}])
    assert generate(*FILES, "--max-tokens", 3)[0] == 0
    status, _, err = generate(*FILES, "--max-tokens", 9)
    assert status == 2 and "max_tokens was 3" in err and "--retry-failed" in err
    assert "1 done in an earlier run" in generate(*FILES, "--max-tokens", 9, "--retry-failed")[2]
    assert [record["job"]["max_tokens"] for record in records(tmp_path)] == [3, 9]


def test_a_row_whose_picture_was_replaced_runs_again(generate, tmp_path):
    part = {"type": "image_url", "image_url": {"url": "b.png"}}
    rows = [
        {"prompt": "Ada", "image": "a.png"},
        {"messages": [{"role": "user", "content": [part]}]},
    ]
    write_rows(tmp_path, rows)
    for first, second, num_records in (("a", "b", 2), ("a", "b", 2), ("A", "b", 3), ("A", "B", 4)):
        (tmp_path / "a.png").write_text(first)
        (tmp_path / "b.png").write_text(second)
        generate(*DIGITS, *FILES)
        assert len(records(tmp_path)) == num_records


@pytest.fixture
def format_1(tmp_path):
    """Release 0.1.0 wrote the results, from the input without its last row."""
    shutil.copytree(Path(__file__).parent / "format_1", tmp_path, dirs_exist_ok=True)
    return (tmp_path / "results.jsonl").read_bytes()


def test_results_of_format_1_still_resume(generate, tmp_path, format_1):
    status, _, err = generate(*DIGITS, *FORMAT_1)
    assert status == 1 and "9 rows, 2 failed, 8 done in an earlier run" in err
    added = (tmp_path / "results.jsonl").read_bytes().removeprefix(format_1)
    assert json.loads(added)["id"] == "new"


def test_format_1_is_checked_as_far_as_it_can_be(generate, structgen, tmp_path, format_1):
    for flags, cause in (
        (("--regex", "[a-z]+"), "does not satisfy"),
        (("--schema", json.dumps(STORY)), "does not satisfy"),
        ((), "had a constraint"),
        ((*DIGITS, "--model", tmp_path), "cannot load"),
    ):
        status, _, err = generate(*flags, *FORMAT_1, "--retry-failed")
        assert status == 2 and cause in err
        assert (tmp_path / "results.jsonl").read_bytes() == format_1


def test_a_table_that_format_1_classified(structgen, tiny_model, format_1):
    def classify(template, *labels):
        files = ("--input", "reviews.csv", "--output", "labels.jsonl", "--template", template)
        flags = [f"--label={label}" for label in labels]
        return structgen("classify", "--model", tiny_model, "--in-process", *files, *flags)[2]

    assert "2 done in an earlier run" in classify("Is {review} good?", "no", "yes")
    assert "has the labels ['no', 'yes']" in classify("Is {review} good?", "no", "maybe")
    assert "no row has the prompt" in classify("Is {review} bad?", "no", "yes")
