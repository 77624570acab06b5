"""Wraps the server's parser, so that a constrained answer reaches the client as it was written.

vLLM's parsers look for their markers in the whole reply, and cut an answer that spells one. Here
the reasoning parser sees only what came before the answer, and one of `readers.py` the answer.
"""

from collections.abc import Sequence
from typing import Any

from vllm.entrypoints.generate.base.protocol import DeltaMessage
from vllm.parser.abstract_parser import DelegatingParser
from vllm.tool_parsers.tool_strict_level import ToolStrictLevel

from structgen.lazy import lazy
from structgen.runtime.replies import all_reasoning
from structgen.tool_formats import FAMILIES, ReplyReader, ToolUse, family_of
from structgen.vllm.front_end import options, replies
from structgen.vllm.front_end.answers import WithAnswer
from structgen.vllm.front_end.calls import Adjusting
from structgen.vllm.front_end.readers import ByRow, ByVllm, Document, Reader, WithCitations

# Where no row reads the reply: vLLM's formats whose call may be bare JSON, as a client's own is.
_UNMARKED = (None, "llama")


def wrap_get_parser(original: Any) -> Any:
    def get_parser(tool_parser_name: str | None = None, *args: Any, **kwargs: Any) -> Any:
        stock = original(tool_parser_name, *args, **kwargs)
        if stock is None or options.serving is None:
            return stock
        members: dict[str, Any] = {
            "_frames_answers": stock.adjust_request is not DelegatingParser.adjust_request,
            "_for_thoughts": type(stock.__name__, (stock,), {"tool_parser_cls": None}),
            "_for_answers": type(stock.__name__, (stock,), {"reasoning_parser_cls": None}),
        }
        if stock.tool_strict_level is None:
            members["tool_strict_level"] = ToolStrictLevel.PARAMETER
        # A plugin may have taken the name of one of vLLM's tool parsers, and Harmony ignores it.
        is_vllms = getattr(stock.tool_parser_cls, "__module__", "").startswith("vllm.")
        row = getattr(stock.tool_parser_cls, "structgen_family", None)
        if row is not None and row not in FAMILIES:
            raise ValueError(
                f"structgen_family of tool parser {tool_parser_name!r}: no row is named {row!r}"
            )
        row = row or (tool_parser_name if is_vllms else None)
        if row in FAMILIES and "Harmony" not in stock.__name__:
            members["family_name"] = row
        return type(stock.__name__, (_Reading, stock), members)

    return get_parser


