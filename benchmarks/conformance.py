"""How much of JSON Schema each contender gets right.

An instance is generable if each Llama 3 token of it, and then the end token, is in the mask and
accepted. A case passes if exactly its valid instances are generable, so refusing a schema passes
only where every instance is invalid. structgen runs with `extra_keys=True`.

Where structgen warns that it reads a schema for its plain meaning, as with `nullable`, a verdict
may differ from the data's. If both validators give that verdict for the schema so respelled, the
case is counted apart, as "lenient": neither passed nor wrong.
"""

import json
import re
import time
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import contenders, harness, judge, llama3
from benchmarks.harness import Failure
from benchmarks.report import percent, print_table
from structgen.constraint import KEY_ORDERS
from tests.cursor.support import of_schema, tag, triggered, whole

DRAFTS = {
    "draft4": "http://json-schema.org/draft-04/schema#",
    "draft6": "http://json-schema.org/draft-06/schema#",
    "draft7": "http://json-schema.org/draft-07/schema#",
    "draft2019-09": "https://json-schema.org/draft/2019-09/schema",
    "draft2020-12": "https://json-schema.org/draft/2020-12/schema",
}
OUTCOMES = ("refused", "rejects valid", "accepts invalid", "crashed", "over time", "lenient")
BEGIN, END = '<tool_call>\n{"name": "f", "arguments": ', "}\n</tool_call>"


@dataclass
class Case:
    name: str
    constraint: dict[str, Any]
    instances: list[tuple[str, bool]]
    options: dict[str, Any] = field(default_factory=dict)


def schema_case(name: str, schema: Any, tests: list[dict[str, Any]]) -> Case:
    instances = [(json.dumps(test["data"], ensure_ascii=False), test["valid"]) for test in tests]
    return Case(name, {"json": json.dumps(schema)}, instances)


def suite_cases(folder: Path) -> list[Case]:
    """One draft, less remote references, vocabularies, format as annotation, and `optional/`."""
    cases = []
    for path in sorted(folder.glob("*.json")):
        if path.stem in ("refRemote", "vocabulary"):
            continue
        for group in json.loads(path.read_bytes()):
            schema, tests = group["schema"], group["tests"]
            if isinstance(schema, dict):
                schema = {"$schema": DRAFTS[folder.name], **schema}
            if path.stem == "format":
                tests = [test for test in tests if "annotation" not in test["description"]]
            meta = re.search(r'"\$ref": "https?://json-schema\.org/', json.dumps(schema))
            if not (meta or judge.refers_outside(schema)):
                cases.append(schema_case(f"{path.stem}: {group['description']}", schema, tests))
    return cases


def fault_cases(path: Path) -> list[Case]:
    cases = []
    for line in path.read_bytes().splitlines():
        fault = json.loads(line)
        if constraint := fault["constraint"]:
            if "json" in constraint:
                constraint = {"json": json.dumps(constraint["json"])}
            instances = [(text, True) for text in fault["accept"]]
            instances += [(text, False) for text in fault["reject"]]
            request = fault.get("request", {})
            options = {key: request[key] for key in request.keys() & {"whitespace_pattern"}}
            cases.append(Case(fault.get("id", fault["url"]), constraint, instances, options))
    return cases


def tag_around(schema: str) -> dict[str, str]:
    calls = triggered(tag(BEGIN, of_schema(json.loads(schema)), END), triggers=["<tool_call>"])
    return {"structural_tag": json.dumps(whole(calls))}


def mistakes(contender, case: Case | Path, key_order: str, calls: bool) -> list[Failure]:
    if isinstance(case, Path):
        entry = json.loads(case.read_bytes())
        case = schema_case(case.name, entry["schema"], entry.get("tests", []))
    found = _mistakes(contender, case, key_order, in_call=False)
    if calls and "json" in case.constraint:  # It finds the schema's own masks in the cache.
        found += _mistakes(contender, case, key_order, in_call=True)
    return found


