"""What has been worked out about one grammar's positions."""

from collections.abc import Hashable
from typing import Any

from structgen.cursor.state import State, StateTable
from structgen.grammar.positions.store import ENTRY_BYTES, MaskStore
from structgen.vocabulary.mask import Mask


class StateCache:
    """`masks` and `others` go by the cursor's keys. They count towards the store's bound, and
    are emptied with it.
    """

    def __init__(self, store: MaskStore, table: StateTable, start: State) -> None:
        self.table = table
        self.start = start
        self.masks: dict[Hashable, Mask] = {}
        self.others: dict[Hashable, Any] = {}
        self._store = store
        self._size_bytes = 0

    def keep(self, key: Hashable, mask: Mask, more_bytes: int = 0) -> Mask:
        self.masks[key] = mask
        self.charge(ENTRY_BYTES + more_bytes)
        return mask

    def charge(self, size_bytes: int) -> None:
        if not self._size_bytes:
            self._store.users.add(self)
        self._size_bytes += size_bytes
        self._store.charge(size_bytes)

    def forget(self) -> None:
        self._size_bytes = 0
        self.masks.clear()
        self.others.clear()

    def __del__(self) -> None:
        self._store.refund(self._size_bytes)
