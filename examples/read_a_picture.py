"""Fill a Pydantic model from a picture: the file given, or else one that is drawn here."""

import sys
from typing import Literal

from PIL import Image, ImageDraw
from pydantic import BaseModel

from structgen import LLM, GuidedDecodingParams, SamplingParams


class Figure(BaseModel):
    color: Literal["blue", "green", "red", "yellow"]
    shape: Literal["circle", "square", "triangle"]


def draw() -> Image.Image:
    image = Image.new("RGB", (256, 256), "white")
    ImageDraw.Draw(image).ellipse((42, 42, 213, 213), fill="red")
    return image


content = [
    {"type": "image", "image": sys.argv[1] if len(sys.argv) > 1 else draw()},
    {"type": "text", "text": "What are the color and the shape of the figure? Answer in JSON."},
]
params = SamplingParams(temperature=0, guided_decoding=GuidedDecodingParams(json=Figure))

# Splitting a picture into tiles reads small print better, and takes many times as long.
whole = {"do_image_splitting": False}
with LLM("HuggingFaceTB/SmolVLM-256M-Instruct", mm_processor_kwargs=whole) as llm:
    print(repr(llm.chat([{"role": "user", "content": content}], params)[0].outputs[0].parsed))
