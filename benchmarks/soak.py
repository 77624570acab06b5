"""Many mixed requests on random weights, with reasoning, aborts, faults and killed workers.

It fails unless every sound request is served, every "stop" is valid by an independent judge,
memory levels off, and no child process is left. The caches are made small, so that they fill
early and evict throughout.
"""

import asyncio
import json
import os
import random
import re
import string
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import jsonschema
import psutil

from benchmarks import hosts
from benchmarks.hosts import Request, Result
from benchmarks.report import print_table
from tests.bad_requests import endless_schema, moody_grammar

NUM_READINGS = 10
MOST_GROWTH = 1.05  # over the second half of the run
SMALL_LIMITS = {
    "STRUCTGEN_GRAMMAR_CACHE_BYTES": str(8 << 20),
    "STRUCTGEN_MASK_CACHE_BYTES": str(16 << 20),
    "STRUCTGEN_COMPILE_SECONDS": "2",
}
COMPACT = {"disable_any_whitespace": True}


class Case(NamedTuple):
    request: Request
    judge: Callable[[str], object] | None  # None for a request that is bad on purpose


def word(rng: random.Random) -> str:
    return "".join(rng.choices(string.ascii_lowercase, k=rng.randint(1, 4)))


def small_schema(rng: random.Random) -> dict:
    """Its documents are short, so that a random model gets to their end."""
    low = rng.randrange(50)
    values = [
        {"type": "string", "maxLength": rng.randint(1, 6)},
        {"type": "string", "pattern": f"^{word(rng)}[0-9]{{1,{rng.randint(1, 3)}}}$"},
        {"type": "integer", "minimum": low, "maximum": low + rng.randrange(500)},
        {"enum": [word(rng), word(rng), None]},
        {"type": "array", "items": {"enum": [1, 2, 3]}, "uniqueItems": True},
        {"anyOf": [{"type": "boolean"}, {"const": word(rng)}]},
    ]
    properties = {word(rng): rng.choice(values) for _ in range(rng.randint(1, 2))}
    required = [name for name in properties if rng.random() < 0.8]
    return {"type": "object", "properties": properties, "required": required}


def is_valid(schema: dict, text: str) -> bool:
    return jsonschema.Draft202012Validator(schema).is_valid(json.loads(text))


def document(rng: random.Random, **options) -> Case:
    schema = small_schema(rng)
    request = Request({"json": schema} | COMPACT, 48, options)
    return Case(request, lambda text: is_valid(schema, text))


def tool_call(rng: random.Random) -> Case:
    tools = {f"{word(rng)}{number}": small_schema(rng) for number in range(3)}
    tags = [
        {
            "type": "tag",
            "begin": f'<call>{{"name":"{name}","arguments":',
            "content": {"type": "json_schema", "json_schema": schema},
            "end": "}</call>",
        }
        for name, schema in tools.items()
    ]
    calls = {"type": "triggered_tags", "triggers": ["<call>"], "tags": tags}
    calls |= {"at_least_one": True, "stop_after_first": True}
    tag = json.dumps({"type": "structural_tag", "format": calls})

    def judge(text: str) -> bool:
        call = json.loads(re.fullmatch("<call>(.*)</call>", text, re.DOTALL)[1])
        return is_valid(tools[call["name"]], json.dumps(call["arguments"]))

    return Case(Request({"structural_tag": tag} | COMPACT, 80), judge)


def regex(rng: random.Random, **options) -> Case:
    pattern = f"{word(rng)}-[0-9a-f]{{1,{rng.randint(1, 6)}}}(é|🦉)?"
    return Case(Request({"regex": pattern}, 24, options), re.compile(pattern).fullmatch)


def choice(rng: random.Random) -> Case:
    words = [word(rng) for _ in range(4)]
    return Case(Request({"choice": words}, 8), words.__contains__)


