"""The scheduler's record of which masks the workers hold, and the message that keeps them so."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from structgen.vocabulary.mask import Mask, num_words

# A slot that is not a row of the table: no mask at all, or `FRESH - i` for `update.masks[i]`.
UNCONSTRAINED = -1
FRESH = -2

_DEFAULT_TABLE_BYTES = 64 << 20
_DEFAULT_MAX_CAPACITY = 8192


@dataclass(eq=False, slots=True)
class MaskUpdate:
    """One step's masks: a slot a row, and the masks that the workers do not hold.

    `masks[i]` is to be kept in table row `keep[i]`, unless that is negative. No entry of
    `slots` names a table row that this update overwrites, so one kernel can do both jobs.
    """

    step: int
    capacity: int
    slots: NDArray[np.int32]
    masks: NDArray[np.int32]
    keep: NDArray[np.int32]

    def __len__(self) -> int:
        return len(self.slots)


class MaskLedger:
    """Assigns table rows to shared masks, and evicts those that were used longest ago.

    The ledger alone decides, and every `MaskTable` replays its updates in order. So all
    workers agree, and a row is never overwritten before the earlier steps that read it.
    `capacity` counts masks; by default the table takes at most 64 MiB. Rows that have the mask
    `everything` are left unconstrained.
    """

    def __init__(
        self, logits_width: int, capacity: int | None = None, everything: Mask | None = None
    ) -> None:
        if logits_width < 1:
            raise ValueError(f"logits_width must be positive, not {logits_width}")
        self._num_words = num_words(logits_width)
        if capacity is None:
            capacity = min(_DEFAULT_TABLE_BYTES // (4 * self._num_words), _DEFAULT_MAX_CAPACITY)
        if capacity < 0:
            raise ValueError(f"capacity must not be negative, and is {capacity}")
        self.capacity = capacity
        self._step = 0
        self._slot_of: dict[int, int] = {everything.id: UNCONSTRAINED} if everything else {}
        self._nothing_new = np.empty((0, self._num_words), np.int32), np.empty(0, np.int32)
        self._mask_ids = [-1] * capacity
        # The last two are for FRESH and UNCONSTRAINED.
        self._last_used = np.zeros(capacity + 2, dtype=np.int64)
        self._free = list(reversed(range(capacity)))

    def update(self, masks: Sequence[Mask | None]) -> MaskUpdate:
        """The message for one step, where None leaves a row unconstrained.

        Every table must be given every update, so ask only for one that will be sent.
        """
        find = self._slot_of.get
        found = [UNCONSTRAINED if mask is None else find(mask.id, FRESH) for mask in masks]
        slots = np.fromiter(found, np.int32, len(found))
        if FRESH not in found:
            self._note_step(slots)
            return MaskUpdate(self._step, self.capacity, slots, *self._nothing_new)

        fresh: dict[Mask, int] = {}
        numbered = slots.copy()
        for row in (slots == FRESH).nonzero()[0].tolist():
            mask = masks[row]
            assert mask is not None
            if mask.num_words != self._num_words:
                raise ValueError(
                    f"the mask of row {row} has {mask.num_words} words, "
                    f"but these logits need {self._num_words}"
                )
            numbered[row] = FRESH - fresh.setdefault(mask, len(fresh))

        self._note_step(slots)
        self._make_room(len([mask for mask in fresh if mask.shared]))
        keep = [self._admit(mask) if mask.shared and self._free else -1 for mask in fresh]
        # One array, since each array costs more to pickle than its words cost to copy.
        words = np.empty((len(fresh), self._num_words), np.int32)
        for mask, row in fresh.items():
            mask.fill(words, row)
        return MaskUpdate(self._step, self.capacity, numbered, words, np.array(keep, np.int32))

    def _note_step(self, slots: NDArray[np.int32]) -> None:
        self._step += 1
        self._last_used.put(slots, self._step)

    def _make_room(self, needed: int) -> None:
        """Free `needed` rows, or as many as this step does not read."""
        if needed <= len(self._free):
            return
        idle = self._last_used[: self.capacity] < self._step
        idle[self._free] = False
        victims = np.flatnonzero(idle)
        # A few more than needed, so that a full table is not searched at every step.
        count = max(needed - len(self._free), self.capacity // 32)
        if count < len(victims):
            victims = victims[np.argpartition(self._last_used[victims], count)[:count]]
        for slot in victims.tolist():
            del self._slot_of[self._mask_ids[slot]]
            self._free.append(slot)

    def _admit(self, mask: Mask) -> int:
        slot = self._free.pop()
        self._slot_of[mask.id] = slot
        self._mask_ids[slot] = mask.id
        self._last_used[slot] = self._step
        return slot
