"""Each of vLLM's tool parsers, with the plugin in front of it and without.

`python -m tests.vllm.families [WALKS [SEED]]` prints the table in docs/tool-calls.md.
"""

import importlib.util
import json
import logging
import random
import re
import sys
from collections import Counter

from structgen.limits import Limits
from structgen.tool_formats import FAMILIES, family_of
from tests.tokenizers import smollm2
from tests.tool_formats.support import (
    SCHEMAS,
    are_valid,
    grammar_for,
    random_reply,
    record,
    whole,
    written,
)

MARKER = re.compile(
    r"<\|[\w:\"]+\|?>|<[\w]+\|>|<｜[\w▁]+｜>|｜DSML｜|\[[A-Z_]+\]|<ctrl\d>"
    r"|</?(?:\w*[:_]?tool_calls?|arg_key|arg_value)>"
)
PLAIN = {"city": {"type": "string"}, "days": {"type": "integer"}, "hot": {"type": "boolean"}}
ORDINARY = {"weather": record(**PLAIN), "now": record()}
CALLS = [("weather", {"city": "San José", "days": 3, "hot": True}), ("now", {})]
# The parsers that take one call at most.
SINGLE = ("internlm", "gigachat3")
NO_TEXT = ("llama3_json", "llama4_json", "pythonic", "llama4_pythonic", "olmo3")
NO_TEXT += ("phi4_mini_json", "minicpm5", "xlam")
# What stands before a call, and around text, where the family has messages.
FRAMES = {
    **dict.fromkeys(
        ("muse", "musespark", "muse_glimmer"),
        (" to=weather<|message|>", " to=user<|message|>%s<|eom|><|start|>assistant"),
    ),
    "inkling": ("", "<|content_text|>%s<|end_message|><|message_model|>"),
    "cohere_command4": ("", "<|START_TEXT|>%s<|END_TEXT|>"),
}


def decoded(arguments):
    try:
        return json.loads(arguments or "{}")
    except ValueError:
        return arguments


def request_with(schemas, **more):
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

    functions = [{"name": name, "parameters": schema} for name, schema in schemas.items()]
    tools = [{"type": "function", "function": function} for function in functions]
    return ChatCompletionRequest(model="m", messages=[], tools=tools or None, **more)


class Parsers:
    """Turns the plugin on. The tokenizer has a token for each marker."""

    def __init__(self):
        from vllm.tokenizers.hf import get_cached_tokenizer
        from vllm.tool_parsers import ToolParserManager

        from structgen.vllm import register
        from structgen.vllm.front_end import options

        logging.disable()
        register()
        self._options = options
        self.names = ToolParserManager.list_registered()
        self.raw = smollm2()
        texts = "".join(written(name, CALLS) for name in FAMILIES)
        texts += "<|message|><|eom|><|eot|><|start|><|content_text|><|message_model|><ctrl2>"
        self.raw.add_tokens([*sorted(set(MARKER.findall(texts))), "<think>", "</think>"])
        self.tokenizer = get_cached_tokenizer(self.raw)

    def kind(self, name, plugin=True):
        from vllm.parser.parser_manager import ParserManager

        served = self._options.ServerOptions(
            {}, Limits(), describe=False, constrains_reasoning=False
        )
        self._options.serving = served if plugin else None
        return ParserManager.get_parser(name, enable_auto_tools=True)

    def adjusted(self, kind, request):
        return kind(self.tokenizer, request.tools).adjust_request(request)

    def whole(self, kind, request, text):
        """The content, and the id, name and arguments of each call."""
        token_ids = self.raw.encode(text, add_special_tokens=False)
        _, content, calls = kind(self.tokenizer, request.tools).parse(
            text, request, True, token_ids
        )
        return content or "", [(c.id, c.name, decoded(c.arguments)) for c in calls or ()]

    def pieces(self, text):
        from tokenizers.decoders import DecodeStream

        stream, waiting, pieces = DecodeStream(skip_special_tokens=False), [], []
        for token_id in self.raw.encode(text, add_special_tokens=False):
            waiting.append(token_id)
            if (piece := stream.step(self.raw.backend_tokenizer, token_id)) is not None:
                pieces.append((piece, waiting))
                waiting = []
        return pieces

    def streamed(self, kind, request, pieces):
        parser, content, calls = kind(self.tokenizer, request.tools), [], {}
        for number, piece in enumerate(pieces, 1):
            delta = parser.parse_delta(*piece, request, [], finished=number == len(pieces))
            content += [delta.content] if delta and delta.content else []
            for part in delta.tool_calls if delta else ():
                call = calls.setdefault(part.index, [part.id, part.function.name])
                call.append(part.function.arguments or "")
        found = [(id_, name, json.loads("".join(parts))) for id_, name, *parts in calls.values()]
        return "".join(content), found


