"""Processor time for the compiles and masks of tool calls, on the Llama 3 vocabulary.

Each request of a workload is compiled, or found in the contender's cache, and then written token
by token. Every round counts, the first too. Time in all of a contender's threads counts.
Each contender gets what it would in a server: xgrammar vLLM's tag, and structgen the family's row.
"""

import json
import re
import time
from functools import cache
from pathlib import Path

from benchmarks import contenders, harness, workloads
from benchmarks.report import print_table
from structgen.tool_formats import Tool, ToolUse

WORKLOADS = ["20-tools-json", "20-tools-xml", "new-tools-json", workloads.FOR_THE_CPU]


@cache
def as_row(tag: str) -> str:
    """The plugin's tag for the tools in one of vLLM's."""
    calls = json.loads(tag)["format"]["tags"]
    schemas = {re.search(r"tool_\d+", c["begin"])[0]: c["content"]["json_schema"] for c in calls}
    family = "hermes" if calls[0]["content"]["style"] == "json" else "qwen3_coder"
    return ToolUse(family, [Tool(*each, strict=True) for each in schemas.items()]).structural_tag()


def run(contender, rounds) -> list[tuple[float, float, int, int]]:
    """For each round: seconds to compile, seconds for masks, tokens, and calls that were whole."""
    results, bitmask = [], contenders.new_bitmask()
    for requests in rounds:
        compiling = masking = tokens = whole = 0
        for constraint, token_ids in requests:
            began = time.process_time()
            matcher = contender.compile(constraint, extra_keys=True, key_order="any")()
            compiled = time.process_time()
            fill, accept, count = matcher.fill_bitmask, matcher.accept_token, 0
            for token_id in token_ids:
                fill(bitmask, 0)
                if not accept(token_id):
                    break
                count += 1
            masking += time.process_time() - compiled
            compiling += compiled - began
            tokens += count
            whole += count == len(token_ids)
        results.append((compiling, masking, tokens, whole))
    return results


def main() -> None:
    parser = harness.new_parser(__doc__, timeout=1800)
    parser.set_defaults(contenders=["structgen", "xgrammar"])
    parser.add_argument("path", type=Path, help="the file that benchmarks.workloads wrote")
    parser.add_argument("--only", nargs="+", default=WORKLOADS, help="workloads")
    parser.add_argument("--requests", type=int, help="take so many of each round")
    parser.add_argument("--same-tag", action="store_true", help="give structgen vLLM's tag too")
    arguments = parser.parse_args()
    stored, rows = workloads.load(arguments.path), []
    for name in arguments.only:
        means = {}
        for contender in arguments.contenders:
            tag_of = as_row if contender.startswith("structgen") and not arguments.same_tag else str
            rounds = [
                [
                    ({"structural_tag": tag_of(c["structural_tag"])}, contenders.token_ids_of(text))
                    for c, text in requests[: arguments.requests]
                ]
                for requests in stored[name]
            ]
            [(_, results)] = harness.run_cases(contender, run, [rounds], arguments)
            if isinstance(results, harness.Failure):
                raise SystemExit(f"{contender} on {name}: {results}")
            compiling, masking, tokens, whole = map(sum, zip(*results, strict=True))
            means[contender] = (compiling + masking) / tokens
            each = (compiling / tokens, masking / tokens, sum(results[-1][:2]) / results[-1][2])
            share = f"{whole / sum(map(len, rounds)):.0%}"
            rows.append([name, contender, share, *(f"{1e6 * seconds:.1f}" for seconds in each)])
        for row, mean in zip(rows[-len(means) :], means.values(), strict=True):
            row.append(f"{mean / means.get('xgrammar', mean):.2f}x")
    header = ["Workload", "Contender", "Whole", "Compile", "Masks", "Both, last round"]
    print_table("Processor time, in µs a token", [*header, "Both, of xgrammar's"], rows)


if __name__ == "__main__":
    main()
