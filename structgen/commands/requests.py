"""The request that a row of a batch file stands for."""

import dataclasses
import difflib
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from structgen.commands.files import InputError
from structgen.commands.identity import digest_of, sampled
from structgen.commands.media import MediaFolders
from structgen.commands.rows import ID_KEYS, MEDIA_KEYS, Row
from structgen.commands.schemas import unwrap
from structgen.commands.server import Server
from structgen.engine import LLM
from structgen.engine.chat import is_conversation, with_media
from structgen.engine.media.sources import MediaItems
from structgen.params import OPTIONS, GuidedDecodingParams
from structgen.sampling_params import SamplingParams

Engine = LLM | Server

_SCHEMA_KEYS = ("schema", "json", "response_format")
_KIND_KEYS = (*_SCHEMA_KEYS, "json_object", "regex", "choice", "grammar", "structural_tag")
_SAMPLING_KEYS = {each.name for each in dataclasses.fields(SamplingParams)}
_SAMPLING_KEYS -= {"n", "logprobs", "guided_decoding", "confidence", "retries"}
_EVERYDAY_KEYS = {"temperature", "seed", "stop"}
_PROMPT_KEYS = ("prompt", "messages", "system", *MEDIA_KEYS)
_KNOWN_KEYS = {*ID_KEYS, *_KIND_KEYS, *_SAMPLING_KEYS, *_PROMPT_KEYS, *OPTIONS}


@dataclass(frozen=True)
class Framing:
    """What the command line says of every prompt."""

    raw: bool
    system: str | None
    media: MediaItems
    chat_template_kwargs: dict[str, Any] | None
    folders: MediaFolders


def params_of(
    fields: Mapping[str, Any], defaults: SamplingParams, default_options: Mapping[str, Any]
) -> SamplingParams:
    changes = {key: fields[key] for key in _SAMPLING_KEYS if key in fields}
    options = {key: fields[key] for key in OPTIONS if key in fields}
    if not isinstance(options.get("source", ""), str):
        del options["source"]  # Many data sets have a key of that name for their own ends.
    kinds = [key for key in _KIND_KEYS if key in fields]
    if len(kinds) > 1:
        raise InputError(f"the row has both {kinds[0]!r} and {kinds[1]!r}")
    if kinds:
        kind, value = kinds[0], fields[kinds[0]]
        if kind in _SCHEMA_KEYS:
            kind, value = "json", unwrap(value, repr(kind))
        changes["guided_decoding"] = GuidedDecodingParams(
            **{kind: value, **default_options, **options}
        )
    elif options and (guided := defaults.guided_decoding):
        changes["guided_decoding"] = dataclasses.replace(guided, **options)
    return dataclasses.replace(defaults, **changes) if changes else defaults


def prompt_of(fields: Mapping[str, Any], framing: Framing, llm: Engine) -> dict[str, Any]:
    if ("prompt" in fields) == ("messages" in fields):
        keys = ", ".join(map(repr, fields)) or "nothing"
        raise InputError(
            f'a row needs either "prompt" or "messages", or a --template, and this has {keys}'
        )
    media = {modality: list(items) for modality, items in framing.media.items()}
    for key, modality in MEDIA_KEYS.items():
        given = fields.get(key, [])
        for item in given if isinstance(given, list) else [given]:
            media.setdefault(modality, []).append(framing.folders.locate(item))
    system = fields.get("system", framing.system)

    messages = fields.get("messages", fields.get("prompt"))
    if "messages" in fields or is_conversation(messages):
        if not is_conversation(messages):
            raise InputError('"messages" must be a list of {"role": ..., "content": ...}')
        if first := next(iter(media), None):
            raise InputError(
                f'with "messages", each {first} goes in a message, as a part "{first}_url"'
            )
        locate = framing.folders.locate
        messages = with_media(messages, lambda kind, item: {"type": kind, kind: locate(item)})
    elif not isinstance(text := messages, str):
        raise InputError(f'"prompt" must be text, not {json.dumps(text):.60}')
    elif framing.raw or not (llm.has_chat_template or system is not None):
        return {"prompt": text, "multi_modal_data": media}
    else:
        parts = [{"type": kind, kind: item} for kind, items in media.items() for item in items]
        messages = [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]
    if system is not None and messages[0].get("role") != "system":
        messages = [{"role": "system", "content": system}, *messages]
    return {"messages": messages, "chat_template_kwargs": framing.chat_template_kwargs}


def media_digest(row: Row, folders: MediaFolders) -> str | None:
    """Of the files that the row names. None if there are none, or one cannot be read."""
    fields = row.fields | row.attachments
    items = [fields[key] for key in MEDIA_KEYS if key in fields]
    with suppress(ValueError, TypeError, OSError):  # Such a row fails when it is run.
        if is_conversation(messages := fields.get("messages", fields.get("prompt"))):
            with_media(messages, lambda _, item: items.append(item))
        files = list(folders.files(items))
        return digest_of(list(map(sampled, files))) if files else None
    return None


def misspelt_keys(fields: Mapping[str, Any]) -> Iterator[str]:
    """Other keys are the user's own and are ignored, but these look meant for us."""
    for key in fields.keys() - _KNOWN_KEYS:
        if key in ("n", "logprobs"):
            yield f"{key!r} is ignored in batch files"
        elif key.removeprefix("guided_") in _KNOWN_KEYS:
            yield f"{key!r} is ignored; was {key.removeprefix('guided_')!r} meant?"
        elif close := difflib.get_close_matches(key.strip().lower(), _KNOWN_KEYS, 1, 0.85):
            yield f"{key!r} is ignored; was {close[0]!r} meant?"


def has_measured_temperature(row: Row) -> bool:
    """Whether the row's "temperature" is data, being outside the range of OpenAI's API."""
    value = row.fields.get("temperature")
    return (
        "temperature" not in row.in_body and isinstance(value, int | float) and not 0 <= value <= 2
    )


def doubtful_keys(row: Row) -> Iterator[str]:
    """Settings whose names are everyday words, in a row that also holds the user's own data."""
    if row.fields.keys() - _KNOWN_KEYS - row.in_body - {"body", "method", "url"}:
        for key in sorted((row.fields.keys() - row.in_body) & _EVERYDAY_KEYS):
            yield f"{key!r} is taken as a setting; if it is data, use --template '{{prompt}}'"
