"""The bundled engine: a front end, a scheduler process and a worker process.

Importing it loads neither torch nor transformers, so the scheduler can do without them.
"""

from structgen.engine.llm import LLM
from structgen.engine.outputs import (
    CompletionOutput,
    Delta,
    EngineDeadError,
    EngineStats,
    Logprob,
    RequestOutput,
)
from structgen.engine.stream import Stream

__all__ = [
    "LLM",
    "CompletionOutput",
    "Delta",
    "EngineDeadError",
    "EngineStats",
    "Logprob",
    "RequestOutput",
    "Stream",
]
