"""Writes real schemas, tools and documents as requests, for `replay` and `tool_calls`.

A request is a `structured_outputs` object and the text that the model will be made to write.
Each workload has four rounds, of which the first only warms up. The tags are vLLM's own.
"""

import argparse
import json
import lzma
import random
from pathlib import Path

ROUNDS, REQUESTS = 4, 512
FOR_THE_CPU = "unseen-tools-json"  # It has too few requests to fill a server's seats.
SENTENCE = "I will look that up now and then tell you what the result means for your plan"


def load(path: Path) -> dict[str, list[list[tuple[dict, str]]]]:
    workloads = json.loads(lzma.decompress(path.read_bytes()))
    # The same documents under a constraint that bans nothing: the cost of the path itself.
    anything = [
        [({"regex": r"[\s\S]*"}, text) for _, text in requests]
        for requests in workloads["32-schemas"]
    ]
    return {"any-text": anything} | workloads


def usable(folder: Path):
    """Schemas of the size that API users send, with documents that llguidance can write."""
    import llguidance

    tokenizer = llguidance.LLTokenizer("byte")
    for path in sorted(folder.glob("*.json")):
        if path.stat().st_size > 100_000:
            continue
        case = json.loads(path.read_bytes())
        schema = json.dumps(case["schema"])
        if len(schema) > 8000 or not isinstance(case["schema"], dict):
            continue
        first = llguidance.LLMatcher(
            tokenizer, llguidance.grammar_from("json", schema), log_level=0
        )
        documents = []
        for test in case["tests"] if not first.is_error() else []:
            text = json.dumps(test["data"], ensure_ascii=False)
            fits = test["valid"] and 60 < len(text) < 1200
            if fits and first.deep_copy().consume_tokens(list(text.encode())):
                documents.append(test["data"])
        if documents:
            yield path.name, case["schema"], documents


def as_json(rng, case):
    _, schema, documents = case
    return {"json": json.dumps(schema)}, json.dumps(rng.choice(documents), ensure_ascii=False)


def tag_of(family, cases):
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionToolsParam
    from vllm.tool_parsers.structural_tag_registry import get_model_structural_tag

    tools = [
        ChatCompletionToolsParam(
            function={"name": f"tool_{n}", "parameters": schema, "strict": True}
        )
        for n, (_, schema, _) in enumerate(cases)
    ]
    return get_model_structural_tag(family, tools, "auto", reasoning=False).model_dump_json()


def as_call(rng, family, tag, cases):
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
    words = " ".join(rng.choices(SENTENCE.split(), k=20))
    return {"structural_tag": tag}, f"{words}.\n<tool_call>\n{call}\n</tool_call>"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("maskbench", type=Path, help="a folder of MaskBench's JSON files")
    parser.add_argument("out", type=Path, help="the file to write, as compressed JSON")
    arguments = parser.parse_args()

    rng = random.Random(1)
    cases = list(usable(arguments.maskbench))
    rng.shuffle(cases)
    tools = [c for c in cases if c[0].startswith("Glaive") and c[1].get("type") == "object"]
    others = [c for c in cases if not c[0].startswith("Glaive")]
    known, unseen = others[:32], others[32:]

    def call_among(chosen):
        return as_call(rng, "hermes", tag_of("hermes", chosen), chosen)

    def rounds(make, count, *given):
        return [[make(*given) for _ in range(count)] for _ in range(ROUNDS)]

    per_round = min(REQUESTS, len(unseen) // ROUNDS)
    workloads = {
        "32-schemas": rounds(lambda: as_json(rng, rng.choice(known)), REQUESTS),
        "new-schemas": rounds(lambda: as_json(rng, unseen.pop()), per_round),
    }
    for name, family in {"json": "hermes", "xml": "qwen_3_coder"}.items():
        tag = tag_of(family, tools[:20])
        workloads[f"20-tools-{name}"] = rounds(as_call, REQUESTS, rng, family, tag, tools[:20])
    workloads["new-tools-json"] = rounds(lambda: call_among(rng.sample(tools, 10)), REQUESTS // 2)
    # Those sets are new, and most of their tools are not. Here no tool comes twice.
    sets = (tools[first : first + 10] for first in range(0, len(tools), 10))
    workloads[FOR_THE_CPU] = rounds(lambda: call_among(next(sets)), len(tools) // 10 // ROUNDS)
    arguments.out.write_bytes(lzma.compress(json.dumps(workloads).encode(), preset=3))


if __name__ == "__main__":
    main()
