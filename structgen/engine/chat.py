"""OpenAI-style messages, to what a chat template reads and the media beside it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict

from structgen.engine.media.sources import MediaItems, Modality

_TEXT_PARTS = ("text", "input_text", "output_text")
_MEDIA_PARTS = {
    **dict.fromkeys(("image_url", "image", "image_pil", "input_image"), Modality.IMAGE),
    **dict.fromkeys(("audio_url", "audio", "input_audio"), Modality.AUDIO),
    **dict.fromkeys(("video_url", "video"), Modality.VIDEO),
}


class ChatOptions(TypedDict, total=False):
    """The keyword arguments of `chat` and `achat`, which docs/engine.md explains."""

    chat_template: str | None
    add_generation_prompt: bool
    continue_final_message: bool
    tools: Sequence[Any] | None
    describe: bool
    chat_template_kwargs: Mapping[str, Any] | None
    mm_processor_kwargs: Mapping[str, Any] | None


def chat_prompts(
    messages: Any,
    *,
    chat_template: str | None = None,
    add_generation_prompt: bool = True,
    continue_final_message: bool = False,
    tools: Sequence[Any] | None = None,
    describe: bool = False,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    mm_processor_kwargs: Mapping[str, Any] | None = None,
) -> list[dict[str, Any]]:
    """One conversation or a list of them, as prompts for `generate`."""
    template_options = {
        "add_generation_prompt": add_generation_prompt,
        "continue_final_message": continue_final_message,
        **({"chat_template": chat_template} if chat_template else {}),
        **(chat_template_kwargs or {}),
    }
    options = {
        "tools": tools,
        "describe": describe,
        "chat_template_kwargs": template_options,
        "mm_processor_kwargs": mm_processor_kwargs,
    }
    single = isinstance(messages, str | Mapping) or is_conversation(messages)
    return [{"messages": each, **options} for each in ([messages] if single else messages)]


def is_conversation(value: Any) -> bool:
    first = value[0] if isinstance(value, list | tuple) and value else None
    return isinstance(first, Mapping) and ("role" in first or "content" in first)


def check_messages(messages: Any) -> None:
    if not isinstance(messages, list | tuple) or not messages:
        raise ValueError('messages must be a list such as [{"role": "user", "content": "Hi"}]')
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise ValueError(f'messages[{index}] must be a dict with a "role" and a "content"')
        content = message.get("content")
        is_blank = content is None and message["role"] == "assistant"
        if not (is_blank or isinstance(content, str | list | tuple)):
            raise ValueError(f'messages[{index}] needs a "content" that is text or a list of parts')


def split_messages(messages: Any, as_parts: bool) -> tuple[list[dict[str, Any]], MediaItems]:
    """A processor's template wants content `as_parts`, and a tokenizer's as one string."""
    conversation = []
    media: MediaItems = {}
    for index, message in enumerate(messages):
        content = message.get("content") or ""
        parts = [
            _part(part, f"messages[{index}].content[{number}]", media)
            for number, part in enumerate([content] if isinstance(content, str) else content)
        ]
        text = "\n".join(part["text"] for part in parts if "text" in part)
        conversation.append({**message, "content": parts if as_parts else text})
    return conversation, media


def with_media(messages: Any, part_of: Callable[[Modality, Any], Any]) -> list[dict[str, Any]]:
    """The conversation, with `part_of(modality, source)` in place of each part that is no text."""
    check_messages(messages)

    def replaced(part: Any, place: str) -> Any:
        media: MediaItems = {}
        text = _part(part, place, media)
        return next((part_of(modality, items[0]) for modality, items in media.items()), text)

    conversation = [dict(message) for message in messages]
    for index, message in enumerate(conversation):
        if isinstance(content := message.get("content"), list | tuple):
            message["content"] = [
                replaced(part, f"messages[{index}].content[{number}]")
                for number, part in enumerate(content)
            ]
    return conversation


def _part(part: Any, place: str, media: MediaItems) -> dict[str, str]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if type(part).__module__.startswith("PIL."):
        part = {"image": part}
    if not isinstance(part, Mapping):
        raise ValueError(f'{place} must be a dict with a "type", not {type(part).__name__}')
    kind = str(part.get("type") or next(iter(part), ""))
    if kind in _TEXT_PARTS:
        if not isinstance(part.get("text"), str):
            raise ValueError(f'{place} needs a "text" that is a string')
        return {"type": "text", "text": part["text"]}
    if (modality := _MEDIA_PARTS.get(kind)) is None:
        raise ValueError(
            f'{place} has the type {kind!r}; use "text", "image_url", "audio_url" or "video_url"'
        )
    if (source := _source(part, modality)) is None:
        raise ValueError(f'{place} names no {modality}, as in "{modality}_url": {{"url": ...}}')
    media.setdefault(modality, []).append(source)
    return {"type": modality.value}


def _source(part: Mapping[str, Any], modality: Modality) -> Any:
    names = [*(name for name, each in _MEDIA_PARTS.items() if each is modality), "url", "path"]
    match next((part[name] for name in names if part.get(name) is not None), None):
        case {"data": str(data)} if not data.startswith("data:"):
            return f"data:;base64,{data}"
        case {"data": source} | {"url": source}:
            return source
        case Mapping():
            return None
        case source:
            return source
