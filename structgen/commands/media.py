"""The files that a batch's rows may name as their pictures, sounds and videos."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from structgen.commands.files import InputError
from structgen.engine.media.sources import path_of


class MediaFolders:
    """Rows may come from anyone, so they reach only the input's folder, the working directory
    and the `others`. A relative path is looked for in the first two, in that order.
    """

    def __init__(self, input_path: str | None, others: Sequence[str] = ()) -> None:
        folder = os.path.dirname(os.path.abspath(input_path or "-"))
        # A pipe's name, such as /dev/stdin or /dev/fd/63, says nothing of where the rows are from.
        self._beside = "" if folder in ("/dev", "/dev/fd", "/proc/self/fd") else folder
        for other in others:
            if not os.path.isdir(other):
                raise InputError(f"--allowed-local-media-path: {other} is not a folder")
        self._allowed = [os.path.realpath(each) for each in (self._beside, os.curdir, *others)]

    def locate(self, item: Any) -> Any:
        """The item, with each file in it as its real path. Raises `InputError` for one outside."""
        if isinstance(item, list):  # a video's frames
            return [self.locate(each) for each in item]
        if not isinstance(item, str) or (path := path_of(item)) is None:
            return item
        places = [os.path.realpath(os.path.join(folder, path)) for folder in (self._beside, "")]
        found = Path(next(filter(os.path.exists, places), places[0]))
        if not any(map(found.is_relative_to, self._allowed)):
            raise InputError(
                f"{item[:200]} is outside the input's folder and the working directory; "
                "name its folder with --allowed-local-media-path"
            )
        return str(found)

    def files(self, item: Any) -> Iterator[Path]:
        """The regular files among those that `locate` finds."""
        for each in item if isinstance(item, list) else ():
            yield from self.files(each)
        is_local = isinstance(item, str) and path_of(item) is not None
        if is_local and (path := Path(self.locate(item))).is_file():
            yield path
