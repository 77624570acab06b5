"""Pinned buffers that carry a step's masks to the device while earlier steps still run."""

from collections import deque
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

_GRANULE = 1024
# Torch copies on several threads, and waking them costs more than a smaller copy takes.
_THREADED_WORDS = 1 << 18


class _Block:
    def __init__(self, size: int, device: torch.device) -> None:
        on_cuda = device.type == "cuda"
        # Outside inference mode, or a later step that is itself outside could not write here.
        with torch.inference_mode(False):
            self.host = torch.empty(size, dtype=torch.int32, device="cpu", pin_memory=on_cuda)
            self.device = torch.empty(size, dtype=torch.int32, device=device)
        self.array = self.host.numpy()
        self.done: Any = torch.cuda.Event() if on_cuda else None  # type: ignore[no-untyped-call]
        self.views: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}


class Staging:
    """Each step calls `upload`, launches its kernel, and calls `release`. None of them waits.

    A buffer is used again only once its step has run; till then others are added.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._blocks: deque[_Block] = deque()
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._raw_stream = self._stream.cuda_stream if self._stream else 0

    def follow_current_stream(self) -> None:
        """Order what comes next behind the earlier steps, even if the caller changed streams."""
        if (
            self._stream
            and torch._C._cuda_getCurrentRawStream(self.device.index) != self._raw_stream
        ):
            earlier, self._stream = self._stream, torch.cuda.current_stream(self.device)
            self._stream.wait_stream(earlier)
            self._raw_stream = self._stream.cuda_stream

    def upload(self, words: NDArray[np.int32], *indices: NDArray[np.int32]) -> torch.Tensor:
        """The flat arrays, end to end on the device."""
        size = len(words) + sum(map(len, indices))
        block = self._take(size)
        if len(words) >= _THREADED_WORDS and words.flags.writeable:
            block.host[: len(words)].copy_(torch.from_numpy(words))
            np.concatenate(indices, out=block.array[len(words) : size])
        else:
            np.concatenate((words, *indices), out=block.array[:size])
        # Slicing a tensor is slow, so the copy is rounded up to slices that we keep.
        end = -(-size // _GRANULE) * _GRANULE
        if (views := block.views.get(end)) is None:
            views = block.views[end] = block.device[:end], block.host[:end]
        views[0].copy_(views[1], non_blocking=True)
        return block.device

    def release(self, *also_used: torch.Tensor) -> None:
        block = self._blocks[-1]
        if block.done is not None and self._stream is not None:
            block.done.record(self._stream)
            for tensor in (block.device, *also_used):
                tensor.record_stream(self._stream)

    def _take(self, size: int) -> _Block:
        block = None
        if self._blocks and (self._blocks[0].done is None or self._blocks[0].done.query()):
            block = self._blocks.popleft()
        if block is None or len(block.array) < size:
            block = _Block(max(1 << (size - 1).bit_length(), 64 * _GRANULE), self.device)
        self._blocks.append(block)
        return block
