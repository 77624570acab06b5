"""The processor time of a step's masks under SGLang, beside its own two backends, in one run.

Batches of real schemas and documents go through SGLang's `build_grammar_mask` and `accept_token`,
with Llama 3's vocabulary and no model. Applying the masks to logits is left out: see `kernel`.
A known schema has had three requests before, with another document; no measured document, and no
schema, is used twice.
"""

import argparse
import gc
import json
import random
import time
import warnings
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace

import xgrammar
from sglang.srt.constrained.json_schema_validation import validate_xgrammar_json_schema
from sglang.srt.constrained.llguidance_backend import GuidanceBackend
from sglang.srt.constrained.xgrammar_backend import XGrammarGrammarBackend
from sglang.srt.runtime_context import publish
from sglang.srt.sampling import grammar_mask
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.server_args import ServerArgs

from benchmarks import llama3, workloads
from benchmarks.report import print_table
from structgen import ConstraintWarning, GuidedDecodingParams, Vocabulary, compile_grammar
from structgen.sglang import seams
from structgen.sglang.backend import Backend

BYTES = Vocabulary([*(bytes([byte]) for byte in range(256)), None], [256])
_worker_seconds = {}


def cases(folder, seed):
    """Schemas with two documents that every backend can write."""
    compiler = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo([]), cache_enabled=False)
    paths = sorted(folder.glob("*.json"))
    random.Random(seed).shuffle(paths)
    seen = set()
    for path in paths:
        for _, schema, documents in workloads.usable(SimpleNamespace(glob=lambda _, p=path: [p])):
            texts = [json.dumps(each, ensure_ascii=False) for each in documents[:2]]
            if len(own := {json.dumps(schema), *texts}) < 3 or not seen.isdisjoint(own):
                continue
            seen |= own
            try:
                validate_xgrammar_json_schema(schema)
                theirs = compiler.compile_json_schema(json.dumps(schema))
                ours = compile_grammar(GuidedDecodingParams(json=schema), BYTES)
            except (ValueError, RuntimeError):
                continue
            if all(
                xgrammar.GrammarMatcher(theirs).accept_string(text)
                and ours.matcher().accept_bytes(text.encode())
                for text in texts
            ):
                yield json.dumps(schema), texts


def clock(backend):
    """Processor seconds of this process with its threads, plus those of structgen's workers."""
    workers = backend.runner.manager.pool.workers if isinstance(backend, Backend) else ()
    for pid in (each.pid for each in workers if each.pid > 0):
        _worker_seconds[pid] = time.clock_gettime(~pid << 3 | 2)  # Linux's id for its clock
    return time.process_time() + sum(_worker_seconds.values())


def admit(backend, schemas, tokenizer):
    found = []
    for schema in schemas:
        params = SamplingParams(json_schema=schema, max_new_tokens=2048)
        params.normalize(tokenizer)
        request = SimpleNamespace(sampling_params=params, eos_token_ids=(), tokenizer=tokenizer)
        backend.asking = request, None
        found.append(backend.get_cached_or_future_value(("json", schema), False)[0])
    for index, (schema, value) in enumerate(zip(schemas, found, strict=True)):
        if isinstance(value, Future):
            while not value.done():
                time.sleep(0.005)
            found[index] = value.result()
            backend.set_cache(("json", schema), found[index].copy())
    return found


def run(backend, batch, tokenizer):
    """Seconds to admit the batch, seconds for its steps, and its tokens."""
    outputs = [tokenizer.encode(text, add_special_tokens=False) for _, text in batch]
    began = clock(backend)
    running = list(zip(admit(backend, [s for s, _ in batch], tokenizer), outputs, strict=True))
    admitted, step = clock(backend), 0
    while running:
        grammars = [grammar for grammar, _ in running]
        masks = grammar_mask.build_grammar_mask(grammars, vocab_size=len(tokenizer), device="cpu")
        if isinstance(backend, Backend):
            masks.vocab_mask.update()
        for grammar, token_ids in running:
            grammar.accept_token(token_ids[step])
        if isinstance(backend, Backend):
            backend.runner.take_tokens()
            assert not any(grammar.guide.error for grammar in grammars)
            backend.runner.manager.flush()
        step += 1
        running = [each for each in running if step < len(each[1])]
    return admitted - began, clock(backend) - admitted, sum(map(len, outputs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="MaskBench's files")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--batches", type=int, default=2, help="after one that only warms up")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    warnings.simplefilter("ignore", ConstraintWarning)
    tokenizer = llama3.tokenizer()
    tokenizer.additional_stop_token_ids = None
    publish(arguments := ServerArgs(model_path="dummy", device="cpu"), role="scheduler")
    seams.apply("scheduler")
    width, ends = len(tokenizer), [tokenizer.eos_token_id]
    backends = {
        "structgen": Backend(arguments, tokenizer, width, ends),
        "xgrammar": XGrammarGrammarBackend(tokenizer, width, ends),
        "llguidance": GuidanceBackend(tokenizer, n_vocab=width, eos_token_ids=ends),
    }
    gc.freeze()  # as SGLang does once it has started
    results = {(kind, name): [] for kind in ("known", "new") for name in backends}
    found = cases(options.folder, options.seed)
    for number in range(options.batches + 1):
        chosen = [next(found) for _ in range(options.batch)]
        first, second = ([(schema, texts[i]) for schema, texts in chosen] for i in (0, 1))
        for name, backend in backends.items():
            new, _, _, known = (run(backend, b, tokenizer) for b in (first, first, first, second))
            if number:
                results["new", name].append(new)
                results["known", name].append(known)
    rows = []
    for (kind, name), runs in results.items():
        admission, steps, tokens = map(sum, zip(*runs, strict=True))
        figures = (steps, steps + admission)
        rows.append([kind, name, *(f"{1e6 * each / tokens:.1f}" for each in figures)])
    header = ["Schemas", "Backend", "Steps", "With compiles"]
    print_table("Processor time for a token, in microseconds", header, rows)
    backends["structgen"].runner.manager.close()


if __name__ == "__main__":
    main()
