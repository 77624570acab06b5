"""Carries a guide's news from the scheduler, through the detokenizer, to `meta_info.structgen`.

That is its warnings, the values that were steered, and where its answer starts. The news of an
output stands alone in its row of a message's `customized_info`. Other rows hold `None`s.
"""

from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from typing import Any

from sglang.srt.managers.io_struct import unwrap_from_pickle, wrap_as_pickle

from structgen.runtime.options import NAME
from structgen.sglang.grammar import Grammar

Told = dict[str, Any]
ANSWER_START = "answer_start"  # in the output's text. It is None while the model reasons.


def wrap_accept(original: Any) -> Any:
    def accept(self: Any, *, req: Any) -> None:
        if type(grammar := req.grammar) is not Grammar:
            original(self, req=req)
            return
        guide, row, is_first = grammar.guide, len(self.rids), not req.send_token_offset
        is_undecided = not (guide.start or guide.is_thinking)
        if (is_undecided or guide.num_held_back()) and not req.finished():
            return
        original(self, req=req)
        if len(self.rids) > row and (news := _news(grammar, req, is_first)):
            self.customized_info.setdefault(NAME, [[]] * (row + 1))[row] = [news]

    return accept


def _news(grammar: Grammar, request: Any, is_first: bool) -> Told:
    guide, news = grammar.guide, Told()
    if is_first and guide.opened and guide.opened.warnings:
        news["warnings"] = list(guide.opened.warnings)
    if guide.policy.reasoning and not grammar.has_told_start:
        if (start := guide.start) and start.num_tokens <= request.send_token_offset:
            # For the detokenizer: the answer's tokens so far, and its text before those.
            num_tokens = request.send_token_offset - start.num_tokens
            news[ANSWER_START] = num_tokens, len(start.overlap.decode(errors="ignore"))
            grammar.has_told_start = True
        elif is_first:
            news[ANSWER_START] = None
    if (ending := guide.ending) and ending.steered and request.finished():
        news["steered"] = list(ending.pointers)
    return news


def _info(message: Any) -> dict[str, Any]:
    info = getattr(message, "customized_info", None)
    return unwrap_from_pickle(info) if info else {}


def _rows(owners: Any, column: Any) -> Iterator[tuple[Any, Told]]:
    return ((o, row[0]) for o, row in zip(owners, column, strict=True) if o and row and row[0])


def wrap_update_detokenize_states(original: Any) -> Any:
    def _update_detokenize_states(self: Any, recv_obj: Any) -> Any:
        states = original(self, recv_obj)
        if NAME in (info := _info(recv_obj)):
            for state, news in _rows(states, info[NAME]):
                if news.get(ANSWER_START):
                    news[ANSWER_START] = _answer_start(self.tokenizer, state, *news[ANSWER_START])
            recv_obj.customized_info = wrap_as_pickle(info)
        return states

    return _update_detokenize_states


def _answer_start(tokenizer: Any, state: Any, num_tokens: int, overlap: int) -> int:
    """The text so far was made from the ids before `read_offset`."""

    def length(end: int) -> int:
        text = tokenizer.decode(
            state.decode_ids[state.surr_offset : end],
            skip_special_tokens=state.header.skip_special_tokens,
            spaces_between_special_tokens=state.header.spaces_between_special_tokens,
        )
        return len(text)

    new = length(len(state.decode_ids) - num_tokens) - length(state.read_offset)
    return int(state.decoded_text_len + new - overlap)


def wrap_trim_matched_stop(original: Any) -> Any:
    def trim_matched_stop(self: Any, output: Any, finished_reason: Any, no_stop_trim: bool) -> Any:
        if not isinstance(output, str) or NAME not in (finished_reason or ()):
            return original(self, output, finished_reason, no_stop_trim)
        return output[: max(len(output) - finished_reason[NAME]["cut"], 0)]

    return trim_matched_stop


def wrap_handle_batch_output(original: Any) -> Any:
    def _handle_batch_output(self: Any, recv_obj: Any) -> Any:
        if NAME in (info := _info(recv_obj)):
            for state, news in _rows(map(self.rid_to_state.get, recv_obj.rids), info.pop(NAME)):
                state._structgen = (state._structgen or {}) | news
            recv_obj.customized_info = wrap_as_pickle(info) if info else None
        return original(self, recv_obj)

    return _handle_batch_output


def wrap_stream_one_response(original: Any) -> Any:
    async def _stream_one_response(
        self: Any, obj: Any, state: Any, request: Any = None
    ) -> AsyncGenerator[Any, None]:
        async with aclosing(original(self, obj, state, request)) as outputs:
            async for output in outputs:
                if state._structgen:
                    output["meta_info"][NAME] = state._structgen
                yield output

    return _stream_one_response
