"""Keeps a request out of steps, and takes back a token that it should not have been given.

That a mask is late shows only once its step is under way, and vLLM's worker feeds what it samples
straight into the next step. So that token is dropped, and the request later computes its last
token again. It keeps its seat and its KV cache: the worker is only sent its state anew, as for a
turn of streaming input.
"""

import dataclasses
import time
from typing import Any

from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.request import RequestStatus

from structgen.runtime.manager import Manager
from structgen.vllm.scheduler.request_grammar import RequestGrammar


def drops_next_output(request: Any) -> bool:
    """Whether vLLM will drop what the oldest step under way samples for the request."""
    return bool(request.num_stale_output_tokens and request.drop_stale_output)


def is_dropped(request: Any) -> bool:
    """Whether vLLM will drop whatever is sampled for the request in the steps under way."""
    stale = request.num_stale_output_tokens
    return drops_next_output(request) and stale >= request.num_in_flight_tokens


def take_logprobs(output: Any, request_id: str, position: int) -> tuple[Any, ...]:
    """The ids, logprobs and rank that a step has for one of the request's tokens."""
    rows = output.logprobs.slice_request(output.req_ids.index(request_id), position + 1)
    return tuple(column[position].copy() for column in rows[:3])


def put_logprobs(output: Any, request_id: str, held: tuple[Any, ...]) -> None:
    """Give a token that was sampled again, as the only one allowed, the logprobs that it had."""
    output.logprobs = type(old := output.logprobs)(*(each.copy() for each in old[:3]), *old[3:])
    token_ids, logprobs, ranks, *_ = output.logprobs.slice_request(
        output.req_ids.index(request_id), 1
    )
    width = min(token_ids.shape[1], len(held[0]))  # Each step has as many as any request asks for.
    token_ids[0, :width], logprobs[0, :width], ranks[0] = held[0][:width], held[1][:width], held[2]


class Pacer:
    """A `watched` request enters a step only with its mask at hand."""

    def __init__(self, scheduler: Any, manager: Manager) -> None:
        self.watched: dict[str, Any] = {}
        self.steps_sat_out = 0
        # A recurrent layer, for one, cannot read a token twice. There it takes a preemption.
        self.can_repeat = not (
            scheduler.has_mamba_layers
            or scheduler.is_encoder_decoder
            or scheduler.aux_output_connector is not None
        )
        self._scheduler = scheduler
        self._manager = manager
        self._to_repeat: dict[str, Any] = {}

    def take_back(self, request: Any) -> None:
        """Drop what the steps under way sample for the request, and have it do them again."""
        request.drop_stale_output = True
        request.num_stale_output_tokens = request.num_in_flight_tokens
        self.watched[request.request_id] = self._to_repeat[request.request_id] = request

    def before_step(self) -> None:
        for request_id, request in list(self.watched.items()):
            if request.status != RequestStatus.RUNNING:
                self._to_repeat.pop(request_id, None)  # vLLM has preempted it.
            repeats = request_id in self._to_repeat
            if (
                not repeats
                and self.can_repeat
                and self._manager.is_prompt(request._structgen.guide)
            ):
                del self.watched[request_id]
            elif request.status != RequestStatus.RUNNING or (
                request.is_prefill_chunk and not repeats
            ):
                continue
            elif self._is_ready(request):
                request.spec_token_ids = []
                if repeats:
                    self._step_back(request)
            else:
                self.steps_sat_out += 1
                after_next = self._scheduler.current_step + 2
                request.next_decode_eligible_step = max(
                    request.next_decode_eligible_step, after_next
                )

    def after_step(self, step: Any) -> None:
        """Send the worker the whole of each request that repeats its last token in this step."""
        scheduler, cached = self._scheduler, step.scheduled_cached_reqs
        for request_id in self._to_repeat.keys() & step.num_scheduled_tokens.keys():
            request = self._to_repeat.pop(request_id)
            if request_id not in cached.req_ids:
                continue  # vLLM has preempted it, and resumed it.
            index = cached.req_ids.index(request_id)
            entry = NewRequestData.from_request(
                request,
                scheduler.kv_cache_manager.get_block_ids(request_id),
                request.prefill_token_ids,
                uses_mrope=scheduler.model_uses_mrope,
            )
            entry.num_computed_tokens = cached.num_computed_tokens[index]
            step.scheduled_new_reqs.append(entry)
            for field in dataclasses.fields(cached):
                if isinstance(column := getattr(cached, field.name), list):
                    del column[index : index + 1]

    def forget(self, request_id: str) -> None:
        if self.watched.pop(request_id, None):
            self._to_repeat.pop(request_id, None)

    def _is_ready(self, request: Any) -> bool:
        record: RequestGrammar = request._structgen
        if request.num_in_flight_tokens and not is_dropped(request):
            return False  # Its last token is not known yet.
        if self._manager.is_waiting(record.guide):
            return False
        record.drafts = ()
        return not self._manager.run([record], RequestGrammar.find_masks)

    def _step_back(self, request: Any) -> None:
        params = request.sampling_params
        # The step that gave a first token also gave the prompt's logprobs, and read its images.
        lost = params.prompt_logprobs is not None or request.has_encoder_inputs
        if self.can_repeat and (request.num_output_tokens or not lost):
            request.num_computed_tokens = request.num_tokens - 1
            request.num_output_placeholders = request.num_output_placeholder_steps = 0
            return
        del self._to_repeat[request.request_id]
        self._scheduler.running.remove(request)
        self._scheduler._preempt_request(request, time.monotonic(), drop_stale_output=True)
