"""Writes real schemas, tools and documents as requests, for `replay` and `tool_calls`.

A request is a `structured_outputs` object and the text that the model will be made to write.
In a workload of known constraints no document comes twice, and in one of new constraints no
constraint does. The tags are vLLM's own.
"""

import argparse
import contextlib
import json
import lzma
import random
import uuid
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

ROUNDS, REQUESTS = 4, 512  # as `load` cuts them
LENGTH = 9000  # of a workload, where the data set has enough
FOR_THE_CPU = "unseen-tools-json"  # It has too few requests to fill a server's seats.
SERVED = "served-tools"  # Its constraint is a chat request's `tools`.
NEWCOMERS = ("sql-grammar", "100-tools", "large-schema", "1000-ids")  # a few requests each
SENTENCE = "I will look that up now and then tell you what the result means for your plan"
SQL = r"""root ::= select ";"
select ::= "SELECT " ("DISTINCT ")? item (", " item)* " FROM " table join* where? group? order?
where ::= " WHERE " cond
group ::= " GROUP BY " column (", " column)*
order ::= " ORDER BY " expr (" ASC" | " DESC")? (" LIMIT " [0-9]+)?
item ::= expr (" AS " [a-z_]+)?
join ::= (" LEFT" | " INNER")? " JOIN " table " ON " cond
cond ::= test ((" AND " | " OR ") test)*
test ::= "NOT " test | "(" cond ")" | expr sign expr | expr " IN (" select ")" | expr null
sign ::= " = " | " < " | " > " | " <> " | " LIKE "
null ::= " IS " "NOT "? "NULL"
expr ::= term ((" + " | " - " | " * " | " / ") term)*
term ::= column | [0-9]+ ("." [0-9]+)? | "'" [^']* "'" | function? "(" expr ")"
function ::= "SUM" | "AVG" | "COUNT" | "MAX"
"""

Request = tuple[dict, str]


def streams(path: Path) -> dict[str, list[Request]]:
    """Each workload's requests, in order."""
    stored = json.loads(lzma.decompress(path.read_bytes()))
    return {
        name: [(constraints[index], text) for index, text in requests]
        for name, (constraints, requests) in stored.items()
    }


