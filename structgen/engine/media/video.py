"""Videos as callers give them, to the frames that the model is to see."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from structgen.engine.media.ffmpeg import first_stream
from structgen.engine.media.images import load_image
from structgen.engine.media.sources import Modality, is_file

Metadata = dict[str, Any]
"""The fields of transformers' `VideoMetadata`."""


class Video(NamedTuple):
    frames: NDArray[Any]
    metadata: Metadata


def is_one_video(value: Any) -> bool:
    """As against a list of them: a list may also be frames, or frames and their metadata."""
    if not isinstance(value, list | tuple):
        return True
    last = value[-1] if value else None
    return isinstance(last, Image.Image | Mapping) or getattr(last, "ndim", None) == 3


def load_video(source: Any, choose: Callable[[Metadata], Sequence[int]]) -> Video:
    """Of a file, only the frames that `choose` picks are kept. Given frames are all kept."""
    if is_file(source):
        return _decode(source, choose)
    given: Mapping[str, Any] = {}
    if isinstance(source, list | tuple) and len(source) == 2 and isinstance(source[1], Mapping):
        source, given = source
    if isinstance(source, list | tuple):
        source = [frame if hasattr(frame, "ndim") else load_image(frame) for frame in source]
        if len({np.shape(frame) for frame in source}) > 1:
            raise ValueError("the video's frames are not all of one size")
    frames = np.ascontiguousarray(source)
    if frames.ndim != 4 or not frames.size:
        raise ValueError(
            "the video must be a path, a data URL, a file's bytes, a list of pictures, or an array "
            f"of [frames, height, width, 3], and has the shape {list(frames.shape)}"
        )
    count = len(frames)
    metadata = {"total_num_frames": count, "frames_indices": list(range(count)), **given}
    metadata.pop("do_sample_frames", None)  # vLLM's
    if metadata.get("fps"):
        metadata.setdefault("duration", metadata["total_num_frames"] / metadata["fps"])
    return Video(frames, metadata)


def _decode(source: Any, choose: Callable[[Metadata], Sequence[int]]) -> Video:
    with first_stream(source, Modality.VIDEO) as stream:
        # A header's count is missing in WebM and GIF, and too high in a file that was trimmed.
        packets = stream.container.demux(stream)
        count = sum(1 for packet in packets if packet.size and not packet.is_discard)
        fps = float(stream.average_rate or stream.guessed_rate or 24)
    if not count:
        raise ValueError("the video has no frames")
    metadata: Metadata = {"total_num_frames": count, "fps": fps, "duration": count / fps}
    wanted = [int(index) for index in choose(metadata)] or [0]

    kept: dict[int, Any] = dict.fromkeys(wanted)
    with first_stream(source, Modality.VIDEO) as stream:
        stream.thread_type = "AUTO"
        size = {"width": stream.width, "height": stream.height}
        for index, frame in zip(
            range(max(kept) + 1), stream.container.decode(stream), strict=False
        ):
            if index in kept:
                # A phone stores an upright video on its side.
                pixels = frame.to_ndarray(format="rgb24", **size)
                kept[index] = np.rot90(pixels, round(frame.rotation / 90))
    if not (indices := [index for index in wanted if kept[index] is not None]):
        raise ValueError("no frame of the video can be decoded")
    frames = np.stack([kept[index] for index in indices])
    height, width = frames.shape[1:3]
    return Video(frames, metadata | {"frames_indices": indices, "height": height, "width": width})