def _mistakes(contender, case: Case, key_order: str, in_call: bool) -> list[Failure]:
    options = {"extra_keys": True, "key_order": key_order} if "json" in case.constraint else {}
    constraint = tag_around(case.constraint["json"]) if in_call else case.constraint
    try:
        start = contender.compile(constraint, **options, **case.options)
    except contenders.RefusedError:
        if case.instances and not any(valid for _, valid in case.instances):
            return []
        raise
    found = []
    for text, valid in case.instances:
        token_ids = contenders.token_ids_of(f"One moment.\n{BEGIN}{text}{END}" if in_call else text)
        count = contenders.count_generable(start(), token_ids)
        if valid != (count == len(token_ids)) and _is_lenient(contender, case, text, valid):
            found.append(Failure("lenient", f"{'rejects' if valid else 'accepts'} {text[:2000]}"))
        elif valid and count < len(token_ids):
            before, after = (
                llama3.vocabulary().decode(part).decode(errors="replace")
                for part in (token_ids[:count], token_ids[count:])
            )
            found.append(Failure("rejects valid", f"{before[-120:]} <HERE> {after[:60]}"))
        elif not valid and count == len(token_ids):
            found.append(Failure("accepts invalid", text[:2000]))
    return found


def _is_lenient(contender, case: Case, text: str, valid: bool) -> bool:
    if not isinstance(contender, contenders.Structgen) or "json" not in case.constraint:
        return False
    schema = json.loads(case.constraint["json"])
    meant = judge.as_meant(schema)
    other = "invalid" if valid else "valid"
    return meant != schema and judge.judge_of(meant)(text.encode())[0] == other


def score(title: str, cases: list, orders: list[str], arguments, log) -> None:
    cases = [case for case in cases if arguments.only in case.name]
    rows = []
    for name in arguments.contenders:
        for key_order in orders if name.startswith("structgen") else [""]:
            label = f"{name}, {key_order} order" if key_order else name
            counts, began = Counter(), time.monotonic()
            work = partial(mistakes, key_order=key_order, calls=arguments.calls)
            for case, result in harness.run_cases(name, work, cases, arguments):
                failures = [result] if isinstance(result, Failure) else result
                counts.update({failure.outcome for failure in failures} or {"passed"})
                for failure in failures:
                    log(set=title, contender=label, case=case.name, **vars(failure))
            passed, seconds = percent(counts["passed"], len(cases)), time.monotonic() - began
            rows.append([label, passed, *(counts[each] for each in OUTCOMES), f"{seconds:.0f}"])
    header = ["Contender", "Pass", *(each.capitalize() for each in OUTCOMES), "Seconds"]
    print_table(f"{title}, {len(cases)} cases", header, rows)


def main() -> None:
    parser = harness.new_parser(__doc__, timeout=60)
    harness.add_maskbench(parser)
    parser.add_argument("--suite", type=Path, help="a checkout of JSON-Schema-Test-Suite")
    parser.add_argument("--faults", type=Path, help="reported faults, as JSON lines")
    parser.add_argument(
        "--calls", action="store_true", help="judge each schema alone and then in a tool call's tag"
    )
    parser.add_argument("--key-orders", nargs="+", choices=KEY_ORDERS, default=["flexible", "any"])
    arguments = parser.parse_args()
    if not (arguments.maskbench or arguments.suite or arguments.faults):
        parser.error("give at least one of --maskbench, --suite and --faults")

    sets = {}
    if arguments.faults:
        sets["Reported faults"] = fault_cases(arguments.faults)
    if arguments.suite:
        folders = [arguments.suite / "tests" / draft for draft in DRAFTS]
        if not any(folder.is_dir() for folder in folders):
            parser.error(f"{arguments.suite / 'tests'} has none of {', '.join(DRAFTS)}")
        for folder in filter(Path.is_dir, folders):
            sets[f"Official suite, {folder.name}"] = suite_cases(folder)
    if arguments.maskbench:
        sets["MaskBench"] = harness.maskbench_paths(arguments)
    with harness.failure_log(arguments.failures) as log:
        for title, cases in sets.items():
            score(title, cases, arguments.key_orders, arguments, log)


if __name__ == "__main__":
    main()
