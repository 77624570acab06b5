"""Reads each route's request before vLLM does, so that no constraint in it is dropped.

What vLLM would ignore is moved to a field that it serves, or is refused with the field to use.
"""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic import PrivateAttr, ValidationError
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import StructuredOutputsParams

from structgen.errors import ConstraintError
from structgen.runtime import dialects
from structgen.runtime.dialects import Found
from structgen.runtime.options import PREFIX, takes
from structgen.tool_formats import ToolUse
from structgen.vllm.front_end import options
from structgen.vllm.front_end.validators import Body, Validate, before_validation, with_subclasses


@dataclass(frozen=True)
class Asked:
    """A chat or Responses request holds this as `_structgen`.

    `allowed_tools` has the entries of a `tool_choice` of that type, each with a `type` and
    perhaps a `name`. It is `rewritten` once a parser has replaced the client's constraint, and
    has a `tool_use` if that is a row's.
    """

    allowed_tools: tuple[Mapping[str, Any], ...] | None = None
    rewritten: bool = False
    tool_use: ToolUse | None = None


def read_chat(model: Any) -> None:
    """Also for the Responses route."""
    for each in with_subclasses(model):
        each.__private_attributes__["_structgen"] = PrivateAttr(default_factory=Asked)
    before_validation(model, _read_with_tools)


def read_completion(model: Any) -> None:
    def read(body: Body, validate: Validate) -> Any:
        if _forces_a_call(body) or dialects.has_functions(body):
            raise _refusal("tool_choice", "this route calls no tools; use /v1/chat/completions")
        return _read({name: value for name, value in body.items() if name != "tools"}, validate)

    before_validation(model, read)


def read_batch(model: Any) -> None:
    """Each of its chats is read later, by when `structured_outputs` has lost our options."""

    def read(body: Body, validate: Validate) -> Any:
        _move_options(body)
        return validate(body)

    before_validation(model, read)


def read_anthropic(model: Any) -> None:
    def read(body: Body, validate: Validate) -> Any:
        _move_options(body)
        if (found := _only_constraint(body)) is not None:
            if found.kind not in ("json", "json_object"):
                raise _refusal(
                    found.field, "this route takes only a JSON Schema, as output_config.format"
                )
            schema = {"type": "object"} if found.kind == "json_object" else found.value
            config = body.get("output_config") or {}
            if isinstance(config, Mapping):
                # vLLM takes an empty schema for none.
                form = {"type": "json_schema", "schema": schema or {"allOf": [{}]}}
                body["output_config"] = {**config, "format": form}
        return validate(body)

    before_validation(model, read)


def read_cohere(model: Any) -> None:
    before_validation(model, partial(_refuse_all_but, "response_format"))


def read_token_request(model: Any) -> None:
    before_validation(model, partial(_refuse_all_but, "sampling_params.structured_outputs"))


def _refuse_all_but(native: str, body: Body, validate: Validate) -> Any:
    inner = body.get("sampling_params")
    fields = [found.field for found in dialects.constraints(body) if found.field != native]
    fields += filter(dialects.is_ours, body)
    if isinstance(inner, Mapping):
        others = {name: value for name, value in inner.items() if name != "structured_outputs"}
        fields += [found.field for found in dialects.constraints(others)]
        fields += ["guided_decoding"] * (inner.get("guided_decoding") is not None)
    if fields:
        raise _refusal(fields[0], f"this route takes a constraint only as {native}")
    return validate(body)


def _read_with_tools(body: Body, validate: Validate) -> Any:
    if dialects.has_functions(body):
        raise _refusal("functions", "they are not served; use tools and tool_choice")
    allowed = None
    choice = body.get("tool_choice")
    if isinstance(choice, Mapping) and choice.get("type") == "allowed_tools":
        body["tool_choice"], allowed = _allowed_tools(choice)
    elif isinstance(choice, Mapping) and choice.get("type") not in (None, "function", "custom"):
        reason = f"a call of type {choice['type']!r} cannot be forced"
        raise _refusal("tool_choice", f"{reason}; name a function or a custom tool")
    request = _read(body, validate)
    if allowed is not None:
        request._structgen = Asked(allowed)
    return request


