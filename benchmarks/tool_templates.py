"""Whether the calls that real chat templates write are generable, and come back unchanged.

Give it folders of Jinja templates, such as vLLM's examples/, llama.cpp's models/templates/ and
TRL's trl/chat_templates/. A template's name tells its family. It exits with 1 on a mismatch.
"""

import argparse
import json
import re
import sys
from collections import defaultdict
from contextlib import suppress
from functools import cache
from pathlib import Path

from jinja2.sandbox import SandboxedEnvironment

from benchmarks.report import print_table
from structgen.tool_formats import Tool, ToolUse
from tests.tool_formats.support import grammar_for, streamed, whole

# The first pattern that a template's name holds gives its row.
ROWS = {
    "apertus": "apertus",
    "seed-oss": "seed_oss",
    "cohere2moe": "cohere_command4",
    "command-r7b": "cohere_command3",
    "glm-4.6|glm4moe": "glm45",
    "glm-?4.7|glm5|spark2.5": "glm47",
    "ling-3": "ling3",
    "laguna": "poolside_v1",
    "gigachat3": "gigachat3",
    "k2-horizon": "k2_horizon",
    "kimi-k2": "kimi_k2",
    "kimi-k3": "kimi_k3",
    "lfm2": "lfm2",
    "minimax-m2": "minimax_m2",
    "minimax-m3": "minimax_m3",
    "mistral.nemo|mistral_7b|template_mistral": "mistral_v3",
    "mistral|ministral": "mistral",
    "stepfun": "step3p5",
    "qwen3.?coder|qwen3[._][568]|nemotron.3.(?!super.49)|lfm3|minicpmv4": "qwen3_coder",
    "v4_1_flash": "deepseek_v41",
    "deepseek-v4": "deepseek_v4",
    "deepseek-v3.2": "deepseek_v32",
    "deepseek-?v3.?1|deepseekv3_v[56]": "deepseek_v31",
    "deepseek.?(v3|r1)": "deepseek_v3",
    "xlam": "xlam",
    "hermes|qwen|bielik|mimo-vl|reka": "hermes",
    "granite-4": "granite4",
    "granite_20b": "granite-20b-fc",
    "granite": "granite",
    "functiongemma": "functiongemma",
    "gemma-?4|diffusion_gemma": "gemma4",
    "llama4_json": "llama4_json",
    "llama4_pythonic": "llama4_pythonic",
    "pythonic|toolace": "pythonic",
    "meta-llama|llama3.[12]": "llama3_json",
    "muse.glimmer": "muse_glimmer",
    "muse.spark": "musespark",
    "minicpm5": "minicpm5",
    "hy3": "hy_v3:opensource",
    "inkling": "inkling",
    "olmo3": "olmo3",
    "hunyuan": "hunyuan_a13b",
    "internlm": "internlm",
    "template_phi4_mini": "phi4_mini_json",
}
# The cases in which a template writes what cannot be read back as it was given.
FAULTY = {
    "seed-oss": "lines",  # A value's last line end looks like Qwen's padding.
    "lfm2": "quotes",  # Some escape nothing.
    "minimax-m3": "null",  # It leaves the argument out.
    "qwen3_coder_v2": "nested|free object",  # Python's literals, where Qwen's others write JSON.
    "gemma3_pythonic": "plain|text before|several|numbers|nested|empty|non-ASCII",  # No commas.
    "llama3.2_pythonic|toolace": "plain|several|numbers|empty|non-ASCII|lines|quotes",  # No quotes.
    "llama4_pythonic": "numbers|booleans|null|nested|free object|empty|quotes",  # All are strings.
    "llama4": "text before",  # Nothing marks the call, so it is text.
    "template_phi4_mini": ".*",  # No marker, and no JSON.
}
# What ends a turn. It is a stop token, and no part of the reply.
END = re.compile(
    r"<\|(im_end|eot_id|eom_id|eot|end_of_text|endoftext|end_of_msg|role_end|eos|end)\|>|<EOS>|<sep>"
    r"|<seed:eos>|<\|END_OF_TURN_TOKEN\|>|\[e~\[|<｜(end▁of▁sentence|hy_eos:\w+)｜>|</assistant>"
    r"|<turn\|>|<end_of_turn>|<\|ifm\|im_end\|>"
)
# What begins the assistant's turn, up to the end of its empty reasoning.
START = re.compile(
    r"(?s).*?(assistant(<\|end_header_id\|>|<\|header_end\|>)\n\n|(<\|im_start\|>|<seed:bos>)assistant\n"
    r"|assistant<\|(im_middle|end_of_role)\|>|assistant<\|role_sep\|>\n|<\|start\|>assistant"
    r"|<\|(assistant|assistant_start|CHATBOT_TOKEN|Bot|extra_0|message_model)\|>|\[/INST\]|\]~b\]ai\n"
    r"|<｜\w*Assistant[:\w]*｜>|<assistant>|ASSISTANT(</role>|:\n)|<sep>assistant:|<\|turn>model\n"
    r"|<start_of_turn>model|<\|ifm\|im_start\|>assistant|<\|close\|>think<\|sep\|>)"
    r"(.*?(</(\w+[:|])?think(:\w+)?>|<channel\|>))?"
)


def described(kind, **more):
    return {"type": kind, "description": "A value.", **more}


