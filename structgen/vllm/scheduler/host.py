"""structgen's part of one vLLM scheduler: compiles, and each step's masks."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any
from weakref import WeakSet

import numpy as np

from structgen.grammar import Grammar, GrammarManager
from structgen.masks import MaskLedger, MaskUpdate
from structgen.vllm import logger, settings
from structgen.vllm.front_end import options
from structgen.vllm.scheduler.request_grammar import RequestGrammar
from structgen.vocabulary import Vocabulary, encoder_of
from structgen.vocabulary.mask import Mask, Words, num_words, pack, words_of

Drafts = dict[str, list[int]]
VllmFill = Callable[[list[str]], Words]


class Host:
    """Each request that it serves holds its `RequestGrammar` as `_structgen`, once compiled."""

    def __init__(self, vllm_manager: Any, vocabulary: Vocabulary) -> None:
        config = vllm_manager.vllm_config
        self.vocabulary = vocabulary
        self.manager = GrammarManager(vocabulary)
        self.manager.warm_up()
        self.eos_token_ids = frozenset(vocabulary.eos_token_ids)
        self.waits_for_reasoning = (
            vllm_manager.reasoner_cls is not None and not vllm_manager.enable_in_reasoning
        )
        self.filled: dict[int, Mask] = {}
        # Set where jump-forward is on.
        self.encode = None
        if settings.wants_jump_forward(config):
            self.encode = encoder_of(vllm_manager.tokenizer)
        self._model_config = config.model_config
        self._executor = vllm_manager.executor
        # With a scheduler on each rank, all must see a grammar ready at the same step.
        self._blocking = not vllm_manager._use_async_grammar_compilation
        self._stride = 1 + config.num_speculative_tokens
        self._ledger = None
        if not settings.needs_plain_rows(config):
            self._ledger = MaskLedger(vocabulary.logits_width)
        self._warned: WeakSet[Grammar] = WeakSet()
        self._only = lru_cache(1024)(partial(_only, vocabulary.logits_width))
        self._all_but = lru_cache(64)(partial(_all_but, vocabulary.logits_width))

    @property
    def max_model_len(self) -> int:
        return int(self._model_config.max_model_len)

    def start(self, request: Any) -> "RequestGrammar | Future[RequestGrammar]":
        """Runs on the thread that admits every request, so nothing slow may happen here."""
        ready: Future[RequestGrammar]
        try:
            constraint = options.attached(request.sampling_params)
            compiled = self.manager.compile(constraint)
            if self._blocking or (compiled.done() and not constraint.close_on_limit):
                return self._bind(request, compiled)
        except Exception as error:
            ready = Future()
            ready.set_exception(error)
            return ready

        def bind() -> None:
            try:
                ready.set_result(self._bind(request, compiled))
            except Exception as error:
                ready.set_exception(error)

        def on_compiled(_: object) -> None:
            if compiled.cancelled():
                return
            if constraint.close_on_limit:
                self._executor.submit(bind)  # The least budget may take a while to find.
            else:
                bind()

        ready = Future()
        request._structgen_compile = compiled
        compiled.add_done_callback(on_compiled)
        return ready

    def _bind(self, request: Any, compiled: Future[Grammar]) -> RequestGrammar:
        # The future's callback holds the request: without this, only the collector frees it.
        request._structgen_compile = None
        grammar = compiled.result()
        if grammar.warnings and grammar not in self._warned:
            self._warned.add(grammar)
            logger.warning("Request %s: %s", request.request_id, "; ".join(grammar.warnings))
        request._structgen = bound = RequestGrammar(self, grammar, request)
        return bound

    def step_masks(
        self, requests: dict[str, Any], request_ids: list[str], drafts: Drafts, fill: VllmFill
    ) -> MaskUpdate | Words:
        """A block of masks for each request: one a draft, and one for the token after them."""
        matchers = None
        if self._stride == 1:
            with suppress(AttributeError):
                matchers = [requests[request_id]._structgen_plain for request_id in request_ids]
        masks: Sequence[Mask | None]
        if matchers is not None:
            masks = self.manager.masks(matchers)
        elif not any(hasattr(requests[request_id], "_structgen") for request_id in request_ids):
            return fill(request_ids)
        else:
            masks = self._blocks(requests, request_ids, drafts, fill)
            if self.encode is not None:
                self._hold_to_forced(map(requests.__getitem__, request_ids), masks)
        return self._plain_rows(masks) if self._ledger is None else self._ledger.update(masks)

    def _blocks(
        self, requests: dict[str, Any], request_ids: list[str], drafts: Drafts, fill: VllmFill
    ) -> list[Mask | None]:
        """Only requests with drafts or amid reasoning go through vLLM's own, slower loop."""
        stride = self._stride
        masks: list[Mask | None] = [None] * (stride * len(request_ids))
        direct, others = {}, {}
        for block, request_id in enumerate(request_ids):
            request = requests[request_id]
            grammar = getattr(request, "_structgen", None)
            own_drafts = drafts.get(request_id, ())
            if grammar and grammar.direct is None and own_drafts and request.num_output_tokens:
                # Reasoning may end at any of the drafts.
                grammar.reserve(request.num_output_tokens + len(own_drafts))
            if grammar and grammar.direct is not None and (not own_drafts or own_drafts[0] < 0):
                direct[block * stride] = grammar.direct
            else:
                others[request_id] = block * stride
        for row, mask in zip(direct, self.manager.masks(list(direct.values())), strict=True):
            masks[row] = mask
        if others:
            self.filled.clear()
            bitmask = fill(list(others))
            for block, (request_id, row) in enumerate(others.items()):
                count = 1 + len(drafts.get(request_id, ()))
                rows = range(block * stride, block * stride + count)
                masks[row : row + count] = self._block(requests[request_id], bitmask, rows)
        return masks

    def _block(self, request: Any, bitmask: Words, rows: range) -> list[Mask | None]:
        if not hasattr(request, "_structgen"):
            return [Mask(bitmask[row].copy()) for row in rows]
        params, structured = request.sampling_params, request.structured_output_request
        # A row that vLLM left open is reasoning, or follows a draft that will be rejected.
        open_row = None
        if structured.reasoning_ended is False:
            # An end id here would report "stop" for an output that has no answer.
            banned = (*params.all_stop_token_ids, *(structured.masked_reasoning_end_ids or ()))
            open_row = self._all_but(banned)
        return [self.filled.get(row, open_row) for row in rows]

    def _hold_to_forced(self, requests: Iterable[Any], masks: list[Mask | None]) -> None:
        """Left free, the model may spell forced text in other tokens, and lose the jump."""
        for block, request in enumerate(requests):
            params = request.sampling_params
            if params.num_logprobs is not None or params.allowed_token_ids or params.bad_words:
                continue
            for row, token_id in enumerate(self.forced(request), block * self._stride):
                mask = masks[row]
                if mask is None or token_id not in mask:
                    break
                masks[row] = self._only(token_id)

    def forced(self, request: Any) -> list[int]:
        """For jump-forward: the tokens that must follow, as many as one step can sample."""
        grammar: RequestGrammar | None = getattr(request, "_structgen", None)
        if grammar is None or self.encode is None:
            return []
        return grammar.forced(self.encode, self._stride, request.num_output_tokens)

    def _plain_rows(self, masks: Sequence[Mask | None]) -> Words:
        rows = np.empty((len(masks), num_words(self.vocabulary.logits_width)), dtype=np.int32)
        for row, mask in zip(rows, masks, strict=True):
            row[:] = -1 if mask is None else mask.words
        return rows

    def destroy(self) -> None:
        """vLLM calls this on each of its backends at shutdown."""
        self.manager.close()


def _only(width: int, token_id: int) -> Mask:
    return Mask(words_of([token_id], width), shared=True)


def _all_but(width: int, token_ids: Iterable[int]) -> Mask:
    allowed = np.ones(width, dtype=np.bool_)
    allowed[[token_id for token_id in token_ids if 0 <= token_id < width]] = False
    return Mask(pack(allowed), shared=True)