class _Reading(Adjusting):
    """One for each choice of a reply."""

    # Whether vLLM's parser may put a frame of its own around an answer, and take it off again.
    _frames_answers: bool
    # In a stream: what takes the next piece, and the reasoning so far.
    _reader: Reader | None = None
    _thinker: Any = None
    _pieces: list[str]
    _num_tokens = 0
    _held: tuple[str, list[int]] | None = None  # up to an opener, which may yet begin the answer
    _mentions_opener = False
    _finished = False

    def parse(
        self,
        model_output: str,
        request: Any,
        enable_auto_tools: bool = False,
        model_output_token_ids: Sequence[int] = (),
    ) -> Any:
        text, token_ids = model_output, model_output_token_ids
        if not (isinstance(text, WithAnswer) and self._is_split_at(text, request)):
            return self._reader_of_all(request).whole(text, token_ids, enable_auto_tools)
        reasoning = None
        if text.num_tokens:
            parser, before = self._sibling(self._for_thoughts), token_ids[: text.num_tokens]
            reasoning = all_reasoning(*parser.parse(text.before, request, False, before)[:2])
        reader, token_ids = self._reader_of_answer(text, request), token_ids[text.num_tokens :]
        thought, *rest = reader.whole(text.answer, token_ids, enable_auto_tools)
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
        text, token_ids, prompt = delta_text, delta_token_ids, prompt_token_ids
        if self._reader is None:
            if self._held:
                text, token_ids, self._held = (
                    self._held[0] + text,
                    [*self._held[1], *token_ids],
                    None,
                )
            if isinstance(text, WithAnswer):
                if self._is_split_at(text, request):
                    return self._first_of_answer(text, token_ids, request, prompt, finished)
            elif self._thinker or self._awaits_answer(request):
                if not finished and text.rstrip().endswith(self._openers):
                    self._held = text, list(token_ids)
                    return None
                thought = self._thought(text, token_ids, request, prompt, finished)
                return DeltaMessage(reasoning=thought) if thought else None
            self._reader = self._reader_of_all(request)
        self._finished = finished
        return self._reader.piece(text, token_ids, prompt, finished)

    @lazy
    def _openers(self) -> tuple[str, ...]:
        """The tokens such as `<tool_call>` that end the reasoning if a call follows."""
        token_ids = self.reasoning_parser.implicit_reasoning_end_token_ids
        return tuple(filter(None, (self.model_tokenizer.decode([each]) for each in token_ids)))

    def _first_of_answer(
        self, text: WithAnswer, token_ids: list[int], request: Any, prompt: Any, finished: bool
    ) -> Any:
        if text.start < 0:
            text = "".join(self._pieces)[text.start :] + text
        first, thought = max(text.num_tokens - self._num_tokens, 0), None
        if text.num_tokens:
            thought = self._thought(text.before, token_ids[:first], request, prompt, True)
        self._reader = self._reader_of_answer(text, request)
        delta = self._reader.piece(text.answer, token_ids[first:], prompt, finished)
        if thought:
            delta = delta or DeltaMessage()
            delta.reasoning = thought + (delta.reasoning or "")
        return delta

    def _thought(
        self, text: str, token_ids: list[int], request: Any, prompt: Any, finished: bool
    ) -> str | None:
        if self._thinker is None:
            self._thinker, self._pieces = self._sibling(self._for_thoughts), []
        self._num_tokens += len(token_ids)
        self._pieces.append(text)
        self._mentions_opener = self._mentions_opener or any(map(text.__contains__, self._openers))
        if not (text or token_ids or self.reasoning_parser.engine_based_streaming):
            return None  # Only an engine holds text back, and some of the others need a token.
        delta = self._thinker.parse_delta(text, token_ids, request, prompt, finished=finished)
        if delta is None or not request.include_reasoning:
            return None
        if not (delta.content and self._mentions_opener):
            return all_reasoning(delta.reasoning, delta.content)
        # vLLM's parser takes all after the opener for content, the real end of reasoning too.
        rest: str = delta.content.replace(self.reasoning_parser.reasoning_end_str or "", "")
        return (delta.reasoning or "") + rest

    def _reader_of_all(self, request: Any) -> Reader:
        """For a reply in which the scheduler has marked no answer."""
        use, reasons = request._structgen.tool_use, self.reasoning_parser is not None
        if use is None:
            is_document = not reasons and self._is_document(request)
            return Document() if is_document else ByVllm(super(), request)
        if use.family.startswith("cohere"):
            return WithCitations(self._by_row(request, use, cites=True), ByVllm(super(), request))
        if reasons and not family_of(use.family).whole_turn:
            return ByVllm(super(), request)  # It hands the text after the reasoning to the row.
        return self._by_row(request, use)

    def _reader_of_answer(self, text: WithAnswer, request: Any) -> Reader:
        if (use := request._structgen.tool_use) is not None:
            return self._by_row(request, use, after_reasoning=text.num_tokens > 0)
        if self._is_document(request):
            return Document()
        return ByVllm(self._sibling(self._for_answers), request)

    def _by_row(
        self, request: Any, use: ToolUse, *, cites: bool = False, after_reasoning: bool = False
    ) -> ByRow:
        unwraps = self.reasoning_parser is not None or bool(family_of(use.family).framing)
        reader = ReplyReader(use, unwraps=unwraps and not cites, after_reasoning=after_reasoning)
        end = request.include_stop_str_in_output and getattr(self.model_tokenizer, "eos_token", "")
        return ByRow(reader, request, end or "")

    def _extract_tool_calls(
        self, content: str | None, request: Any, enable_auto_tools: bool = False
    ) -> Any:
        if (use := request._structgen.tool_use) is None:
            return super()._extract_tool_calls(content, request, enable_auto_tools)
        _, content, calls = self._by_row(request, use).whole(content or "", (), enable_auto_tools)
        return calls, content

    def _extract_tool_calls_streaming(self, *, delta_text: str, request: Any, **others: Any) -> Any:
        if (use := request._structgen.tool_use) is None or not isinstance(self._reader, ByVllm):
            stock = super()._extract_tool_calls_streaming
            return stock(delta_text=delta_text, request=request, **others)
        rest = self._reader.rest = self._by_row(request, use)
        return rest.piece(delta_text, [], None, self._finished), False

    def _sibling(self, kind: Any) -> Any:
        """A parser of vLLM's for the same reply, that reads only its reasoning or its answer."""
        args, kwargs = self._arguments
        parser = kind(*args, **kwargs)
        if self._prompt is not None:
            parser.set_prompt_token_ids(self._prompt)
        return parser

    def _awaits_answer(self, request: Any) -> bool:
        """Whether the scheduler will say where the answer starts."""
        return (
            self.reasoning_parser is not None
            and replies.current.get() is not None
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
