"""The vocabulary, arranged for walking."""

import re
from functools import cached_property
from itertools import combinations
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from structgen.vocabulary import Vocabulary
from structgen.vocabulary.trie import Trie


class Arrays(NamedTuple):
    """All tokens' bytes end to end. The other arrays have one entry a token, shortest first."""

    data: NDArray[np.uint8]
    token_ids: NDArray[np.intp]
    starts: NDArray[np.intp]
    lengths: NDArray[np.intp]


class TokenIndex:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.texts = vocabulary.tokens
        self.width = vocabulary.logits_width
        entries = [(text, token_id) for token_id, text in enumerate(self.texts) if text]
        self.trie = Trie.of(entries)
        # Then no text needs more tokens than it has bytes.
        singles = {text[0] for text, _ in entries if len(text) == 1}
        self.has_all_bytes = singles >= {*range(0xC0), *range(0xC2, 0xF5)}
        self.horizon = max((len(text) for text, _ in entries), default=0)
        with_quotes = [entry for entry in entries if b'"' in entry[0]]
        self.quote_trie = Trie.of(with_quotes)
        # The items that one token can begin.
        commas = (text for text, _ in entries if b"," in text)
        self.most_items = 1 + max((len(re.findall(b",+", text)) for text in commas), default=0)
        # All text that stands before a quote in a token, and the starts of what stands between two.
        self.quoted: set[bytes] = set()
        # By a string's text so far and the mark after it, the tokens that repeat the string.
        self.echoes: dict[tuple[bytes, bytes], list[int]] = {}
        for text, token_id in with_quotes:
            quotes = [index for index, byte in enumerate(text) if byte == ord('"')]
            self.quoted.update(text[:quote] for quote in quotes)
            for start, end in combinations(quotes, 2):
                between = text[start + 1 : end]
                self.quoted.update(between[:cut] for cut in range(len(between) + 1))
                if text[:start].rstrip().endswith(b","):
                    for quote in quotes[: quotes.index(start)]:
                        self._note_echo(text[:quote], text[quote + 1 :], between, token_id)

    def _note_echo(self, head: bytes, rest: bytes, later: bytes, token_id: int) -> None:
        """The string that ends after `head` may have begun before the token, or inside it."""
        mark = rest.lstrip()[:1]
        if later.endswith(head):
            self.echoes.setdefault((later.removesuffix(head), mark), []).append(token_id)
        if head.endswith(b'"' + later):
            self.echoes.setdefault((b"", mark), []).append(token_id)

    @cached_property
    def arrays(self) -> Arrays:
        lengths = np.array([len(text or b"") for text in self.texts], dtype=np.intp)
        starts = np.cumsum(lengths) - lengths
        data = np.frombuffer(b"".join(filter(None, self.texts)), dtype=np.uint8)
        order = np.argsort(lengths, kind="stable")
        return Arrays(data, order, starts[order], lengths[order])