def nested(rng: random.Random, **options) -> Case:
    leaf = word(rng)

    def judge(text: str) -> bool:
        return text == "(" * text.count("(") + leaf + ")" * text.count("(")

    return Case(Request({"grammar": f'root ::= "{leaf}" | "(" root ")"'}, 16, options), judge)


def thinking(make: Callable[[random.Random], Case]) -> Callable[[random.Random], Case]:
    def make_one(rng: random.Random) -> Case:
        case = make(rng)
        case.request.thinks = rng.randint(1, 6)
        case.request.max_tokens += 10
        return case

    return make_one


def bad(constraint: dict, **options) -> Case:
    return Case(Request(constraint, 12, options), None)


def moody(mood: str) -> Case:
    return bad({"grammar": moody_grammar(mood)}, backend="moody")


def known(make: Callable[[random.Random], Case]) -> Callable[[random.Random], Case]:
    return lambda rng: make(random.Random(rng.randrange(32)))


# Each kind's weight, and what makes one.
KINDS: dict[str, tuple[float, Callable[[random.Random], Case]]] = {
    "no constraint": (10, lambda rng: Case(Request({}, rng.randint(1, 8)), lambda _: True)),
    "known schema": (20, known(document)),
    "new schema": (15, document),
    "closing": (4, lambda rng: document(rng, close_on_limit=True)),
    "known schema, after reasoning": (5, thinking(known(document))),
    "new schema, after reasoning": (4, thinking(document)),
    "closing, after reasoning": (1, thinking(lambda rng: document(rng, close_on_limit=True))),
    "known tools": (10, known(tool_call)),
    "new tools": (5, tool_call),
    "regex": (12, regex),
    "choice": (15, choice),
    "recursive grammar": (5, known(nested)),
    "new recursive grammar": (3, nested),
    "regex on outlines": (1, lambda rng: regex(rng, backend="outlines")),
    "beside faults in a worker": (1, known(lambda rng: nested(rng, backend="moody"))),
    "malformed": (0.5, lambda rng: bad({"json": {"properties": {"\ud800": {"type": word(rng)}}}})),
    "slow masks": (0.1, lambda _: moody("DOZE")),
    "spoils its grammar": (0.1, lambda _: moody("SPOIL")),
    "a mask aborts": (0.03, lambda _: moody("ABORT")),
    "a mask or step hangs": (0.02, lambda rng: moody(rng.choice(["HANG", "SLEEP", "STUMBLE"]))),
    "a compile crashes": (0.02, lambda _: bad({"regex": "[a-z]+"}, backend="crashes")),
    "a compile hangs": (0.01, lambda _: moody("DAWDLE")),
    "a compile never ends": (0.005, lambda rng: bad({"json": endless_schema(rng.randrange(9))})),
}
ABORTED = 0.03
KILL_EVERY = 500  # requests


def fault_in(case: Case, result: Result) -> str | None:
    if case.judge is None:
        failed = result.finish_reason in ("error", "refused")
        return "a failure with no message" if failed and not result.message else None
    if result.finish_reason not in ("stop", "length"):
        return "a sound request failed"
    with suppress(ValueError, TypeError, KeyError):
        if result.finish_reason == "length" or case.judge(result.text):
            return None
    return "an invalid output"


