"""Sounds and films that are made up, as arrays and as files."""

import wave

import av
import numpy as np

COLORS = {"red": (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255)}


def tone(hertz=440, seconds=0.5, rate=16000):
    times = np.arange(int(seconds * rate)) / rate
    return (np.round(16384 * np.sin(2 * np.pi * hertz * times)) / 32768).astype(np.float32)


def save_wav(path, samples, rate=16000, channels=1):
    with wave.open(str(path), "wb") as file:
        file.setparams((channels, 2, rate, 0, "NONE", ""))
        file.writeframes((samples.repeat(channels) * 32768).astype("<i2").tobytes())
    return path


def film(*colors, size=(48, 64)):
    """A frame for each color, with a white corner at its top left."""
    frames = np.stack([np.full((*size, 3), COLORS[color], np.uint8) for color in colors])
    frames[:, :8, :8] = 255
    return frames


def save_film(path, frames, fps=1, codec="png", pixels="rgb24", rotation=0):
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=fps)
        stream.height, stream.width = frames.shape[1:3]
        stream.pix_fmt = pixels
        if rotation:
            stream.set_display_rotation(rotation)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())
    return path
