"""The step loop. It owns the matchers, needs no torch, and answers every request."""

import itertools
import random
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import lru_cache, partial
from queue import SimpleQueue
from typing import Protocol

from structgen.engine.batching import Batcher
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


class Scheduler:
    """Any thread may put commands in `inbox`. `run` hands the events of each step to `emit`."""

    def __init__(self, setup: Setup, worker: Executor, emit: Callable[[list[Event]], None]):
        self.inbox: SimpleQueue[Command | _Job] = SimpleQueue()
        self._worker = worker
        self._emit = emit
        vocabulary = setup.vocabulary
        self._manager = GrammarManager(vocabulary)
        names = {token_id: name.encode() for name, token_id in vocabulary.special_tokens.items()}
        self._shared = Shared(
            vocabulary, names, setup.encode, self._manager, setup.model.max_model_len
        )
        self._marker = lru_cache(16)(partial(Marker, vocabulary=vocabulary, encode=setup.encode))
        self._batcher = Batcher(setup.config, setup.model)
        self._ledger = MaskLedger(vocabulary.logits_width)
        self._planner = ThreadPoolExecutor(thread_name_prefix="structgen-plan")
        self._seeds = random.Random(setup.config.seed)
        self._sequence_ids = itertools.count()
        self._jobs: dict[int, _Job] = {}
        self._events: list[Event] = []
        self._forward_passes = self._generated_tokens = self._jumped_tokens = 0

    def run(self) -> None:
        """Until `Shutdown`, which aborts what is left."""
        try:
            while self._read_inbox():
                if self._busy():
                    self._step()
            for request_id in list(self._jobs):
                self._abort(request_id)
            self._flush()
        finally:
            self._planner.shutdown(wait=False, cancel_futures=True)
            self._manager.close()

    def _step(self) -> None:
        scheduled, released = self._batcher.schedule()
        self._worker.forward([row for _, row in scheduled], released)
        self._forward_passes += 1

        sampling = [sequence for sequence, row in scheduled if row.sample]
        masks = self._masks(sampling)
        samplings = list(map(Sequence.sampling, sampling, masks))
        sampled = self._worker.sample(Sample(self._ledger.update(masks), samplings))

        for sequence, row in scheduled:
            sequence.num_computed = row.end
            if error := sampled.errors.get(sequence.id):
                sequence.finish("error", error)
        for sequence, token_id, ranked in zip(
            sampling, sampled.token_ids, sampled.logprobs, strict=True
        ):
            if not sequence.finish_reason:
                sequence.advance(token_id, ranked)
                self._generated_tokens += 1
                self._jump(sequence)
        for sequence, _ in scheduled:
            self._report(sequence)

    def _masks(self, sequences: list[Sequence]) -> list[Mask | None]:
        matchers = [each.matcher for each in sequences if each.matcher is not None]
        filled = iter(self._manager.masks(matchers))
        masks: list[Mask | None] = []
        for sequence in sequences:
            if (matcher := sequence.matcher) is None:
                masks.append(sequence.thinking_mask())
                continue
            masks.append(next(filled))
            if matcher.error:
                sequence.finish("error", matcher.error)
        return masks

    def _jump(self, sequence: Sequence) -> None:
        jumped = sequence.jump()
        self._jumped_tokens += jumped
        self._generated_tokens += jumped

    def _report(self, sequence: Sequence) -> None:
        request = sequence.request
        if sequence.finish_reason or request.stream:
            delta = sequence.delta()
            if delta.output or delta.token_ids:
                self._events.append(Progress(request.id, delta))
        if sequence.finish_reason:
            self._batcher.remove(sequence)
            job = self._jobs[request.id]
            job.sequences.remove(sequence)
            if not job.sequences:
                del self._jobs[request.id]

    def _busy(self) -> bool:
        return bool(self._batcher.running or self._batcher.waiting)

    def _flush(self) -> None:
        if self._events:
            events, self._events = self._events, []
            self._emit(events)

    def _read_inbox(self) -> bool:
        """Handle what has come, and wait for more while there is no work. False at shutdown."""
        self._flush()
        for _ in range(self.inbox.qsize() or int(not self._busy())):
            match self.inbox.get():
                case Submit(requests):
                    for request in requests:
                        self._submit(request)
                case _Job() as job if job.request.id in self._jobs:
                    self._start(job)
                case Abort(request_ids):
                    for request_id in request_ids:
                        self._abort(request_id)
                case Call(call_id, payload):
                    value = self._stats() if payload is None else self._worker.call(payload)
                    self._events.append(Returned(call_id, value))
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
        if request.constraint and request.constraint.close_on_limit and job.planning is None:
            # The search for a way to close within the budget may take as long as a compile.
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
            self._batcher.waiting.append(sequence)
            self._jump(sequence)
            self._report(sequence)

    def _sequences_of(self, job: _Job) -> list[Sequence]:
        grammar = job.compiling.result() if job.compiling else None
        common = job.request, grammar, self._open_marker(job.request), job.seed, self._shared
        indices = range(job.request.params.n)
        return [Sequence(next(self._sequence_ids), index, *common) for index in indices]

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
            assert job.compiling is not None
            del self._jobs[request_id]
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
