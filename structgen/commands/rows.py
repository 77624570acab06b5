"""The rows of a batch file, and the request that each one stands for."""

import dataclasses
import difflib
import hashlib
import json
import os
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from queue import Empty, Queue
from typing import Any

from structgen.commands.files import InputError, checked, name_of, open_text, parse_json
from structgen.commands.schemas import unwrap
from structgen.engine import LLM
from structgen.engine.chat import is_conversation
from structgen.engine.prompts import Prompt
from structgen.params import OPTIONS, GuidedDecodingParams
from structgen.sampling_params import SamplingParams

_ID_KEYS = ("id", "custom_id")
_SCHEMA_KEYS = ("schema", "json", "response_format")
_KIND_KEYS = (*_SCHEMA_KEYS, "json_object", "regex", "choice", "grammar", "structural_tag")
_SAMPLING_KEYS = {each.name for each in dataclasses.fields(SamplingParams)}
_SAMPLING_KEYS -= {"n", "logprobs", "guided_decoding"}
_PROMPT_KEYS = ("prompt", "messages", "system", "image", "images")
_KNOWN_KEYS = {*_ID_KEYS, *_KIND_KEYS, *_SAMPLING_KEYS, *_PROMPT_KEYS, *OPTIONS}


@dataclass(frozen=True)
class Defaults:
    """What the command line says. A row may say otherwise."""

    params: SamplingParams
    options: dict[str, Any]
    raw: bool
    system: str | None
    images: list[Any]
    chat_template_kwargs: dict[str, Any] | None


@dataclass(frozen=True)
class Row:
    """`digest` is of the row's content, however it was spelled. `error` says it is unreadable."""

    id: Any
    line: int
    digest: str
    fields: dict[str, Any] = field(default_factory=dict)
    error: str | None = None


def holds_a_row(line: str) -> bool:
    """Not if it is blank, a comment or a Markdown fence."""
    # Files that were joined bring their byte order marks along.
    content = line.strip().strip("\ufeff\x1a\0")
    return bool(content) and not content.startswith(("#", "//", "```"))


def read_rows(path: str) -> Iterator[Row]:
    """Raises `InputError` only in place of the first row, if the file is not JSON Lines at all."""
    first = True
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            if not holds_a_row(line):
                continue
            row = _row(line.lstrip("\ufeff").rstrip(), number)
            if first and row.error and (line.strip() == "{" or line.lstrip().startswith("[")):
                raise InputError(
                    f"{name_of(path)}, line {number}: this is one JSON document, and --input "
                    "takes JSON Lines, one row a line; `jq -c '.[]'` converts a list"
                )
            first = False
            yield row
    if first:
        raise InputError(f"{name_of(path)} has no rows")


def read_piped_rows(path: str) -> Iterator[Row | None]:
    """`read_rows` that does not wait for a slow writer: None says that no row has come yet."""
    queue: Queue[Row | Exception] = Queue(maxsize=256)

    def read() -> None:
        try:
            for row in read_rows(path):
                queue.put(row)
            queue.put(EOFError())
        except Exception as error:
            queue.put(error)

    threading.Thread(target=read, name="structgen-input", daemon=True).start()
    while True:
        try:
            item = queue.get(timeout=0.01)
        except Empty:
            yield None
            continue
        if isinstance(item, EOFError):
            return
        if isinstance(item, Exception):
            raise item
        yield item


def params_of(fields: Mapping[str, Any], defaults: Defaults) -> SamplingParams:
    changes = {key: fields[key] for key in _SAMPLING_KEYS if key in fields}
    options = {key: fields[key] for key in OPTIONS if key in fields}
    kinds = [key for key in _KIND_KEYS if key in fields]
    if len(kinds) > 1:
        raise InputError(f"the row has both {kinds[0]!r} and {kinds[1]!r}")
    if kinds:
        kind, value = kinds[0], fields[kinds[0]]
        if kind in _SCHEMA_KEYS:
            kind, value = "json", unwrap(value, repr(kind))
        changes["guided_decoding"] = GuidedDecodingParams(
            **{kind: value, **defaults.options, **options}
        )
    elif options and (guided := defaults.params.guided_decoding):
        changes["guided_decoding"] = dataclasses.replace(guided, **options)
    return dataclasses.replace(defaults.params, **changes) if changes else defaults.params


