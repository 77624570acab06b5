"""From one of SGLang's requests to a constraint and a policy."""

from functools import cache
from typing import Any

from sglang.srt.parser.reasoning_parser import ReasoningParser
from sglang.srt.runtime_context import get_serving
from sglang.srt.sampling import sampling_params

from structgen.constraint import Constraint
from structgen.errors import ConstraintError
from structgen.limits import Limits
from structgen.runtime.guide import Policy
from structgen.runtime.marker import Marker
from structgen.runtime.options import NAME, Defaults, request_options
from structgen.runtime.reasoning import Reasoning, TokenIds, line_breaks
from structgen.sglang.stop_patterns import is_plain
from structgen.vocabulary import Vocabulary, encoder_of

# Each kind of constraint, and the field of SGLang's sampling parameters that holds it.
KINDS = {
    "json": "json_schema",
    "regex": "regex",
    "grammar": "ebnf",
    "structural_tag": "structural_tag",
}
# A key of `custom_params`: the constraint is free text with calls, where `ignore_eos` holds.
HAS_NO_END = "tool_calls_in_free_text"
# Another: each stop string closes a call, which would not be whole without it.
KEEPS_STOP = "stop_closes_a_call"
_ANY_JSON = "$$ANY$$"  # SGLang's spelling of an empty schema
_NOT_SERVED = {
    "describe": "works only on /v1/chat/completions and /v1/messages",
    "confidence": "does not work under SGLang, whose logprobs depend on the temperature",
}


def covers_reasoning(custom_params: Any, is_full_assistant: Any) -> bool:
    """Whether SGLang has made the constraint for the whole turn, with its reasoning."""
    return bool(
        is_full_assistant or sampling_params.get_request_reasoning_in_grammar(custom_params)
    )


class Requests:
    def __init__(self, tokenizer: Any, vocabulary: Vocabulary, limits: Limits) -> None:
        self._vocabulary = vocabulary
        self._defaults = Defaults(_whitespace_options(), limits)
        name = get_serving().reasoning_parser
        self.reasoner = Reasoner(name, tokenizer, vocabulary) if name else None

    def constraint(self, params: Any) -> Constraint:
        own = request_options(params.custom_params)
        for name, why in _NOT_SERVED.items():
            if own.pop(name, False):
                raise ConstraintError(f"option {name!r} {why}")
        kinds = {kind: getattr(params, field) for kind, field in KINDS.items()}
        if kinds["json"] == _ANY_JSON:
            kinds["json"] = {}
        return self._defaults.constraint(kinds, own)[1]

    def policy(self, request: Any, model_config: Any) -> Policy:
        params, width = request.sampling_params, self._vocabulary.logits_width
        end_ids = (
            *self._vocabulary.eos_token_ids,
            *(request.eos_token_ids or ()),
            *(params.stop_token_ids or ()),
            *(request.tokenizer.additional_stop_token_ids or ()),
        )
        ends = frozenset(i for i in end_ids if 0 <= i < width)
        custom = params.custom_params or {}
        runs_on = params.ignore_eos and custom.get(HAS_NO_END)
        return Policy(
            end_ids=ends,
            avoided_ids=ends if runs_on else frozenset(),
            max_tokens=params.max_new_tokens or None,  # With `n`, one request only fills the cache.
            min_tokens=params.min_new_tokens,
            stop=tuple(
                filter(None, [*params.stop_strs, *filter(is_plain, params.stop_regex_strs)])
            ),
            include_stop=bool(params.no_stop_trim or custom.get(KEEPS_STOP)),
            reasoning=self.reasoner.of(request, model_config) if self.reasoner else None,
            able_to_retract=False,
        )


def _whitespace_options() -> dict[str, Any]:
    serving = get_serving()
    if serving.constrained_json_whitespace_pattern:
        return {"whitespace_pattern": serving.constrained_json_whitespace_pattern}
    if serving.constrained_json_disable_any_whitespace:
        return {"disable_any_whitespace": True}
    most = serving.constrained_json_max_whitespace_cnt
    return {} if most is None else {"whitespace_pattern": rf"[ \t\n\r]{{0,{most}}}"}


class Reasoner:
    """The server's reasoning parser, as the `Reasoning` that a guide follows."""

    def __init__(self, name: str, tokenizer: Any, vocabulary: Vocabulary) -> None:
        detector = ReasoningParser(name, False, tokenizer=tokenizer).detector
        if detector.get_answer_frame() is not None or name == "ergo":  # They frame the answer.
            raise ValueError(
                f"--grammar-backend {NAME} does not work with --reasoning-parser {name}"
            )
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._encode = encoder_of(tokenizer)
        self._end_ids = tuple(detector.get_think_end_token_ids(tokenizer))
        start = detector.get_optional_think_start_token_id(tokenizer)
        self._start_ids = () if start is None else (start,)
        call = "" if detector.tool_start_at_line_start else detector.tool_start_token or ""
        call_ids = tokenizer.encode(call, add_special_tokens=False)
        self._answer_ids = frozenset(call_ids if len(call_ids) == 1 else ())
        self._reasoning = cache(self._new_reasoning)  # SGLang allows a model only a few ends.

    def of(self, request: Any, model_config: Any) -> Reasoning | None:
        """None if the constraint holds from the first token."""
        params, custom = request.sampling_params, request.sampling_params.custom_params
        if covers_reasoning(custom, params.ebnf_full_assistant) or not request.require_reasoning:
            return None
        allowed = getattr(model_config, "request_selectable_think_end_id_sequences", None)
        own = sampling_params.get_request_reasoning_end_token_ids(custom, allowed_sequences=allowed)
        is_open = sampling_params.get_request_reasoning_open(custom)
        return self._reasoning(tuple(own or self._end_ids), () if is_open else self._start_ids)

    def _new_reasoning(self, end_ids: TokenIds, start_ids: TokenIds) -> Reasoning:
        marker = None
        if len(end_ids) > 1:  # The parser looks for its text, which a model spells in many ways.
            marker = Marker(self._tokenizer.decode(end_ids), self._vocabulary, self._encode)
        return Reasoning(
            end_ids=end_ids,
            marker=marker,
            last_ids=frozenset(() if marker else end_ids),
            answer_ids=self._answer_ids,
            confirms_answer=True,
            start_ids=start_ids,
            line_breaks=line_breaks(self._encode),
        )
