"""An answer's bytes as they grow, and the stop strings in them."""

import codecs
from collections.abc import Callable, Sequence


class Answer:
    def __init__(self, stop: Sequence[str], keep_stop: bool) -> None:
        self.data = bytearray()
        self._stops = [text.encode() for text in stop]
        self._keep_stop = keep_stop

    def cut_at_stop(self, num_new: int, may_end: Callable[[bytes], bool]) -> str | None:
        """End at the first stop string that reaches into the last `num_new` bytes.

        One counts only if `may_end` agrees to the text that would be left. Returns it.
        """
        found = []
        for stop in self._stops:
            at = max(0, len(self.data) - num_new - len(stop) + 1) - 1
            while (at := self.data.find(stop, at + 1)) >= 0:
                found.append((at + len(stop), at, stop))
        for end, start, stop in sorted(found):
            length = end if self._keep_stop else start
            if may_end(bytes(self.data[:length])):
                del self.data[length:]
                return stop.decode()
        return None

    def settled(self) -> bytes:
        """All but an ending that may yet turn out to be a stop string."""
        held = 0
        if not self._keep_stop:
            for stop in self._stops:
                lengths = range(len(stop) - 1, held, -1)
                held = next((n for n in lengths if self.data.endswith(stop[:n])), held)
        return bytes(self.data[: len(self.data) - held])


class Increments:
    """Turns ever longer bytes into the text that each adds. No character is ever split."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._taken = 0

    def take(self, data: bytes, final: bool) -> str:
        new = data[self._taken :]
        self._taken += len(new)
        return self._decoder.decode(new, final)
