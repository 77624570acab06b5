"""Time on the CPU for `fill_bitmask` and `accept_token`, on the Llama 3 vocabulary.

Warm: one schema, and different documents that the contender has not seen, after as many others.
Cold, with --maskbench: each schema is compiled and gets one valid document, which is also what
a server sees when every request brings a schema of its own.
"""

import gc
import json
import random
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import contenders, harness
from benchmarks.harness import Failure
from benchmarks.report import print_table

TEXT = """amber anchor basket bridge candle canyon copper delta ember fabric garden harbour island
jacket kettle lantern marble needle orchard pepper quartz river saddle timber umbrella velvet
window yarrow zinc Zürich crème a the of with for and small large spare second-hand"""
WORDS = TEXT.split()
CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}


def record(**properties):
    required = list(properties)
    return {
        "type": "object",
        "properties": properties,
        "required": required,
        "additionalProperties": False,
    }


def order_schema(guarded: bool) -> str:
    """With `guarded`, it also has keywords that no bare backend enforces."""
    line = record(
        sku={"type": "string", "pattern": "^[A-Z]{3}-[0-9]{4}$"},
        title={"type": "string", "minLength": 1, "maxLength": 80},
        quantity={"type": "integer", "minimum": 1, "maximum": 500},
        price={"type": "number", "minimum": 0, "maximum": 10000},
    )
    lines = {"type": "array", "items": line, "minItems": 1, "maxItems": 8}
    tags = {"type": "array", "items": {"type": "string", "maxLength": 20}, "maxItems": 6}
    if guarded:
        lines |= {"uniqueItems": True, "contains": {"properties": {"quantity": {"maximum": 9}}}}
        tags |= {"uniqueItems": True}
    schema = record(
        id={"type": "integer", "minimum": 1},
        customer={"type": "string", "minLength": 2, "maxLength": 50},
        placed={"type": "string", "format": "date"},
        state={"enum": ["open", "paid", "shipped", "cancelled"]},
        lines=lines,
        tags=tags,
        note={"anyOf": [{"type": "string", "maxLength": 300}, {"type": "null"}]},
        gift={"type": "boolean"},
    )
    return json.dumps(schema)


def random_order(rng: random.Random) -> str:
    def text(max_words):
        return " ".join(rng.choices(WORDS, k=rng.randint(2, max_words)))

    lines = [
        {
            "sku": "".join(rng.choices("ABCDEFGHIJKLMNOPQRSTUVWXYZ", k=3))
            + f"-{rng.randrange(10000):04}",
            "title": text(6),
            "quantity": rng.randint(1, 500 if index else 9),
            "price": rng.randrange(1_000_000) / 100,
        }
        for index in range(rng.randint(1, 4))
    ]
    order = {
        "id": rng.randint(1, 10**7),
        "customer": text(3).title(),
        "placed": f"{rng.randint(2015, 2030)}-{rng.randint(1, 12):02}-{rng.randint(1, 28):02}",
        "state": rng.choice(["open", "paid", "shipped", "cancelled"]),
        "lines": lines,
        "tags": rng.sample(WORDS, rng.randint(0, 4)),
        "note": rng.choice([None, text(24)]),
        "gift": rng.random() < 0.2,
    }
    return json.dumps(order, ensure_ascii=False)


def token_seconds(matcher, token_ids: list[int], bitmask: np.ndarray, clock) -> list[float]:
    fill, accept = matcher.fill_bitmask, matcher.accept_token
    seconds = []
    for token_id in token_ids:
        began = clock()
        fill(bitmask, 0)
        accepted = accept(token_id)
        seconds.append(clock() - began)
        if not (accepted and bitmask.item(0, token_id >> 5) >> (token_id & 31) & 1):
            raise contenders.RefusedError(f"a valid document was rejected at token {len(seconds)}")
    return seconds


def warm_run(
    contender, guarded: bool, documents: list[list[int]], clock
) -> tuple[np.ndarray, np.ndarray]:
    """Each token's time in the first half of the documents, and in the second."""
    start, bitmask = contender.compile({"json": order_schema(guarded)}), contenders.new_bitmask()
    times = [token_seconds(start(), token_ids, bitmask, clock) for token_ids in documents]
    half = len(times) // 2
    return np.concatenate(times[:half]), np.concatenate(times[half:])


