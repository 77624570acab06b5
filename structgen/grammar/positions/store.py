"""One vocabulary's masks and what they are made from, within a bound in bytes."""

from collections import deque
from collections.abc import Hashable, Iterable
from typing import Any, Protocol
from weakref import WeakSet

import numpy as np

from structgen.backend.pool import BackendPool
from structgen.grammar.positions.splits import Split, TokenGroup
from structgen.regex.lexeme import Lex, Lexeme
from structgen.vocabulary.index import TokenIndex
from structgen.vocabulary.mask import Mask, Words, num_words
from structgen.vocabulary.trie import Trie

TokenSet = Mask | TokenGroup | Trie

ENTRY_BYTES = 200
STATE_BYTES = 1000
_FEW = 64  # up to so many bits, a plain loop sets them sooner than numpy
_RECENT = 4


class Forgetful(Protocol):
    def forget(self) -> None:
        """Drop all that can be computed again."""


class MaskStore:
    """When it is full it is emptied whole, along with its users' positions.

    Entries refer to each other, so evicting one at a time would free little. Keys are never
    reused, which makes it safe to empty at any time and from any thread.
    """

    def __init__(self, pool: BackendPool) -> None:
        self.pool = pool
        self.limits = pool.limits
        self.index = TokenIndex(pool.vocabulary)
        self.masks: dict[Hashable, Mask] = {}
        self.others: dict[Hashable, Any] = {}
        self._tables: list[dict[Any, Any]] = []
        self.users: WeakSet[Forgetful] = WeakSet()
        self.recent: deque[object] = deque(maxlen=_RECENT)  # only keeps them alive
        self.empty = Mask(np.zeros(num_words(self.index.width), dtype=np.int32), shared=True)
        self._size_bytes = 0
        self._lexes_before = Lex.created

    @property
    def size_bytes(self) -> int:
        return self._size_bytes + (Lex.created - self._lexes_before) * STATE_BYTES

    def table(self) -> dict[Any, Any]:
        """A new cache, emptied with the store. Whoever fills it charges for the entries."""
        self._tables.append({})
        return self._tables[-1]

    def charge(self, size_bytes: int) -> None:
        self._size_bytes += size_bytes
        if self.size_bytes > self.limits.mask_cache_bytes:
            self.clear()

    def refund(self, size_bytes: int) -> None:
        self._size_bytes -= size_bytes

    def clear(self) -> None:
        self.masks.clear()
        self.others.clear()
        for table in self._tables:
            table.clear()
        Lexeme.forget_states()
        while self.users:
            try:
                self.users.pop().forget()
            except KeyError:
                break
        self.recent.clear()
        self._size_bytes, self._lexes_before = 0, Lex.created

    def keep(self, key: Hashable, mask: Mask) -> Mask:
        self.masks[key] = mask
        self.charge(ENTRY_BYTES)
        return mask

    def mask_of(self, words: Words) -> Mask:
        """Equal rows become one mask, which takes one slot on the device."""
        content = words.tobytes()
        mask = self.masks.get(content)
        if mask is None:
            mask = self.masks[content] = Mask(np.frombuffer(content, np.int32), shared=True)
            self.charge(len(content) + 2 * ENTRY_BYTES)
        return mask

    def split(self, trie: Trie, lex: Lex, quoted: bool = False) -> Split:
        split: Split | None = self.others.get((trie, lex))
        if split is None:
            split = self.others[trie, lex] = Split(trie, lex, self.index.width, self.merge, quoted)
            self.charge(split.size_bytes)
        return split

    def merge(self, tries: list[Trie]) -> Trie:
        key = frozenset(tries)
        merged: Trie | None = self.others.get(key)
        if merged is None:
            merged = self.others[key] = Trie.merged(tries)
            self.charge(STATE_BYTES * len(tries))  # it grows as it is walked
        return merged

    def combine(self, parts: Iterable[TokenSet], banned: frozenset[int] = frozenset()) -> Mask:
        key = (frozenset(parts), banned)
        mask = self.masks.get(key)
        if mask is None:
            mask = self.masks[key] = self.mask_of(self.words(*key))
            self.charge(ENTRY_BYTES + 64 * len(key[0]))
        return mask

    def words(self, parts: Iterable[TokenSet], banned: Iterable[int] = ()) -> Words:
        words = self.empty.words.copy()
        token_ids: list[int] = []
        for part in parts:
            if isinstance(part, Mask):
                words |= part.words
            elif isinstance(part, TokenGroup) and part.mask:
                words |= part.mask.words
            else:
                token_ids += part.values
        if len(token_ids) > _FEW:
            np.bitwise_or.at(words, *_bits(token_ids))
        else:
            octets = words.data.cast("B")
            for token_id in token_ids:
                octets[token_id >> 3] |= 1 << (token_id & 7)
        if banned:
            places, bits = _bits(list(banned))
            np.bitwise_and.at(words, places, ~bits)
        return words


def _bits(token_ids: list[int]) -> tuple[Words, Words]:
    array = np.array(token_ids, dtype=np.int32)
    return array >> 5, np.left_shift(np.int32(1), array & 31)
