"""A set of allowed tokens, as the row of a bitmask."""

import itertools
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from structgen.untracked import untrack

Words = NDArray[np.int32]

_ids = itertools.count()


class Mask:
    """An immutable row: bit t % 32 of word t // 32 is set if token t is allowed.

    `id` is unique in this process, so equal ids mean equal bits. A `shared` mask
    comes from a cache and is likely to be seen again.
    """

    __slots__ = ("__weakref__", "empty", "id", "shared", "words")

    def __init__(self, words: Words, *, shared: bool = False) -> None:
        untrack(self)
        words.flags.writeable = False
        self.words = words
        self.shared = shared
        self.id = next(_ids)
        self.empty = not np.count_nonzero(words)

    def __contains__(self, token_id: int) -> bool:
        return bool(self.words.item(token_id >> 5) >> (token_id & 31) & 1)

    def is_empty(self) -> bool:
        return self.empty


def num_words(width: int) -> int:
    return -(-width // 32)


def pack(allowed: NDArray[np.bool_]) -> Words:
    """One flag a token, as words."""
    packed = np.zeros(4 * num_words(len(allowed)), dtype=np.uint8)
    packed[: -(-len(allowed) // 8)] = np.packbits(allowed, bitorder="little")
    return packed.view(np.int32)


def unpack(words: Words) -> NDArray[np.bool_]:
    return np.unpackbits(words.view(np.uint8), bitorder="little").view(np.bool_)


def words_of(token_ids: Iterable[int], width: int) -> Words:
    allowed = np.zeros(width, dtype=np.bool_)
    allowed[token_ids if isinstance(token_ids, np.ndarray) else list(token_ids)] = True
    return pack(allowed)


def token_ids_of(words: Words) -> NDArray[np.intp]:
    return np.flatnonzero(unpack(words))
