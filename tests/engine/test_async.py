import asyncio
import json
import threading

import pytest

from structgen.engine import LLM, EngineDeadError
from structgen.engine.prompts import PromptEncoder
from structgen.errors import ConstraintError
from structgen.sampling_params import SamplingParams
from tests.engine.support import STORY, Person, greedy, guided, is_idle, output, outputs, wait_until

ENDLESS = SamplingParams(max_tokens=500, ignore_eos=True, n=200)
HI = [{"role": "user", "content": "Hi"}]


def test_tasks_share_batches_and_get_what_a_plain_call_gets(llm):
    prompts, params = [f"Request {index}" for index in range(24)], greedy(60, ignore_eos=True)

    async def main():
        calls = [llm.agenerate(prompt, params) for prompt in prompts]
        return await asyncio.gather(*calls, llm.achat(HI, guided(json=Person), describe=True))

    before = llm.stats().forward_passes
    *results, chatted = asyncio.run(main())
    assert llm.stats().forward_passes - before < 24 * 60 / 4
    assert [result.outputs[0] for (result,) in results] == outputs(llm, prompts, params)
    (plain,) = llm.chat(HI, guided(json=Person), describe=True, use_tqdm=False)
    assert chatted[0].outputs == plain.outputs


def test_a_stream_and_a_refusal(llm):
    async def read(params):
        stream = llm.astream("Ada", params)
        return [delta async for delta in stream], stream.result

    deltas, result = asyncio.run(read(guided(json=Person)))
    whole = output(llm, "Ada", guided(json=Person))
    assert "".join(delta.text for delta in deltas) == whole.text and result.outputs == [whole]
    assert deltas[-1].partial == json.loads(whole.text)
    for call in (read(guided(regex="(")), llm.agenerate("Ada", guided(regex="("))):
        with pytest.raises(ConstraintError):
            asyncio.run(call)


async def consume(llm):
    async for _ in llm.astream("Ada", ENDLESS):
        pass


CALLS = pytest.mark.parametrize("call", [consume, lambda llm: llm.agenerate("Ada", ENDLESS)])


@CALLS
def test_cancelling_aborts_the_request(llm, call):
    async def main():
        task = asyncio.create_task(call(llm))
        while is_idle(llm):
            await asyncio.sleep(0.01)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert is_idle(llm)

    asyncio.run(main())


@CALLS
def test_the_loop_runs_and_may_cancel_while_a_prompt_is_prepared(llm, call, monkeypatch):
    entered, released = threading.Event(), threading.Event()
    encode = PromptEncoder.encode

    def slow(*arguments):
        entered.set()
        assert released.wait(20)
        return encode(*arguments)

    async def main():
        task = asyncio.create_task(call(llm))
        while not entered.is_set():
            await asyncio.sleep(0.01)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        released.set()

    monkeypatch.setattr(PromptEncoder, "encode", slow)
    asyncio.run(main())
    assert is_idle(llm)


def test_leaving_a_stream_aborts_it(llm):
    async def main():
        async for _ in llm.astream("Ada", ENDLESS):
            break
        wait_until(lambda: is_idle(llm), seconds=5)

    asyncio.run(main())


def test_closing_the_engine_wakes_who_waits(tiny_model):
    async def main(llm):
        task = asyncio.create_task(llm.agenerate("Ada", ENDLESS))
        while is_idle(llm):
            await asyncio.sleep(0.01)
        llm.close()
        assert (await task)[0].outputs[-1].finish_reason == "abort"
        with pytest.raises(EngineDeadError):
            await llm.agenerate("Ada")

    asyncio.run(main(LLM(tiny_model, device="cpu", in_process=True)))


def test_each_delta_keeps_the_object_as_it_then_was(llm):
    params = guided(40, 1.0, {"n": 2, "seed": 0}, json=STORY, close_on_limit=True)
    deltas = list(llm.stream("Ada", params))
    assert not any("partial" in vars(delta) for delta in deltas)
    for index in range(2):
        own = [delta for delta in deltas if delta.index == index]
        whole = own[-1].output.parsed
        stories = [(delta.partial or {}).get("story", "") for delta in own]
        assert own[-1].partial == whole and len(set(stories)) > 3
        assert all(whole["story"].startswith(story) for story in stories)
        assert stories == sorted(stories, key=len)
    assert {delta.partial for delta in llm.stream("Ada", guided(regex="[1-9]{3}-"))} == {None}
