"""Keys and values of every running sequence, in blocks of one pool."""

import torch

from structgen.engine.config import BLOCK_SIZE, num_blocks


class KVCache:
    """Grows on demand up to `max_blocks`, which the scheduler never exceeds.

    Block 0 belongs to nobody: padding reads and writes it. Layers are made on first use, with
    the shapes that the model hands over.
    """

    def __init__(self) -> None:
        self.max_blocks = 1 << 30
        self.size = 1
        self._layers: list[list[torch.Tensor]] = []
        self._tables: dict[int, list[int]] = {}
        self._free: list[int] = []

    @property
    def block_bytes(self) -> int:
        return sum(pool[0].nbytes for layer in self._layers for pool in layer)

    def table(self, sequence_id: int, num_tokens: int) -> list[int]:
        """The sequence's blocks in order, enough of them for `num_tokens`."""
        table = self._tables.setdefault(sequence_id, [])
        while len(table) < num_blocks(num_tokens):
            if not self._free:
                self.grow(2 * self.size)
            table.append(self._free.pop())
        return table

    def release(self, sequence_id: int) -> None:
        self._free += reversed(self._tables.pop(sequence_id, []))

    def grow(self, size: int) -> None:
        """Move to new tensors of `size` blocks, a layer at a time to keep the peak low."""
        size = min(size, self.max_blocks + 1)
        if size <= self.size:
            return
        for layer in self._layers:
            for index, pool in enumerate(layer):
                layer[index] = pool.new_zeros((size, *pool.shape[1:]))
                layer[index][: self.size] = pool[: self.size]
        self._free += reversed(range(self.size, size))
        self.size = size

    def write(
        self, layer: int, slots: torch.Tensor, key: torch.Tensor, value: torch.Tensor
    ) -> list[torch.Tensor]:
        """Store [tokens, heads, dim] states. Returns the two pools, [blocks, 16, heads, dim]."""
        if layer == len(self._layers):
            self._layers.append(
                [part.new_zeros((self.size, BLOCK_SIZE, *part.shape[1:])) for part in (key, value)]
            )
        pools = self._layers[layer]
        for pool, part in zip(pools, (key, value), strict=True):
            pool.flatten(0, 1).index_copy_(0, slots, part)
        return pools

    def scrub(self) -> None:
        """Clear what an overflow left behind: a mask does not hide NaN from the next owner."""
        for layer in self._layers:
            for pool in layer:
                pool.nan_to_num_(0.0, 0.0, 0.0)
