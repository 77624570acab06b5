"""Gives a request with tools its constraint, from the row of the server's tool parser.

A parser with no row keeps vLLM's tag.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from vllm import envs
from vllm.exceptions import VLLMValidationError
from vllm.tool_parsers.tool_strict_level import ToolStrictLevel
from vllm.utils.mistral import is_mistral_tokenizer

from structgen.tool_formats import family_for, family_of
from structgen.vllm.front_end import options, replies, tools

_Parser: Any = object  # The class is put in front of one of vLLM's.
_PROMPT_TAIL = 8  # tokens, in which the opening of a thought is looked for


@lru_cache(maxsize=8)
def _family(parser: str, tokenizer: Any, call_format: str) -> str:
    return family_for(parser, tokenizer.get_vocab(), {"tool_call_format": call_format})


class Adjusting(_Parser):  # type: ignore[misc]
    """One for each request that is adjusted, and for each choice of a reply."""

    family_name: str | None = None
    _prompt: Sequence[int] | None = None
    _is_ours = False  # vLLM is to make no tag

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._arguments = args, kwargs

    def set_prompt_token_ids(self, prompt_token_ids: Sequence[int]) -> None:
        self._prompt = prompt_token_ids
        super().set_prompt_token_ids(prompt_token_ids)

    def adjust_request(self, request: Any) -> Any:
        """The prompt has been made by now, so it shows all tools, allowed or not."""
        own, shown = request.extract_structured_outputs(), request.tools
        may_call = shown and request.tool_choice != "none"
        if request._structgen.allowed_tools:
            request.tools = _allowed(shown or (), request._structgen.allowed_tools)
        if may_call and request.tools and self.tool_parser is not None:
            request = self._offer_tools(request)
        else:
            request = super().adjust_request(request)
        request.tools = shown
        if request.extract_structured_outputs() != own:
            request._structgen = dataclasses.replace(request._structgen, rewritten=True)
        if may_call:
            request.vllm_xargs = options.never_closed_by_default(request.vllm_xargs)
        return request

    def _offer_tools(self, request: Any) -> Any:
        own, level = request.extract_structured_outputs(), self.tool_strict_level
        forced = tools.is_forced(request)
        # vLLM reads these parsers' forced calls as plain JSON, and enforces them at any level.
        is_plain = forced and self.tool_parser.supports_required_and_named
        offered = tools.tools_of(request, is_plain or level >= ToolStrictLevel.PARAMETER)
        family = self._row()
        fits = [tool for tool in offered if family and family_of(family).carries(tool.name)]
        if (is_plain and not family) or (forced and family and len(fits) < len(offered)):
            family = "json"
        elif family:
            for name in (tool.name for tool in offered if tool not in fits):
                replies.warn(
                    f"tool {name!r} cannot be called: this model has no way to write its name"
                )
            offered = fits
        wanted = forced or level > ToolStrictLevel.AUTO or request.parallel_tool_calls is False
        wanted = wanted or any(tool.enforced for tool in offered)
        if family and wanted and (offered or forced):
            self._is_ours = True
            if not tools.describes_calls(request, family, offered):
                self._constrain(request, family, offered)
        try:
            request = super().adjust_request(request)
        except ValueError:  # Only now is it worth a look at all the keys.
            for tool in offered:
                tools.require_text(tool.name, tool.parameters)
            raise
        if not self._is_ours:
            tools.mark(request, own, offered)
        if request._structgen.tool_use is None:
            for tool in (tool for tool in offered if tool.grammar):
                replies.warn(
                    f"tool {tool.name!r}: not enforced: its grammar, under this tool parser"
                )
        return request

    def _row(self) -> str | None:
        if self.family_name is None or not envs.VLLM_ENFORCE_STRICT_TOOL_CALLING:
            return None
        template_options = self._arguments[1].get("chat_template_kwargs") or {}
        call_format = str(template_options.get("tool_call_format"))
        return _family(self.family_name, self.model_tokenizer, call_format)

    def _constrain(self, request: Any, family: str, offered: Any) -> None:
        row, thinking = family_of(family), False
        if row.whole_turn and row.thought:
            tail = self.model_tokenizer.decode(
                list((self._prompt or ())[-_PROMPT_TAIL:]), skip_special_tokens=False
            )
            thinking = tail.rstrip().endswith(row.thought.begin)
            request._grammar_from_parser = True
        stops = [request.stop] if isinstance(request.stop, str) else request.stop
        if stops and all(map(row.ends_a_call, stops)):
            request.include_stop_str_in_output = True  # Without it the call would not be whole.
        use = tools.constrain(request, family, offered, thinking)
        request._structgen = dataclasses.replace(request._structgen, tool_use=use)
        # Mistral's tokenizers keep the markers of a call in any case.
        if not is_mistral_tokenizer(self.model_tokenizer):
            request.skip_special_tokens = request.spaces_between_special_tokens = False

    def _apply_structural_tag(self, request: Any) -> Any:
        return request if self._is_ours else super()._apply_structural_tag(request)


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
