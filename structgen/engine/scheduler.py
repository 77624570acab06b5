"""The step loop. It owns the guides, needs no torch, and answers every request."""

import itertools
import random
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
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
from structgen.masks import MaskLedger
from structgen.memo import memoized
from structgen.runtime.manager import Manager
from structgen.runtime.marker import Marker
from structgen.runtime.workers.cores import usable_cores

_IDLE_SECONDS = 0.002  # between two looks at the inbox, while all requests wait for workers


class Executor(Protocol):
    """The worker, or the line to it. `forward` may return before the pass has ended."""

    def forward(self, rows: list[Row], released: list[int]) -> None: ...

    def sample(self, step: Sample) -> Sampled: ...

    def call(self, payload: Payload) -> bytes: ...


@dataclass
class _Job:
    request: Request
    seed: int
    planning: Future[list[Sequence]] | None = None
    sequences: list[Sequence] = field(default_factory=list)
    started: bool = False


class Scheduler:
    """Any thread may put commands in `inbox`. `run` hands the events of each step to `emit`."""

    def __init__(self, setup: Setup, worker: Executor, emit: Callable[[list[Event]], None]):
        self.inbox: SimpleQueue[Command | _Job] = SimpleQueue()
        self._worker = worker
        self._emit = emit
        vocabulary = setup.vocabulary
        spare_cores = usable_cores() - 3  # beside the caller, this loop and the model
        self._manager = Manager(vocabulary, encode=setup.encode, spare_cores=spare_cores)
        names = {token_id: name.encode() for name, token_id in vocabulary.special_tokens.items()}
        bad_words = memoized(16)(partial(BadWords, vocabulary=vocabulary))
        self._shared = Shared(
            vocabulary, names, self._manager, setup.model.max_model_len, bad_words
        )
        self._marker = memoized(16)(partial(Marker, vocabulary=vocabulary, encode=setup.encode))
        self._batcher = Batcher(setup.config, setup.model)
        self._ledger = MaskLedger(
            vocabulary.logits_width, everything=self._manager.masks.everything
        )
        self._planner = ThreadPoolExecutor(thread_name_prefix="structgen-plan")
        self._seeds = random.Random(setup.config.seed)
        self._sequence_ids = itertools.count()
        self._jobs: dict[int, _Job] = {}
        self._opening: dict[int, _Job] = {}
        self._late: dict[Sequence, None] = {}
        self._events: list[Event] = []
        self._forward_passes = self._generated_tokens = self._jumped_tokens = 0

    def run(self) -> None:
        """Until `Shutdown`, which aborts what is left."""
        try:
            scheduled: Scheduled = []
            while self._read_inbox(wait=not scheduled):
                self._manager.begin_step(busy=bool(scheduled))
                self._resume()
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
        self._manager.wait(0)
        ready = [sequence for sequence in sampling if not sequence.is_late]
        for sequence in self._manager.run(ready, Sequence.prepare, len(scheduled)):
            sequence.is_late = True
        masks = [None if sequence.is_late else sequence.mask for sequence in sampling]
        late = [sequence.id for sequence in sampling if sequence.is_late]
        samplings = [sequence.sampling() for sequence in sampling]
        sampled = self._worker.sample(Sample(self._ledger.update(masks), samplings, late))

        misled = self._batcher.settle(scheduled, sampled.errors)
        for sequence, _ in scheduled:
            if sequence.id in sampled.errors and sequence not in misled:
                sequence.finish("error", sampled.errors[sequence.id])
        for row_index, weights in sampled.weights.items():
            sampling[row_index].weights = weights
        advanced = []
        for sequence, token_id, ranked in zip(
            sampling, sampled.token_ids, sampled.logprobs, strict=True
        ):
            if not (sequence.finish_reason or sequence.is_late or sequence in misled):
                sequence.advance(token_id, ranked)
                advanced.append(sequence)
        self._catch_up(advanced, len(scheduled))
        for sequence, _ in scheduled:
            self._report(sequence)

    def _catch_up(self, sequences: list[Sequence], batch: int = 0) -> None:
        before = [(each.num_generated, each.num_sampled, each.num_retracted) for each in sequences]
        late = set(self._manager.run(sequences, Sequence.catch_up, batch))
        self._manager.flush()
        for sequence, (generated, sampled, retracted) in zip(sequences, before, strict=True):
            sequence.is_late = sequence in late and not sequence.finish_reason
            added = sequence.num_generated - generated
            self._generated_tokens += added
            self._jumped_tokens += added - (sequence.num_sampled - sampled)
            if sequence.num_retracted > retracted and not (added or sequence.finish_reason):
                self._batcher.send_back(sequence)  # It needs the last logits again.

    def _resume(self) -> None:
        """Go on with the requests for which a worker has answered."""
        waiting = self._manager.is_waiting
        for job in list(self._opening.values()):
            if not any(waiting(sequence.guide) for sequence in job.sequences):
                self._open(job)
        if due := [sequence for sequence in self._late if not waiting(sequence.guide)]:
            self._catch_up(due)
            # A step would not wait for the mask of one that has just been late.
            ready = [each for each in due if not (each.is_late or each.finish_reason)]
            for sequence in self._manager.run(ready, Sequence.prepare):
                sequence.is_late = True
            for sequence in due:
                del self._late[sequence]
                self._report(sequence)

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
        if wait and (self._late or self._opening):
            self._manager.wait(_IDLE_SECONDS * self.inbox.empty())
            wait = False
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
        if request.params.bad_words:  # The search for their tokens reads the whole vocabulary.
            job.planning = self._planner.submit(self._sequences_of, job)
            job.planning.add_done_callback(lambda _: self.inbox.put(job))
        else:
            self._start(job)

    def _start(self, job: _Job) -> None:
        try:
            job.sequences = job.planning.result() if job.planning else self._sequences_of(job)
        except Exception as error:
            self._refuse(job, error)
            return
        for sequence in job.sequences:
            self._manager.admit(sequence.guide)
        self._opening[job.request.id] = job

    def _open(self, job: _Job) -> None:
        if self._manager.run(job.sequences, Sequence.open):
            return
        del self._opening[job.request.id]
        guides = [sequence.guide for sequence in job.sequences]
        if refusal := next((guide.refusal for guide in guides if guide.refusal), None):
            self._refuse(job, refusal)
            return
        if guides[0].opened and guides[0].opened.warnings:
            self._events.append(Warned(job.request.id, guides[0].opened.warnings))
        job.started, sequences = True, list(job.sequences)
        for sequence in sequences:
            self._batcher.add(sequence)
        self._catch_up(sequences)
        for sequence in sequences:
            self._report(sequence)

    def _refuse(self, job: _Job, error: Exception) -> None:
        self._drop(job)
        self._events.append(Refused(job.request.id, _plain_error(error)))

    def _drop(self, job: _Job) -> None:
        """For one that has not started."""
        del self._jobs[job.request.id]
        self._opening.pop(job.request.id, None)
        for sequence in job.sequences:
            self._manager.release(sequence.guide)

    def _sequences_of(self, job: _Job) -> list[Sequence]:
        common = job.request, self._open_marker(job.request), job.seed, self._shared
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
        if not job.started:
            self._drop(job)
            for index in range(job.request.params.n):
                output = CompletionOutput(index, "", [], "abort")
                self._events.append(Progress(request_id, Delta(index, "", "", [], output)))
            return
        for sequence in list(job.sequences):
            sequence.finish("abort")
            self._report(sequence)

    def _stats(self) -> EngineStats:
        return EngineStats(
            num_compiling=sum(
                job.request.params.n for job in self._jobs.values() if not job.started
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