def _forces_a_call(body: Body) -> bool:
    return bool(body.get("tools")) and body.get("tool_choice") not in (None, "none", "auto")


def _allowed_tools(choice: Mapping[str, Any]) -> tuple[str, tuple[Mapping[str, Any], ...]]:
    """The mode and the entries. The chat route nests both one level deeper."""
    inner = choice.get("allowed_tools", choice)
    mode, tools = (inner.get("mode"), inner.get("tools")) if isinstance(inner, Mapping) else ("", 0)
    if mode not in ("auto", "required"):
        raise _refusal("tool_choice", "the mode of allowed_tools must be 'auto' or 'required'")
    if not isinstance(tools, list) or not all(isinstance(tool, Mapping) for tool in tools):
        raise _refusal("tool_choice", "the tools of allowed_tools must be a list of objects")
    if not tools and mode == "required":
        raise _refusal("tool_choice", "a call is required, and allowed_tools allows no tool")
    entries = tuple(
        {**tool, **nested} if isinstance(nested := tool.get(str(tool.get("type"))), dict) else tool
        for tool in tools
    )
    return mode if tools else "none", entries


def _read(body: Body, validate: Validate) -> Any:
    _move_options(body)
    found = _only_constraint(body)
    may_call = body.get("tools") and body.get("tool_choice") != "none"
    if body.get("use_beam_search") and (found or may_call):
        reason = "beam search over HTTP cannot keep to a constraint or to tools"
        raise _refusal("use_beam_search", f"{reason}; ask for several choices with n instead")
    request = validate(body)
    if found is not None and not _has(request, found):
        # Set afterwards, since vLLM refuses it beside a named tool, which replaces it anyway.
        request.structured_outputs = _as_structured_outputs(found, request.structured_outputs)
        if "response_format" in type(request).model_fields:
            request.response_format = None
        elif request.text is not None:
            request.text.format = None
    return request


def _only_constraint(body: Body) -> Found | None:
    if body.get("guided_decoding") is not None:
        raise _refusal("guided_decoding", "it belongs to SamplingParams; use structured_outputs")
    return dialects.only_constraint(body, _refusal)


def _has(request: Any, found: Found) -> bool:
    """Whether vLLM would find it too. If so it stays in place, where chat templates read it."""
    try:
        given = request.extract_structured_outputs()
    except VLLMValidationError:  # Two fields say the same.
        return False
    value = getattr(given, found.kind, None)
    return value is not None and (found.kind == "structural_tag" or value == found.value)


def _as_structured_outputs(found: Found, given: Any) -> Any:
    value = found.value
    if found.kind == "structural_tag" and isinstance(value, Mapping):
        value = json.dumps(value)
    try:
        if given is None:
            return StructuredOutputsParams(**{found.kind: value})
        return dataclasses.replace(given, **{"json_object": None, found.kind: value})
    except ValidationError as error:
        raise _refusal(found.field, error.errors()[0]["msg"]) from None


def _move_options(body: Body) -> None:
    """To `vllm_xargs`, the one field that every route passes on to the engine."""
    moved = {name: value for name, value in dialects.options(body) if dialects.is_ours(name)}
    if options.serving is not None:
        bare = {name: value for name, value in dialects.options(body) if takes(name, value)}
        moved = {
            PREFIX + name: value for name, value in (_old_options(body) | bare).items()
        } | moved
    if moved and isinstance(given := body.get("vllm_xargs") or {}, Mapping):
        body["vllm_xargs"] = moved | dict(given)


def _old_options(body: Body) -> dict[str, Any]:
    found = {}
    if (backend := body.get("guided_decoding_backend")) is not None:
        try:
            found = options.from_old_backend(backend)
        except ConstraintError as error:
            raise _refusal("guided_decoding_backend", str(error)) from None
        if found.pop("disable_additional_properties", False):
            found["extra_keys"] = False
    if (pattern := body.get("guided_whitespace_pattern")) is not None:
        found["whitespace_pattern"] = pattern
    return found


def _refusal(field: str, reason: str) -> Exception:
    """Not a `ValueError`, which Pydantic would wrap in a message of its own."""
    error: Exception = VLLMValidationError(f"{field}: {reason}", parameter=field)
    return error
