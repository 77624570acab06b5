"""What the worker asks of a model runner, and what both runners need."""

import pickle
from collections.abc import Sequence
from typing import Any, Protocol

import torch

from structgen.engine.messages import Row

TRIAL_PROMPTS = ([11, 7, 13, 5, 17, 31], [19, 3, 23, 29])


class Runner(Protocol):
    """Runs the model, and keeps each sequence's cache."""

    model: Any

    def batches(self, rows: Sequence[Row]) -> list[list[Row]]:
        """The rows, split into those that can share a forward pass."""

    def forward(self, rows: Sequence[Row]) -> torch.Tensor:
        """Logits after each row that has `sample` set. Rows that raised may be run again."""

    def release(self, sequence_id: int) -> None: ...

    def model_changed(self) -> None:
        """A user's function has had its hands on the model."""

    def overflowed(self) -> None:
        """A sequence's logits were not numbers."""


def agrees_with_model(model: Any, logits: torch.Tensor) -> bool:
    """Whether these are the logits that follow each of `TRIAL_PROMPTS` when it runs alone."""
    alone = [
        model(input_ids=torch.tensor([prompt], device=model.device), use_cache=False).logits[0, -1]
        for prompt in TRIAL_PROMPTS
    ]
    actual, wanted = (each.float().nan_to_num(0, 0, 0) for each in (logits, torch.stack(alone)))
    tolerance = 1e-4 if model.dtype == torch.float32 else 0.1
    return bool(torch.dist(actual, wanted) <= tolerance * wanted.square().sum().sqrt())


def short_rope_length(model: Any) -> int | None:
    """For LongRoPE, the length past which one sequence changes the embedding of its whole batch."""
    rope = getattr(model.config.get_text_config(decoder=True), "rope_parameters", None) or {}
    if rope.get("rope_type") != "longrope":
        return None
    return int(rope.get("original_max_position_embeddings", 0))


def read_media(model: Any, row: Row, **arguments: Any) -> tuple[Any, int]:
    """Run a prompt with media as transformers would, leaving its positions to the model.

    Returns the model's output, and how far the next position id is from the token count:
    some models give a picture fewer positions than tokens.
    """
    assert row.media_inputs is not None
    for name, value in pickle.loads(row.media_inputs).items():
        if isinstance(value, torch.Tensor):
            value = value.to(model.device, model.dtype if value.is_floating_point() else None)
        arguments[name] = value
    input_ids = torch.tensor([row.token_ids], device=model.device)
    arguments.setdefault("attention_mask", torch.ones_like(input_ids))

    shift = 0

    def note_positions(module: Any, args: Any, kwargs: dict[str, Any]) -> None:
        nonlocal shift
        if (position_ids := kwargs.get("position_ids")) is not None:
            shift = int(position_ids.flatten()[-1]) + 1 - row.end

    with model.get_decoder().register_forward_pre_hook(note_positions, with_kwargs=True):
        output = model(input_ids=input_ids, **arguments)
    return output, shift
