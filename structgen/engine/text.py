"""An output's bytes as they grow, to text."""

import codecs


class Increments:
    """Turns ever longer bytes into the text that each adds. No character is ever split."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._taken = 0

    def take(self, data: bytes, final: bool) -> str:
        new = data[self._taken :]
        self._taken += len(new)
        return self._decoder.decode(new, final)
