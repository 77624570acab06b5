"""Finds the constraints and options in a request's JSON, whichever server's API it was written for.

vLLM ignores the fields that it does not know, and would answer with free text. This module
imports no vLLM, since it also guards a release that the plugin does not fit.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from structgen.params import FIELDS, OPTIONS
from structgen.runtime.options import PREFIX
from structgen.vllm.seams import NAME

# Top-level fields, each with its kind: vLLM's old ones, then llama.cpp's and SGLang's.
_TOP_LEVEL = {f"guided_{kind}": kind for kind in FIELDS} | {"structural_tag": "structural_tag"}
_TOP_LEVEL |= {"grammar": "grammar", "json_schema": "json", "regex": "regex", "ebnf": "grammar"}
# Paths to an object such as `{"type": "json_schema", ...}`: OpenAI's two, and Anthropic's two.
_FORMATS = ("response_format", "text.format", "output_config.format", "output_format")
# Objects whose keys are meant for the top level: the `openai` client's keyword, and NIM's.
WRAPPERS = ("extra_body", "nvext")
NAMES = frozenset(
    {*_TOP_LEVEL, *(path.partition(".")[0] for path in _FORMATS), "structured_outputs", "format"}
)
_OPTIONS = frozenset({*OPTIONS, "describe", "confidence"})
_VLLMS_OWN = ("whitespace_pattern", "disable_any_whitespace")


class Found(NamedTuple):
    """A constraint, and the request's field that holds it."""

    field: str
    kind: str
    value: Any

    def covers(self, other: "Found") -> bool:
        """Whether the other adds nothing. A client may send two, to suit old and new servers."""
        if other.kind == "json_object":
            return self.kind in ("json", "json_object")
        return self.kind == other.kind and self._canonical() == other._canonical()

    def _canonical(self) -> Any:
        if self.kind in ("json", "structural_tag"):
            with suppress(ValueError, TypeError, RecursionError):
                data = json.loads(self.value) if isinstance(self.value, str) else self.value
                return json.dumps(data, sort_keys=True)
        return self.value


def constraints(body: Mapping[str, Any]) -> Iterator[Found]:
    for kind in FIELDS:
        if _is_given(kind, value := _at(body, f"structured_outputs.{kind}")):
            yield Found("structured_outputs", kind, value)
    for path in _FORMATS:
        if isinstance(given := _at(body, path), Mapping):
            yield from _in_format(path, given)
    for field, kind in _TOP_LEVEL.items():
        value = body.get(field)
        # Some of llama.cpp's clients send an empty text for no constraint.
        if _is_given(kind, value) and (value != "" or field.startswith("guided_")):
            yield Found(field, kind, value)
    if (ollama := body.get("format")) == "json":
        yield Found("format", "json_object", True)
    elif isinstance(ollama, Mapping) and ollama:
        yield Found("format", "json", ollama)


def _at(body: Any, path: str) -> Any:
    for key in path.split("."):
        body = body.get(key) if isinstance(body, Mapping) else None
    return body


def _is_given(kind: str, value: Any) -> bool:
    return bool(value) if kind == "json_object" else value is not None


def _in_format(path: str, given: Mapping[str, Any]) -> Iterator[Found]:
    kind = given.get("type", "json_schema")
    if kind == "structural_tag":
        yield Found(path, kind, given)
    elif kind in ("json_schema", "json_object"):
        inner = given.get("json_schema")
        # OpenAI wraps the schema in an object with its name, and Cohere does not.
        if isinstance(inner, Mapping) and ("schema" in inner or "name" in inner):
            inner = inner.get("schema")
        schemas = inner, given.get("schema"), given.get("value")  # The last is TGI's.
        yield from (Found(path, "json", schema) for schema in schemas if schema is not None)
        if kind == "json_object":
            yield Found(path, kind, True)


def options(body: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """What may be options of ours outside `vllm_xargs`, each under the name that it came with."""
    structured = body.get("structured_outputs")
    for table in (body, structured) if isinstance(structured, Mapping) else (body,):
        for name, value in table.items():
            if name == NAME and isinstance(value, Mapping):
                yield from ((f"{PREFIX}{key}", inner) for key, inner in value.items())
            elif value is None or (table is structured and name in _VLLMS_OWN):
                continue
            elif name in _OPTIONS or name.startswith(PREFIX):
                yield name, value


def is_ours(name: Any) -> bool:
    return str(name).partition("_")[0] == NAME
