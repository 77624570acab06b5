"""Finds the first stop string at which an output satisfies its constraint."""

from collections.abc import Sequence
from typing import NamedTuple

from structgen.grammar.compiler import Grammar

_BATCH = 32  # bytes


class Stop(NamedTuple):
    """`surplus` is the end of the text so far that is no part of the output."""

    string: str
    surplus: bytes


class StopStrings:
    """Follows one output's text, with work that is linear in it.

    `included` says whether the output keeps its stop string. Under a `grammar`, a stop string
    counts only where the text that would be left is complete.
    """

    def __init__(self, strings: Sequence[str], included: bool, grammar: Grammar | None) -> None:
        self._strings = strings
        self._encoded = [string.encode(errors="surrogatepass") for string in strings]
        self._longest = max(map(len, self._encoded), default=0)
        self._included = included
        # A matcher of its own, which lags: `_text` is what it has not been given yet.
        self._matcher = grammar.matcher() if grammar and strings else None
        self._text = b""
        self._lost = False

    def feed(self, data: bytes, *, counts: bool = True) -> Stop | None:
        """Take more text. Unless it `counts`, a stop string that ends in it is ordinary text."""
        searched = len(self._text)
        self._text += data
        for _, rank, cut in sorted(self._matches(searched)) if counts else ():
            if self._is_complete_at(cut):
                return Stop(self._strings[rank], self._text[cut:])
        # No later stop string can reach back this far.
        if (settled := len(self._text) - self._longest) >= _BATCH:
            self._settle(settled)
        return None

    def feed_special(self, token_id: int) -> None:
        """Take a token with no bytes that the grammar has accepted. No stop string spans one."""
        self._settle(len(self._text))
        if self._matcher and not self._lost:
            self._lost = not self._matcher.accept_token(token_id)

    def num_held_back(self) -> int:
        """How many of the last bytes may yet turn out to be a stop string, and be cut."""
        held = 0
        for string in () if self._included else self._encoded:
            lengths = range(min(len(string) - 1, len(self._text)), held, -1)
            held = next((n for n in lengths if self._text.endswith(string[:n])), held)
        return held

    def _matches(self, searched: int) -> list[tuple[int, int, int]]:
        """Each new one's end, the rank of its string, and where the text would be cut."""
        matches = []
        for rank, string in enumerate(self._encoded):
            start = self._text.find(string, max(0, searched - len(string) + 1))
            while start >= 0:
                end = start + len(string)
                matches.append((end, rank, end if self._included else start))
                start = self._text.find(string, start + 1)
        return matches

    def _is_complete_at(self, cut: int) -> bool:
        if self._matcher is None or self._lost:
            return not self._lost
        if cut == 0:
            return self._matcher.is_complete()
        if not self._matcher.accept_bytes(self._text[:cut]):
            return False
        complete = self._matcher.is_complete()
        self._matcher.rollback(1)
        return complete

    def _settle(self, length: int) -> None:
        if length and self._matcher and not self._lost:
            self._lost = not self._matcher.accept_bytes(self._text[:length])
        self._text = self._text[length:]
