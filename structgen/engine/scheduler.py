"""The step loop. It owns the matchers, needs no torch, and answers every request."""

import itertools
import random
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import lru_cache, partial
from queue import SimpleQueue
from typing import Protocol

from structgen.engine.bad_words import BadWords
from structgen.engine.batching import Batcher, Scheduled
from structgen.engine.messages import (
    Abort,
    Call,
    Command,
    Event,
    Payload,
    Progress,
    Ranked,
    Refused,
    Request,
    Returned,
    Row,
    Sample,
    Sampled,
    Setup,
    Shutdown,
    Submit,
    Warned,
)
from structgen.engine.outputs import CompletionOutput, Delta, EngineStats
from structgen.engine.scoring import Scoring
from structgen.engine.sequence import Sequence, Shared
from structgen.errors import ConstraintError
from structgen.grammar import Grammar, GrammarManager
from structgen.grammar.reasoning import Marker
from structgen.masks import MaskLedger
from structgen.vocabulary.mask import Mask


class Executor(Protocol):
    """The worker, or the line to it. `forward` may return before the pass has ended."""

    def forward(self, rows: list[Row], released: list[int]) -> None: ...

    def sample(self, step: Sample) -> Sampled: ...

    def call(self, payload: Payload) -> bytes: ...


@dataclass
class _Job:
    request: Request
    seed: int
    compiling: Future[Grammar] | None = None
    planning: Future[list[Sequence]] | None = None
    sequences: list[Sequence] = field(default_factory=list)


class _MaskArrived:
    """Wakes a loop in which every sequence is late."""


