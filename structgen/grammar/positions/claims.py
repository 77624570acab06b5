"""Work that many outputs need at once, as in a burst of like requests, is done by one of them."""

from collections.abc import Callable, Hashable, Mapping
from threading import Lock
from typing import Any, TypeVar

from structgen.limits import Late, LoopBudget, in_force, tick

T = TypeVar("T")

_POLL_SECONDS = 0.1
_MAX_SLOW = 1024


class Claims:
    def __init__(self) -> None:
        self._held: dict[Hashable, Lock] = {}
        self._slow: set[Hashable] = set()  # did not fit into a step, and will not for another

    def once(self, table: Mapping[Any, T], key: Hashable, compute: Callable[[], T]) -> T:
        """The table's entry, which `compute` must put there. The step loop waits for nobody."""
        claim, lock = (id(table), key), Lock()
        if self._slow and claim in self._slow and isinstance(in_force(), LoopBudget):
            raise Late
        with lock:
            while (other := self._held.setdefault(claim, lock)) is not lock:
                _wait_for(other)
            try:
                found = table.get(key) or compute()
            except Late:
                if len(self._slow) > _MAX_SLOW:
                    self._slow.clear()
                self._slow.add(claim)
                raise
            finally:
                del self._held[claim]
        self._slow.discard(claim)
        return found


def _wait_for(lock: Lock) -> None:
    if isinstance(deadline := in_force(), LoopBudget):
        raise Late
    if deadline:
        deadline.step_aside()
    while not lock.acquire(timeout=_POLL_SECONDS):
        tick()
        if deadline:
            deadline.step_aside()
    lock.release()
