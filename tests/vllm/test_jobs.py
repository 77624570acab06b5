"""`structgen_confidence`, and `structgen generate --base-url`, on a real server."""

import json
import math
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from structgen.cli import main
from tests.engine.support import wait_until
from tests.vllm.scripted import CHAT, COMPLETIONS, MESSAGES, RESPONSES, SAID
from tests.vllm.test_replies import HERMES, call, formatted, tools

ORDER = {
    "type": "object",
    "properties": {
        "size": {"enum": ["small", "large"]},
        "who": {"type": "string", "x-quote": True},
        "kind": {"const": "order"},
    },
    "required": ["size", "who", "kind"],
}
SOURCE = "An order from José Núñez."
WRITTEN = {"size": "large", "who": "José Núñez", "kind": "order"}
TEXT = json.dumps(WRITTEN, ensure_ascii=False)
ASKED = {"structgen_confidence": True, "structgen_source": SOURCE}
FLAGS = (*HERMES, "--reasoning-parser=deepseek_r1")


@pytest.fixture(scope="module")
def server(launcher):
    with launcher.serve(*FLAGS) as running:
        yield running


@pytest.mark.parametrize("route", [CHAT, RESPONSES, MESSAGES])
def test_confidence_is_in_the_reply(server, route):
    reply = server.ask_both_ways(f"Hm.</think>{TEXT}", route, **ASKED, **formatted(route, ORDER))
    fields = reply.told["choices"][0]["fields"]
    assert json.loads(reply.text) == WRITTEN and list(fields) == ["/size", "/who", "/kind"]
    (rival,) = fields["/size"]["rivals"]
    assert rival["value"] == "small" and 0 < rival["probability"] < 1
    assert fields["/size"]["probability"] + rival["probability"] == pytest.approx(1)
    assert fields["/who"]["span"] == [14, 24] and fields["/kind"] == {"probability": 1}


def test_confidence_in_a_call_and_with_no_constraint(server):
    reply = server.ask("</think>" + call("order", WRITTEN), tools=tools(order=ORDER), **ASKED)
    assert list(reply.told["choices"][0]["fields"]) == ["/0/size", "/0/who", "/0/kind"]
    assert "no effect" in server.ask("Hi", structgen_confidence=True).told["warnings"][0]


@pytest.mark.parametrize("logprobs", [None, 4])
def test_the_client_gets_only_the_logprobs_that_it_asked_for(server, logprobs):
    server.script.write_text("</think>7")
    body = {"prompt": "Go on.", "temperature": 0, "logprobs": logprobs}
    body |= {"structured_outputs": {"choice": ["7", "8"]}}
    plain, weighed = (
        json.loads(server.fetch(f"/v1/{COMPLETIONS}", body | more))
        for more in ({}, {"structgen_confidence": True})
    )
    given, usual = (reply["choices"][0]["logprobs"] for reply in (weighed, plain))
    assert (given is None) == (logprobs is None)
    if logprobs:
        assert [*map(set, given["top_logprobs"][:2])] == [*map(set, usual["top_logprobs"][:2])]
        seven, eight = (math.exp(usual["top_logprobs"][1][digit]) for digit in "78")
        probability = weighed["structgen"]["choices"][0]["fields"][""]["probability"]
        assert probability == pytest.approx(seven / (seven + eight), rel=1e-5)


def test_each_of_n_outputs_has_its_own(server):
    server.script.write_text("</think>7")
    body = {"messages": SAID, "n": 2, "structured_outputs": {"choice": ["7", "8"]}, **ASKED}
    told = json.loads(server.fetch(f"/v1/{CHAT}", body))["structgen"]["choices"]
    assert [(each["index"], list(each["fields"])) for each in told] == [(0, [""]), (1, [""])]


def test_a_job_loses_no_row_when_its_server_is_killed(server, launcher, tmp_path, monkeypatch):
    monkeypatch.setattr("structgen.commands.server._MAX_RETRIES", 1)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    rows, output = tmp_path / "in.csv", tmp_path / "out.jsonl"
    rows.write_text("id,text\n" + "".join(f"r{n},{SOURCE}\n" for n in range(24)), encoding="utf-8")

    def run(on):
        on.script.write_text(f"</think>{TEXT}", encoding="utf-8")
        flags = ["--model=scripted", f"--base-url={on.url}/v1", f"--schema={json.dumps(ORDER)}"]
        flags += [f"--input={rows}", f"--output={output}", "--template={text}", "--confidence"]
        return main(["generate", *flags, "--source-column=text", "--max-num-seqs=4"])

    with launcher.serve(*FLAGS) as doomed, ThreadPoolExecutor() as pool:
        first = pool.submit(run, doomed)
        wait_until(lambda: first.done() or (output.exists() and output.stat().st_size), 300)
        os.killpg(doomed.pid, signal.SIGKILL)
        assert first.result() == 1
    before = output.read_bytes()
    assert 0 < before.count(b"\n") < 24

    assert run(server) == 0 and output.read_bytes().startswith(before)
    records = [json.loads(line) for line in output.read_bytes().splitlines()]
    assert sorted(record["id"] for record in records) == sorted(f"r{n}" for n in range(24))
    for record in records:
        assert record["parsed"] == WRITTEN and record["fields"]["/who"]["span"] == [14, 24]
        assert record["fields"]["/size"]["rivals"][0]["value"] == "small"
