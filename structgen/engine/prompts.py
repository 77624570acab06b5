"""Prompts and conversations, to token ids and the tensors of their media."""

import operator
import threading
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from structgen.constraint import Constraint
from structgen.describe import description_of, with_description
from structgen.engine.chat import check_messages, is_conversation, split_messages
from structgen.engine.config import ModelInfo
from structgen.engine.media.processing import MediaProcessor, media_items
from structgen.engine.media.sources import MediaItems
from structgen.engine.messages import Media
from structgen.tools import tool_spec

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]] | Mapping[str, Any]
"""Text, token ids, a conversation, or a dict with one of them and its options."""

_OPTIONS = {
    "prompt": {"multi_modal_data", "describe", "mm_processor_kwargs"},
    "prompt_token_ids": {"prompt"},
    "messages": {"tools", "describe", "chat_template_kwargs", "mm_processor_kwargs"},
}


@dataclass(frozen=True)
class Encoded:
    text: str | None
    token_ids: list[int]
    media: Media | None = None
    thinking_off: bool = False


class PromptEncoder:
    """Raises `ValueError` for a prompt that the model cannot take. Any thread may call it."""

    def __init__(self, tokenizer: Any, model: ModelInfo, media: MediaProcessor) -> None:
        self._tokenizer = tokenizer
        self._model = model
        self._media = media
        self._lock = threading.Lock()

    def encode(self, prompt: Prompt, constraint: Constraint | None) -> Encoded:
        fields = as_dict(prompt)
        if "messages" in fields:
            encoded = self._conversation(fields, constraint)
        elif "prompt_token_ids" in fields:
            encoded = Encoded(fields.get("prompt"), _token_ids(fields["prompt_token_ids"]))
        else:
            media = media_items(fields.get("multi_modal_data") or {})
            self._media.check(media)
            text = fields["prompt"]
            if fields.get("describe") and constraint and isinstance(text, str):
                text = f"{description_of(constraint)}\n\n{text}"
            encoded = Encoded(*self._text(text, media, fields, templated=False))
        self._check(encoded.token_ids)
        return encoded

    @property
    def has_chat_template(self) -> bool:
        own = _is_mistral(self._tokenizer) or getattr(self._tokenizer, "chat_template", None)
        return bool(own or self._processor_template)

    @property
    def _processor_template(self) -> Any:
        return self._model.takes_media and getattr(self._media.processor, "chat_template", None)

    def _conversation(self, fields: Mapping[str, Any], constraint: Constraint | None) -> Encoded:
        check_messages(messages := fields["messages"])
        # A tag's calls are those of the tools, which the template describes.
        if (
            fields.get("describe")
            and constraint
            and not (fields.get("tools") and constraint.kind == "structural_tag")
        ):
            messages = with_description(messages, constraint)
        options = {"add_generation_prompt": True, **(fields.get("chat_template_kwargs") or {})}
        if options.get("continue_final_message"):
            options["add_generation_prompt"] = False
        if tools := fields.get("tools"):
            options["tools"] = [tool_spec(tool) for tool in tools]
        by_processor = self._model.takes_media and bool(
            options.get("chat_template") or self._processor_template
        )
        messages, media = split_messages(messages, as_parts=by_processor)
        self._media.check(media)
        if not (options.get("chat_template") or self.has_chat_template):
            raise ValueError("the model has no chat template; use generate, or pass chat_template")
        templater = self._media.processor if by_processor else self._tokenizer
        thinking_off = any(options.get(name) is False for name in ("enable_thinking", "thinking"))
        if _is_mistral(templater) and not media:
            # Mistral's tokenizers have no template, and never read special tokens out of text.
            token_ids = templater.apply_chat_template(messages, return_dict=False, **options)
            return Encoded(templater.decode(token_ids), token_ids, None, thinking_off)
        text = templater.apply_chat_template(messages, tokenize=False, **options)
        if tools and text == templater.apply_chat_template(
            messages, tokenize=False, **(options | {"tools": None})
        ):
            warnings.warn(
                "the chat template has no place for tools; describe them in a message", stacklevel=2
            )
        return Encoded(*self._text(text, media, fields, templated=True), thinking_off)

    def _text(
        self, text: Any, media: MediaItems, fields: Mapping[str, Any], templated: bool
    ) -> tuple[str, list[int], Media | None]:
        if not isinstance(text, str):
            raise ValueError(f"a prompt must be a string, not {type(text).__name__}")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"the prompt is not valid Unicode at index {error.start}") from None
        tokenizer = self._tokenizer
        has_bos = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
        # A tokenizer's template writes every special token. A processor's may leave the first.
        add_special = not has_bos and (not templated or self._model.takes_media)
        if not media:
            with self._lock:
                token_ids = tokenizer.encode(text, add_special_tokens=add_special, verbose=False)
            if not token_ids and tokenizer.bos_token_id is not None:
                token_ids = [tokenizer.bos_token_id]
            return text, token_ids, None

        options = {"add_special_tokens": add_special, **(fields.get("mm_processor_kwargs") or {})}
        return text, *self._media.process(text, media, options)

    def _check(self, token_ids: list[int]) -> None:
        if not token_ids:
            raise ValueError("the prompt is empty")
        for token_id in (min(token_ids), max(token_ids)):
            if not 0 <= token_id < self._model.num_embeddings:
                raise ValueError(
                    f"the prompt has token id {token_id}, and the model's ids run from 0 to "
                    f"{self._model.num_embeddings - 1}"
                )


def _is_mistral(tokenizer: Any) -> bool:
    return type(tokenizer).__name__.startswith("MistralCommon")


def as_dict(prompt: Any) -> Mapping[str, Any]:
    if isinstance(prompt, str):
        return {"prompt": prompt}
    if isinstance(prompt, list | tuple):
        return {"messages" if is_conversation(prompt) else "prompt_token_ids": prompt}
    if not isinstance(prompt, Mapping):
        raise ValueError(
            f"a prompt must be text, token ids, messages or a dict, not {type(prompt).__name__}"
        )
    kind = next((key for key in ("messages", "prompt_token_ids", "prompt") if key in prompt), None)
    if kind is None:
        raise ValueError('a prompt that is a dict needs "prompt", "prompt_token_ids" or "messages"')
    given = {key for key, value in prompt.items() if value is not None}
    if unknown := given - _OPTIONS[kind] - {kind}:
        raise ValueError(
            f"{min(unknown)!r} does not go with {kind!r}, "
            f"which takes {', '.join(sorted(_OPTIONS[kind]))}"
        )
    return prompt


def _token_ids(values: Any) -> list[int]:
    try:
        return [operator.index(value) for value in values]
    except TypeError:
        raise ValueError("prompt_token_ids must be a list of integers") from None
