"""`structgen generate`: one prompt to standard output, or a file of them to a file."""

import argparse
import json
import os
import sys
from contextlib import ExitStack
from typing import Any

from structgen.commands import constraints
from structgen.commands.batch import run_batch
from structgen.commands.files import InputError, parse_json, read_text
from structgen.commands.results import failure_of
from structgen.commands.rows import Defaults, prompt_of
from structgen.engine import LLM, EngineDeadError
from structgen.engine.media.images import load_image
from structgen.errors import ConstraintError
from structgen.grammar import check_constraint
from structgen.sampling_params import SamplingParams

_SAMPLING = ["max_tokens", "min_tokens", "temperature", "top_p", "top_k", "seed", "stop"]
_SAMPLING += ["reasoning_end", "thinking_token_budget"]
_ENGINE = ["tokenizer", "dtype", "device", "revision", "trust_remote_code", "max_model_len"]
_ENGINE += ["max_num_seqs", "mm_processor_kwargs", "in_process"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", nargs="?", help='the prompt, or "-" to read standard input')
    parser.add_argument("--model", required=True, help="a Hugging Face model id, or a folder")
    constraints.add_arguments(parser)

    add = parser.add_argument_group("prompts").add_argument
    add("--prompt-file", metavar="FILE", help="read the prompt from a text file")
    add("--system", metavar="TEXT", help="a system message")
    add("--image", action="append", metavar="FILE", help="a picture; repeat it for each")
    add("--raw", action="store_true", help="continue the text, without the chat template")
    add("--chat-template-kwargs", type=_json_object, metavar="JSON")

    add = parser.add_argument_group("batch files").add_argument
    add("--input", metavar="FILE", help="JSON Lines, one prompt a row")
    add("--output", metavar="FILE", help="JSON Lines; rows that are in it already are skipped")
    add("--retry-failed", action="store_true", help="run the rows that failed before again")
    add("--no-progress", action="store_true", help="show no progress bar")

    add = parser.add_argument_group("sampling").add_argument
    add("--max-tokens", type=int, default=1024, metavar="N", help="default: %(default)s")
    add("--min-tokens", type=int, metavar="N")
    add("--temperature", type=float, default=0.0, metavar="T", help="default: 0, which is greedy")
    add("--top-p", type=float, metavar="P")
    add("--top-k", type=int, metavar="K")
    add("--seed", type=int, metavar="N")
    add("--stop", action="append", metavar="TEXT", help="a stop string; repeat it for each")
    add("--reasoning-end", metavar="TEXT", help="think freely up to this marker, as </think>")
    add("--thinking-token-budget", type=int, metavar="N")

    add = parser.add_argument_group("engine").add_argument
    add("--tokenizer", help="default: the model's")
    add("--dtype", choices=["auto", "float32", "float16", "bfloat16"])
    add("--device", help="default: cuda if there is one, else cpu")
    add("--revision")
    add("--trust-remote-code", action="store_true")
    add("--max-model-len", type=int, metavar="N")
    add("--max-num-seqs", type=int, metavar="N")
    add("--mm-processor-kwargs", type=_json_object, metavar="JSON")
    add("--in-process", action="store_true", help="run the engine in this process, to debug it")


def run(arguments: argparse.Namespace) -> int:
    """All that can be checked without the model is checked before it loads."""
    _check_sources(arguments)
    defaults = _defaults(arguments)
    try:
        with ExitStack() as stack:

            def start() -> LLM:
                return stack.enter_context(_start_engine(arguments))

            if arguments.input is not None:
                return run_batch(arguments, defaults, start)
            text = _prompt_text(arguments)
            return _answer(start(), text, defaults)
    except EngineDeadError as error:
        print(f"structgen: error: {error}", file=sys.stderr)
        return 1


def _check_sources(arguments: argparse.Namespace) -> None:
    sources = (arguments.prompt, arguments.prompt_file, arguments.input)
    if sum(source is not None for source in sources) != 1:
        raise InputError("give exactly one of a prompt, --prompt-file and --input")
    if arguments.input is None and (arguments.output is not None or arguments.retry_failed):
        raise InputError("--output and --retry-failed go with --input")
    if arguments.raw and arguments.system is not None:
        raise InputError("--system needs the chat template, which --raw turns off")


def _defaults(arguments: argparse.Namespace) -> Defaults:
    guided = constraints.params_of(arguments)
    options = constraints.options_of(arguments)
    if guided is not None:
        check_constraint(guided.constraint())
    elif options and arguments.input is None:
        raise InputError(f"the option {min(options)} needs a constraint, such as --schema")
    try:
        params = SamplingParams(guided_decoding=guided, **_given(arguments, _SAMPLING))
        images = [load_image(path) for path in arguments.image or ()]
    except ValueError as error:
        raise InputError(str(error)) from None
    return Defaults(
        params, options, arguments.raw, arguments.system, images, arguments.chat_template_kwargs
    )


def _prompt_text(arguments: argparse.Namespace) -> str:
    if arguments.prompt is not None and arguments.prompt != "-":
        return str(arguments.prompt)
    # The last line's break is the editor's, not the writer's.
    return read_text(arguments.prompt_file or "-").rstrip("\n")


def _start_engine(arguments: argparse.Namespace) -> LLM:
    if arguments.no_progress or not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        return LLM(arguments.model, **_given(arguments, _ENGINE))
    except Exception as error:
        raise InputError(f"cannot load {arguments.model}: {error}") from None


def _answer(llm: LLM, text: str, defaults: Defaults) -> int:
    stream = llm.stream(prompt_of({"prompt": text}, defaults, llm), defaults.params)
    try:
        for delta in stream:
            print(delta.reasoning, end="", file=sys.stderr, flush=True)
            print(delta.text, end="", flush=True)
    except ConstraintError:
        raise
    except ValueError as error:
        raise InputError(str(error)) from None
    print(flush=True)

    assert stream.result is not None
    output = stream.result.outputs[0]
    if failure := failure_of(output):
        print(f"structgen: error: {failure}", file=sys.stderr)
        return 1
    if output.finish_reason == "length":
        how = "shortened to fit" if output.complete else "cut off at"
        print(f"structgen: warning: the output was {how} the token limit", file=sys.stderr)
    return 0


def _given(arguments: argparse.Namespace, names: list[str]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = parse_json(text)
    except json.JSONDecodeError as error:
        raise argparse.ArgumentTypeError(f"not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("not a JSON object")
    return value
