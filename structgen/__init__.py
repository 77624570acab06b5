"""Structured output for language models: valid, or told."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from structgen.errors import ConstraintError, ConstraintWarning, IncompleteOutputError
from structgen.params import GuidedDecodingParams, Quote

if TYPE_CHECKING:
    from structgen.backend.protocol import Backend
    from structgen.engine import (
        LLM,
        Classification,
        CompletionOutput,
        EngineDeadError,
        RequestOutput,
    )
    from structgen.grammar import Grammar, Matcher, compile_grammar
    from structgen.masks import apply_bitmask
    from structgen.processor import LogitsProcessor
    from structgen.sampling_params import SamplingParams
    from structgen.tools import ToolCall, tool_call
    from structgen.vocabulary import Vocabulary

__version__ = "0.2.0"

__all__ = [
    "LLM",
    "Backend",
    "Classification",
    "CompletionOutput",
    "ConstraintError",
    "ConstraintWarning",
    "EngineDeadError",
    "Grammar",
    "GuidedDecodingParams",
    "IncompleteOutputError",
    "LogitsProcessor",
    "Matcher",
    "Quote",
    "RequestOutput",
    "SamplingParams",
    "ToolCall",
    "Vocabulary",
    "apply_bitmask",
    "compile_grammar",
    "tool_call",
]

# Imported on first use, so that `import structgen` loads neither torch nor a backend.
_HOMES = {
    "LLM": "engine",
    "Backend": "backend.protocol",
    "Classification": "engine",
    "CompletionOutput": "engine",
    "EngineDeadError": "engine",
    "Grammar": "grammar",
    "LogitsProcessor": "processor",
    "Matcher": "grammar",
    "RequestOutput": "engine",
    "SamplingParams": "sampling_params",
    "ToolCall": "tools",
    "Vocabulary": "vocabulary",
    "apply_bitmask": "masks",
    "compile_grammar": "grammar",
    "tool_call": "tools",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'structgen' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"structgen.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
