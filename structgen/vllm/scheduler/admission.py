"""Gives an arriving request its guide, and lets vLLM schedule it once that is open."""

import time
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import Any

from structgen.constraint import Constraint
from structgen.errors import ConstraintError, printable
from structgen.runtime.guide import Policy
from structgen.runtime.manager import Manager
from structgen.runtime.track import Encode
from structgen.vllm import attachment, settings
from structgen.vllm.front_end.options import ServerOptions
from structgen.vllm.log import logger
from structgen.vllm.scheduler.parking import Parking
from structgen.vllm.scheduler.reasoners import Reasoners
from structgen.vllm.scheduler.request_grammar import RequestGrammar

_MAX_LOGGED = 1 << 16  # warnings that are remembered by their hashes, at about 100 bytes each


class Admission:
    def __init__(
        self, vllm_manager: Any, manager: Manager, parking: Parking, encode: Encode
    ) -> None:
        self._config = config = vllm_manager.vllm_config
        self._manager = manager
        self._parking = parking
        self._vocabulary = vocabulary = manager.masks.vocabulary
        self._reasoners = None
        if vllm_manager.reasoner_cls is not None and not vllm_manager.enable_in_reasoning:
            self._reasoners = Reasoners(vllm_manager, vocabulary, encode)
        # vLLM's Rust front end has none of our patches, so its requests are read here.
        self._options = ServerOptions.of(config) if settings.has_rust_front_end() else None
        self._jumps = settings.wants_jump_forward(config)
        self._holds = settings.is_only_drafter(config)
        self._opening: dict[RequestGrammar, Any] = {}
        self._logged: OrderedDict[int, None] = OrderedDict()

    def takes(self, request: Any) -> bool:
        return request.structured_output_request is not None and (
            self._options is not None or attachment.is_attached(request.sampling_params)
        )

    def prepare(self, request: Any) -> None:
        """Runs on the thread that reads every request, and starts no work."""
        constraint, policy, error = None, Policy(frozenset()), None
        try:
            constraint = self._constraint_of(request.sampling_params)
            policy = self._policy_of(request)
        except Exception as caught:
            error = caught
        guide = self._manager.guide(constraint, policy)
        if error is not None:
            guide.fail(error)
        splits = self._reasoners is not None
        request._structgen = RequestGrammar(
            request.request_id, guide, self._manager, self._parking, splits
        )

    def add(self, request: Any) -> None:
        if (guide := request._structgen.guide).error is None:
            self._manager.admit(guide)
        self._parking.attended[request.request_id] = request
        self._opening[request._structgen] = request

    def forget(self, record: RequestGrammar) -> None:
        self._opening.pop(record, None)

    def open_some(self) -> None:
        """Before each step."""
        manager = self._manager
        due = [record for record in self._opening if not manager.is_waiting(record.guide)]
        late, now = set(manager.run(due, RequestGrammar.open)) if due else (), time.monotonic()
        for record in due:
            if record in late:
                record.waits_since = record.waits_since or now
                continue
            request, guide = self._opening.pop(record), record.guide
            record.compile_seconds = record.waits_since and now - record.waits_since
            request.structured_output_request.grammar = guide.refusal or record
            if guide.opened and guide.constraint:
                if warnings := guide.opened.warnings:
                    self._warn(f"Request {record.request_id}", guide.constraint, warnings)
                record.note_opened()
                self._parking.park(request)

    def warm_start(self, constraints: Iterable[tuple[str, Constraint]]) -> None:
        """Compile them, each with its first mask. One that is refused stops the start-up."""
        for source, constraint in constraints:
            try:
                self._warn(source, constraint, self._manager.preload(constraint))
            except ConstraintError as error:
                raise ValueError(f"{source} is refused: {error}") from None

    def _constraint_of(self, params: Any) -> Constraint:
        if self._options is None or attachment.is_attached(params):
            return attachment.attached(params)
        if params.eos_token_id is None:  # It was sent with `ignore_eos`.
            params.ignore_eos = False
            params._eos_token_id, *others = self._vocabulary.eos_token_ids
            params.stop_token_ids = [*(params.stop_token_ids or ()), *others]
            params._stop_token_ids_set = frozenset(params.stop_token_ids)
        return self._options.resolve(params.structured_outputs, params.extra_args)[1]

    def _policy_of(self, request: Any) -> Policy:
        params, vocabulary = request.sampling_params, self._vocabulary
        stop_ids = (i for i in params.all_stop_token_ids if 0 <= i < vocabulary.logits_width)
        room = self._config.model_config.max_model_len - request.num_prompt_tokens
        # These need the model's own choice among the spellings of forced text.
        free = params.num_logprobs is not None or params.allowed_token_ids or params.bad_words
        runs_on = attachment.RUNS_ON in (params.extra_args or ())
        holds = self._holds and not free
        return Policy(
            end_ids=frozenset((*vocabulary.eos_token_ids, *stop_ids)),
            max_tokens=min(request.max_tokens, room),
            min_tokens=params.min_tokens,
            avoided_ids=frozenset(vocabulary.eos_token_ids if runs_on else ()),
            stop=params.stop or (),
            include_stop=params.include_stop_str_in_output,
            reasoning=self._reasoners.of(request) if self._reasoners else None,
            max_forced=int(holds),
            holds_to_forced=holds,
            gives_drafts=self._jumps,
        )

    def _warn(self, source: str, constraint: Constraint, warnings: Sequence[str]) -> None:
        """Once for a constraint, whatever its options, and however often it is compiled."""
        keys = {hash((constraint.text, warning)): warning for warning in warnings}
        if new := [warning for key, warning in keys.items() if key not in self._logged]:
            self._logged.update(dict.fromkeys(keys))
            while len(self._logged) > _MAX_LOGGED:
                self._logged.popitem(last=False)
            logger.warning("%s", printable(f"{source}: {'; '.join(new)}"))
