"""The patches in a worker: masks arrive as ids, and are applied from the table."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from vllm.config import get_current_vllm_config_or_none

from structgen.masks import MaskLedger, MaskTable, MaskUpdate
from structgen.vllm import patching, seams, settings
from structgen.vocabulary.mask import Mask, words_of


@dataclass
class WorkerMasks:
    """vLLM's worker for structured outputs holds this as `_structgen`.

    It is `cold` until our kernel has been compiled, and has a `table` once ids have arrived.
    """

    cold: bool = False
    table: MaskTable | None = None


def wrap_init(original: Any) -> Any:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        config = get_current_vllm_config_or_none()
        chosen = config is not None and settings.is_chosen(config)
        self._structgen = WorkerMasks(cold=chosen and config.device_config.device_type == "cuda")
        if chosen and settings.wants_jump_forward(config):
            patching.apply(seams.JUMP_FORWARD)

    return __init__


def wrap_apply(original: Any) -> Any:
    def apply_grammar_bitmask(
        self: Any,
        logits: torch.Tensor,
        input_batch: Any,
        grammar_req_ids: list[str],
        grammar_bitmask: Any,
    ) -> None:
        own: WorkerMasks = self._structgen or WorkerMasks()
        if isinstance(grammar_bitmask, MaskUpdate):
            if own.table is None:
                self._structgen, own.table = own, MaskTable()
            # Most steps of a batch that is all constrained need no mapping.
            rows = None
            if grammar_req_ids != input_batch.req_ids or not (
                len(grammar_req_ids) == len(grammar_bitmask) == logits.shape[0]
            ):
                rows = _rows(input_batch, grammar_req_ids, self.mask_stride)
            own.table.apply(logits, grammar_bitmask, rows)
            return
        if own.cold:
            own.cold = False
            _warm_up(logits)
        original(self, logits, input_batch, grammar_req_ids, grammar_bitmask)

    return apply_grammar_bitmask


def _rows(input_batch: Any, request_ids: list[str], stride: int) -> NDArray[np.int32]:
    """The logits row of each mask, or -1 where its request has fewer rows than `stride`."""
    batch_ids = input_batch.req_ids
    place_of = dict(zip(batch_ids, range(len(batch_ids)), strict=True))
    places = np.fromiter(map(place_of.__getitem__, request_ids), np.intp, len(request_ids))
    bounds = input_batch.cu_num_logits_np
    starts: NDArray[np.int32] = bounds[places]
    if stride == 1:
        return starts
    rows: NDArray[np.int32] = starts[:, None] + np.arange(stride, dtype=np.int32)
    rows[rows >= bounds[places + 1, None]] = -1
    return rows.ravel()


def _warm_up(logits: torch.Tensor) -> None:
    width = logits.shape[1]
    update = MaskLedger(width).update([Mask(words_of([0], width), shared=True)])
    MaskTable().apply(logits[:1].clone(), update, [0])
