"""Keeps a request out of steps, and takes back a token that it should not have been given.

That a mask is late shows only once its step is under way, and a worker feeds what it samples
straight into the next step. So the token is dropped, and the request is later preempted and
resumed at once, which resets the worker's copy of it. The prefix cache makes that cheap.
"""

import time
from dataclasses import dataclass
from typing import Any

from vllm.v1.request import RequestStatus

from structgen.vllm.scheduler.request_grammar import RequestGrammar

# One late mask is mostly a cold cache. After each further one, caution lasts twice as long.
_MOST_PATIENCE = 32


@dataclass
class _Pace:
    """For the next `cautious_steps`, the request enters a step only with its mask at hand."""

    request: Any
    must_resume: bool = False
    cautious_steps: int = 0
    patience: int = 0


def drops_next_output(request: Any) -> bool:
    """Whether vLLM will drop what the oldest step under way samples for the request."""
    return bool(request.num_stale_output_tokens and request.drop_stale_output)


def is_dropped(request: Any) -> bool:
    """Whether vLLM will drop whatever is sampled for the request in the steps under way."""
    stale = request.num_stale_output_tokens
    return drops_next_output(request) and stale >= request.num_in_flight_tokens


class Pacer:
    def __init__(self) -> None:
        self._paces: dict[str, _Pace] = {}
        self.active: dict[str, _Pace] = {}
        self.steps_sat_out = 0

    def take_back(self, request: Any, *, late: bool) -> None:
        """Drop what the steps under way sample for the request, and have it do them again."""
        request.drop_stale_output = True
        request.num_stale_output_tokens = request.num_in_flight_tokens
        pace = self._paces.setdefault(request.request_id, _Pace(request))
        self.active[request.request_id] = pace
        pace.must_resume = request.status == RequestStatus.RUNNING
        if late:
            pace.cautious_steps = pace.patience = min(2 * pace.patience or 1, _MOST_PATIENCE)
            self.steps_sat_out += 1

    def before_step(self, scheduler: Any) -> None:
        for request_id, pace in list(self.active.items()):
            request = pace.request
            if request.status != RequestStatus.RUNNING:
                pace.must_resume = False  # vLLM has preempted it.
            elif not self._may_step(pace):
                self.steps_sat_out += 1
                after_next = scheduler.current_step + 2
                request.next_decode_eligible_step = max(
                    request.next_decode_eligible_step, after_next
                )
                continue
            elif pace.must_resume:
                pace.must_resume = False
                scheduler.running.remove(request)
                scheduler._preempt_request(request, time.monotonic(), drop_stale_output=True)
            if not pace.cautious_steps:
                del self.active[request_id]

    def _may_step(self, pace: _Pace) -> bool:
        request = pace.request
        record: RequestGrammar = request._structgen
        if request.is_prefill_chunk and not pace.must_resume:
            return True
        if request.num_in_flight_tokens and pace.cautious_steps:
            return False  # Its last token is not known yet.
        if pace.cautious_steps:
            if not record.is_ready(request.num_output_tokens):
                pace.cautious_steps = pace.patience
                return False
            pace.cautious_steps -= 1
            request.spec_token_ids = []
        return True

    def forget(self, request_id: str) -> None:
        if self._paces.pop(request_id, None):
            self.active.pop(request_id, None)
