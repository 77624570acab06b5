"""Engines behind one interface: `submit` a request, `poll` for its tokens, and `abort` the rest."""

import asyncio
import contextlib
import inspect
import itertools
import json
import os
import re
import socket
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.replay import serve

SPARE_TOKENS = 500  # in a request's budget, beyond its text
NATIVE_OPS = ("rms_norm", "fused_add_rms_norm", "rotary_embedding", "rotary_embedding_query_only")
GRAPH_SEQUENCES = (8, 32, 64, 128, 192, 256, 272, 320, 384, 512, 640, 768)


class Request(NamedTuple):
    constraint: dict | None
    trace: list[int]  # what the model is made to write, with the end token
    prompt: list[int]
    options: dict  # structgen's
    sampled: bool = False  # The model writes what it likes, and the trace gives only the length.


class Event(NamedTuple):
    key: str | None  # None for tokens whose requests are not known
    num_tokens: int
    finish_reason: str | None  # or "refused"


def vllm_keywords(ours: bool, **keywords) -> dict:
    """Also sets vLLM's environment. Nothing here needs its compiled kernels, or torch.compile."""
    os.environ.update(STRUCTGEN_VLLM=str(int(ours)), VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1")
    common = {
        "load_format": "dummy",
        "max_model_len": 2048,
        "max_num_batched_tokens": 4096,
        "enable_trace_replay": True,
    }
    if os.environ.get("CPU_HARNESS"):
        small = {"enforce_eager": True, "dtype": "float32", "kv_cache_memory_bytes": 16 << 20}
        return common | keywords | small
    rows = 1 + keywords.get("speculative_config", {}).get("num_speculative_tokens", 0)
    on_gpu = {
        "attention_backend": "TRITON_ATTN",
        "gpu_memory_utilization": 0.05,
        "kv_cache_memory_bytes": 2 << 30,
        "kernel_config": {"ir_op_priority": {op: ["native"] for op in NATIVE_OPS}},
        "compilation_config": {
            "custom_ops": ["none"],
            "mode": 0,
            "cudagraph_mode": "FULL",
            "cudagraph_capture_sizes": [rows * count for count in GRAPH_SEQUENCES],
        },
    }
    return common | on_gpu | keywords


def _extra_args(request: Request, ours: bool) -> dict:
    options = {"extra_keys": True} | request.options if ours and request.constraint else {}
    trace = {} if request.sampled else {"trace": request.trace}
    return trace | {f"structgen_{name}": value for name, value in options.items()}


class DropsCompiles:
    """An extension of stock vLLM's worker, which runs in the engine's own process."""

    def drop_compiles(self) -> None:
        """vLLM goes on compiling for aborted requests, which would slow the next run."""
        callers = (frame.frame.f_locals.get("self") for frame in inspect.stack(0))
        core = next(each for each in callers if hasattr(each, "structured_output_manager"))
        queue = core.structured_output_manager.executor._work_queue
        with contextlib.suppress(Exception):
            while True:
                queue.get_nowait().future.cancel()


class Host:
    def use_backend(self, name: str) -> None:
        """For stock vLLM's next requests."""

    def drop_compiles(self) -> None:
        """Those of aborted requests."""


class Offline(Host):
    """The engine of `vllm.LLM`, which takes `keywords`."""

    def __init__(self, folder: Path, ours: bool, **keywords) -> None:
        if not ours:
            keywords["worker_extension_cls"] = f"{__name__}.{DropsCompiles.__name__}"
        keywords = vllm_keywords(ours, **keywords)
        import vllm

        serve.prepare_vllm()
        self._ours, self._keys = ours, itertools.count()
        self._engine = engine = vllm.LLM(str(folder), **keywords).llm_engine
        # `vllm.LLM` checks each constraint so that it can raise at once. A server does not.
        self._add = partial(inspect.unwrap(type(engine).add_request), engine)
        self._live: dict[str, str] = {}  # by vLLM's id
        self._events: list[Event] = []
        process_outputs = engine.output_processor.process_outputs

        def with_events(outputs, *args, **kwargs):
            for output in outputs:
                if key := self._live.get(output.request_id):
                    reason = None if output.finish_reason is None else str(output.finish_reason)
                    self._events.append(Event(key, len(output.new_token_ids), reason))
                    if reason:
                        del self._live[output.request_id]
            return process_outputs(outputs, *args, **kwargs)

        engine.output_processor.process_outputs = with_events

    def use_backend(self, name: str) -> None:
        """Stock vLLM's front end names each request's backend, and its engine serves any."""
        self._engine.input_processor.structured_outputs_config.backend = name

    def submit(self, request: Request) -> str:
        from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

        key = str(next(self._keys))
        params = SamplingParams(
            max_tokens=len(request.trace) + (0 if request.sampled else SPARE_TOKENS),
            output_kind=RequestOutputKind.FINAL_ONLY,
            structured_outputs=request.constraint and StructuredOutputsParams(**request.constraint),
            extra_args=_extra_args(request, self._ours),
        )
        # The salt keeps a round's second run from finding the prompts of its first in the cache.
        prompt = {"type": "token", "prompt_token_ids": request.prompt, "cache_salt": key}
        try:
            self._live[self._add(key, prompt, params)] = key
        except Exception as error:
            print(f"refused: {error!r:.300}", file=sys.stderr)
            self._events.append(Event(key, 0, "refused"))
        return key

    def poll(self, wait: bool = True) -> list[Event]:
        """What has come since the last call. It waits for a millisecond at most."""
        outputs = self._engine.engine_core.outputs_queue
        if wait and outputs.empty():
            time.sleep(0.001)
        for _ in range(outputs.qsize()):
            self._engine.step()
        events, self._events = self._events, []
        return events

    def abort(self, keys: list[str]) -> None:
        self._engine.abort_request(keys)
        gone = set(keys)
        self._live = {inner: key for inner, key in self._live.items() if key not in gone}

    def drop_compiles(self) -> None:
        if not self._ours:
            self._engine.collective_rpc("drop_compiles")

    def close(self) -> None:
        self._engine.engine_core.shutdown()


class Bundled(Host):
    """structgen's own engine. It has no trace replay, so all requests are `sampled`."""

    def __init__(self, folder: Path, ours: bool, **keywords) -> None:
        from structgen import LLM

        self._llm = LLM(str(folder), load_format="dummy", max_model_len=2048, **keywords)
        self._session = self._llm._session()
        self._keys, self._unsent, self._num_tokens = itertools.count(), [], 0

    def submit(self, request: Request) -> str:
        from structgen import GuidedDecodingParams, SamplingParams

        key, constraint = next(self._keys), request.constraint
        guided = constraint and GuidedDecodingParams(**constraint, extra_keys=True)
        params = SamplingParams(max_tokens=len(request.trace), guided_decoding=guided)
        self._unsent.append((key, {"prompt_token_ids": request.prompt}, params))
        return str(key)

    def poll(self, wait: bool = True) -> list[Event]:
        """It waits for the end of a step, which is when the engine gives its totals."""
        self._session.submit(self._unsent)
        before, self._num_tokens = self._num_tokens, self._llm.stats().generated_tokens
        events, self._unsent = [Event(None, self._num_tokens - before, None)], []
        while self._session.has_news():
            if (update := self._session.receive(0)) and update.result:
                events.append(
                    Event(str(update.position), 0, update.result.outputs[0].finish_reason)
                )
        return events

    def abort(self, keys: list[str]) -> None:
        self._session.abort()


class Served(Host):
    """`vllm serve` with a tool parser, and a streaming client that parses next to nothing.

    A request with no constraint has the same tools, but not strict. vLLM's own parser reads its
    calls, while structgen reads those that it constrains.
    """

    COUNT = re.compile(rb'"completion_tokens": ?(\d+)')
    REASON = re.compile(rb'"finish_reason": ?"(\w+)"')

    def __init__(self, folder: Path, ours: bool, tools: list[dict], **keywords) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        keywords = vllm_keywords(ours, **keywords) | {
            "host": "127.0.0.1",
            "port": port,
            "served_model_name": "model",
            "enable_auto_tool_choice": True,
            "tool_call_parser": "hermes",
            "tool_strict_level": "auto",
            "disable_uvicorn_access_log": True,
        }
        command = [sys.executable, "-m", serve.__name__, "serve", str(folder)]
        for name, value in keywords.items():
            text = json.dumps(value) if isinstance(value, dict) else str(value)
            command += [f"--{name.replace('_', '-')}", *[text] * (value is not True)]
        self._server = subprocess.Popen(
            command, env=os.environ | {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}
        )
        self._ours, self._keys, self._url = ours, itertools.count(), f"http://127.0.0.1:{port}"
        loose = [tool | {"function": tool["function"] | {"strict": False}} for tool in tools]
        self._tools = {True: json.dumps(tools), False: json.dumps(loose)}
        self._loop, self._tasks, self._events = asyncio.new_event_loop(), {}, []
        self._loop.run_until_complete(self._connect())

    async def _connect(self) -> None:
        import aiohttp

        self._session = aiohttp.ClientSession(
            self._url,
            connector=aiohttp.TCPConnector(limit=0),
            headers={"Content-Type": "application/json"},
        )
        while self._server.poll() is None:
            with contextlib.suppress(aiohttp.ClientError):
                async with self._session.get("/health", raise_for_status=True):
                    return
            await asyncio.sleep(0.5)
        raise RuntimeError("the server did not start")

    def submit(self, request: Request) -> str:
        key = str(next(self._keys))
        body = {
            "model": "model",
            "messages": [{"role": "user", "content": "Answer:"}],
            "max_tokens": len(request.trace) + SPARE_TOKENS,
            "stream": True,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
            "vllm_xargs": _extra_args(request, self._ours),
        }
        text = f'{json.dumps(body)[:-1]}, "tools": {self._tools[bool(request.constraint)]}}}'
        self._tasks[key] = self._loop.create_task(self._stream(key, text))
        return key

    async def _stream(self, key: str, body: str) -> None:
        count, reason, rest = 0, "error", b""
        try:
            async with self._session.post("/v1/chat/completions", data=body) as response:
                if not response.ok:
                    reason = "refused"
                    print(f"refused: {await response.text():.300}", file=sys.stderr)
                async for received in response.content.iter_any():
                    chunks, _, rest = (rest + received).rpartition(b"\n\n")
                    if found := self.REASON.search(chunks):
                        reason = "stop" if found[1] == b"tool_calls" else found[1].decode()
                    if (total := int([0, *self.COUNT.findall(chunks)][-1])) > count:
                        self._events.append(Event(key, total - count, None))
                        count = total
        finally:
            if self._tasks.pop(key, None):
                self._events.append(Event(key, 0, reason))

    def poll(self, wait: bool = True) -> list[Event]:
        if self._server.poll() is not None:
            raise RuntimeError("the server has ended")
        time.sleep(0.002 * wait)
        self._loop.run_until_complete(asyncio.sleep(0))
        events, self._events = self._events, []
        return events

    def abort(self, keys: list[str]) -> None:
        tasks = [self._tasks.pop(key) for key in keys if key in self._tasks]
        for task in tasks:
            task.cancel()
        if tasks:
            self._loop.run_until_complete(asyncio.wait(tasks))
