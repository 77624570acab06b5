"""A constrained answer reaches the client as it was written.

vLLM runs its tool parser on replies that can hold no call. The parser would cut a document at
a string that spells a call's marker, and the finish reason would still be "stop".
"""

from typing import Any, NamedTuple

from vllm.entrypoints.generate.base.protocol import DeltaMessage

from structgen.vllm.front_end import options

# Families whose call may be bare JSON, and so be what a client's own schema describes.
_UNMARKED = (None, "llama")


class Reply(NamedTuple):
    """Worked out once, since a stream asks at every token."""

    is_document: bool


def _wants_document(request: Any, tool_parser: Any) -> bool:
    given = request.extract_structured_outputs()
    # A tag may hold calls, and so may a grammar that a parser wrote.
    is_parsers = getattr(request, "_grammar_from_parser", False)
    if given is None or given.all_non_structural_tag_constraints_none() or is_parsers:
        return False
    if request.include_stop_str_in_output and request.skip_special_tokens is False:
        return False  # The text has the end token, which the parser drops.
    if not request.tools or request.tool_choice == "none":
        return True
    return (
        request.tool_choice == "auto"
        and (given.json is not None or bool(given.json_object))
        and tool_parser.structural_tag_model not in _UNMARKED
    )


def _is_document(parser: Any, request: Any) -> bool:
    if options.serving is None or parser.tool_parser is None:
        return False
    if parser._structgen is None:
        parser._structgen = Reply(_wants_document(request, parser.tool_parser))
    return bool(parser._structgen.is_document)


def wrap_extract_calls(original: Any) -> Any:
    def _extract_tool_calls(
        self: Any, content: str | None, request: Any, enable_auto_tools: bool = False
    ) -> Any:
        if _is_document(self, request):
            return [], content
        return original(self, content, request, enable_auto_tools)

    return _extract_tool_calls


def wrap_stream_calls(original: Any) -> Any:
    def _extract_tool_calls_streaming(
        self: Any,
        previous_text: str,
        current_text: str,
        delta_text: str,
        previous_token_ids: Any,
        current_token_ids: Any,
        delta_token_ids: Any,
        request: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if _is_document(self, request):
            return DeltaMessage(content=delta_text) if delta_text else None, False
        texts = previous_text, current_text, delta_text
        token_ids = previous_token_ids, current_token_ids, delta_token_ids
        return original(self, *texts, *token_ids, request, *args, **kwargs)

    return _extract_tool_calls_streaming
