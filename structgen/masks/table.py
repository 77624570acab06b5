"""A worker's copy of the masks that the ledger has assigned to slots."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from structgen.grammar.mask import Words
from structgen.masks.apply import apply_bitmask
from structgen.masks.inputs import Rows, checked_logits, checked_rows
from structgen.masks.launch import has_kernel, launch
from structgen.masks.ledger import FRESH, UNCONSTRAINED, MaskUpdate
from structgen.masks.plain import apply_on_cpu


class MaskTable:
    """Must be given every update of one ledger, in order, through either method.

    The latest update may be given more than once. Used by one thread at a time.
    """

    def __init__(self) -> None:
        self._step = 0
        self._host: dict[int, Words] = {}
        self._table: torch.Tensor | None = None
        self._stale: set[int] = set()  # slots in which the device is behind the host
        self._stream: torch.cuda.Stream | None = None

    def apply(self, logits: torch.Tensor, update: MaskUpdate, rows: Rows | None = None) -> None:
        """Mask `logits[rows[i]]` in place by the update's i-th mask; a negative row is skipped.

        On CUDA this is one copy from pinned memory and one kernel, and waits for neither.
        """
        self._record(update)
        logits = checked_logits(logits)
        targets = checked_rows(rows, len(update), logits)
        if not len(update) or not logits.numel():
            return
        if has_kernel(logits) and self._apply_on_device(logits, update, targets):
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
        self._record(update)
        bitmask = np.empty((len(update), update.num_words), dtype=np.int32)
        for index, slot in enumerate(update.slots.tolist()):
            bitmask[index] = -1 if slot == UNCONSTRAINED else self._words(update, slot)
        return bitmask

    def _record(self, update: MaskUpdate) -> None:
        if update.step == 1:
            # A ledger's first update rests on no other, so a new ledger may take over.
            self._host.clear()
            self._stale.clear()
            self._table = None
        elif update.step == self._step:
            return
        elif update.step != self._step + 1:
            raise RuntimeError(
                f"mask update {update.step} came after update {self._step}: "
                "a table must be given every update of its ledger, in order"
            )
        self._step = update.step
        for slot, words in zip(update.keep, update.masks, strict=True):
            if slot >= 0:
                self._host[slot] = words
                self._stale.add(slot)

    def _words(self, update: MaskUpdate, slot: int) -> Words:
        return self._host[slot] if slot >= 0 else update.masks[FRESH - slot]

    def _apply_on_device(
        self, logits: torch.Tensor, update: MaskUpdate, rows: NDArray[np.int32] | torch.Tensor
    ) -> bool:
        table = self._table_on(logits.device, update)
        # Masks that came while the device was passed by travel now, as if they were fresh.
        late = list(self._stale.difference(update.keep))
        masks = [*update.masks, *(self._host[slot] for slot in late)]
        slots = update.slots
        if late:
            renamed = {slot: FRESH - i for i, slot in enumerate(late, len(update.masks))}
            slots = np.array([renamed.get(slot, slot) for slot in slots.tolist()], dtype=np.int32)

        keep = np.array([*update.keep, *late], dtype=np.int32)
        device_rows = rows if isinstance(rows, torch.Tensor) else None
        host_rows = np.zeros_like(slots) if isinstance(rows, torch.Tensor) else rows
        staged = _upload([*masks, host_rows, slots, keep], logits.device)
        arguments = (device_rows, table, staged, len(slots), len(keep), update.num_words)
        if not launch("mask_from_table", logits, len(slots) + len(keep), *arguments):
            return False
        self._stale.clear()
        return True

    def _table_on(self, device: torch.device, update: MaskUpdate) -> torch.Tensor:
        """The device's table, ordered behind every earlier step that reads or writes it."""
        stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        if self._table is None or self._table.device != device:
            shape = (max(update.capacity, 1), update.num_words)
            self._table = torch.empty(shape, dtype=torch.int32, device=device)
            self._stale = set(self._host)
        elif stream is not None and self._stream is not None and stream != self._stream:
            stream.wait_stream(self._stream)
            self._table.record_stream(stream)
        self._stream = stream
        return self._table


def _upload(parts: Sequence[NDArray[np.int32]], device: torch.device) -> torch.Tensor:
    # Torch's pinned allocator lends a block again only once the copy from it has run, so any
    # number of steps can be in flight.
    size = sum(map(len, parts))
    staged = torch.empty(size, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")
    np.concatenate(parts, out=staged.numpy())
    return staged.to(device, non_blocking=True)
