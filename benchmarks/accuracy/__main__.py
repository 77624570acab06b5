"""The share of right fields, with no constraint, with xgrammar, and with structgen's features.

Make choices on `--half tune`, and publish the other. Intervals are 95%, from resampling the
items, and a difference is taken item by item.
"""

import argparse
import itertools
import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoTokenizer

from benchmarks.accuracy.decoders import Bench, Free, Output, Structgen, XGrammar
from benchmarks.accuracy.items import HALVES, KINDS, MEANING_KINDS, load_items, load_meaning_items
from benchmarks.accuracy.model import Model
from benchmarks.report import print_table
from structgen import LLM

COMPACT = {"disable_any_whitespace": True}
# Each decoder, and the one that it is compared with.
DECODERS = {
    "No constraint": (Free(), "Defaults"),
    "xgrammar": (XGrammar(), "Defaults"),
    "Defaults": (Structgen(), None),
    "No jumps": (Structgen(jump_forward=False), "Defaults"),
    "One line": (Structgen(options={"whitespace_pattern": " ?"}), "Defaults"),
    "Compact": (Structgen(options=COMPACT), "Defaults"),
    "Compact, no jumps": (Structgen(jump_forward=False, options=COMPACT), "Compact"),
    "Quotes": (Structgen(quotes=True), "Defaults"),
    "Describe": (Structgen(describe=True), "Defaults"),
    "Bare prompt": (Structgen(bare=True), "Defaults"),
    "Bare prompt, describe": (Structgen(bare=True, describe=True), "Bare prompt"),
    "Declared order": (Structgen(options={"key_order": "declared"}), "Defaults"),
    "Plain schema": (Structgen(plain_schema=True), "Defaults"),
}
_FOR_MEANING = ["Declared order", "Plain schema"]
# Each set's items, their kinds, and the decoders that run unless others are asked for.
SETS = {
    "features": (load_items, KINDS, [*(n for n in DECODERS if n not in _FOR_MEANING), "Classify"]),
    "meaning": (load_meaning_items, MEANING_KINDS, ["xgrammar", *_FOR_MEANING]),
}
RESAMPLES = 10_000


def decoded(model_name, dtype, cache, names, items):
    """For each decoder's name, an output for each item."""
    model = Model(model_name, cache / model_name / dtype, getattr(torch, dtype))
    bench = Bench(model, AutoTokenizer.from_pretrained(model_name))
    outputs = bench.run([(DECODERS[name][0], item) for item in items for name in names])
    model.save()
    return {name: outputs[index :: len(names)] for index, name in enumerate(names)}


def classified(model_name, dtype, items):
    """`LLM.classify` on the items, which all have labels."""
    with LLM(model_name, device="cpu", dtype=dtype, in_process=True) as llm:
        return [
            Output(result.label, 0, 0)
            for labels, task in itertools.groupby(items, lambda item: item.labels)
            for result in llm.classify([item.messages() for item in task], labels, use_tqdm=False)
        ]


def counts(items, outputs, counted=lambda item, expected: True):
    """For each item, how many of the counted fields are right, and how many there are."""
    marks = [
        [right for expected, right in item.marks(output.text) if counted(item, expected)]
        for item, output in zip(items, outputs, strict=True)
    ]
    return np.array([(sum(each), len(each)) for each in marks]).T


def share(right, total):
    """In percent, with half the width of its interval."""
    right, total = right[total > 0], total[total > 0]
    draws = np.random.default_rng(0).integers(len(total), size=(RESAMPLES, len(total)))
    low, high = np.quantile(right[draws].sum(1) / total[draws].sum(1), [0.025, 0.975])
    return f"{100 * right.sum() / total.sum():.1f} ± {50 * (high - low):.1f}"


def difference(items, outputs, others):
    (right, total), (others_right, _) = counts(items, outputs), counts(items, others)
    return ("+" if right.sum() > others_right.sum() else "") + share(right - others_right, total)


def row(name, items, kinds, results):
    outputs, other = results[name], DECODERS[name][1]
    columns = [lambda item, _, kind=kind: item.kind == kind for kind in kinds]
    columns += [lambda _, expected: expected is None, lambda *_: True]
    return [
        name,
        *(share(*counts(items, outputs, counted)) for counted in columns),
        f"{difference(items, outputs, results[other])} on {other}" if other in results else "",
        sum(output.num_tokens for output in outputs),
        sum(output.num_passes for output in outputs),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument(
        "--dtype",
        choices=["bfloat16", "float32"],
        default="bfloat16",
        help="float32 is far quicker on a processor without bfloat16 instructions",
    )
    parser.add_argument("--set", choices=SETS, default="features")
    parser.add_argument("--half", choices=HALVES, default="report")
    parser.add_argument("--only", nargs="+", choices=[*DECODERS, "Classify"], metavar="NAME")
    parser.add_argument("--cache", type=Path, help="keeps the model's work: about 2 GB a half")
    arguments = parser.parse_args()
    load, kinds, usual = SETS[arguments.set]
    items = [item for item in load() if item.half == arguments.half]
    wanted = {"Defaults", *(arguments.only or usual)}
    names = [name for name in DECODERS if name in wanted]

    with tempfile.TemporaryDirectory() as scratch:
        cache = arguments.cache or Path(scratch)
        results = decoded(arguments.model, arguments.dtype, cache, names, items)
    header = [*map(str.capitalize, kinds), "Missing values", "All", "Difference"]
    print_table(
        f"Right fields in percent; {len(items)} items; {arguments.model}",
        ["Decoder", *header, "Tokens", "Passes"],
        (row(name, items, kinds, results) for name in names),
    )
    if "Classify" in wanted:
        pairs = zip(items, results["Defaults"], strict=True)
        labelled, greedy = zip(*(pair for pair in pairs if pair[0].labels), strict=True)
        outputs = classified(arguments.model, arguments.dtype, labelled)
        print_table(
            "LLM.classify",
            ["Classification", "Difference on Defaults"],
            [[share(*counts(labelled, outputs)), difference(labelled, outputs, greedy)]],
        )


if __name__ == "__main__":
    main()
