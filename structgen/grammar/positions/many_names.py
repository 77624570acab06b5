"""The tokens that go on into one of many named keys, found with arrays.

Each key of an object leaves other names to come, so a walk over the names for each key would
take quadratic time.
"""

import numpy as np

from structgen.cursor.names import NameAmongMany
from structgen.cursor.outlines import reach
from structgen.grammar.positions.splits import TokenGroup
from structgen.grammar.positions.store import ENTRY_BYTES, MOST_IN_A_PATCH, MaskStore, TokenSet
from structgen.vocabulary.mask import words_of
from structgen.vocabulary.trie import Trie


def _table(store: MaskStore) -> dict[object, "NameTokens"]:
    return store.table()


class NameTokens:
    """The tokens below a node, once for each name that they can go on into."""

    def __init__(self, name: NameAmongMany, node: Trie) -> None:
        form = name.source
        inside, self.ending = reach(form.entries[name.start : name.end], name.depth, node)
        self._token_ids = np.array([i for at, _ in inside for i in at.values], np.intp)
        self._names = np.array([index for at, index in inside for _ in at.values], np.intp)
        self._num_bytes = len(form.names) // 8 + 1
        self.size_bytes = 5 * ENTRY_BYTES + 16 * len(self._names)

    @staticmethod
    def of(name: NameAmongMany, node: Trie, store: MaskStore) -> "NameTokens":
        table, key = store.only(_table), (name.source.identity, name.start, name.depth, node)
        found = table.get(key)
        if found is None:
            found = table[key] = NameTokens(name, node)
            store.charge(found.size_bytes)
        return found

    def inside(self, allowed: int, store: MaskStore) -> TokenSet:
        """Those that stay inside one of the allowed names, which are given as bits."""
        octets = np.frombuffer(allowed.to_bytes(self._num_bytes, "little"), np.uint8)
        flags = np.unpackbits(octets, bitorder="little").view(np.bool_)
        token_ids = self._token_ids[flags.take(self._names)]
        if len(token_ids) <= MOST_IN_A_PATCH:
            return TokenGroup(token_ids.tolist())
        return store.mask_of(words_of(token_ids, store.index.width))
