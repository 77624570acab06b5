"""The bundled engine: a front end, a scheduler process and a worker process.

Importing it loads neither torch nor transformers, so the scheduler can do without them.
"""

from structgen.engine.llm import LLM
from structgen.engine.outputs import (
    Classification,
    CompletionOutput,
    Delta,
    EngineDeadError,
    EngineStats,
    Logprob,
    RequestOutput,
)
from structgen.engine.stream import AsyncStream, Stream
from structgen.fields import FieldInfo

__all__ = [
    "LLM",
    "AsyncStream",
    "Classification",
    "CompletionOutput",
    "Delta",
    "EngineDeadError",
    "EngineStats",
    "FieldInfo",
    "Logprob",
    "RequestOutput",
    "Stream",
]
