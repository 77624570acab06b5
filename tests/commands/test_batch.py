import json
import os
import re
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from tests.engine.support import STORY, TAGS, wait_until

FILES = ("--input", "in.jsonl", "--output", "out.jsonl")
DIGITS = ("--regex", "[0-9]{3}")


def write_rows(folder, rows, encoding="utf-8", newline="\n"):
    lines = [row if isinstance(row, str) else json.dumps(row, ensure_ascii=False) for row in rows]
    (folder / "in.jsonl").write_bytes((newline.join(lines) + newline).encode(encoding))


def records(folder):
    return [json.loads(line) for line in (folder / "out.jsonl").read_text().splitlines()]


def numbered(count):
    return [{"id": f"row-{index}", "prompt": f"Request {index}"} for index in range(count)]


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-16-be", "\r")]
)
def test_rows_as_people_save_them(generate, tmp_path, encoding, newline):
    rows = [
        {"id": "é", "prompt": "Ada\u2028is", "notes": "the user's own"},
        "",
        {"id": 7, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": None},
        '"Only a prompt"',
        {"id": 7, "prompt": "Bob", "schema": TAGS},
        "  ",
        "# a comment",
    ]
    write_rows(tmp_path, rows, encoding, newline)
    status, _, err = generate(*DIGITS, *FILES)
    assert status == 0 and "4/4" in err
    by_line = {record["line"]: record for record in records(tmp_path)}
    assert {line: record["id"] for line, record in by_line.items()} == {1: "é", 3: 7, 4: 4, 5: 7}
    assert all(by_line[line]["text"].isdigit() for line in (1, 3, 4))
    jsonschema.validate(by_line[5]["parsed"], TAGS)


def test_a_bad_row_gets_an_error_record_and_the_rest_go_on(generate, tmp_path):
    causes = {
        '{"id": 1, "prompt": "Ada"': "not valid JSON",
        '{"id": 2, "promt": "Ada"}': "this has 'id', 'promt'",
        '{"id": 3, "prompt": 5}': '"prompt" must be text',
        '{"id": 4, "prompt": "Ada", "regex": "("}': "",
        '{"id": 5, "prompt": "Ada", "temperature": "hot"}': "temperature",
        json.dumps({"id": 6, "prompt": "x y " * 600}): "max_model_len",
        json.dumps({"id": 7, "prompt": "Ada", "schema": STORY, "max_tokens": 3}): "cut off",
        '{"id": 8, "prompt": "Zürich"}': "UTF-8",
        "42": "must be an object",
        '{"id": 10, "prompt": "\\ud800"}': "Unicode",
        '{"id": 11, "messages": [{"role": "user"}]}': "content",
    }
    write_rows(tmp_path, [*causes, {"id": 12, "prompt": "Ada"}], "cp1252")
    status, _, err = generate(*DIGITS, *FILES)
    assert status == 1 and "12 rows, 11 failed" in err and "was 'prompt' meant?" in err
    *bad, good = sorted(records(tmp_path), key=lambda record: record["id"])
    assert good["text"].isdigit() and "error" not in good
    for line, (record, cause) in enumerate(zip(bad, causes.values(), strict=True), 1):
        assert record["error"].startswith(f"line {line}: ") and cause in record["error"]

    before = (tmp_path / "out.jsonl").read_bytes()
    assert generate(*DIGITS, *FILES)[0] == 1
    assert (tmp_path / "out.jsonl").read_bytes() == before

    write_rows(tmp_path, [{"id": index, "prompt": "Ada"} for index in range(1, 13)])
    assert generate(*DIGITS, *FILES, "--retry-failed")[0] == 0
    assert sorted(record["id"] for record in records(tmp_path)) == list(range(1, 13))
    assert records(tmp_path)[0] == good


@pytest.mark.parametrize("kept", [0, 3, 20, -1])
def test_a_torn_last_record_is_written_again(generate, tmp_path, kept):
    write_rows(tmp_path, [*numbered(3), *numbered(2)])
    generate(*DIGITS, *FILES)
    whole = records(tmp_path)
    lines = (tmp_path / "out.jsonl").read_bytes().splitlines(keepends=True)
    (tmp_path / "out.jsonl").write_bytes(b"".join(lines[:2]) + lines[2][:kept])
    assert generate(*DIGITS, *FILES)[0] == 0
    summary = [
        Counter((each["id"], each["text"]) for each in run) for run in (whole, records(tmp_path))
    ]
    assert summary[0] == summary[1]


def test_after_a_kill_nothing_is_lost_or_doubled(generate, tiny_model, tmp_path):
    write_rows(tmp_path, numbered(600))
    output = tmp_path / "out.jsonl"
    command = [sys.executable, "-m", "structgen.cli", "generate", "--model", tiny_model]
    with subprocess.Popen([*command, *DIGITS, *FILES, "--max-num-seqs", "1"]) as first:
        try:
            wait_until(lambda: output.exists() and output.stat().st_size > 500, seconds=120)
            status, _, err = generate(*DIGITS, *FILES)
        finally:
            first.kill()
    assert status == 2 and "another run is writing" in err
    earlier = output.read_bytes().rpartition(b"\n")[0]
    assert earlier.count(b"\n") < 599

    assert generate(*DIGITS, *FILES)[0] == 0
    assert output.read_bytes().startswith(earlier)
    assert Counter(each["id"] for each in records(tmp_path)) == Counter(
        each["id"] for each in numbered(600)
    )


@pytest.mark.parametrize("content", ["my notes", "my notes\n", '{"id": 1, "prompt": "Ada"}'])
def test_a_file_that_is_not_ours_is_left_alone(generate, tmp_path, content):
    write_rows(tmp_path, numbered(1))
    (tmp_path / "out.jsonl").write_text(content)
    status, _, err = generate(*FILES)
    assert status == 2 and "out.jsonl, line 1: not a result" in err
    assert (tmp_path / "out.jsonl").read_text() == content


def test_files_that_cannot_be_used(generate, tmp_path):
    for text, message in (
        (json.dumps(numbered(2), indent=1), "line 1.*JSON Lines"),
        ("", "no rows"),
    ):
        write_rows(tmp_path, [text])
        status, _, err = generate(*FILES)
        assert status == 2 and re.search(message, err)
    assert "same file" in generate("--input", "in.jsonl", "--output", "./in.jsonl")[2]
    assert not (tmp_path / "out.jsonl").exists()


def test_results_go_to_standard_output_by_default(generate, tmp_path):
    write_rows(tmp_path, numbered(2))
    status, out, _ = generate(*DIGITS, "--input", "in.jsonl")
    assert status == 0
    assert {json.loads(line)["id"] for line in out.splitlines()} == {"row-0", "row-1"}


def test_a_result_is_written_while_the_input_is_still_open(generate, tmp_path):
    os.mkfifo(tmp_path / "in.jsonl")
    output = tmp_path / "out.jsonl"

    def feed():
        with (tmp_path / "in.jsonl").open("w") as pipe:
            for count, row in enumerate(numbered(3), 1):
                print(json.dumps(row), file=pipe, flush=True)
                wait_until(lambda n=count: output.exists() and output.read_text().count("\n") == n)

    with ThreadPoolExecutor() as pool:
        feeding = pool.submit(feed)
        assert generate(*DIGITS, *FILES)[0] == 0
    feeding.result()


def test_rows_that_were_steered_say_where_and_are_counted(generate, tmp_path):
    write_rows(tmp_path, [{"prompt": "Ada", "schema": STORY}, {"prompt": "Ada", "regex": "a"}])
    flags = (*FILES, "--close-on-limit", "--max-tokens", 30, "--disable-any-whitespace")
    for _ in ("run", "resumed"):
        status, _, err = generate(*flags)
        assert status == 0 and "0 failed, 1 with values that may be cut" in err
    steered = {record["line"]: record.get("steered") for record in records(tmp_path)}
    assert "/story" in steered[1] and steered[2] is None


def test_a_temperature_that_was_measured_is_no_setting(generate, tmp_path):
    letters = ("--regex", "[a-z]{20}")
    greedy = generate(*letters, "Ada")[1].strip()
    write_rows(tmp_path, [{"prompt": "Ada", "temperature": each} for each in (1.9, 38.5, -4)])
    status, _, err = generate(*letters, *FILES)
    assert status == 0 and "'temperature' is taken for data" in err
    assert [record["text"] for record in records(tmp_path)] == [greedy] * 3

    hot = {"prompt": "Ada", "temperature": 2, "seed": 1}
    write_rows(tmp_path, [hot | {"city": "Oslo"}, {"body": hot | {"temperature": 30}}])
    _, out, err = generate(*letters, "--input", "in.jsonl")
    assert "line 1: 'temperature' is taken as a setting" in err and "line 2" not in err
    assert greedy not in [json.loads(line)["text"] for line in out.splitlines()]


def test_a_row_of_openais_batch_api(generate, tmp_path):
    body = {
        "model": "another",
        "messages": [{"role": "user", "content": "Hi"}],
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": TAGS}},
    }
    request = {"method": "POST", "url": "/v1/chat/completions"}
    rows = [
        {"custom_id": "whole", **request, "body": body},
        {"custom_id": "short", **request, "body": body | {"max_completion_tokens": 1}},
    ]
    write_rows(tmp_path, rows)
    generate(*FILES)
    by_id = {record["id"]: record for record in records(tmp_path)}
    jsonschema.validate(by_id["whole"]["parsed"], TAGS)
    assert "limit of 1 tokens" in by_id["short"]["error"]
