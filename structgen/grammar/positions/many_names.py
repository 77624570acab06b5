"""The tokens that go on into one of many named keys, found with arrays.

Each key of an object leaves other names to come, so a walk over the names for each key would
take quadratic time.
"""

import numpy as np

from structgen.cursor.names import NameAmongMany, reach
from structgen.grammar.positions.store import ENTRY_BYTES, MaskStore
from structgen.vocabulary.mask import Words, words_of
from structgen.vocabulary.trie import Trie


def _table(store: MaskStore) -> dict[object, "NameTokens"]:
    return store.table()


class NameTokens:
    """The tokens below a node, each with the range of the form's entries that it can start."""

    def __init__(self, name: NameAmongMany, node: Trie, store: MaskStore) -> None:
        form, first = name.source, name.start
        inside, self.ending = reach(form, first, name.end, name.depth, node)
        rows = [(i, start - first, end - first) for at, start, end in inside for i in at.values]
        self._token_ids, self._starts, self._ends = np.array(rows, np.int32).reshape(-1, 3).T.copy()
        self._indices = np.array([index for _, index in form.entries[first : name.end]], np.int32)
        self._num_bytes = len(form.names) // 8 + 1
        self._width = store.index.width
        self.size_bytes = 5 * ENTRY_BYTES + 12 * len(rows) + 4 * len(self._indices)

    @staticmethod
    def of(name: NameAmongMany, node: Trie, store: MaskStore) -> "NameTokens":
        table, key = store.only(_table), (name.source.identity, name.start, name.depth, node)
        found = table.get(key)
        if found is None:
            found = table[key] = NameTokens(name, node, store)
            store.charge(found.size_bytes)
        return found

    def inside(self, allowed: int) -> Words:
        """Those that stay inside one of the allowed names, which are given as bits."""
        octets = np.frombuffer(allowed.to_bytes(self._num_bytes, "little"), np.uint8)
        flags = np.unpackbits(octets, bitorder="little").take(self._indices)
        before = np.zeros(len(flags) + 1, np.int32)
        np.cumsum(flags, out=before[1:])
        token_ids = self._token_ids[before.take(self._ends) > before.take(self._starts)]
        return words_of(token_ids, self._width)
