"""OpenAI-style messages, to what a chat template reads and the images beside it."""

from collections.abc import Mapping
from typing import Any

from structgen.engine.images import unsupported

_TEXT_PARTS = ("text", "input_text", "output_text")
_IMAGE_PARTS = ("image_url", "image", "image_pil", "input_image")
_IMAGE_FIELDS = ("image_url", "image", "image_pil", "url", "path")


def split_messages(messages: Any, as_parts: bool) -> tuple[list[dict[str, Any]], list[Any]]:
    """A processor's template wants content `as_parts`, and a tokenizer's as one string."""
    if not isinstance(messages, list | tuple) or not messages:
        raise ValueError('messages must be a list such as [{"role": "user", "content": "Hi"}]')
    conversation = []
    images: list[Any] = []
    for index, message in enumerate(messages):
        place = f"messages[{index}]"
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise ValueError(f'{place} must be a dict with a "role" and a "content"')
        content = message.get("content")
        if content is None and message["role"] == "assistant":
            content = ""
        if isinstance(content, str):
            content = [content]
        if not isinstance(content, list | tuple):
            raise ValueError(f'{place} needs a "content" that is text or a list of parts')
        parts = [_part(part, f"{place}.content[{i}]", images) for i, part in enumerate(content)]
        text = "\n".join(part["text"] for part in parts if "text" in part)
        conversation.append({**message, "content": parts if as_parts else text})
    return conversation, images


def _part(part: Any, place: str, images: list[Any]) -> dict[str, str]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if not isinstance(part, Mapping):
        if type(part).__module__.startswith("PIL."):
            images.append(part)
            return {"type": "image"}
        raise ValueError(f'{place} must be a dict with a "type", not {type(part).__name__}')
    kind = str(part.get("type") or next(iter(part), ""))
    if kind in _TEXT_PARTS:
        if not isinstance(part.get("text"), str):
            raise ValueError(f'{place} needs a "text" that is a string')
        return {"type": "text", "text": part["text"]}
    if kind in _IMAGE_PARTS:
        source = next((part[name] for name in _IMAGE_FIELDS if name in part), None)
        if isinstance(source, Mapping):
            source = source.get("url")
        if source is None:
            raise ValueError(f'{place} names no image, as in "image_url": {{"url": ...}}')
        images.append(source)
        return {"type": "image"}
    for modality in ("audio", "video"):
        if modality in kind:
            raise unsupported(modality)
    raise ValueError(f'{place} has the type {kind!r}; use "text" or "image_url"')
