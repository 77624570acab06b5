"""structgen's part of one vLLM scheduler, around the scheduler's own methods."""

import os
from collections.abc import Iterable
from functools import partial
from typing import Any

from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs
from vllm.v1.request import RequestStatus
from vllm.v1.structured_output.request import StructuredOutputRequest

from structgen.grammar import GrammarManager
from structgen.vllm import foresight, log, messages, settings
from structgen.vllm.messages import Failed, Verdict
from structgen.vllm.scheduler.admission import Admission
from structgen.vllm.scheduler.pacing import Pacer, drops_next_output
from structgen.vllm.scheduler.request_grammar import RequestGrammar, Shared
from structgen.vllm.scheduler.step_masks import StepMasks
from structgen.vllm.scheduler.tallies import Tallies
from structgen.vocabulary import Vocabulary, encoder_of


def _spare_cores(config: Any) -> int:
    """This engine's part of the machine, less its front end, its scheduler and its workers."""
    parallel = config.parallel_config
    if config.device_config.device_type == "cpu":
        return 0
    cores = len(os.sched_getaffinity(0)) // max(parallel.data_parallel_size_local, 1)
    return int(cores - 2 - parallel.world_size)


class Host:
    """vLLM's `StructuredOutputManager` holds this as `_structgen`."""

    def __init__(self, vllm_manager: Any, vocabulary: Vocabulary) -> None:
        config = vllm_manager.vllm_config
        log.adopt_core_logger()
        self.manager = GrammarManager(vocabulary, spare_cores=_spare_cores(config))
        self.manager.warm_up()
        reasoning_end = None
        if vllm_manager.reasoner_cls is not None and not vllm_manager.enable_in_reasoning:
            reasoning = config.reasoning_config
            reasoning_end = tuple((reasoning and reasoning.reasoning_end_token_ids) or ())
        self.jumps_forward = settings.wants_jump_forward(config)
        shared = Shared(
            self.manager,
            vocabulary,
            config.model_config,
            reasoning_end,
            in_unison=not vllm_manager._use_async_grammar_compilation,
            stride=settings.rows_per_request(config),
            encode=encoder_of(vllm_manager.tokenizer) if self.jumps_forward else None,
        )
        self._vllm_manager = vllm_manager
        self._pacer = Pacer()
        self.admission = Admission(shared, vllm_manager.executor)
        self.masks = StepMasks(vllm_manager, shared, self._pacer)
        self.tallies = Tallies(
            config.parallel_config.data_parallel_index, self.manager, self._pacer
        )
        self._has_metrics = not settings.has_rust_front_end()
        self._verdicts: dict[str, Verdict] = {}
        self._empty = self._foreseen = False

    def join(self, scheduler: Any) -> None:
        """Wrap the object's methods and not its class's, which a platform may have overridden."""
        self._scheduler = scheduler
        for name, wrapper in (
            ("schedule", self._schedule),
            ("update_from_output", self._update_from_output),
            ("_handle_stopped_request", self._handle_stopped_request),
            ("_update_request_as_session", self._update_request_as_session),
            ("finish_requests", self._finish_requests),
        ):
            setattr(scheduler, name, partial(wrapper, getattr(scheduler, name)))

    def _schedule(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if self._pacer.active:
            self._pacer.before_step(self._scheduler)
        step = original(*args, **kwargs)
        # One empty step may only be waiting for the one before it.
        was_empty, self._empty = self._empty, not step.total_num_scheduled_tokens
        self.manager.set_idle(was_empty and self._empty)
        if self.manager.wants_foresight() and (tokens := foresight.sampled()):
            self._foresee(tokens)
            self._foreseen = True
        return step

    def _foresee(self, tokens: Iterable[tuple[str, list[int]]]) -> None:
        find = self._scheduler.requests.get
        self.manager.foresee(
            (request._structgen, token_ids[0])
            for request_id, token_ids in tokens
            if token_ids
            and (request := find(request_id))
            and request._structgen
            and not drops_next_output(request)
        )

    def _update_from_output(self, original: Any, step: Any, sampled: Any) -> Any:
        cut = self._cut_short(sampled) if self.masks.watched else ()
        foresight.forget()
        if not self._foreseen and self.manager.wants_foresight():
            self._foresee(zip(sampled.req_ids, sampled.sampled_token_ids, strict=False))
        self._foreseen = False
        outputs = original(step, sampled)
        for request, late in cut:
            if request.status == RequestStatus.RUNNING:
                self._pacer.take_back(request, late=late)
        if self._verdicts:
            for to_client in outputs.values():
                for output in to_client.outputs:
                    if verdict := self._verdicts.pop(output.request_id, None):
                        messages.put([verdict], output)
            self._verdicts.clear()
        tally = self.tallies.take(idle=not self._scheduler.running)
        if tally and self._has_metrics:
            # No request has this id, so all but our own patch pass it over.
            messages.put([tally], output := EngineCoreOutput("", []))
            outputs.setdefault(next(iter(outputs), 0), EngineCoreOutputs()).outputs.append(output)
        return outputs

    def _cut_short(self, sampled: Any) -> list[tuple[Any, bool]]:
        """Take from the step's tokens those that must not count.

        Returns the requests that keep some, each with whether a mask was missing.
        """
        watched, cut = self.masks.watched, []
        for request_id, token_ids in zip(sampled.req_ids, sampled.sampled_token_ids, strict=False):
            request = watched.get(request_id)
            if request is None or drops_next_output(request):
                continue
            del watched[request_id]
            record: RequestGrammar = request._structgen
            keep, record.unmasked_from = record.unmasked_from, None
            late = keep is not None and keep < len(token_ids)
            if not record.answering and (at := self._moved_on(request, token_ids)) is not None:
                keep, late = at, False
            if keep == 0:
                self._pacer.take_back(request, late=late)
            elif keep is not None and keep < len(token_ids):
                del token_ids[keep:]
                cut.append((request, late))
        return cut

    def _moved_on(self, request: Any, token_ids: list[int]) -> int | None:
        """Where the model wants to end while it reasons, if its answer can start there instead."""
        end_ids = request.sampling_params.all_stop_token_ids
        if end_ids.isdisjoint(token_ids):
            return None
        at = next(index for index, token_id in enumerate(token_ids) if token_id in end_ids)
        if self._vllm_manager._get_constraint_bounds(request, token_ids[:at]).grammar_start <= at:
            return None
        return at if request._structgen.leave_reasoning(request.num_output_tokens + at) else None

    def commit(self, request: Any, token_ids: list[int]) -> bool:
        """For a request with more to do at a step than to accept its tokens."""
        record: RequestGrammar = request._structgen
        first = 0
        if not record.answering:
            first, _ = self._vllm_manager._get_constraint_bounds(request, token_ids, True)
            request.structured_output_request.reasoning_ended = first <= len(token_ids)
        known = record.verdict
        accepted = record.commit(request, token_ids, first)
        if known is None and record.verdict is not None:
            self._verdicts[request.request_id] = record.verdict
        return accepted

    def _handle_stopped_request(self, original: Any, request: Any) -> Any:
        if (record := request._structgen) is not None:
            if request.status == RequestStatus.FINISHED_STOPPED:
                record.judge_stop()
            if isinstance(record.verdict, Failed):
                request.status, request.resumable = RequestStatus.FINISHED_ERROR, False
            self._end(request, record)
        return original(request)

    def _finish_requests(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        finished = original(*args, **kwargs)
        for request in finished:
            if request._structgen is not None:
                self._end(request, request._structgen)
        return finished

    def _end(self, request: Any, record: RequestGrammar) -> None:
        if record.verdict is not None and request.status != RequestStatus.FINISHED_ABORTED:
            self._verdicts[request.request_id] = record.verdict
        record.release()
        self.tallies.count(record, request.status)
        self._pacer.forget(request.request_id)
        self.masks.watched.pop(request.request_id, None)
        # A session of streaming input lives on, and has no constraint between its turns.
        request._structgen = request.structured_output_request = None

    def _update_request_as_session(self, original: Any, session: Any, update: Any) -> Any:
        """Each turn has the constraint of its own parameters, from the start."""
        began = original(session, update)
        if began is not False and session.structured_output_request is None:
            structured = StructuredOutputRequest.from_sampling_params(session.sampling_params)
            if structured is not None:
                session.structured_output_request = structured
                self._vllm_manager.grammar_init(session)
                session.status = RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR
                session.is_prefill_chunk = True  # So no mask or draft needs the grammar yet.
        return began
