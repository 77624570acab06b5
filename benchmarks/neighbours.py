"""The throughput that 32 sound requests keep beside each kind of bad one, and beside 32 of it.

The sound ones run in batches, alone and then beside the bad one, which is sent again whenever it
has ended, at most once a second. The tiny default model is the hard case: its steps are so short
that anything which holds up the scheduler shows.
"""

import asyncio
import json
import statistics
import time
from collections import Counter
from collections.abc import Callable
from itertools import product

from benchmarks import hosts
from benchmarks.hosts import Request
from benchmarks.report import print_table
from tests.bad_requests import endless_schema, moody_grammar

NUM_SOUND = 32
TOKENS = 48


def sound(number: int) -> Request:
    """None can end early, so that the batch stays full."""
    words = {"type": "array", "items": {"type": "string", "maxLength": 6}, "minItems": 40}
    schema = {"type": "object", "properties": {f"key{number}": words}, "required": [f"key{number}"]}
    constraints = [
        {"json": schema, "disable_any_whitespace": True},
        {"json": schema},
        {"regex": f"([a-z]{{2,9}} [0-9]{{1,{number + 1}}}; ){{40}}"},
        {"grammar": 'root ::= ([a-z]{1,5} "," | "(" root ")"){40}'},
    ]
    return Request(constraints[number % 4], TOKENS, prompt=f"Request {number}:")


def moody(mood: str) -> Callable[[int], Request]:
    return lambda _: Request({"grammar": moody_grammar(mood)}, TOKENS, {"backend": "moody"})


def bad_requests() -> dict[str, Callable[[int], Request] | None]:
    """Each makes the request with a number."""
    ambiguous = 'root ::= item+\nitem ::= word | "(" root ")"\nword ::= [a-z ]+'
    huge = json.dumps({"enum": [f"value {number:012}" for number in range(1_000_000)]})
    fields = {f"f{number}": {"type": "string"} for number in range(20)}
    form = {"type": "object", "properties": fields, "required": list(fields)}
    branches = (
        {"properties": {"a": {"type": "string"}, f"k{n}": {"const": n}}, "required": ["a", f"k{n}"]}
        for n in range(3000)
    )
    union = json.dumps({"type": "object", "anyOf": list(branches)})
    states = {"type": "string", "pattern": "[a-z].{40}!"}
    surrogate = '{"properties":{"\\ud800":{"minLength":-1}}}'
    return {
        "nothing": None,
        "a free request, for what its rows cost": lambda n: Request({}, 200, seed=n),
        "a mask sleeps 0.4 s": moody("NAP"),
        "a mask hangs with the GIL": moody("HANG"),
        "a mask aborts": moody("ABORT"),
        "a step hangs": moody("STUMBLE"),
        "a backend's compile hangs": moody("DAWDLE"),
        "a compile never ends": lambda n: Request({"json": endless_schema(n)}, TOKENS),
        "an ambiguous grammar": lambda n: Request({"grammar": ambiguous}, 200, seed=n),
        "a pattern of 2**40 states": lambda n: Request({"json": states}, 200, seed=n),
        "closing a form": lambda n: Request({"json": form}, 240, {"close_on_limit": True}, seed=n),
        "a union of 3,000 objects": lambda n: Request({"json": union}, TOKENS, seed=n),
        "a lone surrogate": lambda _: Request({"json": surrogate}, 1),
        "a schema of 22 MB": lambda _: Request({"json": huge}, TOKENS),
    }


async def batches(host, seconds: float) -> tuple[float, set[tuple[str, ...]]]:
    """Tokens a second, and the texts of each batch."""
    began, num_tokens, texts = time.monotonic(), 0, set()
    while not texts or time.monotonic() - began < seconds:
        results = await asyncio.gather(*(host.generate(sound(n)) for n in range(NUM_SOUND)))
        if failed := [result for result in results if result.finish_reason != "length"]:
            raise SystemExit(f"a sound request ended early: {failed[0]}")
        num_tokens += sum(result.num_tokens for result in results)
        texts.add(tuple(result.text for result in results))
    return num_tokens / (time.monotonic() - began), texts


async def pester(host, request: Request, endings: Counter) -> None:
    while True:
        result, _ = await asyncio.gather(host.generate(request), asyncio.sleep(1))
        endings[result.finish_reason] += 1


async def measure(arguments) -> None:
    async with hosts.started(arguments, max_num_seqs=2 * NUM_SOUND) as host:
        await batches(host, 0)
        _, expected = await batches(host, arguments.seconds)
        rows = []
        for (name, make), count in product(bad_requests().items(), arguments.counts):
            if arguments.only and not any(word in name for word in arguments.only):
                continue
            requests = [make(number) for number in range(count)] if make else []
            shares, same, endings = [], True, Counter()
            for _ in range(arguments.rounds):
                alone, _ = await batches(host, arguments.seconds)
                pests = [asyncio.create_task(pester(host, one, endings)) for one in requests]
                beside, texts = await batches(host, arguments.seconds)
                for pest in pests:
                    pest.cancel()
                for outcome in await asyncio.gather(*pests, return_exceptions=True):
                    if not isinstance(outcome, asyncio.CancelledError):
                        raise outcome
                await asyncio.sleep(0.3)  # The aborted work stops.
                shares.append(beside / alone)
                same &= texts <= expected
            ended = ", ".join(f"{count} {reason}" for reason, count in endings.items())
            kept = f"{statistics.median(shares):.0%}"
            rows.append([name, count, kept, f"{alone:.0f}", "yes" if same else "NO", ended or "-"])
            print(*rows[-1], sep=" | ", flush=True)
    print_table(
        f"{NUM_SOUND} sound requests on {arguments.host}, the median of {arguments.rounds} rounds",
        ["Beside", "How many", "Kept", "Tokens/s alone", "Same text", "The bad one ended as"],
        rows,
    )


def main() -> None:
    parser = hosts.new_parser(__doc__)
    parser.add_argument("--seconds", type=float, default=3, help="of each measurement")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--counts", type=int, nargs="+", default=[1, NUM_SOUND], help="of bad ones")
    parser.add_argument("--only", nargs="+", help="the kinds whose names have one of these words")
    asyncio.run(measure(parser.parse_args()))


if __name__ == "__main__":
    main()
