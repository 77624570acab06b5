"""Masking logits by plain rows of a bitmask."""

import numpy as np
import torch
from numpy.typing import NDArray

from structgen.masks.inputs import Bitmask, Rows, checked_bitmask, checked_logits, checked_rows
from structgen.masks.launch import has_kernel, launch
from structgen.masks.plain import apply_on_cpu, apply_with_torch


def apply_bitmask(logits: torch.Tensor, bitmask: Bitmask, rows: Rows | None = None) -> None:
    """Set to -inf, in place, each logit of `logits[rows[i]]` whose bit in `bitmask[i]` is clear.

    Bit t % 32 of word t // 32 stands for token t. Logits past the mask's end are banned, and
    bits past the logits' end are ignored. A negative entry of `rows` skips its mask, and rows
    that are not named stay untouched; without `rows`, mask i goes to row i.

    On CUDA the call does not wait for the device. A bitmask on the host has been copied by
    the time it returns, and may be filled again at once.
    """
    logits = checked_logits(logits)
    bitmask = checked_bitmask(bitmask)
    num_masks, num_words = bitmask.shape
    targets = checked_rows(rows, num_masks, logits)
    if not num_masks or not logits.numel():
        return

    if has_kernel(logits):
        words = _on_device(bitmask, logits.device)
        order = None if rows is None else _on_device(targets, logits.device)
        counts = (words.stride(0), num_words)
        if launch("mask_from_bitmask", logits, num_masks, order, (words,), counts):
            return
    if logits.is_cpu:
        masks = bitmask.numpy(force=True) if isinstance(bitmask, torch.Tensor) else bitmask
        pairs = zip(targets.tolist(), masks, strict=True)
        apply_on_cpu(logits, ((row, mask) for row, mask in pairs if row >= 0))
    else:
        device = logits.device
        apply_with_torch(logits.detach(), _on_device(bitmask, device), _on_device(targets, device))


def _on_device(values: NDArray[np.int32] | torch.Tensor, device: torch.device) -> torch.Tensor:
    if isinstance(values, torch.Tensor):
        return values if values.device == device else values.to(device)
    staged = torch.empty(
        values.shape, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda"
    )
    staged.numpy()[...] = values
    return staged.to(device, non_blocking=device.type == "cuda")
