"""CUDA graphs for decoding steps, which would otherwise wait on Python to launch kernels."""

import warnings
from collections.abc import Callable

import numpy as np
import torch

from structgen.engine.attention import Group, Layout
from structgen.engine.config import BLOCK_SIZE
from structgen.engine.kv_cache import KVCache
from structgen.engine.packing import Batch, Packed

_MAX_TOKENS = 1024
# Each token reads its context for itself. Past so many keys, that costs more than the launches.
_MAX_COPIED_KEYS = 1 << 17
_MAX_REREAD_KEYS = 1 << 19
_PAGED_WIDTH = 64  # blocks at least: padding costs the kernel nothing, and saves graphs
_COLUMNS = 5


class DecodeGraphs:
    """One graph for each padded shape, recorded when that shape first comes up.

    Without `paged`, attention needs no Triton, and copies each token's keys out of the cache.
    """

    def __init__(
        self,
        run: Callable[[Batch], torch.Tensor],
        cache: KVCache,
        device: torch.device,
        max_rows: int,
        paged: bool,
    ) -> None:
        self.paged = paged
        self._max_rows = min(max_rows, _MAX_TOKENS)
        self._run = run
        self._cache = cache
        self._device = device
        self._logits: torch.Tensor | None = None
        self._stream: torch.cuda.Stream | None = None
        self.reset()

    def reset(self, enabled: bool = True) -> None:
        """Forget the graphs, which hold the addresses of the weights and of the cache."""
        self.enabled = enabled
        self.recorded: dict[tuple[int, int], tuple[torch.Tensor, Callable[[], None]]] = {}
        self._cache_size = self._cache.size
        self._pool: torch.cuda._POOL_HANDLE | None = None

    def forward(self, packed: Packed) -> torch.Tensor | None:
        """The step's logits, valid until the next call, or None if no graph can run it."""
        count, width = len(packed.token_ids), packed.tables.shape[1]
        shape = (_padded_count(count), _round_up(max(width, _PAGED_WIDTH * self.paged)))
        if self.paged:
            reread = packed.positions.sum() - packed.positions[packed.starts].sum()
            gains = reread <= _MAX_REREAD_KEYS
        else:
            gains = shape[0] * shape[1] * BLOCK_SIZE <= _MAX_COPIED_KEYS
        if not (self.enabled and gains) or count > _MAX_TOKENS or len(packed.keep) > self._max_rows:
            return None
        if self._cache_size != self._cache.size:
            self.reset()

        host = np.zeros((shape[0], _COLUMNS + shape[1]), dtype=np.int64)
        columns = (packed.token_ids, packed.position_ids, packed.keep, packed.slots)
        for index, column in enumerate((*columns, packed.positions)):
            host[: len(column), index] = column
        host[:count, _COLUMNS : _COLUMNS + width] = packed.tables[packed.owners]

        if shape not in self.recorded:
            inputs = torch.from_numpy(host).to(self._device)
            try:
                self.recorded[shape] = inputs, self._record(lambda: self._step(inputs))
            except RuntimeError:
                # The model reads values on the host as it runs, as a router of experts may.
                self.reset(enabled=False)
                return None
        static, replay = self.recorded[shape]
        static.copy_(torch.from_numpy(host))
        replay()
        assert self._logits is not None
        return self._logits[: len(packed.keep)]

    def _step(self, inputs: torch.Tensor) -> None:
        token_ids, position_ids, keep, slots, positions = inputs[:, :_COLUMNS].T.contiguous()
        group = Group(None, positions[:, None], inputs[:, _COLUMNS:].contiguous(), self.paged)
        layout = Layout(self._cache, slots, [group])
        logits = self._run(Batch(token_ids, position_ids, keep[: self._max_rows], layout))
        if self._logits is None:
            self._logits = logits.new_empty((self._max_rows, logits.shape[1]))
        self._logits[: len(logits)] = logits

    def _record(self, step: Callable[[], None]) -> Callable[[], None]:
        self._stream = self._stream or torch.cuda.Stream(self._device)  # type: ignore[no-untyped-call]
        self._pool = self._pool or torch.cuda.graph_pool_handle()
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize(self._device)
        try:
            with torch.cuda.stream(self._stream):
                step()
                if not self.recorded:
                    _forbidding_syncs(step)
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    step()
                finally:
                    graph.capture_end()
        finally:
            torch.cuda.synchronize(self._device)
        return graph.replay


def _forbidding_syncs(step: Callable[[], None]) -> None:
    """Fail here, cleanly, in place of in the middle of a capture."""
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode("default")


def _padded_count(count: int) -> int:
    """Up to 64 tokens cost a GPU about the same. Past that, padding is work."""
    step = min(_round_up(count), max(64, _round_up(count) // 8))
    return -(-count // step) * step


def _round_up(size: int) -> int:
    return max(8, 1 << (size - 1).bit_length())
