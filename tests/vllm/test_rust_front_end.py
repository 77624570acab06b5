"""vLLM's Rust front end, where the plugin has only the scheduler. docs/vllm.md lists its limits."""

import importlib.util
import json
import os
from pathlib import Path

import pytest

from tests.vllm.engines import PERMUTATION
from tests.vllm.scripted import CHAT, RefusedError
from tests.vllm.test_replies import HERMES, MODE, READ, WORD, call, formatted, tools

NOTE = {"type": "object", "properties": {"note": {"type": "string"}}, "required": ["note"]}


@pytest.fixture(scope="module")
def server(launcher):
    if not Path(importlib.util.find_spec("vllm").origin).with_name("vllm-rs").exists():
        pytest.skip("this vLLM has no Rust front end")

    def use_rust():
        os.environ["VLLM_USE_RUST_FRONTEND"] = "1"

    with launcher.serve(*HERMES, before=use_rust) as running:
        assert "Launching Rust frontend" in running.log()
        yield running


def test_a_schema_is_served_with_our_options(server):
    assert server.ask_both_ways("Prose.", **formatted(CHAT, WORD)).text.strip() == '"ok"'
    # vLLM's own backends know nothing of quotes, or of closing.
    quoted = formatted(CHAT, {"type": "string", "x-quote": True, "minLength": 3})
    assert server.ask('"xyz"', vllm_xargs={"structgen_source": "abc"}, **quoted).text == '"abc"'
    body = {"max_tokens": 12, "vllm_xargs": {"structgen_close_on_limit": True}}
    reply = server.ask(json.dumps({"note": "and so on " * 9}), **body, **formatted(CHAT, NOTE))
    assert reply.cut and json.loads(reply.text)["note"].startswith("and so")


@pytest.mark.parametrize("ignore_eos", [False, True])
def test_an_output_ends_with_its_constraint(server, ignore_eos):
    writes, options = '{"note": "a", "more": 1}', {"structgen_extra_keys": 1}
    reply = server.ask(writes, vllm_xargs=options, ignore_eos=ignore_eos, **formatted(CHAT, NOTE))
    assert (reply.text, reply.cut) == (writes, False)


def test_a_required_call(server):
    offered = tools(act=MODE)
    offered[0]["function"]["strict"] = True
    reply = server.ask(call("act", {"mode": "erase"}), tools=offered, tool_choice="required")
    assert reply.parsed_calls() == [("act", READ)]


def test_a_refusal_reaches_the_client_and_the_server_goes_on(server):
    for body in (
        formatted(CHAT, {"type": "string", "minLength": -1}),
        formatted(CHAT, WORD) | {"vllm_xargs": {"structgen_colour": 1}},
    ):
        with pytest.raises(RefusedError, match=r"minLength|colour"):
            server.ask("Prose.", **body)
    assert server.ask("Prose.").text == "Prose."


def test_what_it_does_before_the_scheduler(server):
    assert server.ask("Prose.", guided_json=WORD).text == "Prose."
    with pytest.raises(RefusedError, match=r"^400"):
        server.ask("[]", **formatted(CHAT, PERMUTATION))
    cut = server.ask('{"note": "a; b"}', stop=[";"], **formatted(CHAT, NOTE))
    assert (cut.text, cut.cut) == ('{"note": "a', False)
    loose = server.ask(call("act", {"mode": "erase"}), tools=tools(act=MODE))
    assert loose.parsed_calls() == [("act", {"mode": "erase"})]