def cold_run(contender, path: Path, clock) -> tuple[float, np.ndarray, float] | None:
    """The compile's time, each token's, and the collector's longest pause meanwhile.

    None if the schema has no valid instance.
    """
    entry = json.loads(path.read_bytes())
    if not (documents := harness.valid_documents(entry)):
        return None
    schema, token_ids = json.dumps(entry["schema"]), contenders.token_ids_of(documents[0])
    times: list[float] = []  # of each collection's start and end
    gc.callbacks.append(lambda *_: times.append(clock()))
    try:
        began = clock()
        matcher = contender.compile({"json": schema}, extra_keys=True)()
        compiling = clock() - began
        tokens = token_seconds(matcher, token_ids, contenders.new_bitmask(), clock)
    finally:
        gc.callbacks.pop()
    return compiling, np.array(tokens), max(np.diff(times)[::2], default=0.0)


def microseconds(seconds: np.ndarray) -> list[str]:
    return [f"{1e6 * each:.1f}" for each in (seconds.mean(), *np.percentile(seconds, [50, 99]))]


def median_run(runs: list):
    failures = [run for run in runs if isinstance(run, Failure)]
    return failures[0] if failures else sorted(runs, key=lambda run: run[1].mean())[len(runs) // 2]


def report_warm(arguments, log) -> None:
    rng = random.Random(arguments.seed)
    texts = [random_order(rng) for _ in range(2 * arguments.documents)]
    documents = [contenders.token_ids_of(text) for text in texts]
    work = partial(warm_run, documents=documents, clock=CLOCKS[arguments.clock])
    runs = defaultdict(list)
    for name in [*arguments.contenders] * arguments.repeats:
        # One at a time, so that they do not slow each other.
        for guarded in (False, True) if name.startswith("structgen") else (False,):
            [(_, result)] = harness.run_cases(name, work, [guarded], arguments, timeout=600)
            runs[f"{name}, guarded schema" if guarded else name].append(result)
    results = {name: median_run(each) for name, each in runs.items()}
    timed = {name: result for name, result in results.items() if not isinstance(result, Failure)}
    best = min((timed[name][1].mean() for name in timed if name in contenders.BARE), default=np.nan)
    rows = []
    for name, result in results.items():
        if isinstance(result, Failure):
            log(set="warm", contender=name, **vars(result))
            rows.append([name, result.outcome, *"----"])
        else:
            first, warm = result
            ratio = f"{best / warm.mean():.2f}x"
            rows.append([name, *microseconds(warm), ratio, microseconds(first)[0]])
    print_table(
        f"Warm: µs a token over {arguments.documents} documents of one schema",
        ["Contender", "Mean", "p50", "p99", "Speed over the fastest peer", "Mean while warming"],
        rows,
    )


def report_cold(arguments, log) -> None:
    paths, results = harness.maskbench_paths(arguments), {}
    work = partial(cold_run, clock=CLOCKS[arguments.clock])
    for name in dict.fromkeys(["llguidance", *arguments.contenders]):
        results[name] = {}
        for path, result in harness.run_cases(name, work, paths, arguments):
            if isinstance(result, Failure):
                log(set="cold", contender=name, case=path.name, **vars(result))
            elif result is not None:
                results[name][path] = result
        paths = [path for path in paths if path in results["llguidance"]]

    def total(name, among):
        return sum(results[name][path][0] + results[name][path][1].sum() for path in among)

    rows = []
    for name, done in results.items():
        if not done:
            rows.append([name, 0, *"--------"])
            continue
        compiles = np.percentile([compiling for compiling, *_ in done.values()], [50, 99])
        rows.append(
            [
                name,
                len(done),
                f"{total(name, done):.2f}",
                f"{total(name, done) / total('llguidance', done):.2f}x",
                *(f"{1000 * each:.1f}" for each in compiles),
                *microseconds(np.concatenate([tokens for _, tokens, _ in done.values()])),
                f"{1000 * max(pause for *_, pause in done.values()):.0f}",
            ]
        )
    print_table(
        f"Cold: compile and one document, over the {len(paths)} schemas that llguidance takes",
        [
            *("Contender", "Finished", "Seconds", "Of llguidance's on those"),
            *("Compile p50, ms", "p99", "Token mean, µs", "p50", "p99"),
            "Longest collection, ms",
        ],
        rows,
    )


def main() -> None:
    parser = harness.new_parser(__doc__, timeout=20)
    harness.add_maskbench(parser)
    parser.add_argument("--documents", type=int, default=256, help="0 skips the warm measure")
    parser.add_argument("--repeats", type=int, default=5, help="warm runs; the median is reported")
    parser.add_argument(
        "--clock",
        choices=CLOCKS,
        default="wall",
        help="cpu suits a busy machine, but is slower to read and misses other processes' work",
    )
    arguments = parser.parse_args()
    with harness.failure_log(arguments.failures) as log:
        if arguments.documents:
            report_warm(arguments, log)
        if arguments.maskbench:
            report_cold(arguments, log)


if __name__ == "__main__":
    main()
