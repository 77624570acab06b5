"""Which sequences run in a step, within the limits on slots, tokens and cache blocks."""

from collections import deque

from structgen.engine.config import EngineConfig, ModelInfo, num_blocks
from structgen.engine.messages import Row
from structgen.engine.sequence import Sequence


class Batcher:
    """First come, first served. When the cache is full, the newest sequence gives way.

    It keeps its tokens and its matcher, and its cache is computed again when there is room.
    """

    def __init__(self, config: EngineConfig, model: ModelInfo) -> None:
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.preemptions = 0
        self._config = config
        self._free_blocks = model.cache_blocks
        self._lockstep = model.lockstep
        self._released: list[int] = []

    def schedule(self) -> tuple[list[tuple[Sequence, Row]], list[int]]:
        """The step's rows, and the ids of the sequences whose cache is to be freed before it."""
        self._make_room()
        tokens_left = self._config.max_num_batched_tokens
        rows: list[tuple[Sequence, Row]] = []
        admits = not self._lockstep or self._has_room_for_a_cohort()
        while len(rows) < len(self.running) or (admits and tokens_left > 0 and self._admit()):
            sequence = self.running[len(rows)]
            # Every running sequence moves, however long a prompt ahead of it is.
            size = max(1, tokens_left)
            if self._lockstep:
                size = 1 if sequence.num_computed else len(sequence.token_ids)
            row = _next_row(sequence, size)
            rows.append((sequence, row))
            tokens_left -= len(row.token_ids)
        released, self._released = self._released, []
        return rows, released

    def remove(self, sequence: Sequence) -> None:
        if sequence.num_blocks:
            self._evict(sequence)
        else:
            self.waiting.remove(sequence)

    def _make_room(self) -> None:
        index = 0
        while index < len(self.running):
            if self._reserve(self.running[index]):
                index += 1
            else:
                newest = self.running[-1]
                self._evict(newest)
                self.waiting.appendleft(newest)
                self.preemptions += 1

    def _has_room_for_a_cohort(self) -> bool:
        slots = self._config.max_num_seqs
        return slots - len(self.running) >= min(len(self.waiting), slots // 4)

    def _admit(self) -> bool:
        if not self.waiting or len(self.running) >= self._config.max_num_seqs:
            return False
        if not self._reserve(self.waiting[0]):
            return False
        self.running.append(self.waiting.popleft())
        return True

    def _reserve(self, sequence: Sequence) -> bool:
        needed = num_blocks(len(sequence.token_ids)) - sequence.num_blocks
        if needed > self._free_blocks:
            return False
        self._free_blocks -= needed
        sequence.num_blocks += needed
        return True

    def _evict(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._released.append(sequence.id)
        self._free_blocks += sequence.num_blocks
        sequence.num_blocks = sequence.num_computed = 0


def _next_row(sequence: Sequence, max_tokens: int) -> Row:
    start, total = sequence.num_computed, len(sequence.token_ids)
    images = None if start else sequence.request.image_inputs
    end = len(sequence.request.prompt_token_ids) if images else min(total, start + max_tokens)
    return Row(sequence.id, start, sequence.token_ids[start:end], end == total, images)
