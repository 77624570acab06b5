"""Finds the constraints and options in a request's JSON, whichever server's API it was written for.

A server ignores the fields that it does not know, and would answer with free text.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from structgen.params import FIELDS, OPTIONS
from structgen.runtime.options import NAME, PREFIX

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


def only_constraint(
    body: Mapping[str, Any], refusal: Callable[[str, str], Exception]
) -> Found | None:
    """`refusal(field, reason)` is raised for one that is misplaced, or for two that differ."""
    for wrapper in WRAPPERS:
        if isinstance(inner := body.get(wrapper), Mapping):
            for field, _, _ in constraints(inner):
                raise refusal(f"{wrapper}.{field}", "it belongs at the top level of the request")
    if NAMES.isdisjoint(body):
        return None
    found = sorted(constraints(body), key=lambda each: each.kind == "json_object")
    for other in found[1:]:
        if not found[0].covers(other):
            reason = f"a request takes one constraint, and this has {found[0].field} and "
            raise refusal(found[0].field, reason + other.field)
    return found[0] if found else None


def has_functions(body: Mapping[str, Any]) -> bool:
    """Whether the old fields of tool calls ask for something that the new ones do not."""
    call = body.get("function_call")
    if isinstance(call, Mapping):
        return not isinstance(body.get("tool_choice"), Mapping)
    return bool(body.get("functions")) and call != "none" and not body.get("tools")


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
