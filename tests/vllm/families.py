"""Random calls under the masks of each of vLLM's tool formats, read back by its own parser.

`python -m tests.vllm.families [WALKS [SEED]]` prints the table in docs/vllm.md.
"""

import json
import logging
import random
import re
import sys

import numpy as np
from jsonschema import Draft202012Validator

from structgen import GuidedDecodingParams, Vocabulary, compile_grammar
from tests.tokenizers import smollm2

# Those that run without a model's own tokenizer or another package.
PARSERS = [
    *("hermes", "longcat", "llama3_json", "plamo3", "deepseek_v3", "deepseek_v31", "kimi_k2"),
    *("qwen3_coder", "qwen3_xml", "mimo", "glm47", "minimax_m2"),
    *("deepseek_v32", "deepseek_v4", "deepseek_v41"),
]
BYTES = Vocabulary([*(bytes([byte]) for byte in range(256)), None], [256])
MARKER = re.compile(
    r"<\|[\w:]+\|>|<｜[\w▁]+｜>|｜DSML｜|</?(?:\w*:?tool_calls?|arg_key|arg_value)>"
)
TEMPTING = [
    "\n",
    " ",
    "\n\n",
    "null",
    "007",
    "true",
    "é",
    '"',
    "\\n",
    ",",
    "}",
    "]",
    "</parameter>",
]


def record(optional=(), **members):
    required = [name for name in members if name not in optional]
    return {"type": "object", "properties": members, "required": required}


TOOLS = {
    "note": record(["body"], title={"type": "string", "maxLength": 6}, body={"type": "string"}),
    "stock": record(
        code={"type": "string", "pattern": "^[A-C]{2}-[0-9]$"},
        size={"enum": ["s", "m", "x l"]},
        boxes={"type": "integer", "minimum": 4, "maximum": 40, "multipleOf": 4},
    ),
    "tag": record(
        names={"type": "array", "items": {"enum": ["a", "b"]}, "uniqueItems": True, "minItems": 1},
        owner={"type": ["string", "null"], "minLength": 2},
    ),
    "move": record(to={"$ref": "#/$defs/Spot"}, floor={"$ref": "#/$defs/Floor"})
    | {"$defs": {"Spot": record(name={"type": "string"}), "Floor": {"type": "integer"}}},
}


def requests():
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

    tools = [
        {"type": "function", "function": {"name": name, "parameters": schema, "strict": True}}
        for name, schema in TOOLS.items()
    ]
    named = [{"type": "function", "function": {"name": name}} for name in TOOLS]
    for choice in (*named, "required", "auto"):
        yield ChatCompletionRequest(model="m", messages=[], tools=tools, tool_choice=choice)


def tag_of(parser, request):
    request = parser.adjust_request(request)
    made = getattr(request, "_parser_structured_outputs", None) or request.structured_outputs
    return made.structural_tag


def texts_in(node, keys):
    if isinstance(node, dict):
        for key in keys & node.keys():
            yield from [node[key]] if isinstance(node[key], str) else node[key]
    for child in node.values() if isinstance(node, dict) else node:
        if isinstance(child, dict | list):
            yield from texts_in(child, keys)


def random_reply(grammar, tag, rng):
    """It opens a call at once, and then tries closers and padding wherever the masks let it."""
    openers, closers = (list(texts_in(tag, {key})) for key in ("triggers", "end"))
    budget = (grammar.min_tokens() + rng.choice([10, 60, 200])) if not openers else 600
    matcher, bitmask = grammar.matcher(budget), np.zeros((1, 9), dtype=np.int32)
    written, phrase = bytearray(), rng.choice(openers or [""]).encode()
    for _ in range(budget):
        matcher.fill_bitmask(bitmask, 0)
        allowed = np.flatnonzero(np.unpackbits(bitmask.view(np.uint8), bitorder="little")).tolist()
        assert allowed, f"a dead end after {written}"
        if not phrase or phrase[0] not in allowed:
            if 256 in allowed and (len(allowed) == 1 or rng.random() < 0.5):
                return written.decode()
            ends = ["</arg_value>", "</parameter>", "</｜DSML｜parameter>", "</｜DSML｜ parameter>"]
            phrases = rng.choice([TEMPTING, TEMPTING, closers, ends, openers, "abAB-1"])
            phrase = rng.choice([*phrases, "a"]).encode()
            if phrase[:1] == b"" or phrase[0] not in allowed:
                visible = [byte for byte in allowed if 32 < byte < 127]
                phrase = bytes([rng.choice(visible or allowed[:1])]) if allowed != [256] else b""
        assert matcher.accept_token(phrase[0])
        written.append(phrase[0])
        phrase = phrase[1:]
    raise AssertionError(f"not closed within {budget} tokens: {written}")


