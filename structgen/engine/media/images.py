"""Pictures as callers give them, to RGB images."""

from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from structgen.engine.media.sources import Modality, opened


def load_image(source: Any) -> Image.Image:
    """From a PIL image, an array or a file."""
    if isinstance(source, Image.Image):
        return _upright_rgb(source)
    if isinstance(source, np.ndarray):
        return _upright_rgb(Image.fromarray(source))
    with opened(source, Modality.IMAGE) as (name, file):
        try:
            with Image.open(file) as image:
                return _upright_rgb(image)
        except UnidentifiedImageError:
            raise ValueError(f"{name} is not an image in a format that Pillow reads") from None
        except (OSError, Image.DecompressionBombError) as error:
            raise ValueError(f"cannot read the image {name}: {error}") from None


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