class Scheduler:
    """Any thread may put commands in `inbox`. `run` hands the events of each step to `emit`."""

    def __init__(self, setup: Setup, worker: Executor, emit: Callable[[list[Event]], None]):
        self.inbox: SimpleQueue[Command | _Job | _MaskArrived] = SimpleQueue()
        self._worker = worker
        self._emit = emit
        vocabulary = setup.vocabulary
        self._manager = GrammarManager(vocabulary, on_ready=lambda: self.inbox.put(_MaskArrived()))
        names = {token_id: name.encode() for name, token_id in vocabulary.special_tokens.items()}
        bad_words = lru_cache(16)(partial(BadWords, vocabulary=vocabulary))
        self._shared = Shared(
            vocabulary, names, setup.encode, self._manager, setup.model.max_model_len, bad_words
        )
        self._marker = lru_cache(16)(partial(Marker, vocabulary=vocabulary, encode=setup.encode))
        self._batcher = Batcher(setup.config, setup.model)
        self._ledger = MaskLedger(vocabulary.logits_width)
        self._planner = ThreadPoolExecutor(thread_name_prefix="structgen-plan")
        self._seeds = random.Random(setup.config.seed)
        self._sequence_ids = itertools.count()
        self._jobs: dict[int, _Job] = {}
        self._late: dict[Sequence, None] = {}
        self._events: list[Event] = []
        self._forward_passes = self._generated_tokens = self._jumped_tokens = 0

    def run(self) -> None:
        """Until `Shutdown`, which aborts what is left."""
        try:
            scheduled: Scheduled = []
            while self._read_inbox(wait=not scheduled):
                self._resume_late()
                if scheduled := self._batcher.schedule():
                    self._step(scheduled)
            for request_id in list(self._jobs):
                self._abort(request_id)
            self._flush()
        finally:
            self._planner.shutdown(wait=False, cancel_futures=True)
            self._manager.close()

    def _step(self, scheduled: Scheduled) -> None:
        """Start the forward pass, fill masks while it runs, sample, advance."""
        self._worker.forward([row for _, row in scheduled], self._batcher.take_released())
        self._forward_passes += any(row.token_ids for _, row in scheduled)

        sampling = [sequence for sequence, row in scheduled if row.sample]
        masks = self._masks(sampling)
        samplings = [each.sampling(mask) for each, mask in zip(sampling, masks, strict=True)]
        late = [sequence.id for sequence in sampling if sequence.is_late]
        sampled = self._worker.sample(Sample(self._ledger.update(masks), samplings, late))

        misled = self._batcher.settle(scheduled, sampled.errors)
        for sequence, _ in scheduled:
            if sequence.id in sampled.errors and sequence not in misled:
                sequence.finish("error", sampled.errors[sequence.id])
        for sequence, token_id, ranked in zip(
            sampling, sampled.token_ids, sampled.logprobs, strict=True
        ):
            if not (sequence.finish_reason or sequence.is_late or sequence in misled):
                self._advance(sequence, token_id, ranked)
        for sequence, _ in scheduled:
            self._report(sequence)

    def _masks(self, sequences: list[Sequence]) -> list[Mask | None]:
        """None for a sequence that may write anything, and for one that is late."""
        matchers = {each: each.matcher for each in sequences if each.matcher and not each.is_late}
        masks = dict(zip(matchers, self._manager.step_masks(list(matchers.values())), strict=True))
        for sequence, matcher in matchers.items():
            sequence.is_late = masks[sequence] is None
            if matcher.error and not sequence.is_late:
                sequence.finish("error", matcher.error)
        return [masks[each] if each in masks else each.thinking_mask() for each in sequences]

    def _resume_late(self) -> None:
        for sequence in [each for each in self._late if each.has_caught_up()]:
            del self._late[sequence]
            self._jump(sequence)
            self._report(sequence)

    def _advance(self, sequence: Sequence, token_id: int, ranked: Ranked | None) -> None:
        sequence.advance(token_id, ranked)
        self._generated_tokens += 1
        self._jump(sequence)

    def _jump(self, sequence: Sequence) -> None:
        jumped = sequence.jump()
        self._jumped_tokens += jumped
        self._generated_tokens += jumped

    def _report(self, sequence: Sequence) -> None:
        request = sequence.request
        if sequence.finish_reason or request.stream:
            delta = sequence.delta()
            if delta.output or delta.token_ids:
                num_cached = self._batcher.num_cached_tokens(sequence)
                self._events.append(Progress(request.id, delta, num_cached))
        if sequence.is_late:
            self._late[sequence] = None
        if sequence.finish_reason:
            self._late.pop(sequence, None)
            self._batcher.remove(sequence)
            job = self._jobs[request.id]
            job.sequences.remove(sequence)
            if not job.sequences:
                del self._jobs[request.id]

    def _flush(self) -> None:
        if self._events:
            events, self._events = self._events, []
            self._emit(events)

    def _read_inbox(self, wait: bool) -> bool:
        """Handle what has come, or `wait` for something. False at shutdown."""
        self._flush()
        for _ in range(self.inbox.qsize() or int(wait)):
            match self.inbox.get():
                case Submit(requests):
                    for request in requests:
                        self._submit(request)
                case _Job() as job if job.request.id in self._jobs:
                    self._start(job)
                case Abort(request_ids):
                    for request_id in request_ids:
                        self._abort(request_id)
                case Call(call_id, None):
                    self._events.append(Returned(call_id, self._stats()))
                case Call(call_id, payload) if payload is not None:
                    self._batcher.forget_prefixes()
                    self._events.append(Returned(call_id, self._worker.call(payload)))
                case Shutdown():
                    return False
        self._flush()
        return True

    def _submit(self, request: Request) -> None:
        seed = self._seeds.getrandbits(64) if request.params.seed is None else request.params.seed
        job = self._jobs[request.id] = _Job(request, seed)
        if request.constraint is not None:
            job.compiling = self._manager.compile(request.constraint)
        if job.compiling is None or job.compiling.done():
            self._start(job)
        else:
            job.compiling.add_done_callback(lambda _: self.inbox.put(job))

    def _start(self, job: _Job) -> None:
        request = job.request
        closes = request.constraint is not None and request.constraint.close_on_limit
        if (closes or request.params.bad_words) and job.planning is None:
            # The search for a way to close, or for the words' tokens, may take a compile's time.
            job.planning = self._planner.submit(self._sequences_of, job)
            job.planning.add_done_callback(lambda _: self.inbox.put(job))
            return
        try:
            job.sequences = job.planning.result() if job.planning else self._sequences_of(job)
        except BaseException as error:
            del self._jobs[request.id]
            self._events.append(Refused(request.id, _plain_error(error)))
            return
        if job.compiling and (warnings := job.compiling.result().warnings):
            self._events.append(Warned(request.id, warnings))
        for sequence in list(job.sequences):
            self._batcher.add(sequence)
            self._jump(sequence)
            self._report(sequence)

    def _sequences_of(self, job: _Job) -> list[Sequence]:
        grammar = job.compiling.result() if job.compiling else None
        common = job.request, grammar, self._open_marker(job.request), job.seed, self._shared
        indices = range(job.request.params.n)
        kind = Scoring if job.request.continuations else Sequence
        return [kind(next(self._sequence_ids), index, *common) for index in indices]

    def _open_marker(self, request: Request) -> Marker | None:
        """The marker that the output has yet to write, if it is to think at all."""
        if request.params.reasoning_end is None or request.thinking_off:
            return None
        marker = self._marker(request.params.reasoning_end)
        return None if marker.closed_in(request.prompt_token_ids) else marker

    def _abort(self, request_id: int) -> None:
        if (job := self._jobs.get(request_id)) is None:
            return
        if not job.sequences:
            del self._jobs[request_id]
            if job.compiling is not None:
                job.compiling.cancel()
            for index in range(job.request.params.n):
                output = CompletionOutput(index, "", [], "abort")
                self._events.append(Progress(request_id, Delta(index, "", "", [], output)))
        for sequence in list(job.sequences):
            sequence.finish("abort")
            self._report(sequence)

    def _stats(self) -> EngineStats:
        return EngineStats(
            num_compiling=sum(
                job.request.params.n for job in self._jobs.values() if not job.sequences
            ),
            num_waiting=len(self._batcher.waiting),
            num_running=len(self._batcher.running),
            forward_passes=self._forward_passes,
            generated_tokens=self._generated_tokens,
            jumped_tokens=self._jumped_tokens,
            preemptions=self._batcher.preemptions,
        )


def _plain_error(error: BaseException) -> Exception:
    """An exception that any process can unpickle."""
    if isinstance(error, ValueError) and type(error) in (ConstraintError, ValueError):
        return error
    return ConstraintError(f"the constraint could not be started: {type(error).__name__}: {error}")
