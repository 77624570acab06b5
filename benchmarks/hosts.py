"""The bundled engine and vLLM behind one asynchronous call, with the faulty backends installed."""

import argparse
import itertools
import json
import os
import re
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from structgen import ConstraintError

TESTS = Path(__file__).parents[1] / "tests"
MAX_MODEL_LEN = 256
END = "</think>"


@dataclass
class Request:
    """`constraint` has the keywords that both hosts take, and `options` structgen's own."""

    constraint: dict
    max_tokens: int
    options: dict = field(default_factory=dict)
    prompt: str = "Record:"
    seed: int | None = None  # greedy without one
    thinks: int | None = None  # for at most so many tokens; needs a host with `reasoning`

    def sampling(self) -> dict:
        temperature = float(self.seed is not None)
        settings = {"max_tokens": self.max_tokens, "seed": self.seed, "temperature": temperature}
        return settings | ({} if self.thinks is None else {"thinking_token_budget": self.thinks})


class Result(NamedTuple):
    finish_reason: str  # or "refused"
    text: str = ""
    num_tokens: int = 0
    message: str | None = None


class Engine:
    def __init__(self, model: str, device: str, max_num_seqs: int, reasoning: bool, **more) -> None:
        from structgen import LLM

        self._llm = LLM(
            model, device=device, max_model_len=MAX_MODEL_LEN, max_num_seqs=max_num_seqs, **more
        )
        self.close = self._llm.close

    async def generate(self, request: Request) -> Result:
        """Cancelling it aborts the request."""
        from structgen import GuidedDecodingParams, SamplingParams

        try:
            guided = None
            if request.constraint:
                guided = GuidedDecodingParams(**request.constraint, **request.options)
            params = SamplingParams(
                guided_decoding=guided,
                reasoning_end=None if request.thinks is None else END,
                **request.sampling(),
            )
            (result,) = await self._llm.agenerate(request.prompt, params)
        except ConstraintError as error:
            return Result("refused", message=str(error))
        output = result.outputs[0]
        return Result(output.finish_reason, output.text, len(output.token_ids), output.error)


class Vllm:
    def __init__(self, model: str, device: str, max_num_seqs: int, reasoning: bool, **more) -> None:
        if device == "cpu":
            from tests.vllm.processes import environment

            os.environ.update(environment())
            sys.path.append(str(TESTS / "vllm" / "harness"))
        from vllm import AsyncEngineArgs
        from vllm.v1.engine.async_llm import AsyncLLM

        arguments = AsyncEngineArgs(
            model,
            dtype="float32" if device == "cpu" else "auto",
            enforce_eager=device == "cpu",
            max_model_len=MAX_MODEL_LEN,
            max_num_seqs=max_num_seqs,
            disable_log_stats=True,
            reasoning_parser="deepseek_r1" * reasoning,
            **more,
        )
        self._llm = AsyncLLM.from_engine_args(arguments)
        self._reasoning = reasoning
        self._ids = itertools.count()
        self.close = self._llm.shutdown

    async def generate(self, request: Request) -> Result:
        from vllm.exceptions import VLLMValidationError
        from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

        constraint = request.constraint
        try:
            params = SamplingParams(
                structured_outputs=StructuredOutputsParams(**constraint) if constraint else None,
                extra_args={f"structgen_{name}": value for name, value in request.options.items()},
                output_kind=RequestOutputKind.FINAL_ONLY,
                **request.sampling(),
            )
            opening = (END if request.thinks is None else "<think>") * self._reasoning
            results = self._llm.generate(request.prompt + opening, params, str(next(self._ids)))
            output = [result async for result in results][-1].outputs[0]
        except (ValueError, VLLMValidationError) as error:
            return Result("refused", message=str(error))
        text = output.text
        if request.thinks is not None:
            text = re.sub(rf"(?s).*?{END}\n{{0,2}}", "", text, count=1)
        return Result(output.finish_reason, text, len(output.token_ids), output.stop_reason)


HOSTS = {"engine": Engine, "vllm": Vllm}


def new_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--host", choices=HOSTS, default="engine")
    parser.add_argument("--model", help="by default a tiny one with random weights")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--settings", type=json.loads, default={}, help="for the host, as JSON")
    return parser


@asynccontextmanager
async def started(
    arguments: argparse.Namespace, max_num_seqs: int, reasoning: bool = False
) -> AsyncIterator[Engine | Vllm]:
    from tests.vllm.engines import write_tiny_model

    sys.path.append(str(TESTS / "fault_backends"))
    with tempfile.TemporaryDirectory() as folder:
        if arguments.model is None:
            write_tiny_model(folder)
        host = HOSTS[arguments.host](
            arguments.model or folder,
            arguments.device,
            max_num_seqs,
            reasoning,
            **arguments.settings,
        )
        try:
            yield host
        finally:
            host.close()
