"""The kinds of media, and where the bytes of one are."""

import base64
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from typing import Any, BinaryIO
from urllib.parse import unquote, unquote_to_bytes, urlsplit

NEEDS_EXTRA = 'install structgen with its "media" extra'


class Modality(StrEnum):
    IMAGE = "image"
    AUDIO = "audio"
    VIDEO = "video"


MediaItems = dict[Modality, list[Any]]


def modality_of(name: object, place: str) -> Modality:
    try:
        return Modality(str(name))
    except ValueError:
        raise ValueError(f"{place} has the key {name!r}; use {', '.join(Modality)}") from None


def is_file(source: Any) -> bool:
    """Whether it is a file's bytes, or says where they are."""
    return isinstance(source, bytes | bytearray | str | os.PathLike)


def path_of(source: str) -> str | None:
    """The local file that the text names. None for a data URL and an HTTP URL."""
    scheme = source.partition(":")[0].lower()
    if scheme in ("data", "http", "https"):
        return None
    return unquote(urlsplit(source).path) if scheme == "file" else os.path.expanduser(source)


@contextmanager
def opened(source: Any, modality: Modality) -> Iterator[tuple[str, BinaryIO]]:
    """A name for messages, and the content. From a path, a file or data URL, or a file's bytes."""
    if not is_file(source):
        raise ValueError(
            f"the {modality} must be an array, a path, a data URL or a file's bytes, "
            f"not {type(source).__name__}"
        )
    if isinstance(source, bytes | bytearray):
        yield "the bytes given", io.BytesIO(source)
        return
    text = os.fspath(source)
    if text.partition(":")[0].lower() == "data":
        header, _, body = text.partition(",")
        data = unquote_to_bytes(body)
        if header.lower().endswith(";base64"):
            try:
                data = base64.b64decode(data + b"==", altchars=b"-_")
            except ValueError as error:
                raise ValueError(f"the data URL is not valid base64: {error}") from None
        yield "the data URL", io.BytesIO(data)
        return
    if (path := path_of(text)) is None:
        raise ValueError(f"{text[:100]} is not fetched; download it, and pass a path or a data URL")
    try:
        file = open(path, "rb")  # noqa: SIM115
    except OSError as error:
        raise ValueError(f"cannot read the {modality} {path[:200]}: {error.strerror}") from None
    with file:
        yield path, file
