"""Resident memory over many distinct schemas, each compiled and walked at random. Linux only.

The schemas differ in their keys, enums, patterns and bounds, so that little can be shared.
With `--regex-bytes`, each constraint is instead a regex of that size.
structgen's memory should level off near the sum of its cache limits.
"""

import gc
import json
import random
import string
import time
from functools import partial

from benchmarks import contenders, harness, llama3
from benchmarks.harness import Failure
from benchmarks.report import print_table
from structgen.grammar.cache import ConstraintCache
from structgen.grammar.positions.store import MaskStore
from structgen.grammar.positions.tables import Retired
from structgen.limits import Limits
from tests.walks import walk

NUM_READINGS = 10


def random_schema(rng: random.Random, depth: int = 0) -> dict:
    def word():
        return "".join(rng.choices(string.ascii_lowercase, k=rng.randint(3, 10)))

    low = rng.randrange(1000)
    match rng.randrange(8 if depth < 2 else 6) if depth else 7:
        case 0:
            return {"type": "string", "maxLength": 5 + low}
        case 1:
            return {"type": "string", "pattern": f"^{word()}-[0-9]{{1,{rng.randint(1, 9)}}}$"}
        case 2:
            return {"enum": [word() for _ in range(rng.randint(2, 12))]}
        case 3:
            kind = rng.choice(["integer", "number"])
            return {"type": kind, "minimum": low, "maximum": low + rng.randrange(1, 10**5)}
        case 4:
            return {"type": "string", "format": rng.choice(["date", "uuid", "ipv4"])}
        case 5:
            return {"type": rng.choice(["boolean", "string", "integer"])}
        case 6:
            items = random_schema(rng, depth + 1)
            return {"type": "array", "items": items, "maxItems": rng.randint(1, 20)}
    properties = {word(): random_schema(rng, depth + 1) for _ in range(rng.randint(2, 8))}
    return {
        "type": "object",
        "properties": properties,
        "required": [name for name in properties if rng.random() < 0.7],
        "additionalProperties": False,
    }


def random_regex(rng: random.Random, size: int) -> str:
    parts: list[str] = []
    while sum(map(len, parts)) < size:
        word = "".join(rng.choices(string.ascii_lowercase, k=rng.randint(3, 9)))
        parts.append(rng.choice([word, f"({word}|{word[::-1]})", f"[a-{word[0]}]", "[0-9]{1,3}"]))
    return "".join(parts)


def time_evictions() -> list[float]:
    """Holds the seconds of structgen's longest eviction so far, without the collector's."""
    longest = [0.0]

    def timed(evict):
        def run(self):
            gc.disable()
            began = time.perf_counter()
            result = evict(self)
            longest[0] = max(longest[0], time.perf_counter() - began)
            gc.enable()
            return result

        return run

    for owner, name in (MaskStore, "_age"), (Retired, "free_some"), (ConstraintCache, "_evict"):
        setattr(owner, name, timed(getattr(owner, name)))
    return longest


def soak(contender, count: int, arguments) -> tuple[list[float], list[dict], float, float]:
    """The MiB gained at each reading, the failures, the seconds taken, and the longest eviction."""
    eviction = time_evictions()
    rng, vocabulary = random.Random(arguments.seed), llama3.vocabulary()
    walk(contender.compile({"regex": "a"})(), vocabulary, rng)
    before, began = harness.baseline_memory_bytes(), time.monotonic()
    readings, failures = [], []
    for number in range(1, count + 1):
        own_rng, size = random.Random(f"{arguments.seed} {number}"), arguments.regex_bytes
        schema = random_regex(own_rng, size) if size else json.dumps(random_schema(own_rng))
        try:
            start = contender.compile({"regex" if size else "json": schema})
            outcome = walk(start(), vocabulary, rng, arguments.tokens)
            if outcome.outcome in ("dead end", "rejected"):
                failures.append(
                    {"outcome": outcome.outcome, "detail": outcome.text, "case": schema}
                )
        except contenders.RefusedError as error:
            failures.append({"outcome": "refused", "detail": str(error), "case": schema})
        while len(readings) < number * NUM_READINGS // count:
            readings.append((harness.memory_bytes() - before) / 2**20)
    return readings, failures, time.monotonic() - began, eviction[0]


def main() -> None:
    parser = harness.new_parser(__doc__, timeout=7200)
    parser.add_argument("--sample", type=int, default=10_000, help="the number of schemas")
    parser.add_argument("--tokens", type=int, default=100, help="the longest walk")
    parser.add_argument("--regex-bytes", type=int, help="use regexes of this size, not schemas")
    arguments = parser.parse_args()
    if arguments.sample < 1:
        parser.error("--sample must be positive")

    rows, work = [], partial(soak, arguments=arguments)
    with harness.failure_log(arguments.failures) as log:
        for name in arguments.contenders:
            [(_, result)] = harness.run_cases(name, work, [arguments.sample], arguments)
            if isinstance(result, Failure):
                log(contender=name, **vars(result))
                rows.append([name, *"-" * NUM_READINGS, result.outcome, "-", "-"])
                continue
            readings, failures, seconds, eviction = result
            for failure in failures:
                log(contender=name, **failure)
            row = [name, *(f"{each:.0f}" for each in readings), len(failures), f"{seconds:.0f}"]
            rows.append([*row, f"{1000 * eviction:.0f}" if eviction else "-"])
    limits = Limits.from_environment()
    bound = (limits.grammar_cache_bytes * 9 // 8 + limits.mask_cache_bytes) >> 20
    counts = [str(-(-arguments.sample * (i + 1) // NUM_READINGS)) for i in range(NUM_READINGS)]
    print_table(
        f"MiB gained after so many schemas; structgen's caches are limited to {bound} MiB",
        ["Contender", *counts, "Failed", "Seconds", "Longest eviction, ms"],
        rows,
    )


if __name__ == "__main__":
    main()
