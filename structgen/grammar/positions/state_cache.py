"""What has been worked out about one grammar's positions."""

from collections.abc import Collection, Hashable, Sequence

from structgen.cursor.state import State, StateTable
from structgen.grammar.positions.store import ENTRY_BYTES, MaskStore, TokenSet
from structgen.vocabulary.mask import Mask
from structgen.vocabulary.trie import Trie

# Tokens that may follow, and those among them that must be tried one by one.
Found = tuple[Sequence[TokenSet], Collection[int]]


class StateCache:
    """Its entries go by the keys of states. They count towards the store's bound, and are
    emptied with it.
    """

    def __init__(self, store: MaskStore, table: StateTable, start: State) -> None:
        self.table = table
        self.start = start
        self.masks: dict[Hashable, Mask] = {}
        self.parses: dict[int, Found] = {}  # one parse's tokens, apart from the others'
        self.beyond: dict[tuple[int, Trie, str], Found] = {}  # the tokens past a lexeme's end
        self.growth: dict[int | None, float] = {}  # bytes that one token can add to the completion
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
        self.parses.clear()
        self.beyond.clear()
        self.growth.clear()

    def __del__(self) -> None:
        self._store.refund(self._size_bytes)
