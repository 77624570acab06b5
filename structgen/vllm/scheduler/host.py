"""structgen's part of one vLLM scheduler, around the scheduler's own methods."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs
from vllm.v1.request import RequestStatus
from vllm.v1.structured_output.request import StructuredOutputRequest
from vllm.v1.structured_output.utils import strip_speculative_padding

from structgen.runtime.manager import Manager
from structgen.runtime.workers.cores import usable_cores
from structgen.vllm import foresight, log, messages, settings
from structgen.vllm.messages import Message
from structgen.vllm.scheduler.admission import Admission
from structgen.vllm.scheduler.pacing import Pacer, drops_next_output, put_logprobs, take_logprobs
from structgen.vllm.scheduler.parking import Parking
from structgen.vllm.scheduler.request_grammar import RequestGrammar
from structgen.vllm.scheduler.step_masks import StepMasks
from structgen.vllm.scheduler.tallies import Tallies
from structgen.vocabulary import Vocabulary, encoder_of

# The end of reasoning is among the request's `stop_token_ids`.
_NO_ANSWER = "the model ended its output while it was still reasoning, so there is no answer"


def _spare_cores(config: Any) -> float:
    """This engine's part of the machine, less its front end, its scheduler and its workers."""
    parallel = config.parallel_config
    if config.device_config.device_type == "cpu":
        return 0
    cores = usable_cores() / max(parallel.data_parallel_size_local, 1)
    # With one device, the worker is in the scheduler's process.
    return float(cores - 2 - parallel.world_size * (parallel.distributed_executor_backend != "uni"))


