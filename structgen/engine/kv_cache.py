"""Keys and values of every running sequence, in blocks of one pool."""

import torch

from structgen.engine.config import BLOCK_SIZE


class KVCache:
    """Grows on demand up to `max_blocks`. The scheduler says which block holds what.

    Block 0 belongs to nobody: padding reads and writes it. Layers are made on first use, with
    the shapes that the model hands over.
    """

    def __init__(self) -> None:
        self.max_blocks = 1 << 30
        self.size = 1
        self._layers: list[list[torch.Tensor]] = []

    @property
    def block_bytes(self) -> int:
        return sum(pool[0].nbytes for layer in self._layers for pool in layer)

    def reach(self, block: int) -> None:
        if block >= self.size:
            self.grow(max(2 * self.size, block + 1))

    def grow(self, size: int) -> None:
        """Move to new tensors of `size` blocks, a layer at a time to keep the peak low."""
        size = min(size, self.max_blocks + 1)
        if size <= self.size:
            return
        for layer in self._layers:
            for index, pool in enumerate(layer):
                layer[index] = pool.new_zeros((size, *pool.shape[1:]))
                layer[index][: self.size] = pool[: self.size]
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

    def copy(self, sources: torch.Tensor, targets: torch.Tensor) -> None:
        for layer in self._layers:
            for pool in layer:
                pool[targets] = pool[sources]

    def scrub(self) -> None:
        """Clear what an overflow left behind: a mask does not hide NaN from the next owner."""
        for layer in self._layers:
            for pool in layer:
                pool.nan_to_num_(0.0, 0.0, 0.0)