def whole_calls(parser, request, text):
    return [(call.name, call.arguments) for call in parser.parse(text, request, True)[2] or ()]


def deltas(parser, request, text, tokenizer):
    from tokenizers.decoders import DecodeStream

    token_ids = tokenizer.encode(text, add_special_tokens=False)
    stream, waiting = DecodeStream(skip_special_tokens=False), []
    for index, token_id in enumerate(token_ids, 1):
        waiting.append(token_id)
        if (piece := stream.step(tokenizer.backend_tokenizer, token_id)) is None:
            continue
        delta = parser.parse_delta(piece, waiting, request, [], finished=index == len(token_ids))
        waiting = []
        if delta:
            yield delta


def streamed_calls(parser, request, text, tokenizer):
    calls = {}
    for delta in deltas(parser, request, text, tokenizer):
        for part in delta.tool_calls:
            call = calls.setdefault(part.index, ["", ""])
            if part.function:
                call[0] += part.function.name or ""
                call[1] += part.function.arguments or ""
    return calls.values()


def are_valid(calls):
    try:
        return bool(calls) and all(
            Draft202012Validator(TOOLS[name]).is_valid(json.loads(arguments))
            for name, arguments in calls
        )
    except (KeyError, ValueError):
        return False


def set_up():
    """Turns the plugin on. The parsers' classes by name, and a tokenizer with their markers."""
    from vllm.parser.parser_manager import ParserManager
    from vllm.tokenizers.hf import get_cached_tokenizer
    from vllm.tool_parsers.structural_tag_registry import get_model_structural_tag

    from structgen.vllm import register
    from structgen.vllm.front_end import options

    logging.disable()
    register()
    options.serving = options.ServerOptions({}, describe=False)
    tokenizer = smollm2()
    classes = {name: ParserManager.get_parser(name, enable_auto_tools=True) for name in PARSERS}
    sample = next(requests()).tools
    for kind in classes.values():
        family = kind.tool_parser_cls.structural_tag_model
        tag = get_model_structural_tag(family, sample, "required", False).model_dump_json()
        tokenizer.add_tokens(sorted(set(MARKER.findall(tag + "<arg_key><arg_value>"))))
    tokenizer.add_tokens(["</arg_key>", "</arg_value>"])
    return classes, tokenizer, get_cached_tokenizer(tokenizer)


def results(walks, seed=0):
    """By parser: the number of replies, and those that it did not return as valid calls."""
    (classes, tokenizer, cached), found = set_up(), {}
    for name, kind in classes.items():
        rng, replies, faults = random.Random(f"{name}{seed}"), 0, {"whole": [], "streamed": []}
        for request in requests():
            tag = tag_of(kind(cached, request.tools), request)
            params = GuidedDecodingParams(structural_tag=tag, close_on_limit=True)
            grammar = compile_grammar(params, BYTES)
            for _ in range(walks):
                text, replies = random_reply(grammar, json.loads(tag), rng), replies + 1
                if not are_valid(whole_calls(kind(cached, request.tools), request, text)):
                    faults["whole"].append((str(request.tool_choice), text))
                parser = kind(cached, request.tools)
                if not are_valid(streamed_calls(parser, request, text, tokenizer)):
                    faults["streamed"].append((str(request.tool_choice), text))
        found[name] = replies, faults
    return found


if __name__ == "__main__":
    for name, (replies, faults) in results(*map(int, sys.argv[1:] or [20])).items():
        cells = (f"{replies - len(texts)} of {replies}" for texts in faults.values())
        print(f"| `{name}` | {' | '.join(cells)} |")
        for way, texts in faults.items():
            if texts:
                print(way, {choice for choice, _ in texts}, texts[0], file=sys.stderr)
