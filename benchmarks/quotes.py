"""What quotes cost by the size of their source, against llguidance on the same documents.

llguidance gets the schema without `x-quote`, which it would ignore. The source is the project's
own documentation and code. Each size has a process of its own, and the time is the processor's.
"""

import json
import random
import time
from functools import partial
from pathlib import Path

from benchmarks import contenders, harness
from benchmarks.mask_speed import record, token_seconds
from benchmarks.report import print_table

ROOT = Path(__file__).parent.parent
SIZES = (10_000, 100_000)
QUOTES = 10  # in a document
KINDS = {
    "A quote": {},
    "Of 20 to 200 characters": {"minLength": 20, "maxLength": 200},
    "With a pattern": {"pattern": "[a-z]"},
}


def source_of(size: int, repetitive: bool) -> str:
    if repetitive:
        return ("all work and no play " * size)[:size]
    paths = [*sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("structgen/*.py"))]
    return "".join(path.read_text(encoding="utf-8") for path in paths)[:size]


def run(contender, case, seed: int) -> tuple[float, float, float, int]:
    """Seconds for the compile, a whole document and its slowest token, and the bytes it took."""
    kind, size, repetitive = case
    source, rng = source_of(size, repetitive), random.Random(seed)
    starts = [rng.randrange(size - 100) for _ in range(QUOTES)]
    whole_words = [source[i : i + 110].partition(" ")[2].rpartition(" ")[0] for i in starts]
    document = json.dumps({"quotes": whole_words}, ensure_ascii=False)
    token_ids, bitmask = contenders.token_ids_of(document), contenders.new_bitmask()
    quote = {"type": "string", "x-quote": True, **KINDS[kind]}
    schema = json.dumps(record(quotes={"type": "array", "items": quote}))
    before, began = harness.baseline_memory_bytes(), time.process_time()
    matcher = contender.compile({"json": schema}, source=source)()
    compiled = time.process_time() - began
    seconds = token_seconds(matcher, token_ids, bitmask, time.process_time)
    return compiled, sum(seconds), max(seconds), harness.memory_bytes("VmHWM") - before


def main() -> None:
    arguments = harness.new_parser(__doc__, timeout=120).parse_args()
    cases = [(kind, size, False) for kind in KINDS for size in SIZES]
    cases += [("A quote", size, True) for size in SIZES]
    work = partial(run, seed=arguments.seed)
    ours, peer = (
        dict(harness.run_cases(name, work, cases, arguments, fresh=True))
        for name in ("structgen", "llguidance")
    )
    rows = []
    for case in cases:
        kind, size, repetitive = case
        compiled, document, slowest, memory = ours[case]
        rows.append(
            [
                kind + ", from one sentence repeated" * repetitive,
                f"{size // 1000} kB",
                *(f"{1e3 * seconds:.0f}" for seconds in (compiled, document, slowest)),
                f"{(compiled + document) / sum(peer[case][:2]):.1f}x",
                f"{memory / 2**20:.1f}",
            ]
        )
    print_table(
        f"A new source, and a document of {QUOTES} quotes of 100 characters",
        ["String", "Source", "Compile, ms", "Document, ms", "Slowest token", "To the peer", "MiB"],
        rows,
    )


if __name__ == "__main__":
    main()
