"""Masking logits on a GPU: structgen beside xgrammar's two kernels and vLLM's.

The masks are real: xgrammar's, along a JSON document, over the Llama 3 vocabulary. structgen
and vLLM get them in shuffled order. xgrammar cannot reorder, so it gets them sorted for free.
Every contender's result is first checked against the torch twin.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from types import SimpleNamespace

import numpy as np
import torch

from benchmarks import llama3
from benchmarks.report import print_table
from structgen.masks import MaskLedger, MaskTable, apply_bitmask
from structgen.masks.plain import apply_with_torch
from structgen.vocabulary.mask import Mask, num_words

# Prepares a step, untimed, and returns the call to time.
Step = Callable[[], Callable[[], None]]

FIELDS = {
    "item": {"type": "string"},
    "code": {"type": "string", "pattern": "^[a-z]+$"},
    "count": {"type": "integer"},
    "state": {"enum": ["open", "paid"]},
}
SCHEMA = {"type": "array", "items": {"type": "object", "properties": FIELDS, "required": [*FIELDS]}}
DOCUMENT = [
    {"item": "a small tin of green paint for the shed", "code": "pg", "count": 12, "state": "open"},
    {"item": "two brushes, one wide and one narrow", "code": "brush", "count": 2, "state": "paid"},
]


def real_masks() -> np.ndarray:
    import xgrammar

    vocabulary = llama3.vocabulary()
    tokens = [token or b"" for token in vocabulary.tokens]
    info = xgrammar.TokenizerInfo(tokens, stop_token_ids=list(vocabulary.eos_token_ids))
    matcher = xgrammar.GrammarMatcher(xgrammar.GrammarCompiler(info).compile_json_schema(SCHEMA))
    token_ids = llama3.tokenizer().encode(json.dumps(DOCUMENT), add_special_tokens=False)
    bitmask = torch.zeros(len(token_ids), num_words(len(tokens)), dtype=torch.int32)
    for row, token_id in enumerate(token_ids):
        matcher.fill_next_token_bitmask(bitmask, row)
        assert matcher.accept_token(token_id)
    return bitmask.numpy()


class Batch:
    """One step's logits, and its masks in each form that a contender takes."""

    def __init__(self, pool: np.ndarray, size: int, dtype: torch.dtype) -> None:
        self.rng = np.random.default_rng(size)
        self.size = size
        self.pool = pool
        self.picks = self.rng.integers(len(pool), size=size)
        self.rows = self.rng.permutation(size).astype(np.int32)
        self.bitmask = pool[self.picks]
        self.sorted_bitmask = torch.from_numpy(self.bitmask[np.argsort(self.rows)])
        self.device_rows = torch.from_numpy(self.rows).cuda()
        self.device_bitmask = torch.from_numpy(self.bitmask).cuda()
        self.original = torch.randn(size, llama3.vocabulary().logits_width, device="cuda").to(dtype)
        self.logits = self.original.clone()
        self.expected = self.original.clone()
        apply_with_torch(self.expected, self.device_bitmask, self.device_rows)

    def check(self, name: str, step: Step) -> None:
        self.logits.copy_(self.original)
        step()()
        if not torch.equal(self.logits, self.expected):
            raise SystemExit(f"{name} disagrees with the torch twin at batch {self.size}")


