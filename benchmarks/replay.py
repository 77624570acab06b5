"""Real traffic through real vLLM on a GPU: the share of its throughput that constraints leave.

An engine is `structgen`, or stock vLLM's `auto`, `xgrammar` or `guidance`, with vLLM's own threads
and cache. The weights are random, and vLLM's trace replay overwrites each sampled token with the
document's, after the mask is applied. So the same real documents are written with and without
their constraints. Each engine has a process of its own; they start together and run in turn.

The engine `unchecked` is structgen without the check that lets `vllm.LLM` raise a refusal at once.
A server makes no such check.
"""

import argparse
import multiprocessing
import os
import re
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import llama3, workloads
from benchmarks.report import print_table

SEATS = 256
SHAPES = {"1B": (2048, 8192, 16), "8B": (4096, 14336, 32)}
OURS = ("structgen", "unchecked")
# guidance refuses vLLM's tool formats, auto is far behind it on unseen schemas, and the check of a
# known constraint is cached. Each runs those if it is the only engine.
LEFT_OUT = {"guidance": "tools", "auto": "new-schemas", "unchecked": "^(?!new-)"}
NATIVE_OPS = ("rms_norm", "fused_add_rms_norm", "rotary_embedding", "rotary_embedding_query_only")


class Run(NamedTuple):
    rate: float  # tokens a second
    whole: float  # the share of requests that ended with "stop"
    first: float  # median seconds from a request's submission to its first token
    gap: float  # the 99th percentile of seconds between a request's tokens
    burst: float  # as `first`, but from the run's start, for the requests that need no seat freed


def write_model(folder: str, shape: str, ranks: Path) -> None:
    from transformers import LlamaConfig, PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import TikTokenConverter

    converter = TikTokenConverter(
        str(ranks), llama3.SPLIT, extra_special_tokens=llama3.SPECIAL[:-2]
    )
    begin, end = llama3.SPECIAL[:2]
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=converter.converted(), bos_token=begin, eos_token=end
    )
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"])
    tokenizer.save_pretrained(folder)
    hidden, intermediate, layers = SHAPES[shape]
    LlamaConfig(
        architectures=["LlamaForCausalLM"],
        vocab_size=128256,
        hidden_size=hidden,
        intermediate_size=intermediate,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=shape == "1B",
        bos_token_id=128000,
        eos_token_id=128001,
        dtype="bfloat16",
    ).save_pretrained(folder)


class Engine:
    def __init__(self, name: str, folder: str) -> None:
        os.environ["STRUCTGEN_VLLM"] = "1" if name in OURS else "0"
        os.environ["VLLM_NO_USAGE_STATS"] = "1"
        from vllm import LLM

        llm = LLM(
            folder,
            load_format="dummy",
            attention_backend="TRITON_ATTN",
            max_model_len=1024,
            max_num_seqs=SEATS,
            gpu_memory_utilization=0.05,
            kv_cache_memory_bytes=6 << 30,
            enable_trace_replay=True,
            compilation_config={"custom_ops": ["none"], "mode": 0, "cudagraph_mode": "FULL"},
            kernel_config={"ir_op_priority": {op: ["native"] for op in NATIVE_OPS}},
            structured_outputs_config={"backend": "auto" if name in OURS else name},
        )
        self._extra_args = {"structgen_extra_keys": True} if name in OURS else None
        self._engine, self._tokenizer = llm.llm_engine, llm.get_tokenizer()
        if name == "unchecked":
            self._engine.add_request = partial(self._engine.add_request.__wrapped__, self._engine)
        self._traces: dict[str, list[int]] = {}
        self._steps: list[tuple[float, list[str]]] = []
        inputs, outputs = self._engine.input_processor, self._engine.output_processor
        process_inputs, process_outputs = inputs.process_inputs, outputs.process_outputs

        def with_trace(request_id, *args, **kwargs):
            """vLLM refuses a trace beside a constraint, so it goes on after validation."""
            request = process_inputs(request_id, *args, **kwargs)
            request.sampling_params.trace_decode_token_ids = self._traces[request_id]
            return request

        def with_times(core_outputs, *args, **kwargs):
            when = kwargs["engine_core_timestamp"]
            self._steps.append((when, [each.request_id for each in core_outputs]))
            return process_outputs(core_outputs, *args, **kwargs)

        inputs.process_inputs, outputs.process_outputs = with_trace, with_times

    def run(self, requests, constrained: bool, most_seconds: float) -> Run:
        from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

        engine, tokenizer, params = self._engine, self._tokenizer, {}
        for constraint, text in requests:
            key = str(len(self._traces))
            trace = [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]
            self._traces[key] = trace
            params[key] = SamplingParams(
                max_tokens=len(trace),
                output_kind=RequestOutputKind.FINAL_ONLY,
                structured_outputs=StructuredOutputsParams(**constraint) if constrained else None,
                extra_args=self._extra_args,
            )
        self._steps.clear()
        began, submitted, whole = time.monotonic(), {}, 0
        for key, sampling in params.items():
            now = time.monotonic()
            try:
                submitted[engine.add_request(key, "Answer:", sampling)] = now
            except Exception:
                continue  # refused: it counts as not whole
        while engine.has_unfinished_requests() and time.monotonic() - began < most_seconds:
            whole += sum(result.outputs[0].finish_reason == "stop" for result in engine.step())
        seconds = time.monotonic() - began
        engine.abort_request(list(params))
        firsts, gaps, last = {}, [], {}
        for when, request_ids in self._steps:
            for request_id in filter(submitted.__contains__, request_ids):
                if request_id in last:
                    gaps.append(when - last[request_id])
                else:
                    firsts[request_id] = when
                last[request_id] = when
        rate = (len(firsts) + len(gaps)) / seconds
        first = np.median([when - submitted[key] for key, when in firsts.items()] or [np.nan])
        burst = np.median([*firsts.values()][:SEATS] or [np.nan]) - began
        gap = np.percentile(gaps or [np.nan], 99)
        return Run(rate, whole / len(requests), float(first), float(gap), float(burst))

    def close(self) -> None:
        """A child of multiprocessing would otherwise wait at its exit for vLLM's processes."""
        self._engine.engine_core.shutdown()