def load(path: Path) -> dict[str, list[list[Request]]]:
    """The start of each workload, as rounds of equal size."""
    rounds = {}
    for name, requests in streams(path).items():
        size = min(REQUESTS, len(requests) // ROUNDS)
        rounds[name] = [requests[n * size : (n + 1) * size] for n in range(ROUNDS)]
    return rounds


def save(workloads: dict[str, list[Request]], path: Path) -> None:
    stored = {}
    for name, requests in workloads.items():
        indexes: dict[str, int] = {}
        rows = [(indexes.setdefault(json.dumps(c), len(indexes)), text) for c, text in requests]
        stored[name] = [json.loads(constraint) for constraint in indexes], rows
    path.write_bytes(lzma.compress(json.dumps(stored).encode(), preset=4))


def writer_of(schema: dict):
    """A function that says whether llguidance, and so stock vLLM, can write a document."""
    import llguidance

    grammar = llguidance.grammar_from("json", json.dumps(schema))
    first = llguidance.LLMatcher(llguidance.LLTokenizer("byte"), grammar, log_level=0)
    return lambda text: (
        not first.is_error() and first.deep_copy().consume_tokens(list(text.encode()))
    )


def usable(folder: Path, sizes=range(8000), lengths=range(61, 1200)):
    """Schemas of the size that API users send, with documents that llguidance can write."""
    for path in sorted(folder.glob("*.json")):
        if not sizes.start <= path.stat().st_size <= 12 * sizes.stop:
            continue
        case = json.loads(path.read_bytes())
        if len(json.dumps(case["schema"])) not in sizes or not isinstance(case["schema"], dict):
            continue
        valid = [test["data"] for test in case["tests"] if test["valid"]]
        if fitting := [data for data in valid if len(as_text(data)) in lengths]:
            can_write = writer_of(case["schema"])
            if documents := [data for data in fitting if can_write(as_text(data))]:
                yield path.name, case["schema"], documents


def as_text(document) -> str:
    return json.dumps(document, ensure_ascii=False)


def as_json(rng, case):
    _, schema, documents = case
    return {"json": json.dumps(schema)}, as_text(rng.choice(documents))


def tools_of(cases) -> list[dict]:
    return [
        {
            "type": "function",
            "function": {"name": f"tool_{n}", "parameters": schema, "strict": True},
        }
        for n, (_, schema, _) in enumerate(cases)
    ]


def tag_of(family, cases):
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionToolsParam
    from vllm.tool_parsers.structural_tag_registry import get_model_structural_tag

    tools = [ChatCompletionToolsParam(**tool) for tool in tools_of(cases)]
    return get_model_structural_tag(family, tools, "auto", reasoning=False).model_dump_json()


def as_call(rng, family, tag, cases, words=None):
    """Twenty words, and then a call of one of the tools."""
    n = rng.randrange(len(cases))
    arguments = rng.choice(cases[n][2])
    if family == "hermes":
        call = json.dumps({"name": f"tool_{n}", "arguments": arguments}, ensure_ascii=False)
    else:
        call = f"<function=tool_{n}>\n"
        for key, value in arguments.items():
            raw = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            call += f"<parameter={key}>\n{raw}\n</parameter>\n"
        call += "</function>"
    words = words or " ".join(rng.choices(SENTENCE.split(), k=20))
    return {"structural_tag": tag}, f"{words}.\n<tool_call>\n{call}\n</tool_call>"


def sql_query(rng) -> Request:
    kinds = ["orders", "ships", "ports", "crews"]
    tables = [f"{rng.choice(kinds)}_{n}" for n in rng.sample(range(999), 20)]
    columns = [
        f"{t}.{c}" for t in tables for c in ("id", "name", "total", "created_at", "owner_id")
    ]
    names = {"table": tables, "column": columns}
    rules = [f"{rule} ::= {' | '.join(map(json.dumps, each))}" for rule, each in names.items()]
    a, b = tables[:2]
    return {"grammar": SQL + "\n".join(rules)}, (
        f"SELECT {a}.name, SUM({a}.total * 1.2) AS gross FROM {a} LEFT JOIN {b} ON {a}.owner_id = "
        f"{b}.id WHERE {b}.name LIKE 'North Sea%' AND {a}.id IN (SELECT {b}.owner_id FROM {b} "
        f"WHERE {b}.total > 100) GROUP BY {a}.name ORDER BY SUM({a}.total) DESC LIMIT 10;"
    )


def choice_of_ids(rng) -> Request:
    ids = [str(uuid.UUID(int=rng.getrandbits(128))) for _ in range(1000)]
    properties = {"ids": {"type": "array", "items": {"enum": ids}}}
    schema = {"type": "object", "properties": properties, "required": ["ids"]}
    return {"json": json.dumps(schema)}, as_text({"ids": rng.sample(ids, 4)})


class Unseen:
    """The documents of a case, as a sequence in which `random.choice` never finds one twice."""

    def __init__(self, rng, case, phrases) -> None:
        from benchmarks.documents import Variations

        self._rng, self._seen = rng, set()
        self._variations, self._can_write = Variations(*case[1:], phrases), writer_of(case[1])

    def __len__(self) -> int:
        return 1

    def __getitem__(self, _):
        for _ in range(50):
            document = self._variations.draw(self._rng)
            text = as_text(document)
            fresh = text not in self._seen and len(text) < 1500
            if fresh and self._variations.is_valid(document) and self._can_write(text):
                self._seen.add(text)
                return document
        raise LookupError("the schema has no more documents")


def build(folder: Path, length: int) -> dict[str, list[Request]]:
    from benchmarks.documents import Phrases

    rng = random.Random(1)
    cases = list(usable(folder))
    rng.shuffle(cases)
    phrases = Phrases(document for case in cases for document in case[2])
    tools = [c for c in cases if c[0].startswith("Glaive") and c[1].get("type") == "object"]
    others = [c for c in cases if not c[0].startswith("Glaive")]
    others = list({json.dumps(case[1]): case for case in others}.values())

    def varied(chosen) -> list:
        return [(*case[:2], Unseen(rng, case, phrases)) for case in chosen]

    def many(make, *given, count=length) -> list[Request]:
        requests = []
        while len(requests) < count:
            with contextlib.suppress(LookupError):
                requests.append(make(*given))
        return requests

    def call(family, tag, chosen) -> Request:
        return as_call(rng, family, tag, chosen, phrases.like(rng, "", SENTENCE).rstrip("."))

    def call_among(chosen) -> Request:
        return call("hermes", tag_of("hermes", chosen), chosen)

    def sets(among, size) -> Iterator[list]:
        return (among[first : first + size] for first in range(0, len(among) - size + 1, size))

    known, every_tool = varied(others[:32]), varied(tools)
    unseen = [as_json(rng, case) for case in others[32:]]
    workloads = {
        "32-schemas": many(lambda: as_json(rng, rng.choice(known))),
        "new-schemas": list({text: (schema, text) for schema, text in unseen}.values()),
    }
    for name, family in {"xml": "qwen_3_coder", "json": "hermes"}.items():
        tag = tag_of(family, tools[:20])
        workloads[f"20-tools-{name}"] = many(call, family, tag, varied(tools[:20]))
    offered = {"tools": tools_of(tools[:20])}
    workloads[SERVED] = [(offered, text) for _, text in workloads["20-tools-json"]]
    workloads["new-tools-json"] = many(lambda: call_among(rng.sample(every_tool, 10)))
    # Those sets are new, and most of their tools are not. Here no tool comes twice.
    workloads[FOR_THE_CPU] = [call_among(chosen) for chosen in sets(tools, 10)]
    # The last schemas serve as tools, since a replay seldom gets that far.
    objects = [c for c in others if c[1].get("type") == "object" and len(json.dumps(c[1])) < 3000]
    large = usable(folder, range(40_000, 200_000), range(400, 1200))
    return workloads | {
        "sql-grammar": many(sql_query, rng, count=6),
        "100-tools": [call_among(chosen) for chosen in sets(objects[-600:], 100)],
        "large-schema": [as_json(rng, case) for case in islice(large, 0, 18, 3)],
        "1000-ids": many(choice_of_ids, rng, count=6),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("maskbench", type=Path, help="a folder of MaskBench's JSON files")
    parser.add_argument("out", type=Path, help="the file to write, as compressed JSON")
    parser.add_argument("--length", type=int, default=LENGTH, help="requests in a workload")
    arguments = parser.parse_args()
    save(build(arguments.maskbench, arguments.length), arguments.out)


if __name__ == "__main__":
    main()
