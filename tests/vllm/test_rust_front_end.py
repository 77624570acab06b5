"""vLLM's Rust front end has none of the plugin's patches, so the scheduler reads its requests."""

import importlib.util
import os
from pathlib import Path

import pytest

from tests.runtime.cases import NOTE
from tests.vllm.scripted import RefusedError


@pytest.fixture(scope="module")
def server(launcher):
    if not Path(importlib.util.find_spec("vllm").origin).with_name("vllm-rs").exists():
        pytest.skip("this vLLM has no Rust front end")

    def choose_rust():
        os.environ["VLLM_USE_RUST_FRONTEND"] = "1"

    with launcher.serve(before=choose_rust) as started:
        yield started


@pytest.mark.parametrize("ignore_eos", [False, True])
def test_its_options_reach_the_constraint(server, ignore_eos):
    asked = {"structured_outputs": {"json": NOTE}, "ignore_eos": ignore_eos}
    writes = '{"note": "a", "more": 1}'
    assert server.ask(writes, **asked).text != writes
    reply = server.ask(writes, vllm_xargs={"structgen_extra_keys": 1}, **asked)
    assert (reply.text, reply.cut) == (writes, False)


def test_it_closes_within_the_budget(server):
    closing = {"structured_outputs": {"json": NOTE}, "vllm_xargs": {"structgen_close_on_limit": 1}}
    reply = server.ask('{"note": "' + "word " * 40, max_tokens=20, **closing)
    assert reply.cut and reply.text.endswith('"}')


def test_a_refusal_says_why(server):
    with pytest.raises(RefusedError, match="there is no option"):
        server.ask("a", structured_outputs={"regex": "a"}, vllm_xargs={"structgen_nope": 1})
