"""Tries and tables over the vocabulary, built once for all constraints."""

import re
from functools import cached_property
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from structgen.vocabulary import Vocabulary
from structgen.vocabulary.trie import Trie


class TokenIndex:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.texts = vocabulary.tokens
        self.width = vocabulary.logits_width
        entries = [(text, token_id) for token_id, text in enumerate(self.texts) if text]
        # An end-of-sequence token is left out: nothing can follow it.
        self.special_names = {
            token_id: name.encode(errors="replace")
            for name, token_id in vocabulary.special_tokens.items()
            if name and token_id not in vocabulary.eos_token_ids
        }
        self._specials: dict[bytes, list[int]] = {}
        for token_id, name in self.special_names.items():
            self._specials.setdefault(name[:3], []).append(token_id)
        entries.sort()
        self._entries = tuple(entries)
        self.trie = Trie.of(self._entries)
        # Then no text needs more tokens than it has bytes.
        singles = {text[0] for text, _ in entries if len(text) == 1}
        self.has_all_bytes = singles >= {*range(0xC0), *range(0xC2, 0xF5)}
        self.horizon = max((len(text) for text, _ in entries), default=0)
        with_quotes = [entry for entry in entries if b'"' in entry[0]]
        self.quote_trie = Trie.of(with_quotes)
        # The items that one token can begin.
        commas = (text for text, _ in entries if b"," in text)
        self.most_items = 1 + max((len(re.findall(b",+", text)) for text in commas), default=0)
        # The arrays that one token can open, and the keys that it can pass the colon of.
        self.most_arrays = max((t.count(b"[") for t, _ in entries if b"[" in t), default=0)
        colons = (re.findall(rb'(?:^|")\s*:', text) for text, _ in entries if b":" in text)
        self.most_members = max(map(len, colons), default=0)
        quoted: set[bytes] = set()
        # By a string's text so far and the mark after it, the tokens that repeat the string.
        self.echoes: dict[tuple[bytes, bytes], list[int]] = {}
        for text, token_id in with_quotes:
            quotes = [index for index, byte in enumerate(text) if byte == ord('"')]
            quoted.update(text[:quote] for quote in quotes)
            for start, end in combinations(quotes, 2):
                between = text[start + 1 : end]
                quoted.update(between[:cut] for cut in range(len(between) + 1))
                if text[:start].rstrip().endswith(b","):
                    for quote in quotes[: quotes.index(start)]:
                        self._note_echo(text[:quote], text[quote + 1 :], between, token_id)

        # All text that stands before a quote in a token, and the starts of what stands between two.
        self.quoted = frozenset(quoted)
        # The same with the quote: all that one token can spell of a string, to its end.
        self.closed = frozenset(text + b'"' for text in quoted)
        self.closed_trie = Trie.of((text, 0) for text in self.closed)
        # Those that may spell a character in another way than `json.dumps` does.
        self.closed_with_escapes = tuple(filter(re.compile(rb"\\[u/]").search, self.closed))
        # The starts of keys that tokens hold: after a comma or brace, and after only whitespace.
        self.after_mark = _following(rb'(?=[,{]\s*"(.*))', with_quotes)
        # Whether a token holds a whole key, with the mark before it and the colon after it.
        spans = re.compile(rb'[,{]\s*".*"\s*:', re.DOTALL).search
        self.spans_key = any(spans(text) for text, _ in with_quotes)
        self.after_quote = _following(rb'\A\s*"(.*)', with_quotes)

    def _note_echo(self, head: bytes, rest: bytes, later: bytes, token_id: int) -> None:
        """Index a token that closes a string and then spells the same string again.

        The first string, which ends with `head`, may have begun before the token or inside it.
        """
        mark = rest.lstrip()[:1]
        if later.endswith(head):
            self.echoes.setdefault((later.removesuffix(head), mark), []).append(token_id)
        if head.endswith(b'"' + later):
            self.echoes.setdefault((b"", mark), []).append(token_id)

    def specials_in(self, text: str) -> dict[int, bytes]:
        """The special tokens whose names stand in the text."""
        data, names = text.encode(errors="replace"), self.special_names
        groups = (ids for start, ids in self._specials.items() if start in data) if data else ()
        return {i: names[i] for ids in groups for i in ids if names[i] in data}

    def count(self, text: bytes) -> int:
        """About the tokens that spell the text: the longest that matches is taken each time."""
        count = start = 0
        while start < len(text):
            nodes = self.trie.along(text[start : start + self.horizon])
            while nodes and not nodes[-1].values:
                nodes.pop()
            count, start = count + 1, start + (len(nodes) or 1)
        return count

    def trie_of(self, chosen: NDArray[np.bool_]) -> Trie:
        """The text tokens whose flag is set."""
        places = np.flatnonzero(chosen.take(self._sorted_ids))
        return Trie.of(map(self._entries.__getitem__, places.tolist()))

    def holding(self, wanted: bytes, *, first: bool = False) -> NDArray[np.bool_]:
        """A flag for each token: whether any of its bytes, or else its first, is wanted."""
        data, owners = self._firsts if first else self._joined
        marked = data.translate(bytes(byte in wanted for byte in range(256)))
        flags = np.zeros(self.width, dtype=np.bool_)
        flags[owners[np.frombuffer(marked, np.bool_)]] = True
        return flags

    @cached_property
    def fragments(self) -> tuple[int, ...]:
        """The tokens that are not whole characters."""
        return tuple(
            i for text, i in self._entries if text.decode(errors="ignore").encode() != text
        )

    @cached_property
    def _sorted_ids(self) -> NDArray[np.intp]:
        return np.array([token_id for _, token_id in self._entries], dtype=np.intp)

    @cached_property
    def _joined(self) -> tuple[bytes, NDArray[np.int32]]:
        """All tokens' bytes end to end, and the token that each is from."""
        texts = [text for text, _ in self._entries]
        return b"".join(texts), self._sorted_ids.astype(np.int32).repeat(list(map(len, texts)))

    @cached_property
    def _firsts(self) -> tuple[bytes, NDArray[np.int32]]:
        return bytes([text[0] for text, _ in self._entries]), self._sorted_ids.astype(np.int32)


def _following(pattern: bytes, entries: list[tuple[bytes, int]]) -> Trie:
    find = re.compile(pattern, re.DOTALL).findall
    return Trie.of({(found, 0) for text, _ in entries for found in find(text)})
