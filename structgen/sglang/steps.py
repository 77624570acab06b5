"""The patches of the scheduler's loop: a request's arrival, its tokens, and its end."""

from http import HTTPStatus
from typing import Any

import torch
from sglang.srt.managers.req_types import FINISH_ABORT, BaseFinishReason

from structgen.runtime.guide import Guide
from structgen.runtime.options import NAME
from structgen.sglang.backend import Backend
from structgen.sglang.grammar import Grammar

_ON_ANOTHER_RANK = "the matcher failed on another rank, whose log says why"


class Ended(BaseFinishReason):  # type: ignore[misc]
    """A valid end. One that `close_on_limit` has steered counts as cut off by the limit."""

    def __init__(self, guide: Guide) -> None:
        ending = guide.ending
        assert ending is not None
        self.matched = guide.token_ids[-1] if ending.stop_string is None else ending.stop_string
        self._json: dict[str, Any] = {"type": "stop", "matched": self.matched}
        if ending.stop_string is not None:
            self._json[NAME] = {"cut": len(ending.cut.decode(errors="replace"))}
        if ending.steered:
            self._json |= {"type": "length", "length": len(guide.token_ids)}

    def to_json(self) -> dict[str, Any]:
        return dict(self._json)


def wrap_process_req_with_grammar(original: Any) -> Any:
    def process_req_with_grammar(self: Any, req: Any) -> Any:
        if not isinstance(backend := self.grammar_backend, Backend):
            return original(self, req)
        backend.runner.rank_groups = [group for group, _ in self._active_sync_groups()]
        backend.asking = req, self.scheduler.model_config
        try:
            return original(self, req)
        finally:
            backend.asking = None

    return process_req_with_grammar


def wrap_process_batch_result_prefill(original: Any) -> Any:
    def process_batch_result_prefill(self: Any, batch: Any, result: Any) -> Any:
        if not batch.is_prefill_only and any(type(r.grammar) is Grammar for r in batch.reqs):
            self.resolve_output_ids(result, batch)
        return original(self, batch, result)

    return process_batch_result_prefill


def wrap_resolve_output_ids(original: Any) -> Any:
    def resolve_output_ids(self: Any, result: Any, batch: Any) -> Any:
        if result.output_ids is not None:
            return result.output_ids
        output_ids = original(self, result, batch)
        rows = [row for row, req in enumerate(batch.reqs) if type(req.grammar) is Grammar]
        if rows:
            grammars = [batch.reqs[row].grammar for row in rows]
            grammars[0].runner.take_tokens()
            for index in _failed(grammars):
                grammars[index].failure = grammars[index].guide.error or _ON_ANOTHER_RANK
                del output_ids[rows[index]][1:]  # Ranks may have kept different numbers of drafts.
            grammars[0].runner.manager.flush()  # Workers start on the next masks.
        return output_ids

    return resolve_output_ids


def _failed(grammars: list[Grammar]) -> list[int]:
    """Those that have failed on any rank. A deadline or a worker's death strikes only one."""
    flags = [grammar.guide.error is not None for grammar in grammars]
    for group in grammars[0].runner.rank_groups:
        shared = torch.tensor(flags, dtype=torch.int32)
        torch.distributed.all_reduce(shared, group=group)
        flags = shared.tolist()
    return [index for index, flag in enumerate(flags) if flag] if any(flags) else []


def wrap_update_finish_state(original: Any) -> Any:
    def update_finish_state(self: Any, new_accepted_len: int = 1) -> None:
        if type(grammar := self.grammar) is not Grammar:
            original(self, new_accepted_len)
            return
        if (grammar.failure or grammar.guide.ending) and not (self.finished() or self.to_finish):
            _finish(self, grammar)
        original(self, new_accepted_len)
        if self.finished_reason is not None:
            grammar.release()

    return update_finish_state


def _finish(request: Any, grammar: Grammar) -> None:
    length = len(grammar.guide.token_ids)
    if grammar.failure:
        status = HTTPStatus.INTERNAL_SERVER_ERROR
        request.request_finish(FINISH_ABORT(grammar.failure, status, "InternalServerError"))
    elif length <= min(len(request.output_ids), request.sampling_params.max_new_tokens):
        request.finished_reason, request.finished_len = Ended(grammar.guide), length
