"""`AsyncLLM`, as a program of one's own drives it."""

import re

from tests.vllm.engines import request, sampling_params
from tests.vllm.processes import Remote, environment

TURNS = ["[0-9]{3}", "[0-9]{3}", None, "[a-f]{5}"]


async def session(llm, *, waits):
    """Each turn's text and finish reason. Unless it `waits`, all input is sent at once."""
    import asyncio

    from vllm.engine.protocol import StreamingInput
    from vllm.sampling_params import RequestOutputKind

    def params(pattern):
        constraint = {"regex": pattern} if pattern else {"max_tokens": 4, "ignore_eos": True}
        return sampling_params(*request(output_kind=RequestOutputKind.DELTA, **constraint)[1:])

    answered = asyncio.Semaphore(0)

    async def inputs():
        for pattern in TURNS:
            yield StreamingInput("Go:", params(pattern))
            if waits:
                await answered.acquire()

    turns, text = [], ""
    async for result in llm.generate(inputs(), params(TURNS[0]), f"session-{waits}"):
        for output in result.outputs:
            text += output.text
            if output.finish_reason:
                turns.append((text, output.finish_reason))
                text = ""
                answered.release()
    return turns


def run(model):
    import asyncio

    from vllm import AsyncEngineArgs
    from vllm.v1.engine.async_llm import AsyncLLM

    async def main():
        settings = {"dtype": "float32", "enforce_eager": True, "max_model_len": 128}
        llm = AsyncLLM.from_engine_args(AsyncEngineArgs(model, **settings))
        try:
            sessions = [await session(llm, waits=waits) for waits in (True, False)]
            banned = sampling_params(*request(regex="a", allowed_token_ids=[5])[1:])
            *_, last = [result async for result in llm.generate("Go:", banned, "fails")]
            return sessions, (str(last.outputs[0].finish_reason), last.outputs[0].stop_reason)
        finally:
            llm.shutdown()

    return asyncio.run(main())


def test_each_turn_has_its_constraint_and_a_failure_is_an_output(tiny_model, log_path):
    with Remote(log_path, environment()) as remote:
        sessions, (finish_reason, cause) = remote.call(run, tiny_model)
    for turns in sessions:
        assert [reason for _, reason in turns[:4]] == ["stop", "stop", "length", "stop"], turns
        for pattern, (text, _) in zip(TURNS, turns, strict=False):
            assert re.fullmatch(pattern or "(?s).+", text), turns
    assert finish_reason == "error" and "allowed_token_ids" in cause
