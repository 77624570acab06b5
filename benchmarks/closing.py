"""Random walks under the mask, within a token budget: how many end on a valid document.

It takes the MaskBench schemas that have a valid instance of under half the budget. structgen runs
with `close_on_limit=True`; the bare backends have no such option. A walk counts as valid only
if neither python-jsonschema nor jsonschema-rs objects.
"""

import json
import random
from collections import Counter
from functools import partial
from pathlib import Path

from benchmarks import contenders, harness, judge, llama3
from benchmarks.harness import Failure
from benchmarks.report import percent, print_table
from tests.walks import walk

OUTCOMES = (
    "invalid",
    "disputed",
    "unjudged",
    "cut off",
    "dead end",
    "refused",
    "crashed",
    "over time",
)
UNFINISHED = {"length": "cut off", "dead end": "dead end", "rejected": "dead end"}


def has_short_instance(path: Path, max_tokens: int) -> bool:
    documents = harness.valid_documents(json.loads(path.read_bytes()))
    return any(len(contenders.encoding().encode_ordinary(text)) < max_tokens for text in documents)


def failed_walks(contender, path: Path, arguments) -> list[Failure]:
    schema = json.loads(path.read_bytes())["schema"]
    start = contender.compile(
        {"json": json.dumps(schema)},
        close_on_limit=True,
        extra_keys=arguments.extra_keys,
        key_order=arguments.key_order,
    )
    verdict_of = judge.judge_of(judge.as_meant(schema))
    failures = []
    for number in range(arguments.walks):
        rng = random.Random(f"{arguments.seed} {path.name} {number}")
        matcher = start(arguments.budget)
        result = walk(matcher, llama3.vocabulary(), rng, arguments.budget, arguments.closing)
        if result.outcome == "stop":
            verdict, reason = verdict_of(result.data)
        else:
            verdict, reason = UNFINISHED[result.outcome], result.outcome
        if verdict != "valid":
            failures.append(Failure(verdict, f"{reason}: {result.data.decode(errors='replace')}"))
    return failures


def main() -> None:
    parser = harness.new_parser(__doc__, timeout=60)
    harness.add_maskbench(parser)
    parser.add_argument("--budget", type=int, default=400, help="tokens, with the end token")
    parser.add_argument("--walks", type=int, default=1, help="walks a schema")
    parser.add_argument(
        "--closing", type=float, default=0.1, help="a step's chance of preferring a closing token"
    )
    parser.add_argument("--extra-keys", action="store_true")
    parser.add_argument("--key-order", choices=["flexible", "declared", "any"], default="flexible")
    arguments = parser.parse_args()
    if not arguments.maskbench:
        parser.error("--maskbench is required")

    paths = harness.maskbench_paths(arguments)
    paths = [path for path in paths if has_short_instance(path, arguments.budget // 2)]
    total, rows = len(paths) * arguments.walks, []
    work = partial(failed_walks, arguments=arguments)
    with harness.failure_log(arguments.failures) as log:
        for name in arguments.contenders:
            counts = Counter()
            for path, result in harness.run_cases(name, work, paths, arguments):
                for failure in (
                    [result] * arguments.walks if isinstance(result, Failure) else result
                ):
                    counts[failure.outcome] += 1
                    log(contender=name, case=path.name, **vars(failure))
            valid = percent(total - counts.total(), total)
            rows.append([name, valid, *(counts[each] for each in OUTCOMES)])
    print_table(
        f"{total} walks on {len(paths)} schemas, {arguments.budget} tokens each",
        ["Contender", "Valid", *(each.capitalize() for each in OUTCOMES)],
        rows,
    )


if __name__ == "__main__":
    main()
