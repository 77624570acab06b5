"""Ordinary constraints that are hard to mask, against llguidance on plain JSON in the same run.

Each case has a process of its own, is compiled once, and gets several different outputs. The
time is the processor's, for `fill_bitmask` and `accept_token`, with no output left out as warm-up.
"""

import json
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from benchmarks import contenders, harness
from benchmarks.harness import Failure
from benchmarks.mask_speed import WORDS, random_order, record, token_seconds
from benchmarks.report import print_table

PLAIN_WORDS = [word for word in WORDS if word.isascii() and word.isalpha()]
JSON_BY_RIGHT_RECURSION = r"""
root ::= value
value ::= "{" members | "[" items | "\"" text | digits | "true" | "false" | "null"
members ::= "\"" text ": " value (", " members | "}")
items ::= "]" | value more
more ::= "]" | ", " value more
text ::= [^"\\] text | "\""
digits ::= [0-9] digits | [0-9] "." digits | [0-9]
"""


@dataclass
class Case:
    name: str
    constraint: dict[str, Any]
    output: Callable[[random.Random], str]
    options: dict[str, Any] = field(default_factory=dict)
    spare_tokens: int | None = None  # closes on a limit of so many more than the output has


def prose(rng: random.Random, count: int) -> str:
    return " ".join(rng.choices(PLAIN_WORDS, k=count))


def password(rng: random.Random) -> str:
    parts = [rng.choice([word, word.title(), f"{rng.randrange(100)}#"]) for word in PLAIN_WORDS]
    return "".join(rng.sample(parts, 28))[:190] + "xY7"


def with_a_match(rng: random.Random) -> str:
    return f"{prose(rng, 50)} x{prose(rng, 20)[:40]}!"


def hosts(rng: random.Random) -> str:
    return json.dumps([f"{prose(rng, 3).replace(' ', '-')}.example.com" for _ in range(10)])


def nested(rng: random.Random) -> str:
    return " ".join(f"{prose(rng, 6)} ({prose(rng, 4)} ({prose(rng, 3)}))" for _ in range(5))


def free_keys(rng: random.Random) -> str:
    keys = (f"{rng.choice(PLAIN_WORDS)}_{index}" for index in range(3000))
    return json.dumps({key: rng.randrange(100) for key in keys})


def person(rng: random.Random) -> str:
    name, about = prose(rng, 2).title(), prose(rng, 25)
    return json.dumps({"name": name, "age": rng.randrange(99), "about": about, "member": True})


def tagged(rng: random.Random) -> str:
    kinds = rng.sample(range(300), 8)
    return json.dumps([{"kind": f"kind{n}", f"field{n}": prose(rng, 3)} for n in kinds])


def matching(name: str, pattern: str, text: Callable[[random.Random], str], **more: Any) -> Case:
    schema = json.dumps({"type": "string", "pattern": pattern, **more})
    return Case(name, {"json": schema}, lambda rng: json.dumps(text(rng)))


def array_of(items: dict[str, Any], **more: Any) -> dict[str, str]:
    return {"json": json.dumps({"type": "array", "items": items, **more})}


