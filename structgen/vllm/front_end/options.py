"""From a request's parameters and the server's options to a constraint."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from structgen.backend import registry
from structgen.constraint import KEY_ORDERS, Constraint
from structgen.errors import ConstraintError, printable
from structgen.limits import Limits
from structgen.params import OPTIONS, GuidedDecodingParams
from structgen.vllm import settings
from structgen.vllm.attachment import DEFAULTS, KINDS
from structgen.vllm.front_end.dialects import PREFIX
from structgen.vllm.front_end.refusals import RefusalError
from structgen.vllm.seams import NAME

TOO_LONG = "shorten it, or raise STRUCTGEN_CONSTRAINT_BYTES"
_DEFAULTS = {name: DEFAULTS[name] for name in OPTIONS}
_TABLE = _DEFAULTS | {"describe": False, "confidence": False}
_WHITESPACE = ("whitespace_pattern", "disable_any_whitespace")
_FLAGS = {"1": True, "true": True, "0": False, "false": False}


def _is_flag(value: Any) -> bool:
    return str(value).lower() in _FLAGS  # vllm_xargs turns true into 1.


# These may go without the prefix. Another plugin may use the same name, so each has a test of
# whether the value means something to us.
_BARE: dict[str, Callable[[Any], bool]] = {
    "backend": lambda value: value == "auto" or value in list(registry.names()),
    "key_order": lambda value: value in KEY_ORDERS,
    "whitespace_pattern": lambda value: isinstance(value, str),
    **dict.fromkeys(("extra_keys", "disable_any_whitespace", "close_on_limit", "strict"), _is_flag),
}


@dataclass(frozen=True)
class ServerOptions:
    """The checked contents of `--additional-config '{"structgen": {...}}'`."""

    defaults: Mapping[str, Any]
    describe: bool
    # vLLM's `enable_in_reasoning`: a constraint holds from the first token.
    constrains_reasoning: bool
    limits: Limits = field(default_factory=Limits.from_environment)

    @classmethod
    def of(cls, config: Any) -> Self:
        table = {k: v for k, v in settings.table_of(config).items() if k != "warm_start"}
        try:
            defaults = _read_table(table)
            describe = defaults.pop("describe", False)
            for name in defaults.keys() & {"source", "confidence"}:
                raise ConstraintError(f"a {name} belongs to one request, and has no default")
            GuidedDecodingParams(json_object=True, **defaults)
        except ConstraintError as error:
            raise ValueError(f"additional_config[{NAME!r}]: {error}") from None
        return cls(defaults, describe, config.structured_outputs_config.enable_in_reasoning)

    def resolve(
        self, structured: Any, extra_args: Mapping[str, Any] | None
    ) -> tuple[GuidedDecodingParams, Constraint]:
        """One request's constraint, with its own options laid over the server's."""
        own = request_options(extra_args)
        own.pop("confidence", None)
        if own.pop("describe", False):
            raise ConstraintError(f"{PREFIX}describe works only on /v1/chat/completions")
        # Set by `guided_decoding=`, which can hold what vLLM's class cannot: a Pydantic type.
        source = getattr(structured, "guided_decoding", structured)
        for name, default in _DEFAULTS.items():
            if (value := getattr(source, name, None)) not in (None, default):
                own[name] = value
        if structured.disable_additional_properties:
            own["extra_keys"] = False
        if structured.whitespace_pattern:
            own.pop("disable_any_whitespace", None)  # vLLM takes both, and this says more.
        kinds = {name: getattr(source, name) for name in (*KINDS, "json_object")}
        options = self._defaults_for(own, kinds) | own if self.defaults else own
        # The first half of a disaggregated request has one token, and the second writes the text.
        transfer = (extra_args or {}).get("kv_transfer_params")
        prefill_only = isinstance(transfer, Mapping) and transfer.get("do_remote_decode")
        by_default = options.get("close_on_limit") and "close_on_limit" not in own
        if prefill_only or by_default:
            options["close_on_limit"] = False
        guided = GuidedDecodingParams(**kinds, **options)
        constraint = self._sendable(guided.constraint(), guided)
        if by_default and not prefill_only:
            constraint = dataclasses.replace(constraint, close_if_possible=True)
        return guided, constraint

    def _defaults_for(self, own: Mapping[str, Any], kinds: Mapping[str, Any]) -> dict[str, Any]:
        """Those that apply: a default must not have a request refused."""
        skipped: set[str] = set()
        if any(kinds[kind] is not None for kind in ("regex", "choice", "grammar")):
            skipped.update(_WHITESPACE, ("extra_keys", "key_order"))
        if not own.keys().isdisjoint(_WHITESPACE):
            skipped.update(_WHITESPACE)
        return {name: value for name, value in self.defaults.items() if name not in skipped}

    def _sendable(self, constraint: Constraint, guided: GuidedDecodingParams) -> Constraint:
        """Refuse here what is too long to send to the scheduler, or cannot be encoded for it."""
        for name, text in (("constraint", constraint.text), ("source", constraint.source or "")):
            if len(text) > (limit := self.limits.constraint_bytes):
                reason = f"the {name} is {len(text)} bytes long, and the limit is {limit}"
                raise ConstraintError(reason, hint=TOO_LONG)
        for index, choice in enumerate(guided.choice or ()):
            _require_text(choice, "a choice", f"/{index}")
        for name in ("regex", "grammar", *OPTIONS):
            _require_text(getattr(guided, name), name)
        if not constraint.text.isascii():
            # In JSON the escape means the same, and the compile will name its place.
            return dataclasses.replace(constraint, text=printable(constraint.text))
        return constraint

    def keeps_declared_order(self, extra_args: Mapping[str, Any] | None) -> bool:
        """Whether the request or the server has asked for an order in so many words."""
        given = dict(self.defaults) | request_options(extra_args)
        return given.get("key_order") not in (None, "any")


# Set once structgen serves an engine of this process. A request is read, and its tools become a
# constraint, before it meets any engine.
serving: ServerOptions | None = None


def _require_text(value: Any, name: str, pointer: str = "") -> None:
    if isinstance(value, str) and not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise ConstraintError(
                f"{name} holds a lone surrogate, {value[error.start]}, at position {error.start}",
                pointer=pointer,
            ) from None


def request_options(extra_args: Mapping[str, Any] | None) -> dict[str, Any]:
    if not extra_args:
        return {}
    given = {k: v for k, v in extra_args.items() if k in _BARE and _BARE[k](v)}
    for name, value in extra_args.items():
        if isinstance(name, str) and name.startswith(PREFIX):
            given[name.removeprefix(PREFIX)] = value
    return _read_table(given) | _read_table(extra_args.get(NAME, {}))


def takes(name: str, value: Any) -> bool:
    """Whether a field outside `vllm_xargs` is an option. A gateway may use a common word too."""
    if name == "source":
        return isinstance(value, str)
    if name == "describe":
        return isinstance(value, bool)
    return name in _BARE and (name not in ("backend", "strict") or _BARE[name](value))


def never_closed_by_default(extra_args: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    """For a request with tools: a client would run a call whose values were cut."""
    if serving is None or not serving.defaults.get("close_on_limit"):
        return extra_args
    if _BARE["close_on_limit"]((extra_args or {}).get("close_on_limit")):
        return extra_args
    return {f"{PREFIX}close_on_limit": 0, **(extra_args or {})}


def without_describe(extra_args: Mapping[str, Any] | None) -> dict[str, Any]:
    return {k: v for k, v in (extra_args or {}).items() if k != f"{PREFIX}describe"}


def _read_table(given: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise ConstraintError(f"{NAME!r} must hold an object of options, not {given!r}")
    options = {}
    for name, value in given.items():
        if name not in _TABLE:
            raise ConstraintError(
                f"there is no option {name!r}", hint=f"choose from {', '.join(_TABLE)}"
            )
        if isinstance(_TABLE[name], bool):
            if not _is_flag(value):
                raise ConstraintError(f"option {name!r} must be true or false, not {value!r}")
            value = _FLAGS[str(value).lower()]
        options[name] = value
    return options


def from_old_backend(backend: Any) -> dict[str, Any]:
    """The settings in a backend name of old, such as "xgrammar:disable-any-whitespace"."""
    if not isinstance(backend, str):
        raise RefusalError(f"a backend's name must be a string, not {backend!r}")
    name, _, flags = backend.partition(":")
    options: dict[str, Any] = {"backend": "auto" if name in ("", NAME) else name}
    for flag in filter(None, flags.split(",")):
        if flag == "disable-any-whitespace":
            options["disable_any_whitespace"] = True
        elif flag == "no-additional-properties":
            options["disable_additional_properties"] = True
        elif flag != "no-fallback":  # A named backend never falls back.
            raise RefusalError(f"backend {name!r} has no flag {flag!r}")
    return options
