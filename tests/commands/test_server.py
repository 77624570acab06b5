"""`--base-url` against a scripted server on the loopback, which enforces nothing."""

import json
import math
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.commands.test_batch import FILES, numbered, records, write_rows
from tests.engine.support import TAGS

pytest.importorskip("openai")

MODELS = """
from pydantic import BaseModel, field_validator
from structgen import Quote

class Order(BaseModel):
    who: Quote
    count: int

    @field_validator("count")
    def even(cls, count):
        assert count % 2 == 0, "the count must be even"
        return count
"""


def reply(text, **choice):
    return {"choices": [{"message": {"content": text}, "finish_reason": "stop", **choice}]}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append({**body, "key": self.headers["Authorization"], "path": self.path})
        answer = self.server.script(body)
        if answer is None:
            return
        status, answer = (
            (answer, {"error": {"message": "no"}}) if isinstance(answer, int) else (200, answer)
        )
        answer = reply(answer) if isinstance(answer, str) else answer
        data = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(structgen, monkeypatch):
    """`script` gives a text, a reply, a status or None for each body. `seen` has the bodies."""
    monkeypatch.setenv("OPENAI_API_KEY", "made-up")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}/v1"
        server.seen = []
        server.generate = lambda *flags: structgen(
            "generate", "--model=m", "--base-url", url, *flags
        )
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def prompt_in(body):
    return body["messages"][0]["content"]


def test_each_reply_is_validated(server, tmp_path):
    answers = {
        '\n{"open":  true,\n\n\n "tags": ["\\u0061"], "more": 1}\n': None,
        '{"tags": ["a", "a"], "open": true}': "column 17",
        '{"tags": []}': "does not satisfy",
        "Sure! Here it is.": "not valid JSON",
    }
    rows = [{"id": text, "prompt": text} for text in answers]
    rows += [{"id": text, "prompt": text, "choice": ["yes", "no"]} for text in ("yes", "Yes.")]
    rows += [{"id": "cut", "prompt": "cut", "regex": "[a-z]+"}]
    answers |= {"yes": None, "Yes.": "expected 'no', 'yes'", "cut": "cut off"}
    write_rows(tmp_path, rows)
    server.script = lambda body: reply(
        prompt_in(body), finish_reason="length" if prompt_in(body) == "cut" else "stop"
    )
    assert server.generate("--schema", json.dumps(TAGS), *FILES)[0] == 1
    for record in records(tmp_path):
        cause = answers.pop(record["id"])
        assert cause in record["error"] if cause else "parsed" in record
    assert not answers
    body = next(each for each in server.seen if "response_format" in each)
    assert body["response_format"]["json_schema"]["schema"] == TAGS
    assert body["key"] == "Bearer made-up" and not body.keys() & {"vllm_xargs", "top_k"}


def test_a_table_with_retries_quotes_and_confidence(server, tmp_path):
    def script(body):
        count = "4" if "must be even" in body["messages"][-1]["content"] else "3"
        who = "Ada" if len(body["messages"]) > 1 else "Eve"
        pieces = [(f'{{"who": "{who}", "count": ', 0.0), (count, math.log(0.25)), ("}", 0.0)]
        content = [{"token": token, "logprob": each, "top_logprobs": []} for token, each in pieces]
        return reply("".join(token for token, _ in pieces), logprobs={"content": content})

    server.script = script
    (tmp_path / "orders.py").write_text(MODELS)
    (tmp_path / "in.csv").write_text("id,text\nfirst,For Ada: 4\n")
    job = ("--input", "in.csv", "--template", "Read: {text}", "--source-column", "text")
    status, out, _ = server.generate(
        "--schema=orders.py:Order", *job, "--retries=4", "--confidence"
    )
    record = json.loads(out)
    assert status == 0 and (record["parsed"], record["tries"]) == ({"who": "Ada", "count": 4}, 3)
    assert record["fields"]["/who"]["span"] == [4, 7]
    assert record["fields"]["/count"]["probability"] == pytest.approx(0.25)
    assert server.seen[0]["vllm_xargs"] == {"structgen_source": "For Ada: 4"}

    server.script = lambda body: "yes"
    assert server.generate("--choice=yes", "Hi")[:2] == (0, "yes\n")
    assert "no logprobs" in server.generate("--choice=yes", "--confidence", "Hi")[2]


