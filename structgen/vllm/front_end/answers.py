"""Finds where an answer starts in a reply's text, and carries that place to the parser."""

from typing import Any, Self


class Offsets:
    """Notes where each token's text ends, from now until the answer's start has been found.

    The scheduler counts in tokens, and the detokenizer alone knows how much text each has made.
    """

    def __init__(self, detokenizer: Any) -> None:
        self._detokenizer = detokenizer
        self._first: int = detokenizer.num_output_tokens()
        self._ends = [len(detokenizer.output_text)]
        self._decode = detokenizer.decode_next
        detokenizer.decode_next = self._decode_next

    def _decode_next(self, token_id: int) -> str:
        text: str = self._decode(token_id)
        self._ends.append(self._ends[-1] + len(text))
        return text

    def start_of(self, num_tokens: int, overlap: int) -> int:
        """The place `overlap` bytes before the end of so many tokens. Noting ends here."""
        del self._detokenizer.decode_next
        if not num_tokens:
            return 0
        end = self._ends[min(max(num_tokens - self._first, 0), len(self._ends) - 1)]
        if not overlap:
            return end
        tail = self._detokenizer.output_text[:end].encode()[-overlap:]
        return end - len(tail.decode(errors="ignore"))


class WithAnswer(str):
    """A reply's text, or a piece of it, in which a constrained answer starts at `start`.

    `start` is negative if that was in earlier pieces. `num_tokens` counts the reply's tokens before
    the answer. vLLM joins a stream's pieces with `+`, which keeps both.
    """

    start: int
    num_tokens: int

    @classmethod
    def of(cls, text: str, start: int, num_tokens: int) -> Self:
        marked = cls(text)
        marked.start, marked.num_tokens = start, num_tokens
        return marked

    @property
    def before(self) -> str:
        return self[: self.start]

    @property
    def answer(self) -> str:
        return self[self.start :]

    def __add__(self, other: str) -> Self:
        return self.of(str.__add__(self, other), self.start, self.num_tokens)

    def __radd__(self, other: str) -> Self:
        return self.of(str.__add__(other, self), len(other) + self.start, self.num_tokens)
