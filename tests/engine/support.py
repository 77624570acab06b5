"""Requests and checks that several test files share."""

import json
import re
import time
from pathlib import Path
from typing import Literal

import jsonschema
from pydantic import BaseModel, Field

from structgen.params import GuidedDecodingParams
from structgen.sampling_params import SamplingParams

ROOT = Path(__file__).parents[2]
FAULT_BACKENDS = ROOT / "tests" / "fault_backends"
SHARED = list(range(10, 110))
BACKENDS = ("guidance", "xgrammar", "outlines", "lm-format-enforcer")


class Person(BaseModel):
    name: str = Field(max_length=12)
    age: int = Field(ge=0, le=120)
    team: Literal["red", "green"]


TAGS = {
    "type": "object",
    "properties": {
        "tags": {"type": "array", "items": {"enum": ["a", "b", "c"]}, "uniqueItems": True},
        "open": {"type": "boolean"},
    },
    "required": ["tags", "open"],
}
STORY = {
    "type": "object",
    "properties": {"story": {"type": "string", "minLength": 2}, "done": {"type": "boolean"}},
    "required": ["story", "done"],
}


def guided(max_tokens=200, temperature=0.0, sampling=None, **constraint):
    if "json" in constraint and not constraint.get("disable_any_whitespace"):
        # A random model would spend its tokens on blanks.
        constraint.setdefault("whitespace_pattern", " ?")
    return SamplingParams(
        max_tokens=max_tokens,
        temperature=temperature,
        guided_decoding=GuidedDecodingParams(**constraint),
        **(sampling or {}),
    )


def greedy(max_tokens=12, **options):
    return SamplingParams(max_tokens=max_tokens, temperature=0, **options)


def outputs(llm, prompts, params):
    """The first output of each prompt."""
    return [result.outputs[0] for result in llm.generate(prompts, params, use_tqdm=False)]


def output(llm, prompt, params):
    return outputs(llm, [prompt], params)[0]


def mixed_requests(count=64):
    """Every kind of constraint, on every backend, among free requests of all lengths."""
    constraints = [
        {"json": Person},
        {"json": TAGS},
        {"regex": r"[0-9]{3}-[a-zé]{2,9}"},
        {"choice": ["yes", "no", "not sure at all"]},
        None,
    ]
    prompts, params = [], []
    for index in range(count):
        prompts.append(f"Request {index}. " + "The quick brown fox jumps. " * (index % 7))
        if constraint := constraints[index % 5]:
            params.append(guided(**constraint, backend=("auto", *BACKENDS)[index // 5 % 5]))
        elif index % 2:
            params.append(guided(grammar='root ::= "(" [a-z] [a-z]? ")" root?', max_tokens=index))
        else:
            params.append(greedy(max_tokens=index))
    return prompts, params


def assert_valid(text, params):
    """By judges that share no code with structgen."""
    constraint = params.guided_decoding
    if isinstance(constraint.json, dict):
        jsonschema.validate(json.loads(text), constraint.json)
    elif constraint.json is not None:
        constraint.json.model_validate_json(text)
    elif constraint.choice is not None:
        assert text in constraint.choice
    else:
        assert re.fullmatch(constraint.regex or r"(\([a-z]{1,2}\))+", text)


def tokens_read(llm):
    """A list that gains the size of each forward pass, for an engine in this process."""
    sizes = []
    llm.apply_model(
        lambda model: model.get_input_embeddings().register_forward_hook(
            lambda _, args, __: sizes.append(args[0].numel())
        )
    )
    return sizes


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


def is_running(pid):
    try:
        state = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except OSError:
        return False
    return state != "Z"


def is_idle(llm):
    stats = llm.stats()
    return stats.num_compiling == stats.num_waiting == stats.num_running == 0
