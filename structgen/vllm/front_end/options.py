"""From vLLM's parameters and configuration to a constraint."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from structgen.constraint import Constraint
from structgen.errors import ConstraintError
from structgen.limits import Limits
from structgen.params import GuidedDecodingParams
from structgen.runtime.options import DEFAULTS, PREFIX, Defaults, read_table, request_options
from structgen.vllm import settings
from structgen.vllm.attachment import KINDS
from structgen.vllm.front_end.refusals import RefusalError
from structgen.vllm.seams import NAME


@dataclass(frozen=True)
class ServerOptions(Defaults):
    """The checked contents of `--additional-config '{"structgen": {...}}'`."""

    describe: bool
    # vLLM's `enable_in_reasoning`: a constraint holds from the first token.
    constrains_reasoning: bool

    @classmethod
    def of(cls, config: Any) -> Self:
        table = {
            k: v for k, v in settings.table_of(config).items() if k not in settings.OF_THE_ENGINE
        }
        try:
            defaults = read_table(table)
            describe = defaults.pop("describe", False)
            in_reasoning = config.structured_outputs_config.enable_in_reasoning
            return cls(defaults, Limits.from_environment(), describe, in_reasoning)
        except ConstraintError as error:
            raise ValueError(f"additional_config[{NAME!r}]: {error}") from None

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
        for name, default in DEFAULTS.items():
            if (value := getattr(source, name, None)) not in (None, default):
                own[name] = value
        if structured.disable_additional_properties:
            own["extra_keys"] = False
        if structured.whitespace_pattern:
            own.pop("disable_any_whitespace", None)  # vLLM takes both, and this says more.
        kinds = {name: getattr(source, name) for name in (*KINDS, "json_object")}
        # The first half of a disaggregated request has one token, and the second writes the text.
        transfer = (extra_args or {}).get("kv_transfer_params")
        prefill_only = isinstance(transfer, Mapping) and transfer.get("do_remote_decode")
        return self.constraint(kinds, own, may_close=not prefill_only)


# Set once structgen serves an engine of this process. A request is read, and its tools become a
# constraint, before it meets any engine.
serving: ServerOptions | None = None


def never_closed_by_default(extra_args: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    """For a request with tools: a client would run a call whose values were cut."""
    if serving is None or not serving.defaults.get("close_on_limit"):
        return extra_args
    if "close_on_limit" in request_options(
        {"close_on_limit": (extra_args or {}).get("close_on_limit")}
    ):
        return extra_args
    return {f"{PREFIX}close_on_limit": 0, **(extra_args or {})}


def without_describe(extra_args: Mapping[str, Any] | None) -> dict[str, Any]:
    return {k: v for k, v in (extra_args or {}).items() if k != f"{PREFIX}describe"}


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