class Host:
    """vLLM's `StructuredOutputManager` holds this as `_structgen`.

    Unless its request is parked, a guide takes a step's tokens before vLLM does, so that it can
    still have some taken back. `unconfirmed` has the requests whose tokens we have taken and vLLM
    has not yet. Its value is true where a parked track took them, so that nothing is left to do.
    """

    def __init__(self, vllm_manager: Any, vocabulary: Vocabulary) -> None:
        self._config = config = vllm_manager.vllm_config
        log.adopt_core_logger()
        encode = encoder_of(vllm_manager.tokenizer)
        self.jumps_forward = settings.wants_jump_forward(config)
        self.manager = Manager(
            vocabulary,
            encode=encode if self.jumps_forward else None,
            spare_cores=_spare_cores(config),
            # With a scheduler on each rank, nothing may depend on how long something took.
            patient=not vllm_manager._use_async_grammar_compilation,
        )
        self.manager.start()
        self.parking = Parking(config)
        self.nodes = self.parking.nodes
        self.admission = Admission(vllm_manager, self.manager, self.parking, encode)
        self.unconfirmed: dict[str, bool] = {}
        self._vllm_manager = vllm_manager
        self._has_our_front_end = not settings.has_rust_front_end()
        self._news: dict[str, list[Message]] = {}
        self._empty_steps = 0

    def join(self, scheduler: Any) -> None:
        """Wrap the object's methods and not its class's, which a platform may have overridden."""
        self._scheduler = scheduler
        if self.jumps_forward:
            from structgen.vllm.jump_forward import Jumps

            Jumps(scheduler, self._config, self.manager.masks.vocabulary.eos_token_ids[0])
        self._pacer = Pacer(scheduler, self.manager)
        self.masks = StepMasks(self._config, self.manager, self._pacer, self.parking)
        engine = self._config.parallel_config.data_parallel_index
        self.tallies = Tallies(engine, self.manager, self._pacer, self.masks)
        for name, wrapper in (
            ("add_request", self._add_request),
            ("schedule", self._schedule),
            ("update_from_output", self._update_from_output),
            ("_handle_stopped_request", self._handle_stopped_request),
            ("_update_request_as_session", self._update_request_as_session),
            ("finish_requests", self._finish_requests),
        ):
            setattr(scheduler, name, partial(wrapper, getattr(scheduler, name)))

    def _add_request(self, original: Any, request: Any) -> None:
        original(request)
        # A later turn of streaming input only updates its session.
        if request._structgen and self._scheduler.requests.get(request.request_id) is request:
            self.admission.add(request)

    def _schedule(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        lookups = min(len(self.nodes), self.masks.batch)  # Some that are parked wait for a seat.
        # One empty step may only be waiting for the one before it.
        self.manager.begin_step(self._empty_steps < 2, lookups)
        self.admission.open_some()
        if self._pacer.watched:
            self._pacer.before_step()
        step = original(*args, **kwargs)
        if self._pacer.watched:
            self._pacer.after_step(step)
        self._empty_steps = 0 if step.total_num_scheduled_tokens else self._empty_steps + 1
        self.masks.batch = len(step.num_scheduled_tokens) or self.masks.batch
        if self.manager.has_remote_requests() and (tokens := foresight.sampled()):
            self._follow(tokens)
        self.manager.flush()
        return step

    def _follow(self, sampled: Iterable[tuple[str, list[int]]]) -> list[tuple[Any, list[int]]]:
        """Take the tokens that need no work here, and return the others."""
        parking, unconfirmed, others = self.parking, self.unconfirmed, []
        tracks, attended = parking.tracks, parking.attended
        drafts = foresight.drafts() if tracks and self.masks.stride > 1 else None
        for request_id, token_ids in sampled:
            if not token_ids or request_id in unconfirmed:
                continue
            if track := tracks.get(request_id):
                if track.follow(token_ids[0]) if drafts is None else track.follow_all(token_ids):
                    unconfirmed[request_id] = True
                    if drafts and (ahead := drafts.get(request_id)):
                        track.look(tuple(strip_speculative_padding(ahead)))
                    continue
                parking.attend(request_id)
                masks = track.look(tuple(token_ids[:-1]))
                attended[request_id]._structgen.num_masked = len(masks)
            if (request := attended.get(request_id)) is None or drops_next_output(request):
                continue
            if len(token_ids) == 1 and request._structgen.guide.follow(token_ids[0]):
                unconfirmed[request_id] = False
            else:
                others.append((request, token_ids))
        return others

    def _accept(self, sampled: list[tuple[Any, list[int]]], output: Any) -> list[Any]:
        """Cut from the lists the tokens that must not count. Returns those that keep some."""
        sampled = [each for each in sampled if each[0]._structgen.guide.ending is None]
        for request, token_ids in sampled:
            record: RequestGrammar = request._structgen
            record.before = len(record.guide.token_ids)
            if record.held_logprobs:
                put_logprobs(output, request.request_id, record.held_logprobs)
                record.held_logprobs = None
            room = (record.guide.policy.max_tokens or 0) - record.before
            # The masks after drafts may have been late.
            record.sampled = token_ids[: max(min(room, record.num_masked), 1)]
        records = [request._structgen for request, _ in sampled]
        late, cut = set(self.manager.run(records, RequestGrammar.accept, self.masks.batch)), []
        for (request, token_ids), record in zip(sampled, records, strict=True):
            guide, kept = record.guide, record.num_accepted
            if record in late:
                # Only some tokens are ever late, so a new draw would be biased against them.
                guide.insist_on(token_ids[kept])
                if request.sampling_params.num_logprobs is not None:
                    record.held_logprobs = take_logprobs(output, request.request_id, kept)
            if guide.error is not None:
                del token_ids[kept + 1 :]
            elif kept == 0:
                self._pacer.take_back(request)
                continue
            elif kept < len(token_ids):
                del token_ids[kept:]
                cut.append(request)
            self.unconfirmed[request.request_id] = False
            if kept and guide.ending is None and guide.error is None:
                guide.track.look()
        return cut

    def _update_from_output(self, original: Any, step: Any, sampled: Any) -> Any:
        foresight.forget()
        parking, token_ids = self.parking, sampled.sampled_token_ids or ()
        parking.before_tokens(sampled.req_ids, token_ids)
        cut: Sequence[Any] = ()
        if parking.attended or parking.tracks:
            others = self._follow(zip(sampled.req_ids, token_ids, strict=False))
            cut = self._accept(others, sampled) if others else ()
            self.manager.flush()
        outputs = original(step, sampled)
        for request_id in self.unconfirmed:  # vLLM has dropped their tokens.
            parking.attend(request_id)
            request = parking.attended[request_id]
            request._structgen.guide.rewind(request.num_output_tokens)
        self.unconfirmed.clear()
        for request in cut:
            if request._structgen is not None:
                parking.attend(request.request_id)
                self._pacer.take_back(request)
        parking.after_tokens()
        self._send_news(outputs)
        return outputs

    def confirm(self, request: Any, token_ids: list[int]) -> bool:
        """vLLM has taken tokens that parking does not cover. False if the request has failed."""
        record: RequestGrammar = request._structgen
        request_id = request.request_id
        if request_id in self.nodes:
            self.parking.attend(request_id, len(token_ids))
            record.before, record.sampled = len(record.guide.token_ids), token_ids
            # They came from masks at hand, so none of them waits for a worker.
            self.manager.run([record], RequestGrammar.accept)
        if record.has_news and not self.report(request):
            return False
        if request_id not in self._pacer.watched:
            self.parking.park(request)
        return True

    def report(self, request: Any) -> bool:
        """Note what its next output has to tell. False if the request has failed."""
        record: RequestGrammar = request._structgen
        if news := record.news():
            self._news.setdefault(request.request_id, []).extend(news)
        if record.guide.start is not None:
            request.structured_output_request.reasoning_ended = True
        return record.guide.error is None

    def _send_news(self, outputs: dict[int, Any]) -> None:
        put = messages.put if self._has_our_front_end else messages.put_plainly
        if self._news:
            for to_client in outputs.values():
                for output in to_client.outputs:
                    if news := self._news.pop(output.request_id, None):
                        put(news, output)
            self._news.clear()
        tally = self.tallies.take(idle=not self._scheduler.running)
        if tally and self._has_our_front_end:
            # No request has this id, so all but our own patch pass it over.
            put([tally], output := EngineCoreOutput("", []))
            outputs.setdefault(next(iter(outputs), 0), EngineCoreOutputs()).outputs.append(output)

    def _handle_stopped_request(self, original: Any, request: Any) -> Any:
        if (record := request._structgen) is not None:
            guide = record.guide
            if request.status == RequestStatus.FINISHED_STOPPED and guide.ending is None:
                guide.error = guide.error or _NO_ANSWER
                request.status, request.resumable = RequestStatus.FINISHED_ERROR, False
                self.report(request)
            self._end(request)
        return original(request)

    def _finish_requests(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        finished = original(*args, **kwargs)
        for request in finished:
            if request._structgen is not None:
                if request.status != RequestStatus.FINISHED_ABORTED:
                    self.report(request)
                self._end(request)
        return finished

    def _end(self, request: Any) -> None:
        record: RequestGrammar = request._structgen
        self.manager.release(record.guide)
        self.tallies.count(record, request.status)
        self.admission.forget(record)
        self._pacer.forget(request.request_id)
        self.parking.forget(request.request_id)
        self.unconfirmed.pop(request.request_id, None)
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
                if session._structgen is not None:
                    self.admission.add(session)
                session.status = RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR
                session.is_prefill_chunk = True  # So no mask or draft needs the grammar yet.
        return began
