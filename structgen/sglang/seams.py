"""Every name of SGLang's that the plugin patches or relies on, by the role of the process."""

import importlib.metadata
import re
from typing import Any

from structgen.runtime.options import NAME
from structgen.seams import DriftError, Seam, patch

SERVER = "sglang.srt"
OLDEST = (1, 0, 1)  # The plugin's tests pass on it. A later release serves if its seams match.

_RESULTS = "managers.scheduler_components.batch_result_processor:SchedulerBatchResultProcessor"
_STREAM = "managers.scheduler_components.output_streamer:_GenerationStreamAccumulator"
_DETOKENIZER = "managers.detokenizer_manager:DetokenizerManager"
_TOKENIZER = "managers.tokenizer_manager:TokenizerManager"
_OPENAI = "entrypoints.openai"
_REASONING = "parser.reasoning_parser:ReasoningParser"
_PARSER = "function_call.function_call_parser:FunctionCallParser"

_CONFIGURATION = Seam(
    "runtime_context:_configure_context",
    "context server_args role ranks",
    wrapper="seams:wrap_configure_context",
    reason="a process learns there whether it has the flag",
)
ROLES = {
    "scheduler": (
        _CONFIGURATION,
        Seam(
            "constrained.grammar_manager:GrammarManager.process_req_with_grammar",
            "self req",
            wrapper="steps:wrap_process_req_with_grammar",
            reason="a backend is told only the constraint's text",
        ),
        Seam(
            "constrained.grammar_manager:GrammarManager",
            attributes="grammar_backend _active_sync_groups scheduler",
        ),
        Seam(
            "constrained.base_grammar_backend:BaseGrammarBackend.get_cached_or_future_value",
            "self key require_reasoning",
        ),
        Seam(
            "sampling.grammar_mask:build_grammar_mask",
            "grammars vocab_size device",
            wrapper="masks:wrap_build_grammar_mask",
            reason="masks stay on the device, and are named by slot",
        ),
        Seam(
            "sampling.grammar_mask:_generate_token_bitmask",
            "grammars retrieve_next_token_cpu retrieve_next_sibling_cpu draft_tokens_cpu "
            "vocab_size",
            wrapper="masks:wrap_generate_token_bitmask",
            reason="drafts need no rollback",
        ),
        Seam(
            f"{_RESULTS}.resolve_output_ids",
            "self result batch",
            wrapper="steps:wrap_resolve_output_ids",
            reason="ranks must agree on which requests have failed",
        ),
        Seam(
            f"{_RESULTS}.process_batch_result_prefill",
            "self batch result",
            wrapper="steps:wrap_process_batch_result_prefill",
            reason="the first token may end the output",
        ),
        Seam(
            "managers.req:Req.update_finish_state",
            "self new_accepted_len",
            wrapper="steps:wrap_update_finish_state",
            reason="a stop string counts only at a valid end",
        ),
        Seam(
            "managers.req:Req",
            attributes="eos_token_ids finished_len request_finish require_reasoning "
            "send_token_offset to_finish",
        ),
        Seam(_STREAM, attributes="customized_info rids"),
        Seam("managers.req_types:FINISH_ABORT", "message status_code err_type"),
        Seam(
            f"{_STREAM}.accept",
            "self req",
            wrapper="outputs:wrap_accept",
            reason="it sends the guide's news, and no text that may yet be cut",
        ),
    ),
    "detokenizer": (
        Seam(
            f"{_DETOKENIZER}.trim_matched_stop",
            "self output finished_reason no_stop_trim",
            wrapper="outputs:wrap_trim_matched_stop",
            reason="it cuts at the first stop string, which may be inside a value",
        ),
        Seam(
            f"{_DETOKENIZER}._update_detokenize_states",
            "self recv_obj",
            wrapper="outputs:wrap_update_detokenize_states",
            reason="it alone knows the text of the tokens before the answer",
        ),
        Seam(
            "managers.incremental_detokenize:DetokenizeState",
            attributes="decode_ids decoded_text_len header read_offset surr_offset",
        ),
    ),
    "tokenizer": (
        *(
            Seam(
                f"entrypoints.{route}",
                "self request raw_request",
                wrapper="routes:wrap_route",
                reason="a request has options, and a reply has warnings",
            )
            for route in (
                "openai.serving_base:OpenAIServingBase.handle_request",
                "openai.serving_responses:OpenAIServingResponses.create_responses",
                "anthropic.serving:AnthropicServing.handle_messages",
                "ollama.serving:OllamaServing.handle_chat",
                "ollama.serving:OllamaServing.handle_generate",
            )
        ),
        Seam(
            "entrypoints.http_server:ORJSONRequest.json",
            "self",
            wrapper="fields:wrap_json",
            reason="it reads a large integer in a tool's parameters as a float",
        ),
        Seam(
            f"{_OPENAI}.serving_responses:OpenAIServingResponses.responses_full_generator",
            wrapper="routes:wrap_responses_full_generator",
            reason="a stored response has its warnings too",
        ),
        Seam(
            f"{_OPENAI}.serving_chat:OpenAIServingChat._convert_to_internal_request",
            "self request raw_request",
            wrapper="routes:wrap_convert_chat",
            reason="`describe` adds to the messages",
        ),
        *(
            Seam(
                f"{_OPENAI}.protocol:{request}.to_sampling_params",
                wrapper="tools:wrap_to_sampling_params",
                reason="it drops the tools' constraint beside another",
            )
            for request in ("ChatCompletionRequest", "ResponsesRequest")
        ),
        Seam(
            f"{_TOKENIZER}.generate_request",
            "self obj request",
            wrapper="routes:wrap_generate_request",
            reason="every route meets the engine there",
        ),
        Seam(
            f"{_TOKENIZER}._handle_batch_output",
            "self recv_obj",
            wrapper="outputs:wrap_handle_batch_output",
            reason="the guide's news arrives there",
        ),
        Seam(
            f"{_TOKENIZER}._stream_one_response",
            "self obj state request",
            wrapper="outputs:wrap_stream_one_response",
            reason="that news goes into `meta_info`",
        ),
        Seam("managers.tokenizer_manager:ReqState", record="outputs:Told"),
        Seam(
            f"{_REASONING}.__init__",
            wrapper="reasoning:wrap_init",
            reason="it cuts an answer that spells one of its markers",
        ),
        Seam(
            _REASONING, attributes="detector parse_non_stream parse_stream_chunk parse_stream_end"
        ),
        Seam(
            f"{_PARSER}.__init__",
            "self tools tool_call_parser tokenizer tool_choice prefix constrained",
            wrapper="tools:wrap_init",
            reason="calls are read by the row that constrains them",
        ),
        Seam(
            f"{_PARSER}.get_structure_constraint",
            "self tool_choice parallel_tool_calls thinking_mode allow_auto_structural_tag",
            wrapper="tools:wrap_get_structure_constraint",
            reason="it enforces only strict tools",
        ),
        Seam(
            f"{_PARSER}.parse_non_stream",
            "self full_text preserve_incomplete",
            wrapper="tools:wrap_parse_non_stream",
            reason="calls that no row has held are checked",
        ),
        Seam(
            f"{_PARSER}.parse_stream_segments",
            "self chunk_text finished finish_reason stop_token_ids",
            wrapper="tools:wrap_parse_stream_segments",
            reason="so are those of a stream",
        ),
        Seam(_PARSER, record="tools:replies.StreamedCalls"),
        Seam(
            "function_call.base_format_detector:BaseFormatDetector",
            attributes="detect_and_parse finish has_tool_call parse_streaming_segments",
        ),
    ),
}
_applied: set[Seam] = set()


