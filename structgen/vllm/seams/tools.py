"""The seams of tool calls. A subclass in `front_end/parsers.py` overrides the parser's methods."""

from structgen.vllm.seams.seam import Seam

_PARSER = "parser.abstract_parser:DelegatingParser"

SEAMS = (
    Seam(f"{_PARSER}.adjust_request", "self request"),
    Seam(f"{_PARSER}.set_prompt_token_ids", "self prompt_token_ids"),
    Seam(f"{_PARSER}._apply_structural_tag", "self request"),
    Seam(f"{_PARSER}._extract_tool_calls", "self content request enable_auto_tools"),
    Seam(f"{_PARSER}._extract_tool_calls_streaming"),
    *(
        Seam(
            f"parser.{module}:_xgrammar_supports",
            "structured_outputs",
            wrapper="front_end.tools:wrap_xgrammar_supports",
            reason="a parser with no row drops the tools beside a format that XGrammar cannot take",
        )
        for module in ("abstract_parser", "beam")
    ),
    Seam(
        "entrypoints.openai.responses.streaming_events:SimpleStreamingEventProcessor.close_current",
        "self status",
        wrapper="front_end.tools:wrap_call_done",
        reason="a custom call that is cut off is sent as done, with its JSON wrapper for its input",
        needs="uvicorn",
        since=(0, 36),
    ),
    Seam("parser.abstract_parser:structured_outputs_to_format", "params"),
    Seam("parser.metrics:record_tool_parser_invocation", "is_tool_called is_streaming request"),
    Seam("renderers.chat_utils:make_tool_call_id"),
    Seam("tool_parsers.utils:get_function_tools", "tools"),
    Seam("tool_parsers.utils:flat_namespace_tool_name", "namespace name"),
    Seam("utils.mistral:is_mistral_tokenizer"),
)
