"""How the models behind vLLM's reasoning parsers write, with tokenizers that have their markers."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path

from tests.vllm.scripted import MARKERS, TEMPLATE, write_config, write_model

ON = {"thinking": True, "enable_thinking": True}
OFF = {"thinking": False, "enable_thinking": False}


@dataclass(frozen=True)
class Reasoner:
    """A model thinks between `start` and `end`.

    The prompt ends in `start` if the template `opens` the reasoning. With thinking off it ends in
    `closed`, or else in both markers. `tokens` are added to the vocabulary, as `special` or not.
    """

    start: str = "<think>"
    end: str = "</think>"
    opens: bool = True
    closed: str | None = None
    on: dict = field(default_factory=ON.copy)
    off: dict = field(default_factory=OFF.copy)
    tokens: tuple | None = None
    special: bool = False
    # What the model writes before an answer with no thinking.
    lead: str = ""
    # Whether vLLM lets it think before a constrained answer.
    thinks: bool = True
    writer: object = None
    flags: tuple = ()

    def write(self, folder):
        if self.writer is not None:
            return self.writer(folder)
        tokens = self.tokens
        if tokens is None:
            tokens = re.findall(r"<[^<>]+>|\[[^\]]+\]", self.start + self.end)
        return write_model(folder, (), tokens) if self.special else write_model(folder, tokens)


def write_llama3(folder):
    """Hunyuan's parser knows its markers by their ids, which are these too."""
    from benchmarks import llama3

    tokenizer = llama3.tokenizer()
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    write_config(folder, len(tokenizer), tokenizer.eos_token_id)


def write_with_response_template(folder):
    write_model(folder)
    path = Path(folder, "tokenizer_config.json")
    fields = {"thinking": {"open": "<think>", "close": "</think>"}, "content": {}}
    template = {"start_anchor": "Go on.\n", "fields": fields}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"response_template": template}))


def write_tekken(folder):
    """The vocabulary that Mistral's package ships, with the control tokens of Tekken v13."""
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    from tests.tokenizers import mistral_file

    tekken = json.loads(Path(mistral_file("tekken_240911.json")).read_bytes())
    names = [str(token["token_str"].value) for token in Tekkenizer.DEPRECATED_SPECIAL_TOKENS]
    names += ["[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"]
    tekken["special_tokens"] = [
        {"rank": rank, "token_str": name, "is_control": True} for rank, name in enumerate(names)
    ]
    tekken["config"] |= {"version": "v13", "default_vocab_size": 16384}
    tekken["vocab"] = tekken["vocab"][:16384]
    tekken.pop("image", None), tekken.pop("multimodal", None)
    Path(folder, "tekken.json").write_text(json.dumps(tekken))
    write_config(folder, 16384, 2)


PLAIN = Reasoner()
MUSE = Reasoner(
    " to=self<|message|>",
    "<|eom|><|start|>assistant to=user<|message|>",
    opens=False,
    closed="",
    tokens=("<|start|>", "<|message|>", "<|eom|>", "<|eot|>"),
    special=True,
    lead=" to=user<|message|>",
)
REASONERS = dict.fromkeys(
    """deepseek_r1 deepseek_v3 deepseek_v4 deepseek_v41 ernie45 glm45 glm47 granite_thinking_parser
    holo2 hy_v4 kimi_k2 ling3 mimo minicpmv minimax_m2 minimax_m2_append_think nemotron_v3 qwen4
    step3 step3p5 step5 zaya""".split(),  # noqa: SIM905
    PLAIN,
) | {
    "qwen3": Reasoner(opens=False, tokens=MARKERS),
    "poolside_v1": Reasoner(tokens=("<think>", "</think>", "<assistant>")),
    "minimax_m3": Reasoner("<mm:think>", "</mm:think>", opens=False, closed="", on={}, off={}),
    "ergo": Reasoner("<ctrl1>", "<ctrl2>", special=True),
    "gemma4": Reasoner("<|channel>thought\n", "<channel|>", opens=False, special=True),
    "granite": Reasoner(
        "Here is my thought process:", "Here is my response:", opens=False, closed=""
    ),
    "hf": Reasoner(writer=write_with_response_template),
    "hunyuan_a13b": Reasoner(
        "<think>\n",
        "\n</think>\n<answer>\n",
        opens=False,
        closed="<think>\n\n</think>\n",
        lead="<answer>\n",
        writer=write_llama3,
    ),
    "hy_v3": Reasoner(on={"reasoning_effort": "high"}, off={}),
    "inkling": Reasoner(
        "<|content_thinking|>",
        "<|end_message|><|message_model|><|content_text|>",
        closed="<|content_text|>",
        special=True,
    ),
    "k2_horizon": Reasoner("<ifm|think>", "</ifm|think>"),
    "kimi_k3": Reasoner("<|open|>think<|sep|>", "<|close|>think<|sep|>", special=True),
    "mistral": Reasoner(
        "[THINK]",
        "[/THINK]",
        opens=False,
        closed="",
        on={},
        off={},
        writer=write_tekken,
        flags=(
            "--tokenizer-mode=mistral",
            "--enable-auto-tool-choice",
            "--tool-call-parser=mistral",
        ),
    ),
    "muse": MUSE,
    "muse_glimmer": MUSE,
    "musespark": MUSE,
    "olmo3": Reasoner(closed="<think> </think>", tokens=()),
    "plamo3": Reasoner("<|plamo:begin_think:plamo|>", "<|plamo:end_think:plamo|>"),
    "ripple": Reasoner(closed="", tokens=(), thinks=False),
    "seed_oss": Reasoner("<seed:think>", "</seed:think>"),
}
# These need their model's own encoding, response template or architecture.
NOT_RUN = ("openai_gptoss", "beam", "cohere_command3", "cohere_command4")