RULES = r"(?=.*[a-z])(?=.*[A-Z])(?=.*\d)"
UNION = [
    record(kind={"const": f"kind{n}"}, **{f"field{n}": {"type": "string"}}) for n in range(300)
]
CASES = [
    matching("Password rule", rf"^{RULES}(?!.*(password|admin)).{{8,200}}$", password),
    matching("The same, with no anchors", rf"{RULES}.{{8,200}}", password),
    matching("The same, its length in a look-ahead", rf"(?=^.{{8,200}}$){RULES}.*$", password),
    matching(
        "Words that are banned", r"^(?!.*\b(?:drop|delete)\b).{1,600}$", partial(prose, count=60)
    ),
    matching("Unanchored `[a-z].{40}!`", "[a-z].{40}!", with_a_match),
    matching("The same, with a `maxLength`", "[a-z].{40}!", with_a_match, maxLength=480),
    Case("The same, as a whole regex", {"regex": ".*[a-z].{40}!"}, with_a_match),
    matching(r"`(\w+\s?){1,50}`", r"^(\w+\s?){1,50}$", partial(prose, count=50)),
    matching(
        "Two long counts",
        r"^[a-z ]{1,400}\.[a-z ]{1,400}$",
        lambda rng: f"{prose(rng, 35)}.{prose(rng, 35)}",
    ),
    Case("Host names", array_of({"type": "string", "format": "hostname"}), hosts),
    Case(
        "`uniqueItems`, 200 integers",
        array_of({"type": "integer"}, uniqueItems=True),
        lambda rng: json.dumps(rng.sample(range(2000), 200)),
    ),
    Case("3,000 free keys", {"json": '{"additionalProperties": {"type": "integer"}}'}, free_keys),
    Case(
        "Grammar of words and brackets",
        {"grammar": 'root ::= item+\nitem ::= word | "(" root ")"\nword ::= [a-z ]+'},
        nested,
    ),
    Case(
        "Right recursion, a line",
        {"grammar": r"root ::= text" "\n" r'text ::= [^\n] text | "\n"'},
        lambda rng: prose(rng, 150) + "\n",
    ),
    Case("Right recursion, JSON", {"grammar": JSON_BY_RIGHT_RECURSION}, random_order),
    Case(
        "`close_on_limit`, a union of 300",
        array_of({"anyOf": UNION}),
        tagged,
        {"close_on_limit": True},
        spare_tokens=500,
    ),
]
TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
PERSON = record(name=TEXT, age=WHOLE, about=TEXT, member={"type": "boolean"})
PLAIN = Case("Plain JSON", {"json": json.dumps(PERSON)}, person)


def run(contender, case: Case, outputs: int, seed: int) -> tuple[list[np.ndarray], int]:
    """Each token's time by output, and the growth of the process in bytes."""
    rng, bitmask = random.Random(seed), contenders.new_bitmask()
    documents = [contenders.token_ids_of(case.output(rng)) for _ in range(outputs)]
    before = harness.baseline_memory_bytes()
    start, times = contender.compile(case.constraint, **case.options), []
    for token_ids in documents:
        matcher = start(case.spare_tokens and len(token_ids) + case.spare_tokens)
        times.append(np.array(token_seconds(matcher, token_ids, bitmask, time.process_time)))
    return times, harness.memory_bytes("VmHWM") - before


def main() -> None:
    parser = harness.new_parser(__doc__, timeout=120)
    parser.set_defaults(contenders=["structgen"])
    parser.add_argument("--outputs", type=int, default=5, help="for each case")
    parser.add_argument("--only", default="", help="take the cases with this text in their name")
    arguments = parser.parse_args()
    cases = [case for case in CASES if arguments.only.lower() in case.name.lower()]
    work = partial(run, outputs=100, seed=arguments.seed)
    [(_, (plain, _))] = harness.run_cases("llguidance", work, [PLAIN], arguments)
    unit = np.concatenate(plain).mean()
    work = partial(run, outputs=arguments.outputs, seed=arguments.seed)
    for name in arguments.contenders:
        rows = []
        for case, result in harness.run_cases(name, work, cases, arguments, fresh=True):
            if isinstance(result, Failure):
                rows.append([case.name, f"{result.outcome} {result.detail[-80:]}", *"-----"])
                continue
            times, memory = result
            thirds = zip(*(np.array_split(each, 3) for each in times[1:] or times), strict=True)
            early, _, late = (np.concatenate(third) for third in thirds)
            parts = (np.concatenate(times), times[0], times[-1], early, late)
            rows.append([case.name, *(f"{p.mean() / unit:.1f}x" for p in parts), memory >> 20])
        print_table(
            f"{name}: a token's time, where llguidance's on plain JSON ({1e6 * unit:.0f} µs) is 1x",
            [
                *("Constraint", f"All {arguments.outputs} outputs", "The first", "The last"),
                *("After the first: early third", "Late third", "MiB"),
            ],
            rows,
        )


if __name__ == "__main__":
    main()
