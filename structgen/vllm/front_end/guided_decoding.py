"""`SamplingParams(guided_decoding=GuidedDecodingParams(...))`, which vLLM has dropped."""

from dataclasses import dataclass, field
from typing import Any, Self

import vllm
import vllm.sampling_params
from vllm.sampling_params import SamplingParams as RealParams
from vllm.sampling_params import StructuredOutputsParams

from structgen import params
from structgen.errors import ConstraintError
from structgen.vllm import attachment
from structgen.vllm.front_end import options
from structgen.vllm.seams import NAME


@dataclass
class GuidedDecodingParams(params.GuidedDecodingParams):
    """structgen's class, with the keywords that vLLM's had besides."""

    disable_fallback: bool = field(default=False, kw_only=True)
    disable_additional_properties: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        vars(self).update(options.from_old_backend(self.backend or "auto"))
        if self.disable_additional_properties:
            self.extra_keys = False
        super().__post_init__()

    @classmethod
    def from_optional(
        cls,
        json: Any = None,
        regex: str | None = None,
        choice: list[str] | None = None,
        grammar: str | None = None,
        json_object: bool | None = None,
        backend: str | None = None,
        whitespace_pattern: str | None = None,
        structural_tag: str | None = None,
    ) -> Self | None:
        kinds: dict[str, Any] = {
            "json": json,
            "regex": regex,
            "choice": choice,
            "grammar": grammar,
            "json_object": json_object or None,
            "structural_tag": structural_tag,
        }
        given = {name: value for name, value in kinds.items() if value is not None}
        if not given:
            return None
        return cls(**given, backend=backend, whitespace_pattern=whitespace_pattern)


def _structured(guided: Any) -> Any:
    if not isinstance(guided, params.GuidedDecodingParams):
        raise TypeError(
            f"guided_decoding must be a GuidedDecodingParams, not {type(guided).__name__}"
        )
    # Complete in itself, for an engine that is left to one of vLLM's backends.
    structured: StructuredOutputsParams = attachment.structured_outputs(guided.constraint())
    structured.whitespace_pattern = guided.whitespace_pattern
    structured.disable_any_whitespace = guided.disable_any_whitespace
    structured.guided_decoding = guided
    return structured


def _translated(keywords: dict[str, Any]) -> dict[str, Any]:
    if (guided := keywords.pop("guided_decoding", None)) is not None:
        if keywords.get("structured_outputs") is not None:
            raise ConstraintError("give guided_decoding or structured_outputs, not both")
        keywords["structured_outputs"] = _structured(guided)
    return keywords


class _Translating(type(RealParams)):  # type: ignore[misc]
    """msgspec ignores a new `__init__`, so the keyword is caught in a metaclass."""

    def __call__(cls, *args: Any, **keywords: Any) -> Any:
        if cls is SamplingParams:
            return RealParams(*args, **_translated(keywords))
        return super().__call__(*args, **_translated(keywords))

    def __instancecheck__(cls, instance: object) -> bool:
        return cls.__subclasscheck__(type(instance))

    def __subclasscheck__(cls, subclass: type) -> bool:
        return (RealParams if cls is SamplingParams else cls) in subclass.__mro__


class SamplingParams(RealParams, metaclass=_Translating):  # type: ignore[misc]
    """Stands in for vLLM's class, and makes instances of that class."""

    __module__ = RealParams.__module__

    @staticmethod
    def from_optional(*args: Any, **keywords: Any) -> Any:
        return RealParams.from_optional(*args, **_translated(keywords))


def _get(self: Any) -> Any:
    return getattr(self.structured_outputs, "guided_decoding", None)


def _set(self: Any, guided: Any) -> None:
    self.structured_outputs = None if guided is None else _structured(guided)


_real_reduce = RealParams.__reduce__


def _reduce(self: Any) -> Any:
    """Pickle finds a class by its name, and that name now holds the stand-in."""
    constructor, *rest = _real_reduce(self)
    return (SamplingParams if constructor is RealParams else constructor, *rest)


def wrap_llm_init(original: Any) -> Any:
    def __init__(self: Any, *args: Any, **keywords: Any) -> None:
        keywords.pop("guided_decoding_disable_fallback", None)  # A named backend never falls back.
        old = {}
        if backend := keywords.pop("guided_decoding_backend", None):
            old = options.from_old_backend(backend)
        if keywords.pop("guided_decoding_disable_any_whitespace", False):
            old["disable_any_whitespace"] = True
        closed = keywords.pop("guided_decoding_disable_additional_properties", False)
        if old.pop("disable_additional_properties", closed):
            old["extra_keys"] = False
        if old:
            additional = keywords.get("additional_config") or {}
            keywords["additional_config"] = {**additional, NAME: old | additional.get(NAME, {})}
        original(self, *args, **keywords)

    return __init__


def restore(script: dict[str, Any]) -> None:
    """`script` is the caller's globals, which may have imported the real class already."""
    RealParams.guided_decoding = property(_get, _set)
    RealParams.__reduce__ = _reduce
    vllm.sampling_params.GuidedDecodingParams = GuidedDecodingParams
    vllm.SamplingParams = vllm.sampling_params.SamplingParams = SamplingParams
    script.update({name: SamplingParams for name, value in script.items() if value is RealParams})
