"""Processor time for compiles and masks under a family's row, beside vLLM's tag for the same tools.

structgen runs both, each in a process of its own, on the Llama 3 vocabulary. The tools and their
arguments are MaskBench's Glaive cases.
"""

import json
import random

from benchmarks import contenders, harness, tool_calls, workloads
from benchmarks.report import print_table
from structgen.tool_formats import Tool, ToolUse

FAMILIES = {"hermes": "hermes", "qwen3_coder": "qwen_3_coder"}


def both_ways(rng, family, cases):
    """One request, under vLLM's tag and under the row."""
    theirs = workloads.tag_of(FAMILIES[family], cases)
    constraint, text = workloads.as_call(rng, family, theirs, cases)
    tools = [Tool(f"tool_{n}", schema, strict=True) for n, (_, schema, _) in enumerate(cases)]
    ours, token_ids = ToolUse(family, tools).structural_tag(), contenders.token_ids_of(text)
    return (constraint, token_ids), ({"structural_tag": ours}, token_ids)


def main() -> None:
    parser = harness.new_parser(__doc__, timeout=600)
    harness.add_maskbench(parser)
    parser.add_argument("--requests", type=int, default=200)
    parser.set_defaults(only="Glaive", sample=300)
    arguments = parser.parse_args()
    cases = []
    for path in harness.maskbench_paths(arguments):
        entry = json.loads(path.read_bytes())
        if documents := list(map(json.loads, harness.valid_documents(entry))):
            cases.append((path.name, entry["schema"], documents))
    rng, rows = random.Random(arguments.seed), []
    for family in FAMILIES:
        for name, tools in {
            "20 known": lambda: cases[:20],
            "new": lambda: rng.sample(cases, 10),
        }.items():
            pairs = [both_ways(rng, family, tools()) for _ in range(arguments.requests)]
            row, totals = [family, name], []
            for requests in zip(*pairs, strict=True):
                [(_, results)] = harness.run_cases(
                    "structgen", tool_calls.run, [[requests]], arguments
                )
                [(compiling, masking, tokens, whole)] = results
                row.append(f"{1e6 * compiling / tokens:.0f} + {1e6 * masking / tokens:.0f}")
                row.append(f"{whole / len(requests):.0%}")
                totals.append((compiling + masking) / tokens)
            rows.append([*row, f"{totals[1] / totals[0]:.2f}x"])
    header = ["Family", "Tools", "vLLM's tag", "Whole", "Row", "Whole", "Row, of the tag's"]
    print_table("Compiles and masks, in µs a token", header, rows)


if __name__ == "__main__":
    main()
