"""Finds the stop strings in an answer's text, with work that is linear in it."""

import re
from collections.abc import Sequence

_ends_inside_a_character = re.compile(
    rb"(?:[\xc2-\xf4]|[\xe0-\xf4][\x80-\xbf]|[\xf0-\xf4][\x80-\xbf]{2})\Z"
).search


class StopStrings:
    """`included` says whether the output keeps its stop string.

    Text that ends inside a character is searched with the next, as a detokenizer holds it back.
    """

    def __init__(self, strings: Sequence[str], included: bool) -> None:
        self._strings = strings
        self._encoded = [string.encode(errors="surrogatepass") for string in strings]
        self._longest = max(map(len, self._encoded), default=0)
        self._included = included
        self.reset()

    def reset(self) -> None:
        """Forget the text so far. No stop string spans this point."""
        self._text = b""
        self._searched = 0

    def find(self, data: bytes) -> dict[int, str]:
        """The strings that this text would finish, in order, each by the bytes to cut off."""
        text, found = self._text + data, []
        if _ends_inside_a_character(text[-3:]):
            return {}
        for rank, string in enumerate(self._encoded):
            start = text.find(string, max(0, self._searched - len(string) + 1))
            while start >= 0:
                end = start + len(string)
                found.append((end, rank, len(text) - (end if self._included else start)))
                start = text.find(string, start + 1)
        cuts: dict[int, str] = {}
        for _, rank, cut in sorted(found):
            cuts.setdefault(cut, self._strings[rank])
        return cuts

    def last(self, cut: int, data: bytes) -> bytes:
        """The bytes that a cut from `find(data)` takes off."""
        return (self._text + data)[-cut:] if cut else b""

    def take(self, data: bytes) -> None:
        self._text += data
        if not _ends_inside_a_character(self._text[-3:]):
            self._text = self._text[-self._longest :]
            self._searched = len(self._text)

    def num_held_back(self) -> int:
        """How many of the last bytes may yet turn out to be a stop string, and be cut."""
        text, held = self._text, 0
        for string in () if self._included else self._encoded:
            lengths = range(min(len(string) - 1, len(text)), held, -1)
            held = next((n for n in lengths if text.endswith(string[:n])), held)
            if (start := text.find(string, max(0, self._searched - len(string) + 1))) >= 0:
                held = max(held, len(text) - start)
        return held
