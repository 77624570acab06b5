"""Masking without Triton: the torch twin that defines the answer, and the CPU's path."""

from collections.abc import Iterable

import numpy as np
import torch

from structgen.vocabulary.mask import Words

# The fast paths move bits, not numbers: an integer of each float's size, and -inf in it.
AS_BITS = {
    torch.float16: (torch.int16, -0x400),
    torch.bfloat16: (torch.int16, -0x80),
    torch.float32: (torch.int32, -0x80_0000),
    torch.float64: (torch.int64, -0x10_0000_0000_0000),
}


def apply_with_torch(logits: torch.Tensor, bitmask: torch.Tensor, rows: torch.Tensor) -> None:
    """The twin. All three tensors are on one device, which may be any."""
    active = (rows >= 0) & (rows < len(logits))
    bitmask, rows = bitmask[active], rows[active].long()
    shifts = torch.arange(32, dtype=torch.int32, device=logits.device)
    allowed = (bitmask[:, :, None] >> shifts & 1).flatten(1)
    allowed = torch.nn.functional.pad(allowed, (0, logits.shape[1] - allowed.shape[1]))
    logits[rows] = logits[rows].masked_fill(allowed == 0, -torch.inf)


def apply_on_cpu(logits: torch.Tensor, masks: Iterable[tuple[int, Words]]) -> None:
    """Mask each (row, words), touching single logits only on the mask's rarer side."""
    integer, minus_infinity = AS_BITS[logits.dtype]
    bits = logits.view(integer).numpy()
    for row, words in masks:
        values = bits[row]
        covered = min(len(values), 32 * len(words))
        values[covered:] = minus_infinity
        values = values[:covered]
        if np.bitwise_count(words.view(np.uint32)).sum() > 16 * len(words):
            values[_set_bits(~words, covered)] = minus_infinity
        else:
            allowed = _set_bits(words, covered)
            kept = values[allowed]
            values.fill(minus_infinity)
            values[allowed] = kept


def _set_bits(words: Words, count: int) -> np.typing.NDArray[np.intp]:
    flags = np.unpackbits(words.view(np.uint8), count=count, bitorder="little")
    return np.flatnonzero(flags.view(np.bool_))