def serve(pipe, name: str, folder: str, most_seconds: float) -> None:
    engine = Engine(name, folder)
    try:
        pipe.send(None)
        for requests in iter(pipe.recv, None):
            pipe.send([engine.run(requests, bound, most_seconds) for bound in (False, True)])
    finally:
        engine.close()


def measure(pipes: dict, workload: str, rounds: list, stock_rounds: int) -> list[list[str]]:
    left_out = [name for name, pattern in LEFT_OUT.items() if re.search(pattern, workload)]
    names = [name for name in pipes if name not in left_out] or list(pipes)
    runs: dict[str, list[list[Run]]] = {name: [] for name in names}
    for number, requests in enumerate(rounds):
        for name in names:
            if name in OURS or number <= stock_rounds:
                pipes[name].send(requests)
                runs[name].append(pipes[name].recv())
    rows = []
    for name, (_, *timed) in runs.items():
        free, bound = (
            Run(*map(statistics.median, zip(*side, strict=True)))
            for side in zip(*timed, strict=True)
        )
        shares = [with_.rate / without.rate for without, with_ in timed]
        rows.append(
            [
                *(workload, name, f"{free.rate:.0f}", f"{statistics.median(shares):.0%}"),
                " ".join(f"{share:.0%}" for share in shares),
                f"{bound.whole:.0%}",
                f"{1000 * bound.first:.0f} ({1000 * free.first:.0f})",
                f"{1000 * bound.gap:.1f} ({1000 * free.gap:.1f})",
                f"{1000 * bound.burst:.0f} ({1000 * free.burst:.0f})",
            ]
        )
        print("RESULT", *rows[-1], sep=" | ", flush=True)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path, help="the file that benchmarks.workloads wrote")
    parser.add_argument("--shape", choices=SHAPES, default="1B", help="of the Llama model")
    parser.add_argument("--engines", nargs="+", default=["structgen", "auto", "guidance"])
    parser.add_argument("--only", nargs="+", help="workloads")
    parser.add_argument("--rounds", type=int, default=3, help="timed, after one that is not")
    parser.add_argument("--stock-rounds", type=int, default=3, help="of those, for stock vLLM")
    parser.add_argument("--seconds", type=float, default=35, help="after which a run is cut off")
    parser.add_argument("--ranks", type=Path, help="Llama 3's tokenizer.model (llama-models')")
    arguments = parser.parse_args()
    stored = workloads.load(arguments.path)
    for name in (workloads.FOR_THE_CPU, workloads.SERVED, *workloads.NEWCOMERS):
        del stored[name]

    context, pipes, rows = multiprocessing.get_context("spawn"), {}, []
    with tempfile.TemporaryDirectory() as folder:
        write_model(folder, arguments.shape, arguments.ranks or llama3.ranks_path())
        for name in arguments.engines:
            pipes[name], theirs = context.Pipe()
            context.Process(target=serve, args=(theirs, name, folder, arguments.seconds)).start()
            theirs.close()
        try:
            for pipe in pipes.values():
                pipe.recv()
            for workload in arguments.only or stored:
                rounds = stored[workload][: 1 + arguments.rounds]
                rows += measure(pipes, workload, rounds, arguments.stock_rounds)
            for pipe in pipes.values():
                pipe.send(None)
        finally:
            for pipe in pipes.values():
                pipe.close()
    header = ["Workload", "Engine", "Free tokens/s", "Kept", "By round", "Whole"]
    header += ["First token, ms (free)", "p99 between tokens, ms (free)"]
    header += ["First token from the start, ms (free)"]
    print_table(f"The {arguments.shape} shape, {SEATS} sequences at once", header, rows)


if __name__ == "__main__":
    main()
