"""The masks of one step, as vLLM's workers take them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from vllm.v1.structured_output.utils import strip_speculative_padding

from structgen.masks.ledger import MaskLedger, MaskUpdate
from structgen.runtime.manager import Manager
from structgen.vllm import settings
from structgen.vllm.scheduler.pacing import Pacer, is_dropped
from structgen.vllm.scheduler.parking import Parking
from structgen.vllm.scheduler.request_grammar import RequestGrammar
from structgen.vocabulary.mask import Mask, Words, num_words

Drafts = dict[str, list[int]]
VllmFill = Callable[[list[str]], Words]

# Where a late mask would cost a preemption, a step waits so much longer for it.
_GRACE_SECONDS = 0.05


class StepMasks:
    """`batch` is the number of requests in the step, constrained or not."""

    def __init__(self, config: Any, manager: Manager, pacer: Pacer, parking: Parking) -> None:
        self.batch = 1
        self.num_lookups = self.num_computed = 0
        self._manager = manager
        self._pacer = pacer
        self._parking = parking
        self._width = width = manager.masks.vocabulary.logits_width
        self.stride = settings.rows_per_request(config)
        self._ledger = None
        if not settings.needs_plain_rows(config):
            self._ledger = MaskLedger(width, everything=manager.masks.everything)

    def __call__(
        self, requests: dict[str, Any], request_ids: list[str], drafts: Drafts, fill: VllmFill
    ) -> MaskUpdate | Words:
        """A block of masks for each request: one a draft, and one for the token after them."""
        stride, parking = self.stride, self._parking
        if not (parking.nodes or parking.tracks or parking.attended):
            return fill(request_ids)
        self._manager.wait(0)
        places = parking.nodes | parking.tracks if parking.tracks else parking.nodes
        masks: list[Mask | None]
        if stride == 1:
            masks = [place and place.mask for place in map(places.get, request_ids)]
            missing = [] if None not in masks else self._look_up(masks, request_ids)
        else:
            masks, missing = [None] * (stride * len(request_ids)), []
            for index, request_id in enumerate(request_ids):
                if rows := parking.masks(request_id, drafts.get(request_id, ())):
                    masks[index * stride : index * stride + len(rows)] = rows
                else:
                    missing.append(index)
        self.num_lookups += len(request_ids) - len(missing)
        ours, foreign = {}, {}
        for index in missing:
            request = requests[request_id := request_ids[index]]
            if (record := request._structgen) is None:
                foreign[index * stride] = request_id
            elif not is_dropped(request):
                parking.attend(request_id)
                own = drafts.get(request_id)
                record.drafts = strip_speculative_padding(own) if own else ()
                ours[record] = index * stride
        if ours:
            self._find(list(ours), requests)
            for record, row in ours.items():
                masks[row : row + len(record.rows)] = record.rows
        if foreign:
            bitmask = fill(list(foreign.values()))
            for index, (row, request_id) in enumerate(foreign.items()):
                for offset in range(1 + len(drafts.get(request_id, ()))):
                    masks[row + offset] = Mask(bitmask[index * stride + offset].copy())
        return self._plain_rows(masks) if self._ledger is None else self._ledger.update(masks)

    def _look_up(self, masks: list[Mask | None], request_ids: list[str]) -> list[int]:
        """Fill in the masks that guides have at hand, and return the rows that still lack one."""
        find, missing = self._parking.attended.get, []
        for index in [index for index, mask in enumerate(masks) if mask is None]:
            request = find(request_ids[index])
            masks[index] = mask = request and request._structgen.guide.lookups.mask
            if mask is None:
                missing.append(index)
        return missing

    def _find(self, records: list[RequestGrammar], requests: dict[str, Any]) -> None:
        """A request that lacks only the masks after some drafts keeps the tokens before those."""
        manager, pacer = self._manager, self._pacer
        self.num_computed += len(records)
        manager.wait_for(records, self.batch)
        late = manager.run(records, RequestGrammar.find_masks, self.batch)
        if late and not pacer.can_repeat:
            pacer.watched.update((each.request_id, requests[each.request_id]) for each in late)
            late = manager.run(late, RequestGrammar.find_masks, self.batch, _GRACE_SECONDS)
        for record in late:
            request = pacer.watched[record.request_id] = requests[record.request_id]
            if not record.rows:
                pacer.take_back(request)

    def _plain_rows(self, masks: Sequence[Mask | None]) -> Words:
        rows = np.empty((len(masks), num_words(self._width)), dtype=np.int32)
        for row, mask in enumerate(masks):
            if mask is None:
                rows[row] = -1
            else:
                mask.fill(rows, row)
        return rows
