"""Pictures as callers give them, to RGB images. Nothing is fetched."""

import base64
import io
import os
from typing import Any
from urllib.parse import unquote, unquote_to_bytes, urlsplit

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError


def unsupported(modality: str) -> ValueError:
    return ValueError(
        f"the bundled engine takes text and images, and no {modality}; for that, serve the "
        'model with vLLM, where the structgen plugin applies the same constraints (the "vllm" '
        "extra, docs/vllm.md)"
    )


def load_image(source: Any) -> Image.Image:
    """From a PIL image, an array, a path, a file or data URL, or a file's bytes."""
    if isinstance(source, Image.Image):
        return _upright_rgb(source)
    if isinstance(source, np.ndarray):
        return _upright_rgb(Image.fromarray(source))
    name, file = _locate(source)
    try:
        with Image.open(file) as image:
            return _upright_rgb(image)
    except UnidentifiedImageError:
        raise ValueError(f"{name} is not an image in a format that Pillow reads") from None
    except (OSError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ValueError(f"cannot read the image {name}: {cause}") from None


def _locate(source: Any) -> tuple[str, str | io.BytesIO]:
    if isinstance(source, bytes):
        return "the bytes given", io.BytesIO(source)
    if not isinstance(source, str | os.PathLike):
        raise ValueError(
            f"an image must be a PIL image, a path or a data URL, not {type(source).__name__}"
        )
    text = os.fspath(source)
    scheme = text.partition(":")[0].lower()
    if scheme == "data":
        header, _, body = text.partition(",")
        data = unquote_to_bytes(body)
        if header.lower().endswith(";base64"):
            try:
                data = base64.b64decode(data + b"==", altchars=b"-_")
            except ValueError as error:
                raise ValueError(f"the data URL is not valid base64: {error}") from None
        return "the data URL", io.BytesIO(data)
    if scheme in ("http", "https"):
        raise ValueError(
            f"{text[:100]} is not fetched; download it, and pass a path, a data URL or a PIL image"
        )
    path = unquote(urlsplit(text).path) if scheme == "file" else os.path.expanduser(text)
    return path[:200], path


def _upright_rgb(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):
        # Converting would clip 16-bit scans to white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        # Black text on a clear background must not become black on black.
        paper = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(paper, image.convert("RGBA"))
    return image.convert("RGB")
