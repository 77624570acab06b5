"""A worker's copy of the masks that the ledger has assigned to slots."""

import numpy as np
import torch
from numpy.typing import NDArray

from structgen.grammar.mask import Words
from structgen.masks.apply import apply_bitmask
from structgen.masks.inputs import Rows, checked_logits, checked_rows
from structgen.masks.launch import has_kernel, launch
from structgen.masks.ledger import FRESH, UNCONSTRAINED, MaskUpdate
from structgen.masks.plain import apply_on_cpu
from structgen.masks.staging import Staging

# From this many fresh words on, staging them takes longer than a second launch.
_OVERLAP_WORDS = 1 << 17


class MaskTable:
    """Must be given every update of one ledger, in order, through either method.

    The latest update may be given more than once. Used by one thread at a time.
    """

    def __init__(self) -> None:
        self._step = 0
        self._host: dict[int, Words] = {}
        self._device: _DeviceTable | None = None

    def apply(self, logits: torch.Tensor, update: MaskUpdate, rows: Rows | None = None) -> None:
        """Mask `logits[rows[i]]` in place by the update's i-th mask; a negative row is skipped.

        On CUDA this queues a copy from pinned memory and a kernel, and waits for neither.
        """
        self._check_order(update)
        done = False
        try:
            logits = checked_logits(logits)
            targets = checked_rows(rows, len(update), logits)
            if not len(update) or not logits.numel():
                return
            done = has_kernel(logits) and self._apply_on_device(logits, update, targets)
        finally:
            # Also after bad input, or the next update would name masks that we lack.
            self._record(update, on_device=done)
        if done:
            return
        if logits.is_cpu:
            pairs = zip(targets.tolist(), update.slots.tolist(), strict=True)
            masks = [
                (row, self._words(update, slot))
                for row, slot in pairs
                if row >= 0 and slot != UNCONSTRAINED
            ]
            apply_on_cpu(logits, masks)
        else:
            constrained = np.flatnonzero(update.slots != UNCONSTRAINED)
            apply_bitmask(logits, self.plain_rows(update)[constrained], targets[constrained])

    def plain_rows(self, update: MaskUpdate) -> NDArray[np.int32]:
        """The update as a bitmask, in which an unconstrained row has every bit set."""
        self._check_order(update)
        self._record(update, on_device=False)
        bitmask = np.empty((len(update), update.num_words), dtype=np.int32)
        for index, slot in enumerate(update.slots.tolist()):
            bitmask[index] = -1 if slot == UNCONSTRAINED else self._words(update, slot)
        return bitmask

    def _check_order(self, update: MaskUpdate) -> None:
        if update.step == 1:
            # A ledger's first update rests on no other, so a new ledger may take over.
            self._host.clear()
            self._device = None
        elif update.step - self._step not in (0, 1):
            raise RuntimeError(
                f"mask update {update.step} came after update {self._step}: "
                "a table must be given every update of its ledger, in order"
            )

    def _record(self, update: MaskUpdate, *, on_device: bool) -> None:
        self._step = update.step
        self._host.update(zip(update.keep, update.masks, strict=True))
        self._host.pop(-1, None)
        if self._device is not None and not on_device:
            self._device.stale.update(slot for slot in update.keep if slot >= 0)

    def _words(self, update: MaskUpdate, slot: int) -> Words:
        return self._host[slot] if slot >= 0 else update.masks[FRESH - slot]

    def _apply_on_device(
        self, logits: torch.Tensor, update: MaskUpdate, rows: NDArray[np.int32] | torch.Tensor
    ) -> bool:
        if self._device is None or self._device.staging.device != logits.device:
            self._device = _DeviceTable(logits.device, update, stale=set(self._host))
        table, masks, keep, slots = self._device, update.masks, update.keep, update.slots
        if table.stale:
            # Masks that came while the device was passed by travel now, as if they were fresh.
            late = list(table.stale.difference(keep))
            renamed = {slot: FRESH - index for index, slot in enumerate(late, len(masks))}
            slots = np.array([renamed.get(slot, slot) for slot in slots.tolist()], dtype=np.int32)
            masks, keep = masks + [self._host[slot] for slot in late], keep + late
            table.stale.clear()

        if len(masks) * update.num_words >= _OVERLAP_WORDS and isinstance(rows, np.ndarray):
            # The device masks the rows whose masks it holds while we stage the others'.
            if not table.run(logits, rows, np.maximum(slots, UNCONSTRAINED), [], []):
                return False
            fresh = (slots <= FRESH).nonzero()[0]
            rows, slots = rows[fresh], slots[fresh]
        return table.run(logits, rows, slots, masks, keep)


class _DeviceTable:
    def __init__(self, device: torch.device, update: MaskUpdate, stale: set[int]) -> None:
        shape = (max(update.capacity, 1), update.num_words)
        self.words = torch.empty(shape, dtype=torch.int32, device=device)
        self.num_words = update.num_words
        self.staging = Staging(device)
        self.stale = stale  # the slots in which the device is behind the host

    def run(
        self,
        logits: torch.Tensor,
        rows: NDArray[np.int32] | torch.Tensor,
        slots: NDArray[np.int32],
        masks: list[Words],
        keep: list[int],
    ) -> bool:
        """One copy and one launch. False if Triton does not work here."""
        device_rows = None if isinstance(rows, np.ndarray) else rows
        host_rows = rows if isinstance(rows, np.ndarray) else slots  # then only a filler
        parts = [*masks, host_rows, slots, np.array(keep, dtype=np.int32)]
        size = len(keep) * (self.num_words + 1) + 2 * len(slots)
        buffers = (self.words, self.staging.upload(parts, size))
        counts = (len(slots), len(keep), self.num_words)
        num_jobs = len(slots) + len(keep)
        done = launch("mask_from_table", logits, num_jobs, device_rows, buffers, counts)
        self.staging.release(self.words)
        return done
