"""A worker's copy of the masks that the ledger has assigned to slots."""

import numpy as np
import torch
from numpy.typing import NDArray

from structgen.masks.apply import apply_bitmask
from structgen.masks.inputs import Rows, checked_logits, checked_rows
from structgen.masks.launch import has_kernel, launch
from structgen.masks.ledger import FRESH, UNCONSTRAINED, MaskUpdate
from structgen.masks.plain import apply_on_cpu
from structgen.masks.staging import Staging


class MaskTable:
    """Must be given every update of one ledger, in order, through either method.

    The latest update may be given more than once. Used by one thread at a time.
    """

    def __init__(self) -> None:
        self._step = 0
        self._start(0, 0)

    def _start(self, capacity: int, num_words: int) -> None:
        # A mask is stored on the side that its step runs on, and crosses only when it must.
        self._host = np.empty((capacity, num_words), dtype=np.int32)
        self._only_on_host: set[int] = set()
        self._device: _DeviceTable | None = None
        self._only_on_device: set[int] = set()

    def apply(self, logits: torch.Tensor, update: MaskUpdate, rows: Rows | None = None) -> None:
        """Mask `logits[rows[i]]` in place by the update's i-th mask; a negative row is skipped.

        On CUDA this queues one kernel, after a copy if many masks are new, and does not wait.
        """
        self._begin(update)
        try:
            logits = checked_logits(logits)
            targets = checked_rows(rows, len(update), logits)
        except (TypeError, ValueError):
            self._store_on_host(update)  # or the next update would name masks that we lack
            raise
        if not len(update):
            return
        if has_kernel(logits) and logits.numel() and self._run_kernel(logits, update, targets):
            return
        if logits.is_cpu:
            pairs = zip(targets.tolist(), self._masks_on_host(update), strict=True)
            apply_on_cpu(logits, ((i, mask) for i, mask in pairs if i >= 0 and mask is not None))
        else:
            constrained = np.flatnonzero(update.slots != UNCONSTRAINED)
            apply_bitmask(logits, self.plain_rows(update)[constrained], targets[constrained])

    def plain_rows(self, update: MaskUpdate) -> NDArray[np.int32]:
        """The update as a bitmask, in which an unconstrained row has every bit set.

        It waits for the device if `apply` has stored masks there since the last call.
        """
        self._begin(update)
        bitmask = np.empty((len(update), update.masks.shape[1]), dtype=np.int32)
        for index, mask in enumerate(self._masks_on_host(update)):
            bitmask[index] = -1 if mask is None else mask
        return bitmask

    def _begin(self, update: MaskUpdate) -> None:
        if update.step == 1:
            # A ledger's first update rests on no other, so a new ledger may take over.
            self._start(update.capacity, update.masks.shape[1])
        elif update.step - self._step not in (0, 1):
            raise RuntimeError(
                f"mask update {update.step} came after update {self._step}: "
                "a table must be given every update of its ledger, in order"
            )
        self._step = update.step

    def _store_on_host(self, update: MaskUpdate) -> None:
        for slot, words in zip(update.keep.tolist(), update.masks, strict=True):
            if slot >= 0:
                self._host[slot] = words
                self._only_on_host.add(slot)
                self._only_on_device.discard(slot)

    def _masks_on_host(self, update: MaskUpdate) -> list[NDArray[np.int32] | None]:
        self._store_on_host(update)
        self._read_device()
        return [
            None
            if slot == UNCONSTRAINED
            else (self._host[slot] if slot >= 0 else update.masks[FRESH - slot])
            for slot in update.slots.tolist()
        ]

    def _read_device(self) -> None:
        if self._device is not None and self._only_on_device:
            slots = list(self._only_on_device)
            self._device.staging.follow_current_stream()
            self._host[slots] = self._device.words[slots].numpy(force=True)
            self._only_on_device.clear()

    def _run_kernel(
        self, logits: torch.Tensor, update: MaskUpdate, rows: NDArray[np.int32] | torch.Tensor
    ) -> bool:
        if self._device is None or self._device.staging.device != logits.device:
            if self._device is not None:
                self._read_device()
                self._only_on_host = set(range(len(self._host)))
            self._device = _DeviceTable(logits.device, *self._host.shape)
        if self._only_on_host:
            late = np.fromiter(self._only_on_host, np.int32)
            if not self._device.run(logits, late[:0], late[:0], self._host[late], late):
                return False
            self._only_on_host.clear()
        if not self._device.run(logits, rows, update.slots, update.masks, update.keep):
            return False
        if len(update.keep):
            self._only_on_device.update(update.keep.tolist())
            self._only_on_device.discard(-1)
        return True


class _DeviceTable:
    def __init__(self, device: torch.device, capacity: int, num_words: int) -> None:
        self.words = torch.empty((max(capacity, 1), num_words), dtype=torch.int32, device=device)
        self.staging = Staging(self.words)

    def run(
        self,
        logits: torch.Tensor,
        rows: NDArray[np.int32] | torch.Tensor,
        slots: NDArray[np.int32],
        masks: NDArray[np.int32],
        keep: NDArray[np.int32],
    ) -> bool:
        """False if Triton does not work here."""
        device_rows = None if isinstance(rows, np.ndarray) else rows
        host_rows = rows if isinstance(rows, np.ndarray) else slots  # then only a filler
        staged, offset = self.staging.upload(masks.ravel(), host_rows, slots, keep)
        buffers, counts = (self.words, staged), (offset, len(slots), *masks.shape)
        num_jobs = len(slots) + len(masks)
        return launch("mask_from_table", logits, num_jobs, device_rows, buffers, counts)
