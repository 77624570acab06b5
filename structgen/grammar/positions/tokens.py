"""The vocabulary, arranged for walking."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from structgen.schema.trie import Trie
from structgen.vocabulary import Vocabulary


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
        self.brackets = frozenset(i for text, i in entries if b"}" in text or b"]" in text)
        # All text that stands before a quote in a token, and the starts of what stands between two.
        self.quoted: set[bytes] = set()
        # By a string's text so far, the tokens that end it and then hold the same string again.
        self.echoes: dict[bytes, list[int]] = {}
        for text, token_id in with_quotes:
            quotes = [index for index, byte in enumerate(text) if byte == ord('"')]
            heads = [text[:quote] for quote in quotes]
            self.quoted.update(heads)
            for number, start in enumerate(quotes):
                for between in (text[start + 1 : end] for end in quotes[number + 1 :]):
                    self.quoted.update(between[:cut] for cut in range(len(between) + 1))
                    for head in heads[:number]:
                        if between.endswith(head):
                            self.echoes.setdefault(between.removesuffix(head), []).append(token_id)

    @cached_property
    def arrays(self) -> tuple[NDArray[np.uint8], NDArray[np.intp], NDArray[np.intp]]:
        """All tokens' bytes end to end, and where each token starts and ends there."""
        lengths = np.array([len(text or b"") for text in self.texts], dtype=np.intp)
        ends = np.cumsum(lengths)
        data = np.frombuffer(b"".join(filter(None, self.texts)), dtype=np.uint8)
        return data, ends - lengths, ends
