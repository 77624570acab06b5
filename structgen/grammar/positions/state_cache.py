"""The caches for one grammar's states."""

from collections.abc import Hashable
from typing import Any

from structgen.cursor.state import State, StateTable
from structgen.grammar.positions.store import STATE_BYTES, Beyond, MaskStore
from structgen.vocabulary.mask import Mask
from structgen.vocabulary.trie import Trie

_BATCH = 16  # states that are charged for at once


class StateCache:
    """Masks and other results, by state key.

    Each entry adds a fraction of a state to `table.size`, which `charge` counts against the store's
    limit. All are dropped when the store is full.
    """

    def __init__(self, store: MaskStore, table: StateTable, start: State) -> None:
        self.table = table
        self.start = start
        self.masks: dict[Hashable, Mask] = {}
        self.beyond: dict[tuple[int, Trie, bool], Beyond] = {}
        # The `Node`s of shared states, by state and `Ends`. The first is also under `Ends` alone.
        self.nodes: dict[Hashable, Any] = {}
        # For closing: see `Completions` and `ClosingRecognizer`.
        self.completions: dict[Hashable, Any] = {}
        self.allowances: dict[Hashable, Any] = {}
        self.narrowed: dict[Hashable, list[tuple[float, float, Any]]] = {}
        self.charge_at = 0.0  # the table's size at which `charge` is due
        self._store = store
        self._charged = 0.0
        self._size_bytes = 0

    def keep(self, key: Hashable, mask: Mask) -> Mask:
        self.masks[key] = mask
        self.table.size += 0.1
        return mask

    def charge(self) -> None:
        if not self._size_bytes:
            self._store.users.add(self)
        self.charge_at = self.table.size + _BATCH
        size_bytes = int((self.charge_at - self._charged) * STATE_BYTES)
        self._charged = self.charge_at
        # The common keys outlast this cache, and are not refunded.
        self._size_bytes += size_bytes - self.table.common_size * STATE_BYTES // 2
        self.table.common_size = 0
        self._store.charge(size_bytes)

    def forget(self) -> None:
        self._size_bytes = 0
        closing = self.completions, self.allowances, self.narrowed
        self._store.retire(self.masks, self.beyond, self.nodes, *closing, *self.table.tables())

    def __del__(self) -> None:
        self._store.refund(self._size_bytes)