def kernels(batch: Batch) -> dict[str, Step]:
    """Each kernel, with all its inputs on the device."""
    from vllm.v1.worker.gpu.structured_outputs import _apply_grammar_bitmask_kernel as vllm_kernel
    from xgrammar.kernels.apply_token_bitmask_inplace_cuda import apply_token_bitmask_inplace_cuda
    from xgrammar.kernels.apply_token_bitmask_inplace_triton import (
        apply_token_bitmask_inplace_triton,
    )

    logits, bitmask, rows = batch.logits, batch.device_bitmask, batch.device_rows
    in_order = batch.sorted_bitmask.cuda()
    offsets = torch.arange(batch.size + 1, dtype=torch.int32, device="cuda")
    width = logits.shape[1]

    def grid(meta):
        return batch.size, -(-width // meta["BLOCK_SIZE"])

    calls = {
        "structgen": lambda: apply_bitmask(logits, bitmask, rows),
        "xgrammar CUDA": lambda: apply_token_bitmask_inplace_cuda(logits, in_order),
        "xgrammar Triton": lambda: apply_token_bitmask_inplace_triton(logits, in_order),
        "vLLM": lambda: vllm_kernel[grid](
            logits, width, rows, offsets, bitmask, bitmask.stride(0), width, MASK_STRIDE=1
        ),
    }
    return {name: lambda call=call: call for name, call in calls.items()}


def pipelines(batch: Batch, hit_rate: float) -> dict[str, Step]:
    """From the scheduler's message to masked logits, each by its own interface.

    Each step writes its message afresh, untimed: the peers fill a bitmask, and we ask the ledger.
    The column that does count the ledger has no like among the peers'.
    """
    import xgrammar
    from vllm.v1.worker.gpu.structured_outputs import StructuredOutputsWorker

    logits, width = batch.logits, batch.logits.shape[1]
    ledger, table = MaskLedger(width), MaskTable()
    known = [Mask(words, shared=True) for words in batch.pool]
    # The table starts full, so that every miss also pays for an eviction.
    filler = [Mask(batch.pool[0], shared=True) for _ in range(ledger.capacity - len(known))]
    table.apply(logits, ledger.update(filler + known), [-1] * ledger.capacity)

    def next_masks():
        masks = [known[pick] for pick in batch.picks.tolist()]
        for row in batch.rng.permutation(batch.size)[: round(batch.size * (1 - hit_rate))]:
            masks[row] = Mask(masks[row].words.copy(), shared=True)
        return masks

    def from_update():
        update = ledger.update(next_masks())
        return lambda: table.apply(logits, update, batch.rows)

    def from_masks():
        masks = next_masks()
        return lambda: table.apply(logits, ledger.update(masks), batch.rows)

    worker = StructuredOutputsWorker(batch.size, width, logits.device, mask_stride=1)
    input_batch = SimpleNamespace(
        req_ids=[str(row) for row in range(batch.size)],
        cu_num_logits=torch.arange(batch.size + 1, dtype=torch.int32, device="cuda"),
    )
    request_ids = [str(row) for row in batch.rows]
    sorted_picks = batch.picks[np.argsort(batch.rows)]

    def with_vllm():
        bitmask = np.take(batch.pool, batch.picks, axis=0, out=batch.bitmask, mode="clip")
        return lambda: worker.apply_grammar_bitmask(logits, input_batch, request_ids, bitmask)

    def with_xgrammar(bitmask, backend):
        def step():
            np.take(batch.pool, sorted_picks, axis=0, out=bitmask.numpy(), mode="clip")
            return lambda: xgrammar.apply_token_bitmask_inplace(
                logits, bitmask.to("cuda", non_blocking=True), backend=backend
            )

        return step

    return {
        "structgen": from_update,
        "xgrammar CUDA": with_xgrammar(batch.sorted_bitmask, "cuda"),
        "xgrammar Triton": with_xgrammar(batch.sorted_bitmask, "triton"),
        "vLLM": with_vllm,
        "(structgen with its ledger)": from_masks,
        # Open only to a loop that fills its masks in the worker's own process.
        "(xgrammar CUDA, already pinned)": with_xgrammar(batch.sorted_bitmask.pin_memory(), "cuda"),
    }


def device_microseconds(step: Step, repeats: int) -> float:
    """The kernel alone: replayed from a CUDA graph, so that no host time counts."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(20):
            step()()
    times = []
    for _ in range(repeats // 10 + 1):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1000 / 20)
    return statistics.median(times)


def wall_microseconds(step: Step, repeats: int) -> float:
    """From the call until the device has finished."""
    times = []
    for _ in range(repeats):
        call = step()
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e6)
    return statistics.median(times)


def compare(title, batches, contenders_of, measure, repeats) -> None:
    rows = []
    for batch in batches:
        times = {}
        for name, step in contenders_of(batch).items():
            batch.check(name, step)
            batch.check(name, step)
            times[name] = measure(step, repeats)
        ours = times["structgen"]
        best = min(times[name] for name in ("xgrammar CUDA", "xgrammar Triton", "vLLM"))
        ratios = [f"{best / ours:.2f}x", f"{times['vLLM'] / ours:.2f}x"]
        rows.append([batch.size, *(f"{value:.1f}" for value in times.values()), *ratios])
    print_table(title, ["Batch", *times, "Over the fastest peer", "Over vLLM"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, nargs="+", default=[16, 64, 256, 1024])
    parser.add_argument(
        "--dtypes", nargs="+", choices=["bfloat16", "float16", "float32"], default=["bfloat16"]
    )
    parser.add_argument("--hit-rate", type=float, default=0.9)
    parser.add_argument("--repeats", type=int, default=200)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a CUDA device")

    pool, repeats, hit_rate = real_masks(), arguments.repeats, arguments.hit_rate
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; medians in µs")
    for dtype in arguments.dtypes:
        batches = [Batch(pool, size, getattr(torch, dtype)) for size in arguments.batches]
        compare(f"Kernel, {dtype}", batches, kernels, device_microseconds, repeats)
        compare(f"Kernel with its launch, {dtype}", batches, kernels, wall_microseconds, repeats)
        compare(
            f"Host masks to masked logits, {dtype}, {hit_rate:.0%} hits",
            batches,
            lambda batch: pipelines(batch, hit_rate),
            wall_microseconds,
            repeats,
        )


if __name__ == "__main__":
    main()
