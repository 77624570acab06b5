"""Caches with two generations, so that a full store loses only what has not been used lately."""

from collections import deque
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

_AT_ONCE = 64


class Table(dict[K, V], Generic[K, V]):
    """A dict that returns None for a missing key. Its own entries are the young generation."""

    def __init__(self, promoted: Callable[[V], None]) -> None:
        self.old: dict[K, V] = {}
        self._promoted = promoted

    def __missing__(self, key: K) -> V | None:
        value = self.old.pop(key, None)
        if value is not None:
            self[key] = value
            self._promoted(value)
        return value

    # Unlike `dict.get`, this looks in the old generation too, and is as quick on a hit.
    get = dict.__getitem__  # type: ignore[assignment]


class Retired:
    """Frees entries a few at a time. All at once, they would hold up a step."""

    def __init__(self) -> None:
        self.tables: deque[dict[Any, Any]] = deque()

    def free_some(self) -> None:
        try:
            for _ in range(_AT_ONCE):
                if self.tables[0]:
                    self.tables[0].popitem()
                else:
                    self.tables.popleft()
        except LookupError:  # none is left, perhaps because of another thread
            pass
