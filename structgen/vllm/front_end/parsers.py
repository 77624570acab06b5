"""Wraps the server's parser, so that a constrained answer reaches the client as it was written.

vLLM's parsers look for their markers in the whole reply, and cut an answer that spells one. Here
the reasoning parser sees only what came before the answer, and the tool parser only an answer
that may hold a call.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from vllm.entrypoints.generate.base.protocol import DeltaMessage
from vllm.exceptions import VLLMValidationError
from vllm.parser.abstract_parser import DelegatingParser
from vllm.tool_parsers.tool_strict_level import ToolStrictLevel

from structgen.vllm.front_end import calls, options, replies
from structgen.vllm.front_end.answers import WithAnswer

# Families whose call may be bare JSON, and so be what a client's own schema describes.
_UNMARKED = (None, "llama")


def wrap_get_parser(original: Any) -> Any:
    def get_parser(tool_parser_name: str | None = None, *args: Any, **kwargs: Any) -> Any:
        stock = original(tool_parser_name, *args, **kwargs)
        if stock is None or options.serving is None:
            return stock
        members: dict[str, Any] = {}
        if stock.tool_strict_level is None:
            members["tool_strict_level"] = ToolStrictLevel.PARAMETER
        members["_frames_answers"] = stock.adjust_request is not DelegatingParser.adjust_request
        members["_for_thoughts"] = type(stock.__name__, (stock,), {"tool_parser_cls": None})
        stock = calls.reading_calls(stock, tool_parser_name)
        members["_for_answers"] = type(stock.__name__, (stock,), {"reasoning_parser_cls": None})
        return type(stock.__name__, (_Splitting, _Adjusting, stock), members)

    return get_parser


_Parser: Any = object  # Each of the two is put in front of one of vLLM's classes.


class _Adjusting(_Parser):  # type: ignore[misc]
    def adjust_request(self, request: Any) -> Any:
        """The prompt has been made by now, so it shows all tools, allowed or not."""
        own, tools = request.extract_structured_outputs(), request.tools
        if request._structgen.allowed_tools:
            request.tools = _allowed(tools or (), request._structgen.allowed_tools)
        request = super().adjust_request(request)
        request.tools = tools
        if request.extract_structured_outputs() != own:
            request._structgen = dataclasses.replace(request._structgen, rewritten=True)
        if tools and request.tool_choice != "none":
            request.vllm_xargs = options.never_closed_by_default(request.vllm_xargs)
        return request


def _allowed(tools: Sequence[Any], entries: Sequence[Mapping[str, Any]]) -> list[Any]:
    def names(tool: Any, entry: Mapping[str, Any]) -> bool:
        named = getattr(tool, "function", tool)
        return entry.get("type") == tool.type and all(
            entry.get(key) == getattr(named, key, None) for key in ("name", "server_label")
        )

    for entry in entries:
        if not any(names(tool, entry) for tool in tools):
            raise VLLMValidationError(
                f"allowed_tools names {entry.get('name', entry.get('type'))!r}, "
                "which is not among the tools",
                parameter="tool_choice",
            )
    return [tool for tool in tools if any(names(tool, entry) for entry in entries)]


class _Splitting(_Parser):  # type: ignore[misc]
    """One for each choice of a reply."""

    # Whether vLLM's parser may put a frame of its own around an answer, and take it off again.
    _frames_answers: bool
    # In a stream: what takes the next delta, and how many tokens have come before the answer.
    _read_delta: Any = None
    _num_tokens = 0
    _thinker: Any = None
    _prompt: Sequence[int] | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._arguments = args, kwargs
        self._pieces: list[str] = []

    def set_prompt_token_ids(self, prompt_token_ids: Sequence[int]) -> None:
        self._prompt = prompt_token_ids
        super().set_prompt_token_ids(prompt_token_ids)

    def parse(
        self,
        model_output: str,
        request: Any,
        enable_auto_tools: bool = False,
        model_output_token_ids: Sequence[int] = (),
    ) -> Any:
        text, token_ids = model_output, model_output_token_ids
        if self.reasoning_parser is None and self._is_document(request):
            return None, text, []
        if not (isinstance(text, WithAnswer) and self._is_split_at(text, request)):
            return super().parse(text, request, enable_auto_tools, token_ids)
        reasoning = None
        if text.num_tokens:
            parser, before = self._sibling(self._for_thoughts), token_ids[: text.num_tokens]
            reasoning = _all_text(*parser.parse(text.before, request, False, before)[:2])
        if self._is_document(request):
            return reasoning, text.answer, []
        parser, token_ids = self._sibling(self._for_answers), token_ids[text.num_tokens :]
        thought, *rest = parser.parse(text.answer, request, enable_auto_tools, token_ids)
        return (reasoning or "") + (thought or "") or None, *rest

    def parse_delta(
        self,
        delta_text: str,
        delta_token_ids: list[int],
        request: Any,
        prompt_token_ids: list[int] | None = None,
        *,
        finished: bool,
    ) -> Any:
        if self._read_delta is None:
            if self.reasoning_parser is not None and self._awaits_answer(request):
                self._read_delta = self._reasoning_delta
            elif self.reasoning_parser is None and self._is_document(request):
                self._read_delta = _document_delta
            else:
                self._read_delta = super().parse_delta
        read = self._read_delta
        return read(delta_text, delta_token_ids, request, prompt_token_ids, finished=finished)

    def _reasoning_delta(
        self, text: str, token_ids: list[int], request: Any, prompt: Any, *, finished: bool
    ) -> Any:
        if not isinstance(text, WithAnswer):
            self._num_tokens += len(token_ids)
            self._pieces.append(text)
            thought = self._thought(text, token_ids, request, prompt, finished)
            return DeltaMessage(reasoning=thought) if thought else None
        if not self._is_split_at(text, request):
            self._read_delta = super().parse_delta
            return self._read_delta(text, token_ids, request, prompt, finished=finished)
        if text.start < 0:
            text = "".join(self._pieces)[text.start :] + text
        first = max(text.num_tokens - self._num_tokens, 0)
        thought = None
        if text.num_tokens:
            thought = self._thought(text.before, token_ids[:first], request, prompt, True)
        is_document = self._is_document(request)
        self._read_delta = (
            _document_delta if is_document else self._sibling(self._for_answers).parse_delta
        )
        delta = self._read_delta(text.answer, token_ids[first:], request, prompt, finished=finished)
        if thought:
            delta = delta or DeltaMessage()
            delta.reasoning = thought + (delta.reasoning or "")
        return delta

    def _thought(
        self, text: str, token_ids: list[int], request: Any, prompt: Any, finished: bool
    ) -> str | None:
        self._thinker = self._thinker or self._sibling(self._for_thoughts)
        if not (text or token_ids or self.reasoning_parser.engine_based_streaming):
            return None  # Only an engine holds text back, and some of the others need a token.
        delta = self._thinker.parse_delta(text, token_ids, request, prompt, finished=finished)
        if delta is None or not request.include_reasoning:
            return None
        return _all_text(delta.reasoning, delta.content)

    def _sibling(self, kind: Any) -> Any:
        """A parser for the same reply, that reads only its reasoning or only its answer."""
        args, kwargs = self._arguments
        parser = kind(*args, **kwargs)
        if self._prompt is not None:
            parser.set_prompt_token_ids(self._prompt)
        return parser

    def _awaits_answer(self, request: Any) -> bool:
        """Whether the scheduler will say where the answer starts."""
        return (
            replies.current.get() is not None
            and options.serving is not None
            and not options.serving.constrains_reasoning
            and not request._grammar_from_parser
            and request.extract_structured_outputs() is not None
            and (not self._frames_answers or self._is_document(request))
        )

    def _is_split_at(self, text: WithAnswer, request: Any) -> bool:
        """A tag of vLLM's that holds from the first token may cover the reasoning too."""
        asked = request._structgen
        has_frame = asked.rewritten and asked.tool_use is None and not text.num_tokens
        return self._awaits_answer(request) and not has_frame

    def _is_document(self, request: Any) -> bool:
        """Whether the answer is the client's own constraint, and cannot be a call."""
        given = request.extract_structured_outputs()
        if given is None or request._structgen.rewritten:
            return False
        if self._frames_answers and given.structural_tag is not None:
            return False
        if self.tool_parser is None:
            return True
        if request.include_stop_str_in_output and request.skip_special_tokens is False:
            return False  # The text has the end token, which the parser drops.
        if not request.tools or request.tool_choice == "none":
            return True
        return (
            request.tool_choice == "auto"
            and (given.json is not None or bool(given.json_object))
            and self.tool_parser.structural_tag_model not in _UNMARKED
        )


def _all_text(reasoning: str | None, content: str | None) -> str | None:
    """Before the answer all is reasoning, even what vLLM's parser takes for content."""
    return (reasoning or "") + (content if content and not content.isspace() else "") or None


def _document_delta(text: str, *_: Any, finished: bool) -> Any:
    return DeltaMessage(content=text) if text else None


def wrap_mistral(original: Any) -> Any:
    def adjust_request(self: Any, request: Any) -> Any:
        writes_grammar = getattr(self.model_tokenizer, "supports_grammar", False)
        if options.serving is None or not writes_grammar or request._grammar_from_parser:
            return original(self, request)
        given = request.extract_structured_outputs()
        if given is not None and (not request.tools or request.tool_choice == "none"):
            return request
        if (form := getattr(request, "response_format", None)) and form.type == "json_schema":
            form.json_schema.strict = True
        return original(self, request)

    return adjust_request
