"""Sounds as callers give them, to one channel of floats at the model's rate."""

from collections.abc import Iterable
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from structgen.engine.media.ffmpeg import first_stream, import_av
from structgen.engine.media.sources import Modality, is_file

Samples = NDArray[np.float32]


def is_one_sound(value: Any) -> bool:
    """As against a list of them: a list may also be samples, or samples and their rate."""
    return not isinstance(value, list | tuple) or (bool(value) and isinstance(value[-1], Real))


def load_audio(source: Any, rate: int) -> Samples:
    """From a file, from `(samples, rate)`, or from samples that are at `rate` already."""
    if is_file(source):
        with first_stream(source, Modality.AUDIO) as stream:
            samples = _resampled(stream.container.decode(stream), rate)
    elif isinstance(source, list | tuple) and len(source) == 2 and not isinstance(source[0], Real):
        samples = _at_rate(_mono(source[0]), source[1], rate)
    else:
        samples = _mono(source)
    if not samples.size:
        raise ValueError("the audio is empty")
    if not np.isfinite(samples).all():
        raise ValueError("the audio has samples that are not finite numbers")
    return samples


def _mono(source: Any) -> Samples:
    array = np.asarray(source)
    if array.dtype.kind not in "fiu" or array.ndim not in (1, 2):
        raise ValueError(
            "the audio must be a path, a data URL, a file's bytes, samples or (samples, rate)"
        )
    samples = array.astype(np.float32)
    if array.dtype.kind in "iu" and array.itemsize <= 4:
        # PCM, as scipy reads a WAV file.
        samples = samples / 2 ** (8 * array.itemsize - 1) - (array.dtype.kind == "u")
    # Libraries differ on whether channels come first. There are fewer of them than samples.
    return samples.mean(np.argmin(array.shape)) if array.ndim == 2 and array.size else samples


def _at_rate(samples: Samples, own: Any, rate: int) -> Samples:
    if not isinstance(own, Real) or not 1000 <= float(own) <= 1e6:
        raise ValueError(f"the audio's sampling rate must be from 1000 to 1000000 Hz, not {own!r}")
    if own == rate or not samples.size:
        return samples
    frame = import_av().AudioFrame.from_ndarray(np.ascontiguousarray(samples[None]), "fltp", "mono")
    frame.sample_rate = round(float(own))
    return _resampled([frame], rate)


def _resampled(frames: Iterable[Any], rate: int) -> Samples:
    # FFmpeg's own mix of two float channels is 3 dB louder than either.
    resampler = import_av().AudioResampler("fltp", rate=rate)
    parts = [part.to_ndarray().mean(0) for frame in frames for part in resampler.resample(frame)]
    parts += [part.to_ndarray().mean(0) for part in resampler.resample(None)]
    return np.concatenate([np.empty(0, np.float32), *parts])