def prompt_of(fields: Mapping[str, Any], defaults: Defaults, llm: LLM, folder: str = "") -> Prompt:
    """A relative image path is looked for in `folder`, and then in the working directory."""
    if ("prompt" in fields) == ("messages" in fields):
        keys = ", ".join(map(repr, fields)) or "nothing"
        raise InputError(f'a row needs either "prompt" or "messages", and this has {keys}')
    given = fields.get("images", fields.get("image", []))
    images = [_beside(each, folder) for each in (given if isinstance(given, list) else [given])]
    images = [*defaults.images, *images]
    system = fields.get("system", defaults.system)

    messages = fields.get("messages", fields.get("prompt"))
    if "messages" in fields or is_conversation(messages):
        if not is_conversation(messages):
            raise InputError('"messages" must be a list of {"role": ..., "content": ...}')
        if images:
            raise InputError('with "messages", images go in the messages, as "image_url" parts')
    elif not isinstance(text := messages, str):
        raise InputError(f'"prompt" must be text, not {json.dumps(text):.60}')
    elif defaults.raw or not (llm.has_chat_template or system is not None):
        return {"prompt": text, "multi_modal_data": {"image": images}}
    else:
        parts = [{"type": "image", "image": image} for image in images]
        messages = [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]
    if system is not None and messages[0].get("role") != "system":
        messages = [{"role": "system", "content": system}, *messages]
    return {"messages": messages, "chat_template_kwargs": defaults.chat_template_kwargs}


def _row(text: str, number: int) -> Row:
    try:
        value = parse_json(checked(text))
    except json.JSONDecodeError as error:
        problem = f"not valid JSON at column {error.colno}: {error.msg}"
        return Row(number, number, _digest(text), error=problem)
    except InputError as error:
        # The id is most likely intact, and is what the reader of the results will look for.
        return Row(_salvaged_id(text, number), number, _digest(text), error=str(error))

    digest = _digest(value)
    if isinstance(value, str):
        value = {"prompt": value}
    elif is_conversation(value):
        value = {"messages": value}
    elif not isinstance(value, dict):
        return Row(number, number, digest, error='a row must be an object, as {"prompt": "..."}')
    if isinstance(body := value.get("body"), dict) and not value.keys() & {"prompt", "messages"}:
        value = {**body, **value}  # a row of OpenAI's Batch API
        value.setdefault("max_tokens", value.pop("max_completion_tokens", None))
    # Tables that are exported as JSON write null for an empty cell.
    fields = {key: item for key, item in value.items() if item is not None}
    return Row(_id_of(fields, number), number, digest, fields)


def misspelt_keys(fields: Mapping[str, Any]) -> Iterator[str]:
    """Other keys are the user's own and are ignored, but these look meant for us."""
    for key in fields.keys() - _KNOWN_KEYS:
        if key in ("n", "logprobs"):
            yield f"{key!r} is ignored in batch files"
        elif key.removeprefix("guided_") in _KNOWN_KEYS:
            yield f"{key!r} is ignored; was {key.removeprefix('guided_')!r} meant?"
        elif close := difflib.get_close_matches(key.strip().lower(), _KNOWN_KEYS, 1, 0.85):
            yield f"{key!r} is ignored; was {close[0]!r} meant?"


def _id_of(fields: Mapping[str, Any], number: int) -> Any:
    return next((fields[key] for key in _ID_KEYS if key in fields), number)


def _salvaged_id(text: str, number: int) -> Any:
    try:
        value = parse_json(text.encode(errors="replace").decode())
    except json.JSONDecodeError:
        return number
    return _id_of(value, number) if isinstance(value, dict) else number


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:12]


def _beside(image: Any, folder: str) -> Any:
    found = isinstance(image, str) and os.path.exists(os.path.join(folder, image))
    return os.path.join(folder, image) if found else image
