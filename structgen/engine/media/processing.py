"""A prompt and its media, through the model's own processor."""

import hashlib
import pickle
import threading
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from structgen.engine.config import ModelInfo
from structgen.engine.media.audio import is_one_sound, load_audio
from structgen.engine.media.images import load_image
from structgen.engine.media.sources import NEEDS_EXTRA, MediaItems, Modality, modality_of
from structgen.engine.media.video import Metadata, is_one_video, load_video
from structgen.engine.messages import Media

_PARTS = {
    Modality.IMAGE: ("image_processor",),
    Modality.AUDIO: ("feature_extractor", "audio_processor"),
    Modality.VIDEO: ("video_processor",),
}
_IS_ONE = {
    Modality.IMAGE: lambda value: not isinstance(value, list | tuple),
    Modality.AUDIO: is_one_sound,
    Modality.VIDEO: is_one_video,
}
# These follow the text, so prompts with the same media differ in them.
_PER_TOKEN_INPUTS = ("attention_mask", "token_type_ids", "mm_token_type_ids")
_FRAME_OPTIONS = ("num_frames", "fps")
_DEFAULT_NUM_FRAMES = 32


def media_items(data: Any) -> MediaItems:
    """From `multi_modal_data`, which holds one item or a list under each key."""
    if not isinstance(data, Mapping):
        raise ValueError('multi_modal_data must be a dict such as {"image": image}')
    items: MediaItems = {}
    for name, value in data.items():
        modality = modality_of(name, "multi_modal_data")
        if value is not None and (given := [value] if _IS_ONE[modality](value) else list(value)):
            items[modality] = given
    return items


def checked_limits(limits: Any) -> dict[Modality, int]:
    if not isinstance(limits, Mapping):
        raise ValueError('limit_mm_per_prompt must be a dict such as {"image": 2}')
    for name, limit in limits.items():
        if type(limit) is not int or limit < 0:
            raise ValueError(f"limit_mm_per_prompt[{name!r}] must be a count, not {limit!r}")
    return {modality_of(name, "limit_mm_per_prompt"): limit for name, limit in limits.items()}


class MediaProcessor:
    """Raises `ValueError` for media that the model cannot take. Any thread may call it."""

    def __init__(
        self,
        model: ModelInfo,
        source: Mapping[str, Any],
        options: Mapping[str, Any],
        limits: Mapping[Modality, int],
    ) -> None:
        self._model = model
        self._source = source
        self._options = options
        self._limits = limits
        self._lock = threading.Lock()

    @cached_property
    def processor(self) -> Any:
        from transformers import AutoProcessor

        try:
            return AutoProcessor.from_pretrained(**self._source)
        except ImportError as error:
            cause = " ".join(str(error).split())
            raise ValueError(
                f"the model's processor does not load; {NEEDS_EXTRA}: {cause}"
            ) from None

    def check(self, items: MediaItems) -> None:
        for modality, given in items.items():
            if not self._model.takes_media:
                raise ValueError(f"the prompt has {modality} input, and this model takes only text")
            if len(given) > (limit := self._limits.get(modality, len(given))):
                raise ValueError(
                    f"the prompt has {len(given)} {modality} inputs, "
                    f"and limit_mm_per_prompt allows {limit}"
                )
            if self._part(modality) is None:
                raise ValueError(f"the prompt has {modality} input, and this model takes none")

    def process(
        self, text: str, items: MediaItems, options: Mapping[str, Any]
    ) -> tuple[list[int], Media]:
        """`items` have passed `check`. The request's `options` override the engine's."""
        arguments = {**self._options, **options}
        frame_options = {name: arguments.pop(name) for name in _FRAME_OPTIONS if name in arguments}
        if images := items.get(Modality.IMAGE):
            arguments["images"] = [[load_image(image) for image in images]]
        if sounds := items.get(Modality.AUDIO):
            arguments["sampling_rate"] = rate = self._part(Modality.AUDIO).sampling_rate
            arguments["audio"] = [load_audio(sound, rate) for sound in sounds]
        if videos := items.get(Modality.VIDEO):
            loaded = [load_video(each, partial(self._frames, frame_options)) for each in videos]
            arguments["videos"] = [[video.frames for video in loaded]]
            arguments["video_metadata"] = [[video.metadata for video in loaded]]
            arguments["do_sample_frames"] = False

        with self._lock:
            inputs = dict(self.processor(text=[text], return_tensors="pt", **arguments))
        if sounds:
            self._check_all_heard(arguments["audio"], inputs)
        inputs.pop("video_metadata", None)
        token_ids = inputs.pop("input_ids")[0].tolist()
        places = [at for at, each in enumerate(token_ids) if each in self._model.placeholder_ids]
        if self._model.placeholder_ids and not places:
            raise ValueError(f"the prompt has no placeholder for its {' or '.join(items)}")
        end = places[-1] + 1 if places else len(token_ids)
        return token_ids, Media(pickle.dumps(inputs), _digest(inputs), end)

    def _part(self, modality: Modality) -> Any:
        parts = (getattr(self.processor, name, None) for name in _PARTS[modality])
        return next((part for part in parts if part is not None), None)

    def _frames(self, options: Mapping[str, Any], metadata: Metadata) -> Sequence[int]:
        """By the processor's own rule. One that has no rule would take every frame."""
        from transformers.video_utils import VideoMetadata

        part, count = self._part(Modality.VIDEO), metadata["total_num_frames"]
        # Some models read frames in pairs.
        step = getattr(part, "temporal_patch_size", None) or 1
        if count < step:
            return [min(index, count - 1) for index in range(step)]
        if not options and not any(getattr(part, name, None) for name in _FRAME_OPTIONS):
            options = {"num_frames": _DEFAULT_NUM_FRAMES}
        if options.get("num_frames"):
            options = {**options, "num_frames": min(options["num_frames"], count - count % step)}
        indices: Sequence[int] = part.sample_frames(VideoMetadata(**metadata), **options)
        return indices

    def _check_all_heard(self, sounds: list[Any], inputs: Mapping[str, Any]) -> None:
        """Whisper's features are of one window. Some processors add more, and others cut."""
        part = self._part(Modality.AUDIO)
        window, longest = getattr(part, "n_samples", None), max(map(len, sounds))
        shape = getattr(inputs.get("input_features"), "shape", None)
        if (
            window
            and longest > window
            and shape
            and shape[::2] == (len(sounds), part.nb_max_frames)
        ):
            raise ValueError(
                f"the audio lasts {longest / part.sampling_rate:.1f} s, and this model hears "
                f"{window / part.sampling_rate:g} s at a time; pass it in parts"
            )


def _digest(inputs: Mapping[str, Any]) -> bytes:
    digest = hashlib.sha256()
    for name in sorted(inputs.keys() - _PER_TOKEN_INPUTS):
        _feed(digest, name)
        _feed(digest, inputs[name])
    return digest.digest()


def _feed(digest: Any, value: Any) -> None:
    """A tensor's pickle holds its address, so equal tensors would differ."""
    import torch

    if isinstance(value, list | tuple):
        _feed(digest, len(value))
        for item in value:
            _feed(digest, item)
    elif isinstance(value, torch.Tensor):
        _feed(digest, f"{value.dtype}{value.shape}")
        digest.update(np.asarray(value.flatten().contiguous().view(torch.uint8)))
    else:
        digest.update(pickle.dumps(value))
