"""The `guided_*` fields of the chat and completions routes."""

import dataclasses
import logging
from typing import Any

from pydantic import ValidationError
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import StructuredOutputsParams

from structgen.vllm.front_end import options

_KINDS = ("json", "regex", "choice", "grammar", "json_object")

_scheduler_checks_tags = False


def wrap_extract(original: Any) -> Any:
    def extract_structured_outputs(self: Any) -> Any:
        structured = original(self)
        if not (fields := self.model_extra):
            return structured
        if fields.get("guided_decoding") is not None:
            raise VLLMValidationError(
                "guided_decoding is an argument of SamplingParams; here use structured_outputs",
                parameter="guided_decoding",
            )
        try:
            if given := _pop_constraint(fields, has_another=structured is not None):
                # From here on it is like any other, which a tool parser may build on.
                structured = self.structured_outputs = StructuredOutputsParams(**given)
            return None if structured is None else _with_settings(structured, fields)
        except ValidationError as error:
            first = error.errors()[0]
            field = f"guided_{first['loc'][0]}"
            raise VLLMValidationError(f"{field}: {first['msg']}", parameter=field) from None

    return extract_structured_outputs


def _pop_constraint(fields: dict[str, Any], *, has_another: bool) -> dict[str, Any]:
    kinds = [kind for kind in _KINDS if _is_given(kind, fields.get(f"guided_{kind}"))]
    names = [f"guided_{kind}" for kind in kinds]
    if has_another:
        names.append("one from structured_outputs, response_format or tools")
    if len(names) > 1:
        raise VLLMValidationError(
            f"a request takes one constraint, and this has {' and '.join(names)}",
            parameter=names[0],
        )
    return {kind: fields.pop(f"guided_{kind}") for kind in kinds}


def _is_given(kind: str, value: Any) -> bool:
    return bool(value) if kind == "json_object" else value is not None


def _with_settings(structured: Any, fields: dict[str, Any]) -> Any:
    if (pattern := fields.get("guided_whitespace_pattern")) is not None:
        structured = dataclasses.replace(structured, whitespace_pattern=pattern)
    if (backend := fields.get("guided_decoding_backend")) is not None:
        vars(structured).update(options.from_old_backend(backend))
    return structured


def drop_ignored_warning(logger: logging.Logger) -> None:
    logger.addFilter(lambda record: "removed guided-decoding field" not in str(record.msg))


def leave_tags_to_the_scheduler() -> None:
    """For the whole process: a request is validated before it meets an engine."""
    global _scheduler_checks_tags
    _scheduler_checks_tags = True


def wrap_validate_tag(original: Any) -> Any:
    def validate_structural_tag_payload(payload: Any, *, parameter: str) -> None:
        if not _scheduler_checks_tags:
            original(payload, parameter=parameter)

    return validate_structural_tag_payload
