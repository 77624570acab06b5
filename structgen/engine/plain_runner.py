"""The runner for any other model: a forward pass a sequence, on the model's own cache."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from structgen.engine.messages import Row
from structgen.engine.runner import read_images

# The argument, and the field of the output, by version of transformers and kind of model.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


@dataclass
class _State:
    token_ids: list[int] = field(default_factory=list)
    cache: dict[str, Any] = field(default_factory=dict)
    shift: int = 0


class PlainRunner:
    def __init__(self, model: Any) -> None:
        self.model = model
        self._parameters = set(inspect.signature(model.forward).parameters)
        self._options: dict[str, Any] = {"use_cache": True}
        if "logits_to_keep" in self._parameters:
            self._options["logits_to_keep"] = 1
        self._states: dict[int, _State] = {}

    def batches(self, rows: Sequence[Row]) -> list[list[Row]]:
        return [[row] for row in rows]

    def forward(self, rows: Sequence[Row]) -> torch.Tensor:
        (row,) = rows
        state = self._states.setdefault(row.sequence_id, _State())
        if row.image_inputs is not None:
            output, state.shift = read_images(self.model, row, **self._options)
            state.token_ids += row.token_ids
            state.cache = _cache_of(output)
        elif state.cache:
            # Recurrent layers take a whole prompt or one more token, and nothing in between.
            for token_id in row.token_ids:
                output = self._advance(state, [token_id])
        elif row.sample:
            output = self._advance(state, row.token_ids)
        else:
            state.token_ids += row.token_ids
            return torch.empty(0)
        logits: torch.Tensor = output.logits[0, -1:]
        return logits[: int(row.sample)]

    def release(self, sequence_id: int) -> None:
        self._states.pop(sequence_id, None)

    def model_changed(self) -> None:
        pass

    def overflowed(self) -> None:
        pass

    def _advance(self, state: _State, token_ids: list[int]) -> Any:
        start = len(state.token_ids) if state.cache else 0
        state.token_ids += token_ids
        device = self.model.device
        arguments = {**self._options, **state.cache}
        if "position_ids" in self._parameters:
            positions = torch.arange(start, len(state.token_ids), device=device)
            arguments["position_ids"] = positions[None] + state.shift
        input_ids = torch.tensor([state.token_ids[start:]], device=device)
        output = self.model(input_ids=input_ids, **arguments)
        state.cache = _cache_of(output)
        return output


def _cache_of(output: Any) -> dict[str, Any]:
    return next(({name: output[name]} for name in _CACHE_NAMES if name in output), {})
