"""`LogitsProcessor` beside xgrammar's and Outlines' processors, on the Llama 3 vocabulary.

Each is called as `generate` calls it, with float32 scores, while the rows follow real documents
that never come twice. The model's time is left out. A schema's first call counts its compile, and
later ones count making the processor. Outlines needs `pip install outlines`.
"""

import argparse
import json
import re
import statistics
import time
from collections import defaultdict
from functools import cache
from pathlib import Path

import torch

from benchmarks import llama3, workloads
from benchmarks.report import print_table

CASES = [(1, 20), (1, 8000), (64, 20), (64, 2000)]  # rows, and tokens in a prompt
MOST_TOKENS = 2000  # in a batch, after which it is cut off


def with_structgen(tokenizer):
    from structgen import GuidedDecodingParams, LogitsProcessor

    return lambda schema: LogitsProcessor(GuidedDecodingParams(json=schema), tokenizer)


def with_xgrammar(tokenizer):
    import xgrammar
    from xgrammar.contrib.hf import LogitsProcessor

    compiler = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo.from_huggingface(tokenizer))
    return lambda schema: LogitsProcessor(compiler.compile_json_schema(schema))


def with_outlines(tokenizer):
    from outlines.backends.outlines_core import OutlinesCoreLogitsProcessor
    from outlines_core import Index, Vocabulary
    from outlines_core.json_schema import build_regex_from_schema

    ids = {token: [index] for index, token in enumerate(llama3.vocabulary().tokens) if token}
    vocabulary = Vocabulary(tokenizer.eos_token_id, ids)
    index = cache(lambda schema: Index(build_regex_from_schema(schema), vocabulary))
    return lambda schema: OutlinesCoreLogitsProcessor(index(schema), "torch")


CONTENDERS = {"structgen": with_structgen, "xgrammar": with_xgrammar, "outlines": with_outlines}


def suits_outlines(schema: str, texts: list[str]) -> bool:
    """It takes minutes to compile long regexes or counted repeats, and has one order of keys."""
    from outlines_core.json_schema import build_regex_from_schema

    try:
        pattern = build_regex_from_schema(schema)
    except ValueError:
        return False
    is_quick = len(pattern) < 2500 and not re.search(r"\{\d*,?\d\d+\}|\\[dw]", pattern)
    return is_quick and len(texts) > 140 and all(map(re.compile(pattern).fullmatch, texts))


def generate(make, schema: str, rows: list[list[int]], prompt_length: int, scores) -> float | None:
    """Processor seconds for a step, or None if a document's token was banned."""
    length, end = max(map(len, rows)), rows[0][-1]
    token_ids = torch.tensor([[0] * prompt_length + r + [end] * (length - len(r)) for r in rows])
    length = min(length, MOST_TOKENS // len(rows))
    began = time.process_time()
    processor = make(schema)
    seconds, fresh = time.process_time() - began, scores.clone()
    for step in range(prompt_length, prompt_length + length):
        input_ids = token_ids[:, :step].contiguous()
        fresh.copy_(scores)
        began = time.process_time()
        masked = processor(input_ids, fresh)
        seconds += time.process_time() - began
        if masked.gather(1, token_ids[:, step, None]).isinf().any():
            return None
    return seconds / length


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path, help="the file that benchmarks.workloads wrote")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--schemas", type=int, default=8, help="that every contender can follow")
    arguments = parser.parse_args()
    tokenizer, texts = llama3.tokenizer(), defaultdict(list)
    for constraint, text in workloads.streams(arguments.path)["32-schemas"]:
        texts[constraint["json"]].append(text)
    makers = {name: CONTENDERS[name](tokenizer) for name in arguments.contenders}
    scores = torch.randn(64, len(tokenizer), generator=torch.Generator().manual_seed(0))

    def step_times(schema: str, texts: list[str], prompt_length: int) -> dict[str, float]:
        rows = [[*row, tokenizer.eos_token_id] for row in tokenizer(texts)["input_ids"]]
        times = {}
        for name, make in makers.items():
            times[name] = generate(make, schema, rows, prompt_length, scores[: len(rows)])
            if times[name] is None:
                raise ValueError(f"{name} bans a token")
        return times

    step_times(json.dumps({"type": "array", "items": {"type": "string"}}), ['["a"]'], 20)
    found = []
    for schema in [each for each in texts if suits_outlines(each, texts[each])]:
        take = texts[schema].pop
        try:
            times = {"A new schema, 1 row": step_times(schema, [take()], 20)}
            for count, length in CASES:
                title = f"{count} row{'s' * (count > 1)}, prompts of {length:,} tokens"
                times[title] = step_times(schema, [take() for _ in range(count)], length)
        except (ValueError, RuntimeError) as error:
            print(f"A schema is left out: {error!s:.100}", flush=True)
            continue
        found.append(times)
        if len(found) == arguments.schemas:
            break
    rows = []
    for title in found[0]:
        means = [statistics.mean(each[title][name] for each in found) for name in makers]
        ratio = f"{means[0] / min(means[1:] or means):.2f}x"
        rows.append([title, *(f"{1000 * mean:.2f}" for mean in means), ratio])
    title = f"Processor time for a step, in ms: the mean over {len(found)} schemas"
    print_table(title, ["Case", *makers, "The first, of the best other's"], rows)


if __name__ == "__main__":
    main()
