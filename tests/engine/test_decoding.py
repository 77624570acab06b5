"""Sound and video files, with no model."""

import socket

import numpy as np
import pytest
import torch

from structgen.engine.media.audio import load_audio
from structgen.engine.media.video import load_video
from tests.engine.recordings import film, save_film, save_wav, tone


def test_a_sound_is_the_same_at_any_rate_and_in_any_layout(tmp_path):
    fast = tone(rate=44100)
    for source in (
        save_wav(tmp_path / "stereo.wav", fast, 44100, channels=2),
        (fast, 44100),
        (np.stack([fast, fast]), 44100.0),
        [(np.stack([fast, fast], 1) * 32768).astype(np.int16), 44100],
        torch.from_numpy(tone()),
        tone().tolist(),
    ):
        samples = load_audio(source, 16000)
        assert samples.dtype == np.float32
        np.testing.assert_allclose(samples[50:-50], tone()[50:-50], atol=1e-3)


@pytest.mark.parametrize(
    ("name", "codec"), [("a.mp4", "mpeg4"), ("a.webm", "libvpx"), ("a.ts", "libx264")]
)
def test_only_the_chosen_frames_are_kept(tmp_path, name, codec):
    frames = film(*["red"] * 10, *["green"] * 10, *["blue"] * 10)
    path = save_film(tmp_path / name, frames, 10, codec, "yuv420p")
    video = load_video(path, lambda metadata: [9, 10, metadata["total_num_frames"] - 1])
    assert video.frames[:, 30, 30].argmax(-1).tolist() == [0, 1, 2]
    assert video.metadata["duration"] == 3 and video.metadata["frames_indices"] == [9, 10, 29]


def test_a_phones_video_is_turned_upright(tmp_path):
    path = save_film(tmp_path / "a.mov", film("red"), rotation=-90)
    (frame,) = load_video(path, lambda _: [0]).frames
    assert frame.shape == (64, 48, 3) and frame[0, -1].tolist() == [255] * 3


def test_bad_media_is_named(tmp_path):
    sound, silent = save_wav(tmp_path / "a.wav", tone()), save_film(tmp_path / "a.mov", film("red"))
    for source, message in (
        (silent, "a.mov has no audio"),
        (b"not a sound", "cannot decode the bytes given as audio"),
        (b"", "cannot decode"),
        (tmp_path / "b.wav", "b.wav: No such file"),
        (np.zeros(0), "is empty"),
        ([0.0, np.nan], "not finite"),
        ((tone(), 0), "sampling rate"),
        ({"array": tone()}, "must be a path"),
    ):
        with pytest.raises(ValueError, match=message):
            load_audio(source, 16000)
    for source, message in (
        (sound, "a.wav has no video"),
        (film("red")[0], r"has the shape \[48, 64, 3\]"),
        ([film("red")[0], film("red", size=(9, 9))[0]], "not all of one size"),
    ):
        with pytest.raises(ValueError, match=message):
            load_video(source, lambda _: [0])


def test_nothing_that_a_file_names_is_opened(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_wav(tmp_path / "a.wav", tone())
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.ts"
        playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{url}\n#EXT-X-ENDLIST\n"
        (tmp_path / "list.m3u8").write_text(playlist)
        for source in (url, "list.m3u8", b"ffconcat version 1.0\nfile a.wav\n"):
            with pytest.raises(ValueError, match=r"not fetched|cannot decode"):
                load_audio(source, 16000)
        with pytest.raises(BlockingIOError):
            server.accept()
