"""What `generate` and `classify` share: the flags for prompts, files and the engine."""

import argparse
import hashlib
import io
import json
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from structgen.commands.batch import Task, run_batch
from structgen.commands.files import InputError, parse_json, read_text
from structgen.commands.identity import job_of, model_name
from structgen.commands.media import MediaFolders
from structgen.commands.requests import Engine, Framing, prompt_of
from structgen.commands.server import Server
from structgen.commands.templates import Template
from structgen.engine import LLM, EngineDeadError
from structgen.engine.media.ffmpeg import first_stream
from structgen.engine.media.images import load_image
from structgen.engine.media.sources import MediaItems, Modality, opened
from structgen.errors import ConstraintError

_ENGINE = ["tokenizer", "dtype", "device", "revision", "trust_remote_code", "max_model_len"]
_ENGINE += ["max_num_seqs", "enable_prefix_caching", "mm_processor_kwargs", "limit_mm_per_prompt"]
_ENGINE += ["in_process"]
_MAX_IN_FLIGHT = 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", nargs="?", help='the prompt, or "-" to read standard input')
    parser.add_argument("--model", required=True, help="a Hugging Face model id, or a folder")

    add = parser.add_argument_group("prompts").add_argument
    add("--prompt-file", metavar="FILE", help="read the prompt from a text file")
    add("--system", metavar="TEXT", help="a system message")
    for modality in Modality:
        add(f"--{modality}", action="append", metavar="FILE", help="repeat it for each")
    add("--raw", action="store_true", help="continue the text, without the chat template")
    add("--chat-template-kwargs", type=json_object, metavar="JSON")

    add = parser.add_argument_group("batch files").add_argument
    add("--input", metavar="FILE", help="JSON Lines, CSV or TSV, one prompt a row")
    add("--template", metavar="TEXT", help='a row\'s prompt, as in "Classify: {text}"')
    add("--template-file", metavar="FILE", help="read the template from a text file")
    add("--encoding", type=_encoding, default="utf-8", help="the input's, such as cp1252")
    add("--header-line", type=_line_number, metavar="N", help="a table's, if it cannot be told")
    add(
        "--allowed-local-media-path",
        action="append",
        default=[],
        metavar="FOLDER",
        help="where rows' media may be, besides the input's folder and the working directory",
    )
    add("--output", metavar="FILE", help="JSON Lines; rows that are in it already are skipped")
    add("--retry-failed", action="store_true", help="run the rows that failed before again")
    add("--no-progress", action="store_true", help="show no progress bar")

    add = parser.add_argument_group("engine").add_argument
    add("--tokenizer", help="default: the model's")
    add("--dtype", choices=["auto", "float32", "float16", "bfloat16"])
    add("--device", help="default: cuda if there is one, else cpu")
    add("--revision")
    add("--trust-remote-code", action="store_true")
    add("--max-model-len", type=int, metavar="N")
    add("--max-num-seqs", type=int, metavar="N", help="also the requests in flight to a server")
    add("--enable-prefix-caching", action=argparse.BooleanOptionalAction, help="default: on")
    add("--mm-processor-kwargs", type=json_object, metavar="JSON")
    add("--limit-mm-per-prompt", type=json_object, metavar="JSON", help='as {"image": 2}')
    add("--in-process", action="store_true", help="run the engine in this process, to debug it")


def run(
    arguments: argparse.Namespace,
    task: Task[Any],
    answer: Callable[[Engine, dict[str, Any]], int],
    source_column: str | None = None,
) -> int:
    """`task` for a file, or `answer` for one prompt. The model loads after all is checked."""
    _check_sources(arguments)
    template = _template(arguments, source_column)
    folders = MediaFolders(arguments.input, arguments.allowed_local_media_path)
    framing = Framing(
        arguments.raw, arguments.system, _media(arguments), arguments.chat_template_kwargs, folders
    )
    try:
        with ExitStack() as stack:

            def start() -> Engine:
                if arguments.base_url is not None:
                    return stack.enter_context(_server(arguments))
                return stack.enter_context(_start_engine(arguments))

            if arguments.input is not None:
                job = job_of(_settings(arguments, template) | task.settings)
                return run_batch(arguments, template, framing, task, job, start)
            text, llm = _prompt_text(arguments), start()
            try:
                return answer(llm, prompt_of({"prompt": text}, framing, llm))
            except ConstraintError:
                raise
            except ValueError as error:
                raise InputError(str(error)) from None
    except EngineDeadError as error:
        print(f"structgen: error: {error}", file=sys.stderr)
        return 1


