"""From vLLM's request parameters to a constraint, and that constraint to the scheduler."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import StructuredOutputsParams

from structgen.constraint import Constraint, Kind
from structgen.errors import ConstraintError
from structgen.params import GuidedDecodingParams
from structgen.vllm.seams import NAME

PREFIX = f"{NAME}_"
KINDS: tuple[Kind, ...] = ("json", "regex", "choice", "grammar", "structural_tag")
DEFAULTS = {
    field.name: field.default
    for field in dataclasses.fields(Constraint)
    if field.default is not dataclasses.MISSING
}
_WHITESPACE = ("whitespace_pattern", "disable_any_whitespace")
_FLAGS = {"1": True, "true": True, "0": False, "false": False}


class RefusalError(ConstraintError, VLLMValidationError):  # type: ignore[misc]
    """A `ConstraintError` that vLLM knows for the client's fault, and answers with a 400."""

    def __init__(self, reason: str, *, pointer: str = "", hint: str = "") -> None:
        error = ConstraintError(reason, pointer=pointer, hint=hint)
        VLLMValidationError.__init__(self, str(error))
        self.__dict__.update(error.__dict__)

    @classmethod
    def of(cls, error: ConstraintError) -> "RefusalError":
        return cls(error.reason, pointer=error.pointer, hint=error.hint)


def server_options(config: Any) -> dict[str, Any]:
    """The checked contents of `--additional-config '{"structgen": {...}}'`."""
    additional = config.additional_config
    given = additional.get(NAME, {}) if isinstance(additional, dict) else {}
    try:
        options = _read_table(given)
        GuidedDecodingParams(json_object=True, **options)
    except ConstraintError as error:
        raise ValueError(f"additional_config[{NAME!r}]: {error}") from None
    return options


def guided_params(
    structured: Any, extra_args: Mapping[str, Any] | None, server: Mapping[str, Any]
) -> GuidedDecodingParams:
    """One request's constraint, with its own options laid over the server's."""
    own = _request_options(extra_args) if extra_args else {}
    # Set by `guided_decoding=`, which can hold what vLLM's class cannot: a Pydantic type.
    source = getattr(structured, "guided_decoding", structured)
    for name, default in DEFAULTS.items():
        if (value := getattr(source, name, None)) not in (None, default):
            own[name] = value
    if structured.disable_additional_properties:
        own["extra_keys"] = False
    kinds = {name: getattr(source, name) for name in (*KINDS, "json_object")}
    if server:
        own = _server_defaults(server, own, kinds) | own
    return GuidedDecodingParams(**kinds, **own)


def _server_defaults(
    server: Mapping[str, Any], own: Mapping[str, Any], kinds: Mapping[str, Any]
) -> dict[str, Any]:
    """Those that apply: a default must not have a request refused."""
    skipped: set[str] = set()
    if kinds["json"] is None and not kinds["json_object"]:
        skipped.update(_WHITESPACE, ("extra_keys", "key_order"))
    if kinds["grammar"] is not None or kinds["structural_tag"] is not None:
        skipped.add("close_on_limit")
    if not own.keys().isdisjoint(_WHITESPACE):
        skipped.update(_WHITESPACE)
    return {name: value for name, value in server.items() if name not in skipped}


def _request_options(extra_args: Mapping[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in extra_args.items() if name in DEFAULTS}
    for name, value in extra_args.items():
        if isinstance(name, str) and name.startswith(PREFIX):
            given[name.removeprefix(PREFIX)] = value
    return _read_table(given) | _read_table(extra_args.get(NAME, {}))


def _read_table(given: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise ConstraintError(f"{NAME!r} must hold an object of options, not {given!r}")
    options = {}
    for name, value in given.items():
        if name not in DEFAULTS:
            raise ConstraintError(
                f"there is no option {name!r}", hint=f"choose from {', '.join(DEFAULTS)}"
            )
        if isinstance(DEFAULTS[name], bool):
            # vllm_xargs turns true into 1.
            if str(value).lower() not in _FLAGS:
                raise ConstraintError(f"option {name!r} must be true or false, not {value!r}")
            value = _FLAGS[str(value).lower()]
        options[name] = value
    return options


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
        if not str(name).startswith(NAME)
    }
    for name, default in DEFAULTS.items():
        if (value := getattr(constraint, name)) != default:
            extra_args[PREFIX + name] = value
    params.extra_args = extra_args or None


def is_attached(params: Any) -> bool:
    structured = params.structured_outputs
    return structured is not None and structured._backend == NAME


def attached(params: Any) -> Constraint:
    """What `attach` was given."""
    structured, extra_args = params.structured_outputs, params.extra_args
    for kind in KINDS:
        if (value := getattr(structured, kind)) is not None:
            break
    text = json.dumps(value) if kind == "choice" else value
    options = {
        name.removeprefix(PREFIX): option
        for name, option in (extra_args or {}).items()
        if str(name).startswith(PREFIX)
    }
    return Constraint(kind, text, **options)


def from_old_backend(backend: Any) -> dict[str, Any]:
    """The settings in a backend name of old, such as "xgrammar:disable-any-whitespace"."""
    if not isinstance(backend, str):
        raise RefusalError(f"a backend's name must be a string, not {backend!r}")
    name, _, flags = backend.partition(":")
    settings: dict[str, Any] = {"backend": "auto" if name in ("", NAME) else name}
    for flag in filter(None, flags.split(",")):
        if flag == "disable-any-whitespace":
            settings["disable_any_whitespace"] = True
        elif flag == "no-additional-properties":
            settings["disable_additional_properties"] = True
        elif flag != "no-fallback":  # A named backend never falls back.
            raise RefusalError(f"backend {name!r} has no flag {flag!r}")
    return settings
