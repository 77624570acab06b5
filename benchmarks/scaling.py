"""Time and memory as a constraint grows tenfold. Linear growth is a ratio of about 10, or less.

Each case runs in a fresh process: a compile, and one document that is as large as the constraint
allows. Memory is the rise of the process's peak. Linux only.
"""

import json
import random
import time

from benchmarks import contenders, harness
from benchmarks.harness import Failure
from benchmarks.mask_speed import WORDS, record
from benchmarks.report import print_table


def properties(count: int, required: bool):
    kinds = [("string", "some text"), ("integer", 12), ("boolean", True)]
    members = {f"{WORDS[i % len(WORDS)]}_{i}": kinds[i % len(kinds)] for i in range(count)}
    schema = {
        "type": "object",
        "properties": {name: {"type": kind} for name, (kind, _) in members.items()},
        "required": list(members) if required else [],
        "additionalProperties": False,
    }
    document = {name: value for name, (_, value) in members.items()}
    return {"json": json.dumps(schema, ensure_ascii=False)}, json.dumps(
        document, ensure_ascii=False
    )


def labels(count: int) -> list[str]:
    rng = random.Random(0)
    return [f"{' '.join(rng.choices(WORDS, k=2))} {index}" for index in range(count)]


def choices(count: int):
    return {"choice": labels(count)}, labels(count)[-1]


def enum(count: int):
    schema, document = {"enum": labels(count)}, labels(count)[-1]
    return {"json": json.dumps(schema, ensure_ascii=False)}, json.dumps(
        document, ensure_ascii=False
    )


def max_length(count: int):
    text = " ".join(random.Random(0).choices(WORDS, k=count))[:count]
    schema = {"type": "string", "maxLength": count}
    return {"json": json.dumps(schema)}, json.dumps(text, ensure_ascii=False)


def array_of(items: dict, document: list, **keywords):
    schema = {"type": "array", "items": items, **keywords}
    return {"json": json.dumps(schema)}, json.dumps(document, ensure_ascii=False)


def unique_string(count: int):
    text = " ".join(random.Random(0).choices(WORDS, k=count))
    return array_of({"type": "string"}, [text], uniqueItems=True)


def unique_objects(count: int):
    item = record(id={"type": "integer"}, name={"type": "string"})
    document = [{"id": index, "name": label} for index, label in enumerate(labels(count))]
    return array_of(item, document, uniqueItems=True)


def any_of(count: int):
    options = [record(kind={"const": label}, text={"type": "string"}) for label in labels(count)]
    document = [{"kind": label, "text": "some text"} for label in labels(count)[::10]]
    return array_of({"anyOf": options}, document)


FAMILIES = {
    "required properties": (lambda count: properties(count, required=True), 100),
    "optional properties": (lambda count: properties(count, required=False), 100),
    "choices": (choices, 1000),
    "enum": (enum, 1000),
    "maxLength": (max_length, 5000),
    "words in a unique string": (unique_string, 2000),
    "unique objects": (unique_objects, 100),
    "anyOf objects": (any_of, 300),
}


def measure(contender, case: tuple[str, int]) -> tuple[float, float, float]:
    """Milliseconds to compile, milliseconds for the document, and MiB."""
    family, size = case
    constraint, document = FAMILIES[family][0](size)
    token_ids = contenders.token_ids_of(document)
    before, began = harness.baseline_memory_bytes(), time.perf_counter()
    matcher = contender.compile(constraint)()
    compiled = time.perf_counter()
    if contenders.count_generable(matcher, token_ids) < len(token_ids):
        raise contenders.RefusedError("a valid document was rejected")
    ended = time.perf_counter()
    memory = (harness.memory_bytes("VmHWM") - before) / 2**20
    return 1000 * (compiled - began), 1000 * (ended - compiled), memory


def cells(small, large) -> list[str]:
    if isinstance(small, Failure):
        return [small.outcome, "-", "-"]
    if isinstance(large, Failure):
        return [f"{value:.1f} → {large.outcome}" for value in small]
    return [
        f"{first:.1f} → {second:.1f}" + (f" ({second / first:.1f}x)" if first > 0 else "")
        for first, second in zip(small, large, strict=True)
    ]


def main() -> None:
    parser = harness.new_parser(__doc__, timeout=60)
    parser.add_argument("--only", default="", help="take the families with this text in their name")
    arguments = parser.parse_args()
    only = arguments.only.lower()
    sizes = {name: size for name, (_, size) in FAMILIES.items() if only in name.lower()}
    cases = [(family, factor * size) for family, size in sizes.items() for factor in (1, 10)]

    results = {}
    with harness.failure_log(arguments.failures) as log:
        for name in arguments.contenders:
            results[name] = dict(harness.run_cases(name, measure, cases, arguments, fresh=True))
            for case, result in results[name].items():
                if isinstance(result, Failure):
                    log(contender=name, case=case, **vars(result))
    rows = [
        [f"{family}, {size} → {10 * size}", name, *cells(got[family, size], got[family, 10 * size])]
        for family, size in sizes.items()
        for name, got in results.items()
    ]
    header = ["Constraint", "Contender", "Compile, ms", "Document, ms", "Memory, MiB"]
    print_table("Growth with size", header, rows)


if __name__ == "__main__":
    main()
