"""The masks that a guide makes from others. Equal ones are one object."""

from collections.abc import Callable, Hashable

import numpy as np

from structgen.grammar.lookups import Node
from structgen.grammar.positions.store import ENTRY_BYTES, MaskStore
from structgen.vocabulary.mask import Mask, Words, pack


class MaskSets:
    """They are kept in the store, and count against its limit."""

    def __init__(self, store: MaskStore) -> None:
        self.vocabulary = store.pool.vocabulary
        self.everything = Mask(pack(np.ones(store.index.width, dtype=np.bool_)), shared=True)
        self._store = store
        self._made: dict[Hashable, Mask] = store.table()
        self._loops: dict[Hashable, Node] = store.table()

    def only(self, *token_ids: int) -> Mask:
        empty = self._store.empty
        return self._store.patched(empty, tuple(sorted(set(token_ids)))) if token_ids else empty

    def without(self, mask: Mask, token_ids: frozenset[int]) -> Mask:
        if not token_ids:
            return mask
        key = (mask.id, token_ids) if mask.shared else None
        return self._kept(key, len(token_ids), lambda: self._store.words([mask], token_ids))

    def union(self, masks: list[Mask]) -> Mask:
        masks = [mask for mask in masks if not mask.empty] or masks
        if len(masks) == 1:
            return masks[0]
        key = tuple(mask.id for mask in masks) if all(mask.shared for mask in masks) else None
        return self._kept(key, len(masks), lambda: self._store.words(masks))

    def loop(self, mask: Mask, exits: frozenset[int]) -> Node:
        """A node from which every token but the `exits` leads back to it."""
        if (node := self._loops.get((mask.id, exits))) is None:
            is_exit = np.zeros(self._store.index.width, dtype=np.bool_)
            is_exit[[i for i in exits if i < len(is_exit)]] = True
            node = self._loops[mask.id, exits] = Node(mask, classes=is_exit.tobytes())
            node.after[False] = node
            self._store.charge(ENTRY_BYTES + len(is_exit))
        return node

    def _kept(self, key: Hashable, key_length: int, words: Callable[[], Words]) -> Mask:
        if key is None:
            return Mask(words())
        if (mask := self._made.get(key)) is None:
            mask = self._made[key] = self._store.mask_of(words())
            self._store.charge(ENTRY_BYTES + 60 * key_length)
        return mask
