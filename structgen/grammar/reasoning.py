"""Free text up to an end marker such as `</think>`, with a constraint from the next byte on."""

import re
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from structgen.vocabulary import Vocabulary
from structgen.vocabulary.mask import Mask, pack, words_of


class Marker:
    """An end marker as one vocabulary can spell it, in special tokens, in text, or in both.

    The opening marker is the same without its slash, as in `<think>` and `[THINK]`.
    """

    def __init__(self, end: str, vocabulary: Vocabulary, encode: Callable[[str], list[int]]):
        start = end.replace("/", "", 1) if "/" in end[1:] else ""
        self.end = end.encode()
        self.start = start.encode()
        self.vocabulary = vocabulary
        self._encode = encode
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
            token_ids += [self._specials[part]] if index % 2 else self._encode(part)
        return token_ids


class Reasoning:
    """One output's thinking, until `accept` has seen the marker.

    `opens` says whether the answer may begin with some bytes, and is None where there is no
    constraint. Under one, the `end_token_ids` are held back, since no answer is there yet.
    """

    def __init__(
        self,
        marker: Marker,
        budget: int | None = None,
        opens: Callable[[bytes], bool] | None = None,
        end_token_ids: Iterable[int] = (),
    ) -> None:
        self.marker = marker
        self._budget = budget
        self._opens = opens
        self._held_back = [i for i in end_token_ids if not marker.piece(i)]
        self._text = bytearray()
        self._num_tokens = 0
        self._forced: list[int] = []
        self._masks: dict[int, Mask] = {}
        self._done = False

    def forced_tokens(self) -> list[int]:
        """Once the budget is spent, the tokens that are still to come of the marker."""
        if not self._forced and self._budget is not None and self._num_tokens >= self._budget:
            self._forced = list(self.marker.rest(self.marker.matched(self._text)))
        return list(self._forced)

    def mask(self) -> Mask | None:
        """None where any token may follow."""
        width = self.marker.vocabulary.logits_width
        if forced := self.forced_tokens():
            return Mask(words_of(forced[:1], width))
        if self._opens is None:
            return None
        matched = self.marker.matched(self._text)
        if matched not in self._masks:
            crossing = self.marker.crossing(matched)
            refused = {after for after in set(crossing.values()) if not self._opens(after)}
            allowed = np.ones(width, dtype=np.bool_)
            allowed[self._held_back] = False
            allowed[[i for i, after in crossing.items() if after in refused]] = False
            self._masks[matched] = Mask(pack(allowed), shared=True)
        return self._masks[matched]

    def accept(self, token_id: int) -> bytes | None:
        """None while the thinking goes on. At its end, the token's bytes past the marker."""
        end = self.marker.end
        searched = max(0, len(self._text) - len(end) + 1)
        self._text += self.marker.piece(token_id)
        self._num_tokens += 1
        del self._forced[:1]
        if (found := self._text.find(end, searched)) < 0:
            return None
        after = bytes(self._text[found + len(end) :])
        del self._text[found:]
        self._done = True
        return after

    def text(self, final: bool = False) -> bytes:
        """The thoughts without their markers. Unless `final`, only what can no longer change."""
        text, start = bytes(self._text), self.marker.start
        settled = final or self._done
        if not settled:
            text = text[: len(text) - self.marker.matched(text)]
        if start and text.lstrip().startswith(start):
            return text.lstrip()[len(start) :]
        return b"" if not settled and start and start.startswith(text.lstrip()) else text
