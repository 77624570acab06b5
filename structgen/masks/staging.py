"""Pinned memory that carries a step's masks to the device while earlier steps still run."""

from collections import deque
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

_BLOCK_WORDS = 1 << 18
# Up to so many words, the kernel reads pinned memory sooner than the host could ask for a copy.
_READ_IN_PLACE = 1 << 15
# Torch copies on several threads, and waking them costs more than a smaller copy takes.
_THREADED_WORDS = 1 << 18


class _Block:
    def __init__(self, size: int, on_cuda: bool) -> None:
        # Outside inference mode, or a later step that is itself outside could not write here.
        with torch.inference_mode(False):
            self.host = torch.empty(size, dtype=torch.int32, device="cpu", pin_memory=on_cuda)
        self.array = self.host.numpy()
        self.done: Any = torch.cuda.Event() if on_cuda else None  # type: ignore[no-untyped-call]


class Staging:
    """Each step calls `upload`, and launches its kernel on the same stream. Neither waits.

    Steps fill a block one after the other. It is used again only once they have all run; till
    then others are added. `table` is what their kernels use besides.
    """

    def __init__(self, table: torch.Tensor) -> None:
        self.device = device = table.device
        self._table = table
        self._stream = torch.cuda.current_stream(device) if table.is_cuda else None
        self._raw_stream = self._stream.cuda_stream if self._stream else 0
        self._full: deque[_Block] = deque()
        self._used = 0
        self._begin(_Block(_BLOCK_WORDS, table.is_cuda))

    def follow_current_stream(self) -> None:
        """Order what comes next behind the earlier steps, even if the caller changed streams."""
        if (
            self._stream is not None
            and torch._C._cuda_getCurrentRawStream(self.device.index) != self._raw_stream
        ):
            earlier, self._stream = self._stream, torch.cuda.current_stream(self.device)
            self._stream.wait_stream(earlier)
            self._raw_stream = self._stream.cuda_stream
            self._table.record_stream(self._stream)
            self._claim()

    def upload(
        self, words: NDArray[np.int32], *indices: NDArray[np.int32]
    ) -> tuple[torch.Tensor, int]:
        """The flat arrays, end to end: a tensor that the device can read, and where they start."""
        self.follow_current_stream()
        size = len(words) + sum(map(len, indices))
        if size > len(self._block.array) - self._used:
            self._next_block(size)
        block, start = self._block, self._used
        self._used = end = start + size
        if len(words) >= _THREADED_WORDS and words.flags.writeable:
            block.host[start : start + len(words)].copy_(torch.from_numpy(words))
            np.concatenate(indices, out=block.array[start + len(words) : end])
        else:
            np.concatenate((words, *indices), out=block.array[start:end])
        if size <= _READ_IN_PLACE:
            return block.host, start
        return block.host[start:end].to(self.device, non_blocking=True), 0

    def _next_block(self, size: int) -> None:
        full, on_cuda = self._full, self._stream is not None
        if on_cuda:
            self._block.done.record(self._stream)
        full.append(self._block)
        block = full.popleft() if not on_cuda or full[0].done.query() else None
        if block is None or len(block.array) < size:
            block = _Block(max(1 << (size - 1).bit_length(), _BLOCK_WORDS), on_cuda)
        self._begin(block)

    def _begin(self, block: _Block) -> None:
        self._block, self._used = block, 0
        self._claim()

    def _claim(self) -> None:
        """Once torch has copied from pinned memory, it frees that only behind the stream's work."""
        self._block.host[:1].to(self.device, non_blocking=True)
