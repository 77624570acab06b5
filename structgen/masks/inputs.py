"""Checks on what callers pass, none of which waits for the device."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from structgen.masks.plain import AS_BITS

Rows = Sequence[int] | NDArray[np.integer[Any]] | torch.Tensor
Bitmask = NDArray[np.int32] | torch.Tensor


def checked_logits(logits: torch.Tensor) -> torch.Tensor:
    """A [rows, width] view of the logits."""
    if not isinstance(logits, torch.Tensor):
        raise TypeError(f"logits must be a torch tensor, not {type(logits).__name__}")
    if logits.dtype not in AS_BITS:
        raise TypeError(f"logits must be float16, bfloat16, float32 or float64, not {logits.dtype}")
    if logits.ndim not in (1, 2):
        raise ValueError(
            f"logits must have shape [rows, width] or [width], not {list(logits.shape)}"
        )
    if logits.ndim == 1:
        logits = logits[None]
    if 0 in logits.stride() and any(
        stride == 0 and size > 1 for size, stride in zip(logits.shape, logits.stride(), strict=True)
    ):
        raise ValueError("expanded logits share memory and cannot be masked in place; clone them")
    return logits


def checked_bitmask(bitmask: Bitmask) -> Bitmask:
    """The bitmask as int32 [masks, words] with contiguous rows: an array, unless on a device."""
    if not isinstance(bitmask, (torch.Tensor, np.ndarray)):
        raise TypeError(
            f"bitmask must be a numpy array or a torch tensor, not {type(bitmask).__name__}"
        )
    if bitmask.dtype not in (torch.int32, torch.uint32, np.int32, np.uint32):
        raise TypeError(f"bitmask must be int32, with 32 tokens a word, not {bitmask.dtype}")
    if bitmask.ndim not in (1, 2) or bitmask.shape[-1] == 0:
        raise ValueError(
            f"bitmask must have shape [masks, words] or [words], not {list(bitmask.shape)}"
        )
    if bitmask.ndim == 1:
        bitmask = bitmask[None]
    if isinstance(bitmask, torch.Tensor):
        if not bitmask.is_cpu:
            if bitmask.dtype != torch.int32:
                bitmask = bitmask.view(torch.int32)
            return bitmask if bitmask.stride(1) == 1 else bitmask.contiguous()
        bitmask = bitmask.numpy()
    return np.ascontiguousarray(bitmask).view(np.int32)


def checked_rows(
    rows: Rows | None, num_masks: int, logits: torch.Tensor
) -> NDArray[np.int32] | torch.Tensor:
    """One row of the logits a mask: an array, unless they are already on the logits' device.

    There their values are not checked, and the kernel skips a row that is out of range.
    """
    num_rows = logits.shape[0]
    if rows is None:
        if num_masks != num_rows:
            raise ValueError(
                f"there are {num_masks} masks for {num_rows} rows of logits; "
                "pass `rows` to say where each goes"
            )
        return np.arange(num_rows, dtype=np.int32)
    if isinstance(rows, torch.Tensor) and not rows.is_cpu and rows.device == logits.device:
        if rows.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"rows must be int32 or int64, not {rows.dtype}")
        _check_one_a_mask(rows.shape, num_masks)
        return rows.contiguous()

    array = rows.numpy(force=True) if isinstance(rows, torch.Tensor) else np.asarray(rows)
    _check_one_a_mask(array.shape, num_masks)
    if not num_masks:
        return np.zeros(0, dtype=np.int32)
    if array.dtype.kind not in "iu":
        raise TypeError(f"rows must be integers, not {array.dtype}")
    ordered = np.sort(array)
    if ordered[-1] >= num_rows:
        index = array.argmax()
        raise ValueError(f"rows[{index}] is {array[index]}, but the logits have {num_rows} rows")
    if ordered[0] < 0:
        array, ordered = np.maximum(array, -1), ordered[ordered >= 0]
    repeated = ordered[1:] == ordered[:-1]
    if np.count_nonzero(repeated):
        raise ValueError(f"row {ordered[repeated.argmax()]} is in `rows` more than once")
    return array.astype(np.int32, copy=False)


def _check_one_a_mask(shape: tuple[int, ...], num_masks: int) -> None:
    if shape != (num_masks,):
        raise ValueError(
            f"`rows` must hold one row for each of the {num_masks} masks, "
            f"but has shape {list(shape)}"
        )