def version_problem() -> str | None:
    version = importlib.metadata.version("sglang")
    if tuple(map(int, re.findall(r"\d+", version)[:3])) >= OLDEST:
        return None
    return f"SGLang is {version}, and structgen needs {_oldest()} or later"


def apply(role: str) -> None:
    """Patch what the role needs, or raise `DriftError` and patch nothing."""
    pending = [seam for seam in ROLES.get(role, ()) if seam not in _applied]
    drifted = [f"{seam.target} {why}" for seam in pending if (why := seam.problem(SERVER))]
    if problems := list(filter(None, [version_problem(), *drifted])):
        raise DriftError(
            "structgen does not fit this SGLang:\n  "
            + "\n  ".join(problems)
            + f"\nInstall sglang=={_oldest()}; `structgen doctor` lists every seam."
        )
    _patch(pending)


def watch_configuration() -> None:
    """The one patch that is made without the flag. If it cannot be, the scheduler says so."""
    if _CONFIGURATION not in _applied and _CONFIGURATION.problem(SERVER) is None:
        _patch([_CONFIGURATION])


def wrap_configure_context(original: Any) -> Any:
    def _configure_context(context: Any, server_args: Any, *, role: str, ranks: Any = None) -> Any:
        configured = original(context, server_args, role=role, ranks=ranks)
        if server_args.grammar_backend == NAME:
            _require_support(server_args)
            apply(role)
        return configured

    return _configure_context


def _require_support(arguments: Any) -> None:
    from sglang.srt.environ import envs

    for flag, given in (
        # A stage cannot learn that a request has failed on another.
        ("--pp-size", arguments.pp_size > 1),
        ("--disaggregation-mode", arguments.disaggregation_mode != "null"),
        ("--enable-strict-thinking", arguments.enable_strict_thinking),
        # These pass by the patches of the detokenizer and of the masks.
        ("SGLANG_RUST_SERVER", envs.SGLANG_RUST_SERVER.get()),
        ("SGLANG_USE_MLX", envs.SGLANG_USE_MLX.get()),
    ):
        if given:
            raise ValueError(f"--grammar-backend {NAME} does not work with {flag}")


def _patch(seams: list[Seam]) -> None:
    patch(SERVER, "structgen.sglang", seams)
    _applied.update(seams)


def _oldest() -> str:
    return ".".join(map(str, OLDEST))
