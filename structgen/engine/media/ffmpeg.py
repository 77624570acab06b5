"""Sound and video files, opened by FFmpeg through PyAV."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from structgen.engine.media.sources import NEEDS_EXTRA, Modality, opened

# A playlist names other files and URLs, which FFmpeg would open.
_NO_OTHER_FILES = {"protocol_whitelist": "none"}


def import_av() -> Any:
    try:
        import av
    except ImportError:
        raise ValueError(f"decoding audio and video needs PyAV; {NEEDS_EXTRA}") from None
    return av


@contextmanager
def first_stream(source: Any, modality: Modality) -> Iterator[Any]:
    """The file's stream of that kind. FFmpeg's errors, also while it is read, are `ValueError`."""
    av = import_av()
    with opened(source, modality) as (name, file):
        try:
            with av.open(file, "r", container_options=_NO_OTHER_FILES) as container:
                if (stream := container.streams.best(modality.value)) is None:
                    raise ValueError(f"{name} has no {modality} in it")
                yield stream
        except (av.FFmpegError, OSError) as error:
            raise ValueError(f"cannot decode {name} as {modality}: {error.strerror}") from None
