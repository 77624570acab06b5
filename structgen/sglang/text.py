"""What of an output is no part of its text: a stop string, and the blank line after reasoning.

The scheduler knows where those are, and tells the detokenizer.
"""

from typing import Any

from sglang.srt.managers.io_struct import unwrap_from_pickle, wrap_as_pickle

from structgen.runtime.guide import Guide
from structgen.runtime.options import NAME


def wrap_accept(original: Any) -> Any:
    def accept(self: Any, *, req: Any) -> None:
        guide: Guide | None = getattr(req.grammar, "guide", None)
        if guide is None or not (guide.policy.stop or guide.policy.reasoning):
            original(self, req=req)
            return
        start, end = guide.start, guide.reasoning_end
        if not req.finished() and (guide.num_held_back() or (end is not None and start is None)):
            return
        if start is None or end is None or max(end, req.send_token_offset) >= start.num_tokens:
            original(self, req=req)
            return
        info = req.customized_info
        blanks = [end <= index < start.num_tokens for index in range(len(req.output_ids))]
        req.customized_info = (info or {}) | {NAME: blanks}
        original(self, req=req)
        req.customized_info = info

    return accept


def wrap_update_detokenize_states(original: Any) -> Any:
    def _update_detokenize_states(self: Any, recv_obj: Any) -> Any:
        states = original(self, recv_obj)
        info = recv_obj.customized_info and unwrap_from_pickle(recv_obj.customized_info)
        if info and NAME in info:
            for state, blanks in zip(states, info.pop(NAME), strict=True):
                if state is not None and any(blanks):
                    new = zip(state.decode_ids[-len(blanks) :], blanks, strict=True)
                    state.decode_ids[-len(blanks) :] = [i for i, blank in new if not blank]
            recv_obj.customized_info = wrap_as_pickle(info) if info else None
        return states

    return _update_detokenize_states


def wrap_trim_matched_stop(original: Any) -> Any:
    def trim_matched_stop(self: Any, output: Any, finished_reason: Any, no_stop_trim: bool) -> Any:
        cut = (finished_reason or {}).get(NAME, {}).get("cut")
        if cut is None or not isinstance(output, str):
            return original(self, output, finished_reason, no_stop_trim)
        return output[: max(len(output) - cut, 0)]

    return trim_matched_stop
