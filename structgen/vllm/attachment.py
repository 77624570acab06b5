"""How a request's constraint gets from the front end to the scheduler, in its `SamplingParams`."""

import dataclasses
import json
from typing import Any

from vllm.sampling_params import StructuredOutputsParams

from structgen.constraint import Constraint, Kind
from structgen.vllm.seams import NAME

KINDS: tuple[Kind, ...] = ("json", "regex", "choice", "grammar", "structural_tag")
DEFAULTS = {
    field.name: field.default
    for field in dataclasses.fields(Constraint)
    if field.default is not dataclasses.MISSING
}
# A key of `extra_args`: the prompt may be no chat, so the model need not reason.
MAY_SKIP_REASONING = f"{NAME}_may_skip_reasoning"
# Another: the request has `ignore_eos`, and its constraint has no end of its own.
RUNS_ON = f"{NAME}_runs_on"


def structured_outputs(constraint: Constraint) -> Any:
    """The constraint without its options, in vLLM's class."""
    kind, text = constraint.kind, constraint.text
    return StructuredOutputsParams(**{kind: json.loads(text) if kind == "choice" else text})


def attach(constraint: Constraint, params: Any) -> None:
    """Mark a request's own copy of its `SamplingParams` as ours, with nothing left to resolve."""
    structured = structured_outputs(constraint)
    structured._backend = NAME
    params.structured_outputs = structured
    extra_args = {
        name: value
        for name, value in (params.extra_args or {}).items()
        if str(name).partition("_")[0] != NAME
    }
    options = {
        name: value
        for name, default in DEFAULTS.items()
        if (value := getattr(constraint, name)) != default
    }
    if options:
        extra_args[NAME] = options
    params.extra_args = extra_args or None


def is_attached(params: Any) -> bool:
    structured = params.structured_outputs
    return structured is not None and structured._backend == NAME


def attached(params: Any) -> Constraint:
    """What `attach` was given."""
    structured = params.structured_outputs
    for kind in KINDS:
        if (value := getattr(structured, kind)) is not None:
            break
    text = json.dumps(value) if kind == "choice" else value
    return Constraint(kind, text, **(params.extra_args or {}).get(NAME, {}))
