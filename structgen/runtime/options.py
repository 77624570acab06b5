"""From a request's options and its server's defaults to a constraint, under any server."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from structgen.backend import registry
from structgen.constraint import KEY_ORDERS, Constraint
from structgen.errors import ConstraintError, printable
from structgen.limits import Limits
from structgen.params import OPTIONS, GuidedDecodingParams

NAME = "structgen"
PREFIX = f"{NAME}_"
TOO_LONG = "shorten it, or raise STRUCTGEN_CONSTRAINT_BYTES"
DEFAULTS = {
    each.name: each.default for each in dataclasses.fields(Constraint) if each.name in OPTIONS
}
_TABLE = DEFAULTS | {"describe": False, "confidence": False}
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
class Defaults:
    """A server's options, which hold where a request sets none of its own."""

    defaults: Mapping[str, Any]
    limits: Limits

    def __post_init__(self) -> None:
        for name in self.defaults.keys() & {"source", "confidence"}:
            raise ConstraintError(f"a {name} belongs to one request, and has no default")
        GuidedDecodingParams(json_object=True, **self.defaults)

    def constraint(
        self, kinds: Mapping[str, Any], own: Mapping[str, Any], may_close: bool = True
    ) -> tuple[GuidedDecodingParams, Constraint]:
        """`kinds` has the request's `json`, `regex` and so on, and `own` its options."""
        options = self._defaults_for(own, kinds) | dict(own)
        by_default = options.get("close_on_limit") and "close_on_limit" not in own
        if by_default or not may_close:
            options["close_on_limit"] = False
        guided = GuidedDecodingParams(**kinds, **options)
        constraint = self._sendable(guided.constraint(), guided)
        if by_default and may_close:
            constraint = dataclasses.replace(constraint, close_if_possible=True)
        return guided, constraint

    def _defaults_for(self, own: Mapping[str, Any], kinds: Mapping[str, Any]) -> dict[str, Any]:
        """Those that apply: a default must not have a request refused."""
        skipped: set[str] = set()
        if any(kinds.get(kind) is not None for kind in ("regex", "choice", "grammar")):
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
    return read_table(given) | read_table(extra_args.get(NAME, {}))


def takes(name: str, value: Any) -> bool:
    """Whether a field outside `vllm_xargs` is an option. A gateway may use a common word too."""
    if name == "source":
        return isinstance(value, str)
    if name in ("describe", "confidence"):
        return isinstance(value, bool)
    return name in _BARE and (name not in ("backend", "strict") or _BARE[name](value))


def read_table(given: Any) -> dict[str, Any]:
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
