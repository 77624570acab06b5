"""The text that ends reasoning, such as `</think>`."""

import re
from collections.abc import Callable, Sequence

from structgen.vocabulary import Vocabulary


class Marker:
    """An end marker as one vocabulary can spell it, in special tokens, in text, or in both.

    The opening marker is the same without its slash, as in `<think>` and `[THINK]`.
    """

    def __init__(self, end: str, vocabulary: Vocabulary, encode: Callable[[str], list[int]]):
        start = end.replace("/", "", 1) if "/" in end[1:] else ""
        self.end = end.encode()
        self.start = start.encode()
        self.vocabulary = vocabulary
        self.encode = encode
        self._specials = {
            name: token_id
            for name, token_id in vocabulary.special_tokens.items()
            if name and (name in end or name == start)
        }
        self._names = {token_id: name.encode() for name, token_id in self._specials.items()}
        self._crossing: dict[int, dict[int, bytes]] = {}
        self.token_ids = self._spell(end)
        if b"".join(map(self.piece, self.token_ids)) != self.end:
            raise ValueError(f"the tokenizer cannot spell reasoning_end {end!r}")

    def piece(self, token_id: int) -> bytes:
        """A token's bytes, where the markers' special tokens count as their names."""
        tokens = self.vocabulary.tokens
        return (tokens[token_id] if token_id < len(tokens) else None) or self._names.get(
            token_id, b""
        )

    def closed_in(self, prompt_token_ids: Sequence[int]) -> bool:
        """Whether the prompt's last turn has ended its reasoning. Earlier turns do not count."""
        pieces = []
        for token_id in reversed(prompt_token_ids):
            if not (piece := self.piece(token_id)):
                break
            pieces.append(piece)
        turn = b"".join(reversed(pieces))
        before, found, after = turn.rpartition(self.end)
        if not found or not after.strip():
            return bool(found)
        # With no opening marker before it, the prompt only talks about the end marker.
        return bool(self.start) and self.start in before and self.start not in after

    def matched(self, text: bytes | bytearray) -> int:
        """How many of the marker's first bytes the text ends with, short of all of them."""
        return next(n for n in reversed(range(len(self.end))) if text.endswith(self.end[:n]))

    def thoughts(self, written: bytes, final: bool) -> bytes:
        """Reasoning's text without its markers. Unless `final`, only what can no longer change."""
        text, found, _ = written.partition(self.end)
        start, settled = self.start, final or found
        if not settled:
            text = text[: len(text) - self.matched(text)]
        if start and text.lstrip().startswith(start):
            return text.lstrip()[len(start) :]
        return b"" if not settled and start and start.startswith(text.lstrip()) else text

    def rest(self, matched: int) -> list[int]:
        """Tokens that finish the marker, never more of them than the whole marker takes."""
        rest = self.end[matched:]
        token_ids = self._spell(rest.decode(errors="ignore"))
        exact = b"".join(map(self.piece, token_ids)) == rest
        return token_ids if exact and len(token_ids) <= len(self.token_ids) else self.token_ids

    def crossing(self, matched: int) -> dict[int, bytes]:
        """The tokens that finish the marker and run on, each with its bytes past the marker."""
        if matched not in self._crossing:
            head, last = self.end[:matched], self.end[-1:]
            self._crossing[matched] = {
                token_id: after
                for token_id, token in enumerate(self.vocabulary.tokens)
                if token and last in token and (after := (head + token).partition(self.end)[2])
            }
        return self._crossing[matched]

    def _spell(self, text: str) -> list[int]:
        names = sorted(self._specials, key=len, reverse=True)
        parts = re.split(f"({'|'.join(map(re.escape, names))})", text) if names else [text]
        token_ids = []
        for index, part in enumerate(parts):
            token_ids += [self._specials[part]] if index % 2 else self.encode(part)
        return token_ids