def test_requests_in_flight_are_bounded(server, tmp_path):
    together, running, counts = threading.Barrier(3, timeout=60), set(), []

    def script(body):
        running.add(prompt_in(body))
        counts.append(len(running))
        together.wait()
        running.remove(prompt_in(body))
        return "a"

    server.script = script
    write_rows(tmp_path, numbered(12))
    assert server.generate(*FILES, "--max-num-seqs=3")[0] == 0 and max(counts) == 3


def test_a_busy_or_faulty_server_loses_no_row(server, tmp_path):
    statuses = {"Request 0": [429, 503], "Request 1": [500] * 6, "Request 2": [400]}
    server.script = lambda body: (statuses.get(prompt_in(body)) or ["a"]).pop()
    write_rows(tmp_path, numbered(4))
    assert "4 rows, 2 failed" in server.generate(*FILES)[2]
    assert "4 rows, 1 failed, 3 done" in server.generate(*FILES)[2]
    assert Counter((each["id"], each["text"]) for each in records(tmp_path)) == Counter(
        [("row-0", "a"), ("row-1", "a"), ("row-2", ""), ("row-3", "a")]
    )


@pytest.mark.parametrize(("status", "hint"), [(401, "OPENAI_API_KEY"), (404, "--model")])
def test_what_is_wrong_with_the_whole_job_fails_no_row(server, tmp_path, status, hint):
    server.script = lambda body: status
    write_rows(tmp_path, numbered(2))
    result = server.generate(*FILES)
    assert result[0] == 2 and hint in result[2] and not records(tmp_path)


def test_media_and_raw_prompts(server, tmp_path):
    (tmp_path / "a.png").write_bytes(b"abc")
    write_rows(tmp_path, [{"prompt": "Hi", "image": "a.png"}])
    server.script = lambda body: {"choices": [{"text": "a", "finish_reason": "stop"}]}
    assert server.generate(*FILES)[0] == server.generate("--raw", "--top-k=3", "Once")[0] == 0
    chat, raw = server.seen
    assert prompt_in(chat)[0]["image_url"] == {"url": "data:image/png;base64,YWJj"}
    assert (raw["path"], raw["prompt"], raw["top_k"]) == ("/v1/completions", "Once", 3)


def test_keys_that_the_schema_allows_are_kept_unless_a_class_ignores_them(server, tmp_path):
    (tmp_path / "orders.py").write_text(MODELS.replace("who: Quote", "who: str = ''"))
    write_rows(tmp_path, numbered(1))
    server.script = lambda body: '{"z": 1, "count": 2.0}'
    schema = {"type": "object", "properties": {"count": {"type": "integer"}}}
    for source, parsed in [
        ("orders.py:Order", {"count": 2}),
        (json.dumps(schema), {"z": 1, "count": 2}),
        (json.dumps(schema | {"additionalProperties": False}), None),
    ]:
        status, out, _ = server.generate("--schema", source, *FILES[:2])
        assert (status, json.loads(out).get("parsed")) == (int(parsed is None), parsed)
        assert '"z"' in json.loads(out)["text"]


@pytest.mark.parametrize(
    ("answer", "cause"),
    [(None, "does not answer"), (b"", "empty body"), (b"<p>", "<p>"), ({"choices": []}, "choices")],
)
def test_a_row_that_gets_no_completion_is_left_for_the_next_run(
    server, tmp_path, monkeypatch, answer, cause
):
    monkeypatch.setattr("structgen.commands.server._MAX_RETRIES", 0)
    server.script = lambda body: answer if prompt_in(body) == "Request 0" else "a"
    write_rows(tmp_path, numbered(3))
    status, _, err = server.generate(*FILES, "--max-num-seqs=1")
    assert status == 1 and "line 1: " in err and "3 rows, 1 failed" in err
    first = records(tmp_path)[0]
    assert first["transient"] and cause in first["error"] and "500" not in first["error"]
    server.script = lambda body: "a"
    assert "3 rows, 0 failed, 2 done" in server.generate(*FILES)[2]


def test_a_server_that_answers_no_row_stops_the_job(server, tmp_path):
    server.script = lambda body: b""
    write_rows(tmp_path, numbered(30))
    status, _, err = server.generate(*FILES, "--max-num-seqs=1")
    assert status == 1 and "no longer answers" in err and len(records(tmp_path)) == 20


def test_confidence_without_logprobs_stops_at_once(server, tmp_path):
    server.script = lambda body: "yes"
    write_rows(tmp_path, numbered(5))
    status, _, err = server.generate(*FILES, "--choice=yes", "--confidence", "--max-num-seqs=1")
    assert (status, len(server.seen)) == (2, 1) and "no logprobs" in err and not records(tmp_path)