TEXT = described("string")
STOP = described("object", properties={"city": TEXT, "days": described("integer")})
PARAMETERS = {
    "text": TEXT,
    "count": described("integer"),
    "ratio": described("number"),
    "fast": described("boolean"),
    "limit": described(["integer", "null"]),
    "mode": described("string", enum=["read", "écrire"]),
    "tags": described("array", items={"type": "string"}),
    "stops": described("array", items=STOP),
    "extra": described("object", additionalProperties=True),
}
SCHEMAS = {
    "act": {"type": "object", "properties": PARAMETERS, "required": []},
    "get_time": {"type": "object", "properties": {}, "required": []},
}
# Some templates cannot show every schema, and none writes a call by what it shows.
SHOWN = {"type": "object", "properties": {"text": TEXT}, "required": []}
TOOLS = [Tool(name, schema, strict=True) for name, schema in SCHEMAS.items()]
PLAIN = ("act", {"text": "Oslo, 007", "mode": "read"})
STOPS = [{"city": "San José", "days": 3}, {"city": "it's"}]
SAID = "Let me look."
CASES = {
    "plain": [PLAIN],
    "text before": [PLAIN],
    "no arguments": [("get_time", {})],
    "several": [PLAIN, ("get_time", {}), PLAIN],
    "numbers": [("act", {"count": -3, "ratio": 0.25, "text": "42"})],
    "booleans": [("act", {"fast": True}), ("act", {"fast": False})],
    "null": [("act", {"limit": None})],
    "nested": [("act", {"stops": STOPS, "tags": ["01234", "a b"]})],
    "free object": [("act", {"extra": {"k": [1, True, "v"], "o": {"p": False}}})],
    "empty": [("act", {"text": "", "tags": [], "extra": {}})],
    "non-ASCII": [("act", {"text": "naïve 東京 🙂", "mode": "écrire"})],
    "lines": [("act", {"text": "def f():\n\treturn a < b & c\n"})],
    "quotes": [("act", {"text": 'say "it\'s" C:\\new'})],
}


def refuse(message):
    raise ValueError(message)


def to_json(value, ensure_ascii=False, **options):
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def load(path):
    """As transformers does, but that a template may append to its own lists."""
    jinja = SandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    jinja.filters["tojson"] = to_json
    jinja.globals |= {"raise_exception": refuse, "strftime_now": str}
    return jinja.from_string(re.sub(r"\{%-? *(end)?generation *-?%\}", "", path.read_text()))


def reply_of(template, calls, content):
    """What the model would write for the turn. None where the template writes no such turn."""
    tools = [
        {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": p}}
        for name, p in dict.fromkeys(SCHEMAS, SHOWN).items()
    ]
    for spell in (dict, to_json):
        message = {"role": "assistant", "reasoning_content": ""}
        message["tool_calls"] = [
            {
                "id": f"call0000{n}",
                "type": "function",
                "function": {"name": name, "arguments": spell(a)},
            }
            for n, (name, a) in enumerate(calls)
        ]
        for said in (content,) if content else ("", None):
            messages = [{"role": "user", "content": "QUESTION"}, message | {"content": said}]
            with suppress(Exception):  # Each refuses in its own way what it cannot write.
                text = template.render(
                    messages=messages, tools=tools, bos_token="", eos_token="<EOS>"
                )
                text = text.rpartition("QUESTION")[2]
                text = END.split(text[START.match(text).end() :])[0]
                if sum(text.count(name) for name in SCHEMAS) >= len(calls) and content in text:
                    return text
    return None


@cache
def grammar_of(row, required):
    use = ToolUse(row, TOOLS, required)
    return use, grammar_for(use)


@cache
def is_right(row, case, text):
    said = SAID * (case == "text before")
    for required in (False,) if said else (False, True):
        use, grammar = grammar_of(row, required)
        text = text.lstrip(" ") if required and "to=" not in text else text
        if not grammar.accepts(text.encode()):
            return False
        _, content, calls = reply = whole(use, text)
        if reply != streamed(use, text):
            return False
        if content.strip() != said or json.dumps(calls, sort_keys=True) != json.dumps(
            CASES[case], sort_keys=True
        ):
            return False
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    paths = sorted(p for folder in parser.parse_args().folders for p in folder.rglob("*.jinja"))
    counts, failed = defaultdict(lambda: [0, 0, 0, 0]), False
    for path in paths:
        name = path.stem.lower()
        row = next((row for pattern, row in ROWS.items() if re.search(pattern, name)), None)
        if row is None or "tool_calls" not in path.read_text():
            continue
        template = load(path)
        texts = {
            case: reply_of(template, calls, SAID * (case == "text before"))
            for case, calls in CASES.items()
        }
        texts = {case: text for case, text in texts.items() if text}
        if not texts:
            print(f"{path.name} writes no calls", file=sys.stderr)
            continue
        counts[row][0] += 1
        faulty = [cases for pattern, cases in FAULTY.items() if re.search(pattern, name)]
        for case, text in texts.items():
            if is_right(row, case, text):
                counts[row][1] += 1
            elif any(re.fullmatch(cases, case) for cases in faulty):
                counts[row][2] += 1
            else:
                counts[row][3] += 1
                failed = True
                print(f"{path.name}, {case}: {text!r}", file=sys.stderr)
    rows = [[row, *map(str, each)] for row, each in sorted(counts.items())]
    rows.append(
        [f"All {len(rows)}", *(str(sum(each)) for each in zip(*counts.values(), strict=True))]
    )
    header = ["Family", "Templates", "Right", "The template's fault", "Wrong"]
    print_table("Replies that templates write", header, rows)
    sys.exit(failed)


if __name__ == "__main__":
    main()
