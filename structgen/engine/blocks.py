"""The blocks of the KV cache as the scheduler sees them: who holds each, and what is in it."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

_MIN_KEPT = 1024


class BlockPool:
    """Blocks count from 1. One that is published stays findable until its room is needed.

    The worker's memory follows the highest block. So that a long job does not fill all that it
    may use with old prompts, the pool grows to twice the most that was ever held, and no more.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._size = self._most_held = 0
        self._holders: dict[int, int] = {}
        self._empty: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, list[bytes]] = {}

    def find(self, key: bytes) -> int | None:
        return self._by_key.get(key)

    def has_room(self, num_new: int, found: Iterable[int] = ()) -> bool:
        needed = num_new + sum(block in self._idle for block in found)
        return len(self._holders) + needed <= self._capacity

    def hold(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._idle.pop(block, None)
            self._holders[block] = self._holders.get(block, 0) + 1

    def take(self) -> int:
        """Hold a block with nothing in it. There must be room."""
        self._most_held = max(self._most_held, len(self._holders) + 1)
        if not self._empty:
            if self._size < min(self._capacity, max(_MIN_KEPT, 2 * self._most_held)):
                self._size += 1
                self._empty.append(self._size)
            else:
                self.forget([next(iter(self._idle))])
        block = self._empty.pop()
        self._holders[block] = 1
        return block

    def release(self, blocks: Sequence[int]) -> None:
        # A prefix's end is the first to go: it is of no use without the start.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block]
                if block in self._keys:
                    self._idle[block] = None
                else:
                    self._empty.append(block)

    def publish(self, key: bytes, block: int) -> None:
        if key not in self._by_key:
            self._by_key[key] = block
            self._keys.setdefault(block, []).append(key)

    def forget(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            for key in self._keys.pop(block, ()):
                del self._by_key[key]
            if block in self._idle:
                del self._idle[block]
                self._empty.append(block)

    def forget_all(self) -> None:
        self.forget(list(self._keys))