def given(arguments: argparse.Namespace, names: list[str]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


def json_object(text: str) -> dict[str, Any]:
    try:
        value = parse_json(text)
    except json.JSONDecodeError as error:
        raise argparse.ArgumentTypeError(f"not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("not a JSON object")
    return value


def _encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except LookupError:
        raise argparse.ArgumentTypeError(
            f"{name!r} is no text encoding; Excel's CSV is cp1252 on a western Windows"
        ) from None
    return name


def _line_number(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError("lines are counted from 1")
    return int(text)


def _settings(arguments: argparse.Namespace, template: Template | None) -> dict[str, Any]:
    """The flags that decide a row's result, as against where and how fast it is worked out."""

    def content(source: str, modality: Modality) -> str:
        with opened(source, modality) as (_, file):
            return hashlib.sha256(file.read()).hexdigest()

    names = ["tokenizer", "revision", "system", "chat_template_kwargs", "mm_processor_kwargs"]
    return {
        "model": model_name(arguments.model),
        **given(arguments, names),
        "raw": arguments.raw or None,
        "template": template and template.text,
        "source_column": template and template.source,
        **{
            kind.value: [content(source, kind) for source in getattr(arguments, kind) or ()]
            for kind in Modality
        },
    }


def _check_sources(arguments: argparse.Namespace) -> None:
    if len(given(arguments, ["prompt", "prompt_file", "input"])) != 1:
        raise InputError("give exactly one of a prompt, --prompt-file and --input")
    if len(templates := given(arguments, ["template", "template_file"])) > 1:
        raise InputError("give --template or --template-file, not both")
    if arguments.input is None and (
        templates or arguments.output is not None or arguments.retry_failed
    ):
        raise InputError("--template, --output and --retry-failed go with --input")
    if arguments.raw and arguments.system is not None:
        raise InputError("--system needs the chat template, which --raw turns off")


def _media(arguments: argparse.Namespace) -> MediaItems:
    media: MediaItems = {each: paths for each in Modality if (paths := getattr(arguments, each))}
    try:
        for modality, paths in media.items():
            if modality is Modality.IMAGE:
                images = list(map(load_image, paths))
                media[modality] = images if arguments.base_url is None else paths
                continue
            for path in paths:
                # How it is decoded depends on the model. Whether it can be does not.
                with first_stream(path, modality):
                    pass
    except ValueError as error:
        raise InputError(str(error)) from None
    return media


def _template(arguments: argparse.Namespace, source_column: str | None) -> Template | None:
    text = arguments.template if arguments.template_file is None else _read(arguments.template_file)
    if text is None and source_column is not None:
        raise InputError('--source-column goes with --template; without one, a row has "source"')
    return None if text is None else Template(text, source_column)


def _prompt_text(arguments: argparse.Namespace) -> str:
    if arguments.prompt is not None and arguments.prompt != "-":
        return str(arguments.prompt)
    return _read(arguments.prompt_file or "-")


def _read(path: str) -> str:
    # The last line's break is the editor's, not the writer's.
    return read_text(path).rstrip("\n")


def _server(arguments: argparse.Namespace) -> Server:
    if not arguments.base_url.lower().startswith(("http://", "https://")):
        raise InputError("--base-url is a URL such as http://localhost:8000/v1")
    max_in_flight = _MAX_IN_FLIGHT if arguments.max_num_seqs is None else arguments.max_num_seqs
    if max_in_flight < 1:
        raise InputError("--max-num-seqs must be at least 1")
    extras = given(arguments, ["mm_processor_kwargs"])
    return Server(arguments.base_url, arguments.model, max_in_flight, extras)


def _start_engine(arguments: argparse.Namespace) -> LLM:
    if arguments.no_progress or not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        return LLM(arguments.model, **given(arguments, _ENGINE))
    except Exception as error:
        raise InputError(f"cannot load {arguments.model}: {error}") from None
