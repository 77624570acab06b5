"""Counts what the front end's metrics show. Only the front end has a `/metrics` to put it on."""

import time

from vllm.v1.request import RequestStatus

from structgen.runtime.manager import Manager
from structgen.vllm.messages import Failed, Refused, Steered, StoppedAtString, Tally
from structgen.vllm.scheduler.pacing import Pacer
from structgen.vllm.scheduler.request_grammar import RequestGrammar
from structgen.vllm.scheduler.step_masks import StepMasks

_INTERVAL = 0.25  # seconds
_OUTCOMES: dict[type, str] = {
    Refused: "refused",
    Failed: "error",
    Steered: "steered",
    StoppedAtString: "stop",
}


class Tallies:
    def __init__(self, engine: int, manager: Manager, pacer: Pacer, masks: StepMasks) -> None:
        self.mask_seconds: list[float] = []
        self._engine = engine
        self._manager = manager
        self._pacer = pacer
        self._ended: list[tuple[str, str]] = []
        self._compile_seconds: list[float] = []
        self._masks = masks
        self._before = manager.stats()
        self._due = 0.0

    def count(self, record: RequestGrammar, status: RequestStatus) -> None:
        outcome = _OUTCOMES.get(type(record.verdict)) or RequestStatus.get_finished_reason(status)
        constraint = record.guide.constraint
        self._ended.append((constraint.kind if constraint else "json", str(outcome)))
        if record.compile_seconds is not None:
            self._compile_seconds.append(record.compile_seconds)

    def take(self, *, idle: bool) -> Tally | None:
        """A few times a second at most, and when no step may follow for a while."""
        if not (self._ended or self.mask_seconds) or not (idle or time.monotonic() > self._due):
            return None
        now, before = self._manager.stats(), self._before
        tally = Tally(
            self._engine,
            self._ended,
            self._compile_seconds,
            self.mask_seconds,
            self._pacer.steps_sat_out,
            cache_hits={
                "grammar": now.grammar_cache_hits - before.grammar_cache_hits,
                "mask": self._masks.num_lookups,
            },
            cache_misses={
                "grammar": now.compiles - before.compiles,
                "mask": self._masks.num_computed,
            },
            cache_bytes={"grammar": now.grammar_cache_bytes, "mask": now.mask_cache_bytes},
        )
        self._ended, self._compile_seconds, self.mask_seconds = [], [], []
        self._before, self._pacer.steps_sat_out = now, 0
        self._masks.num_lookups = self._masks.num_computed = 0
        self._due = time.monotonic() + _INTERVAL
        return tally
