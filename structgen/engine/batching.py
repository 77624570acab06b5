"""Which sequences run in a step, within the limits on slots, tokens and cache blocks."""

from collections import deque
from collections.abc import Container

from structgen.engine.blocks import BlockPool
from structgen.engine.config import EngineConfig, ModelInfo
from structgen.engine.messages import Row
from structgen.engine.prefixes import BlockTable
from structgen.engine.sequence import Sequence

Scheduled = list[tuple[Sequence, Row]]


class Batcher:
    """First come, first served. When the cache is full, the newest sequence gives way.

    It keeps its tokens and its guide, and its cache is computed again when there is room.
    A sequence that is late keeps its cache, and leaves its slot to others meanwhile.
    """

    def __init__(self, config: EngineConfig, model: ModelInfo) -> None:
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.preemptions = 0
        self._config = config
        self._pool = BlockPool(model.cache_blocks)
        self._tables: dict[int, BlockTable] = {}
        self._lockstep = model.lockstep
        self._released: list[int] = []

    def add(self, sequence: Sequence) -> None:
        request, root = sequence.request, None
        if not self._lockstep:
            if self._config.enable_prefix_caching:
                root = b""
            elif request.continuations:
                root = b"request %d;" % request.id
        self._tables[sequence.id] = BlockTable(self._pool, request, sequence.token_ids, root)
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if self._tables[sequence.id].blocks:
            self._evict(sequence)
        else:
            self.waiting.remove(sequence)
        del self._tables[sequence.id]

    def num_cached_tokens(self, sequence: Sequence) -> int:
        return self._tables[sequence.id].num_cached or 0

    def schedule(self) -> Scheduled:
        self._make_room()
        slots, tokens_left = self._config.max_num_seqs, self._config.max_num_batched_tokens
        ready = [sequence for sequence in self.running if not sequence.is_late][:slots]
        # A model in lockstep waits for room for a cohort.
        admits = not self._lockstep or slots - len(ready) >= min(len(self.waiting), slots // 4)
        rows: Scheduled = []
        while len(rows) < slots:
            if len(rows) < len(ready):
                sequence = ready[len(rows)]
            elif admits and tokens_left > 0 and self._admit():
                sequence = self.running[-1]
            else:
                break
            table = self._tables[sequence.id]
            # Every running sequence moves, however long a prompt ahead of it is.
            size = max(1, tokens_left)
            if self._lockstep:
                size = 1 if table.num_computed else len(sequence.token_ids)
            row = table.next_row(sequence.id, size)
            rows.append((sequence, row))
            tokens_left -= len(row.token_ids)
        return rows

    def take_released(self) -> list[int]:
        """The ids of the sequences whose cache the worker has yet to free."""
        released, self._released = self._released, []
        return released

    def settle(self, scheduled: Scheduled, failed: Container[int]) -> set[Sequence]:
        """Note what the step has read. Returns the sequences for which it does not count.

        They shared blocks that a failed row was to fill, and have gone back to wait.
        """
        spoilt: set[int] = set()
        misled = []
        for sequence, row in scheduled:
            table = self._tables[sequence.id]
            if spoilt and not spoilt.isdisjoint([*row.blocks, row.source]):
                misled.append(sequence)
            elif sequence.id not in failed:
                table.has_read(row)
                continue
            spoilt.update(table.unproven())
        self._pool.forget(spoilt)
        for sequence in reversed(misled):
            self.send_back(sequence)
        return set(misled)

    def forget_prefixes(self) -> None:
        """The model may have changed. What runs goes on, and shares nothing that it has read."""
        self._pool.forget_all()
        for table in self._tables.values():
            table.publishes = False

    def _make_room(self) -> None:
        index = 0
        while index < len(self.running):
            if self._tables[self.running[index].id].extend():
                index += 1
            else:
                self.send_back(self.running[-1])
                self.preemptions += 1

    def _admit(self) -> bool:
        if not self.waiting or not self._tables[self.waiting[0].id].start():
            return False
        self.running.append(self.waiting.popleft())
        return True

    def send_back(self, sequence: Sequence) -> None:
        """Have it wait, and read its tokens again."""
        self._evict(sequence)
        self.waiting.appendleft(sequence)

    def _evict(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._released.append(sequence.id)
        self._tables[sequence.id].release()
