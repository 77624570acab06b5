"""What an engine is started with, and what it learns from the model."""

import os
from dataclasses import dataclass, field
from typing import Any

BLOCK_SIZE = 16
"""Tokens in one block of the KV cache."""


def num_blocks(num_tokens: int) -> int:
    return -(-num_tokens // BLOCK_SIZE)


@dataclass(frozen=True)
class EngineConfig:
    """`LLM`'s arguments, which docs/engine.md explains."""

    model: str
    dtype: str = "auto"
    device: str = "auto"
    revision: str | None = None
    trust_remote_code: bool = False
    hf_overrides: dict[str, Any] = field(default_factory=dict)
    load_format: str = "auto"
    seed: int | None = None
    max_model_len: int | None = None
    max_num_seqs: int = 128
    max_num_batched_tokens: int = 2048
    gpu_memory_utilization: float = 0.9
    kv_cache_memory_bytes: int | None = None
    enforce_eager: bool = False
    enable_prefix_caching: bool = True

    def __post_init__(self) -> None:
        if self.model.startswith(("/", ".")) and not os.path.isdir(self.model):
            raise FileNotFoundError(f"there is no model folder at {self.model}")
        sizes = ("max_model_len", "max_num_seqs", "max_num_batched_tokens", "kv_cache_memory_bytes")
        for name in sizes:
            value = getattr(self, name)
            optional = name in ("max_model_len", "kv_cache_memory_bytes")
            if not (value is None and optional) and not (isinstance(value, int) and value > 0):
                raise ValueError(f"{name} must be a positive integer, not {value!r}")
        if not 0 < self.gpu_memory_utilization <= 1:
            raise ValueError(
                "gpu_memory_utilization must be above 0 and at most 1, "
                f"not {self.gpu_memory_utilization}"
            )
        for name, known in (
            ("dtype", ("auto", "float32", "float16", "bfloat16", "float", "half")),
            ("load_format", ("auto", "dummy")),
        ):
            if (value := getattr(self, name)) not in known:
                raise ValueError(f"{name} must be one of {', '.join(known)}, not {value!r}")


@dataclass(frozen=True)
class ModelInfo:
    """What the worker reports once the model is loaded.

    In `lockstep`, the model reads a prompt whole and then one token a step, and only sequences
    that start together share forward passes. `placeholder_ids` stand for media in a prompt.
    """

    logits_width: int
    num_embeddings: int
    eos_token_ids: tuple[int, ...]
    max_model_len: int
    cache_blocks: int
    takes_media: bool
    placeholder_ids: frozenset[int]
    lockstep: bool
