"""The masks of one step, as the workers take them."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
from vllm.v1.structured_output.utils import strip_speculative_padding

from structgen.grammar import Matcher
from structgen.grammar.shortcut import Shortcut
from structgen.masks.ledger import FRESH, UNCONSTRAINED, MaskLedger, MaskUpdate
from structgen.vllm import settings
from structgen.vllm.scheduler.pacing import Pacer, is_dropped
from structgen.vllm.scheduler.request_grammar import RequestGrammar, Shared
from structgen.vocabulary.mask import Mask, Words, num_words, pack, words_of

Drafts = dict[str, list[int]]
VllmFill = Callable[[list[str]], Words]

_FOREIGN = Shortcut()  # stands for a request that one of vLLM's own backends serves


class StepMasks:
    """`watched` has the requests whose sampled tokens must be looked at before vLLM takes them."""

    def __init__(self, vllm_manager: Any, shared: Shared, pacer: Pacer) -> None:
        config, width = vllm_manager.vllm_config, shared.vocabulary.logits_width
        self.watched: dict[str, Any] = {}
        self._vllm_manager = vllm_manager
        self._shared = shared
        self._manager = manager = shared.manager
        self._pacer = pacer
        self._masks: Callable[[Sequence[Matcher]], Sequence[Mask | None]] = (
            manager.masks if shared.in_unison else manager.step_masks
        )
        self._stride = shared.stride
        self._ledger = None if settings.needs_plain_rows(config) else MaskLedger(width)
        self._only = lru_cache(1024)(partial(_only, width))
        self._all_but = lru_cache(64)(partial(_all_but, width))

    def __call__(
        self, requests: dict[str, Any], request_ids: list[str], drafts: Drafts, fill: VllmFill
    ) -> MaskUpdate | Words:
        """A block of masks for each request: one a draft, and one for the token after them."""
        if self._ledger is not None and self._stride == 1:
            records = [requests[request_id]._structgen or _FOREIGN for request_id in request_ids]
            slots = self._manager.known_masks(records, self._ledger.slot_of, FRESH)
            if FRESH not in slots:
                return self._ledger.update_from(slots, ())
            if records.count(_FOREIGN) == len(records):
                return fill(request_ids)
            rows = [row for row, slot in enumerate(slots) if slot == FRESH]
            others = [requests[request_ids[row]] for row in rows]
            found = dict(zip(rows, self._single(others, fill), strict=True))
            for row, mask in found.items():
                slots[row] = UNCONSTRAINED if mask is None else self._ledger.slot_of(mask.id, FRESH)
                if isinstance(record := records[row], RequestGrammar) and record.plain:
                    record.note(record.plain, mask)
            return self._ledger.update_from(slots, found)
        batch = [requests[request_id] for request_id in request_ids]
        if not any(request._structgen for request in batch):
            return fill(request_ids)
        masks = self._blocks(batch, drafts, fill)
        return self._plain_rows(masks) if self._ledger is None else self._ledger.update(masks)

    def _single(self, requests: list[Any], fill: VllmFill) -> Sequence[Mask | None]:
        """One mask a request, where there are no drafts."""
        matchers = [request._structgen and request._structgen.plain for request in requests]
        if not all(matchers):
            return self._blocks(requests, {}, fill)
        masks = self._masks(matchers)
        for request, mask in zip(requests, masks, strict=True):
            if mask is None:
                self._pacer.take_back(request, late=True)
        return masks

    def _blocks(self, requests: list[Any], drafts: Drafts, fill: VllmFill) -> list[Mask | None]:
        stride = self._stride
        masks: list[Mask | None] = [None] * (stride * len(requests))
        answering, foreign = {}, {}
        for row, request in zip(range(0, len(masks), stride), requests, strict=True):
            record: RequestGrammar | None = request._structgen
            if record is None:
                foreign[row] = request.request_id
            elif is_dropped(request):
                continue
            elif record.answering or not self._reasons(request, record):
                answering[row] = request
            else:
                block = self._reasoning(request, record, _drafts_of(request, drafts))
                masks[row : row + len(block)] = block
        firsts = self._masks([request._structgen.matcher for request in answering.values()])
        for (row, request), mask in zip(answering.items(), firsts, strict=True):
            held = self._held_to(request) if mask is not None and self._shared.encode else []
            if mask is None or held is None:
                self._pacer.take_back(request, late=True)
            elif stride == 1:
                masks[row] = mask
            else:
                block = self._along(request, held[:1] or [mask], _drafts_of(request, drafts), held)
                masks[row : row + len(block)] = block
        if foreign:
            bitmask = fill(list(foreign.values()))
            for index, (row, request_id) in enumerate(foreign.items()):
                for offset in range(1 + len(drafts.get(request_id, ()))):
                    masks[row + offset] = Mask(bitmask[index * stride + offset].copy())
        return masks

    def _reasons(self, request: Any, record: RequestGrammar) -> bool:
        """At a request's first step this finds out whether its prompt has ended the reasoning."""
        structured = request.structured_output_request
        if structured.reasoning_ended is False:
            return True
        if self._vllm_manager._get_constraint_bounds(request, ()).constraint_start:
            return True
        structured.reasoning_ended = True
        record.start_answer()
        return False

    def _reasoning(self, request: Any, record: RequestGrammar, drafts: list[int]) -> list[Any]:
        """The block of a request that is reasoning, which it may stop at any of the drafts."""
        self.watched[request.request_id] = request
        vllm_manager, end = self._vllm_manager, self._shared.reasoning_end or ()
        banned = vllm_manager._masked_reasoning_ends(request)
        # A token that ends reasoning may be the answer's first too, so the two starts can differ.
        first_token = first_row = 1
        if drafts:
            first_token, first_row = vllm_manager._get_constraint_bounds(request, drafts)
        block: list[Mask | None] = [self._all_but(banned) if banned else None] * first_row
        position = request.num_output_tokens
        if record.leaves_reasoning_at is not None:
            for row, token_id in enumerate(end, record.leaves_reasoning_at - position):
                if 0 <= row < first_row:
                    block[row] = self._only(token_id)
        if first_row > len(drafts):
            return block
        record.reserve(position + first_token, drafts[first_token:first_row])
        if self._manager.accept(record.matcher, drafts[first_token:first_row]):
            block.append(self._after_draft(request, len(block)))
            block = self._along(request, block, drafts[first_row:])
            self._manager.rollback(record.matcher, first_row - first_token)
        return block

    def _along(
        self, request: Any, block: list[Any], drafts: list[int], held: Sequence[Mask] = ()
    ) -> list[Mask | None]:
        """Extend a block, whose last mask is the matcher's, by the mask after each draft.

        `held` has the masks of the first rows, where their tokens are forced.
        """
        matcher, count = request._structgen.matcher, 0
        for token_id in drafts:
            if block[-1] is None or token_id not in block[-1] or matcher.error:
                break
            if not self._manager.accept(matcher, (token_id,)):
                break
            count += 1
            row = len(block)
            block.append(held[row] if row < len(held) else self._after_draft(request, row))
        if count:
            self._manager.rollback(matcher, count)
        return block

    def _after_draft(self, request: Any, row: int) -> Mask | None:
        """A slow mask or a dead end here is no fault yet: the model may reject the draft."""
        record: RequestGrammar = request._structgen
        matcher = record.matcher
        mask: Mask | None
        if self._shared.in_unison and matcher.error is None:
            found = self._manager.masks([matcher])[0]
            mask, matcher.error = None if matcher.error else found, None
        else:
            mask = self._manager.try_mask(matcher)
        if mask is None:
            record.unmasked_from = row
            self.watched[request.request_id] = request
        return mask

    def _held_to(self, request: Any) -> list[Mask] | None:
        """Left free, the model may spell forced text in other tokens, and lose the jump."""
        params = request.sampling_params
        if params.num_logprobs is not None or params.allowed_token_ids or params.bad_words:
            return []
        forced = request._structgen.forced(request.num_output_tokens)
        return None if forced is None else list(map(self._only, forced))

    def _plain_rows(self, masks: Sequence[Mask | None]) -> Words:
        width = self._shared.vocabulary.logits_width
        rows = np.empty((len(masks), num_words(width)), dtype=np.int32)
        for row, mask in enumerate(masks):
            if mask is None:
                rows[row] = -1
            else:
                mask.fill(rows, row)
        return rows


def _drafts_of(request: Any, drafts: Drafts) -> list[int]:
    own = drafts.get(request.request_id)
    return strip_speculative_padding(own) if own else []


def _only(width: int, token_id: int) -> Mask:
    return Mask(words_of([token_id], width), shared=True)


def _all_but(width: int, token_ids: Iterable[int]) -> Mask:
    allowed = np.ones(width, dtype=np.bool_)
    allowed[[token_id for token_id in token_ids if 0 <= token_id < width]] = False
    return Mask(pack(allowed), shared=True)
