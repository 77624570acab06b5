"""The seams of tool calls."""

from structgen.vllm.seams.seam import Seam

SEAMS = (
    *(
        Seam(
            f"parser.{parser}.adjust_request",
            "self request",
            wrapper="front_end.tools:wrap_adjust_request",
            reason="a tag does not say which of its schemas is which tool's, nor if that is strict",
        )
        for parser in (
            "abstract_parser:DelegatingParser",
            "response_template:ResponseTemplateParser",
        )
    ),
    Seam(
        "tool_parsers.abstract_tool_parser:ToolParser.adjust_request",
        "self request",
        wrapper="front_end.tools:wrap_plain_json",
        reason="a parser with no tag merges the tools' schemas into one",
    ),
    Seam(
        "tool_parsers.structural_tag_registry:get_model_structural_tag",
        "model tools tool_choice reasoning token_suffix strict_level",
        wrapper="front_end.tools:wrap_model_tag",
        reason="some builders raise on a sloppy schema, and Llama's allows what its parser drops",
    ),
    *(
        Seam(
            f"parser.{module}:_xgrammar_supports",
            "structured_outputs",
            wrapper="front_end.tools:wrap_xgrammar_supports",
            reason="tools are dropped beside a format that XGrammar cannot take",
        )
        for module in ("abstract_parser", "beam")
    ),
    Seam(
        "parser.engine.parser_engine:find_tool_properties",
        "tools tool_name",
        wrapper="front_end.argument_types:wrap_find_properties",
        reason="parsers follow no $ref, and return such an argument as a string",
    ),
    Seam("tool_parsers.utils:get_function_tools", "tools"),
    Seam("tool_parsers.utils:require_function_tools", "tools"),
)