def without_ids(reply):
    return reply[0], [call[1:] for call in reply[1]]


def walk(parsers, name, walks, seed):
    """Counts of replies, of the calls in them, and of those that came back right."""
    kind, rng, counts = parsers.kind(name), random.Random(f"{name}{seed}"), Counter()
    for choice in ("auto", "required", {"type": "function", "function": {"name": "find"}}):
        request = parsers.adjusted(kind, request_with(SCHEMAS, tool_choice=choice))
        use = request._structgen.tool_use
        grammar = grammar_for(use, close_on_limit=True)
        for _ in range(walks):
            text = random_reply(grammar, use.family, rng)
            calls = whole(use, text)[2]
            right = are_valid(calls) and (calls or choice == "auto")
            counts.update(replies=1, calls=len(calls))
            counts["whole"] += right and without_ids(parsers.whole(kind, request, text))[1] == calls
            streamed = parsers.streamed(kind, request, parsers.pieces(text))
            counts["streamed"] += right and without_ids(streamed)[1] == calls
    return counts


def differences(parsers, name):
    """Ordinary replies that the two read differently: the text, and both readings."""
    ours, found = parsers.kind(name), []
    request = parsers.adjusted(ours, request_with(ORDINARY))
    family = request._structgen.tool_use.family
    theirs, (header, frame) = parsers.kind(name, plugin=False), FRAMES.get(name, ("", "%s"))
    # Whether Muse's last line end is content differs between releases.
    kinds = 1 if name in NO_TEXT else 2 if name.startswith("muse") else 3
    for said in ("", "Let me look.", "Let me look.\n")[:kinds]:
        calls = written(family, CALLS[: 1 if name in SINGLE else 2])
        calls = calls.replace("end｜><｜tool▁call▁begin", "end｜>\n<｜tool▁call▁begin")
        text = (frame % said if said else "") + header + calls
        both = (
            parsers.whole(ours, request, text),
            parsers.whole(theirs, request_with(ORDINARY), text),
        )
        if "NUMBER" not in family_of(family).id:
            both = tuple(map(without_ids, both))
        if both[0] != both[1] or not both[0][1]:
            found.append((text, *both))
    return found


def results(walks, seed=0):
    """By parser: its counts and differences, or None where it has no row or cannot be loaded."""
    parsers = Parsers()
    found = dict.fromkeys(parsers.names)
    for name in filter(FAMILIES.__contains__, parsers.names):
        if "cohere" not in name or importlib.util.find_spec("cohere_melody"):
            found[name] = walks and walk(parsers, name, walks, seed), differences(parsers, name)
    return found


if __name__ == "__main__":
    for name, result in results(*map(int, sys.argv[1:] or [10])).items():
        counts, different = result or (Counter(), None)
        cells = [counts[key] for key in ("replies", "calls", "whole", "streamed")]
        agrees = "Not run" if different is None else "No" if different else "Yes"
        print(f"| `{name}` | {' | '.join(map(str, cells))} | {agrees} |")
        for each in different or ():
            print(name, *map(repr, each), sep="\n    ", file=sys.stderr)