class Soak:
    def __init__(self, arguments) -> None:
        self.arguments = arguments
        self.endings: dict[str, Counter] = {kind: Counter() for kind in KINDS}
        self.faults: list[str] = []
        self.readings: list[tuple[int, float, float]] = []
        self.seen: set[psutil.Process] = set()
        self.num_done = self.num_killed = 0
        self._numbers = iter(range(arguments.requests))

    async def run(self) -> None:
        async with hosts.started(self.arguments, self.arguments.concurrency, True) as host:
            children = psutil.Process().children(recursive=True)
            self._residents = [
                psutil.Process(),
                *(each for each in children if not is_worker(each)),
            ]
            self.began = time.monotonic()
            await asyncio.gather(*(self._client(host) for _ in range(self.arguments.concurrency)))
            self.seconds = time.monotonic() - self.began
            self.seen.update(psutil.Process().children(recursive=True))

    async def _client(self, host) -> None:
        weights = [weight for weight, _ in KINDS.values()]
        for number in self._numbers:
            if time.monotonic() - self.began > self.arguments.seconds:
                return
            rng = random.Random(f"{self.arguments.seed} {number}")
            (kind,) = rng.choices(list(KINDS), weights)
            case = KINDS[kind][1](rng)
            case.request.seed = number
            patience = rng.expovariate(10) if rng.random() < ABORTED else None
            try:
                result = await asyncio.wait_for(host.generate(case.request), patience)
            except TimeoutError:
                self.endings[kind]["aborted"] += 1
            else:
                self.endings[kind][result.finish_reason] += 1
                if fault := fault_in(case, result):
                    self.faults.append(f"{fault}: {case.request!a} gave {result!a}")
            self.num_done += 1
            if self.num_done % KILL_EVERY == 0:
                self._kill_a_worker(rng)
            if self.num_done % max(self.arguments.requests // NUM_READINGS, 1) == 0:
                self._read_memory()

    def _kill_a_worker(self, rng: random.Random) -> None:
        """Or the template that they are forks of, one time in fifty."""
        with suppress(psutil.NoSuchProcess, IndexError):
            ours = filter(is_worker, psutil.Process().children(recursive=True))
            wants_fork = rng.random() > 0.02
            rng.choice([each for each in ours if is_worker(each.parent()) == wants_fork]).kill()
            self.num_killed += 1

    def _read_memory(self) -> None:
        """Workers come and go, so they are counted apart."""
        processes = {psutil.Process(), *psutil.Process().children(recursive=True)}
        self.seen |= processes - {psutil.Process()}
        host = workers = 0.0
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                mebibytes = process.memory_info().rss / 2**20
                host += mebibytes * (process in self._residents)
                workers += mebibytes * (process not in self._residents)
        self.readings.append((self.num_done, host, workers))
        print(f"{self.num_done} requests: {host:.0f} MiB, and {workers:.0f} in workers", flush=True)


def is_worker(process: psutil.Process | None) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process is not None and "workers.template" in " ".join(process.cmdline())
    return False


def is_left(process: psutil.Process) -> bool:
    """multiprocessing's tracker, which vLLM starts, lives as long as this process by design."""
    with suppress(psutil.NoSuchProcess):
        alive = process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        return alive and "resource_tracker" not in " ".join(process.cmdline())
    return False


def main() -> None:
    parser = hosts.new_parser(__doc__)
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--concurrency", type=int, default=256)
    parser.add_argument("--seconds", type=float, default=float("inf"), help="send none after this")
    parser.add_argument("--seed", type=int, default=0)
    for name, value in SMALL_LIMITS.items():
        os.environ.setdefault(name, value)
    soak = Soak(parser.parse_args())
    asyncio.run(soak.run())

    psutil.wait_procs(list(filter(is_left, soak.seen)), timeout=5)
    soak.faults += [f"a process is left: {process}" for process in filter(is_left, soak.seen)]
    if soak.readings:
        middle, last = soak.readings[len(soak.readings) // 2][1], soak.readings[-1][1]
        if last > MOST_GROWTH * middle:
            soak.faults.append(f"memory grew from {middle:.0f} to {last:.0f} MiB")
    reasons = ["stop", "length", "aborted", "refused", "error"]
    print_table(
        f"{soak.num_done} requests on {soak.arguments.host} in {soak.seconds:.0f} s, "
        f"with {soak.num_killed} workers killed",
        ["Kind", *reasons],
        [[kind, *(ended[reason] for reason in reasons)] for kind, ended in soak.endings.items()],
    )
    print(*soak.faults[:20], f"{len(soak.faults)} faults", sep="\n")
    raise SystemExit(bool(soak.faults))


if __name__ == "__main__":
    main()
