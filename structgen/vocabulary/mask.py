"""A set of allowed tokens, as the row of a bitmask."""

import itertools
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from structgen.untracked import untrack

Words = NDArray[np.int32]

_FEW = 12  # up to so many bits, a plain loop sets them sooner than numpy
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

    @property
    def num_words(self) -> int:
        return len(self.words)

    @property
    def size_bytes(self) -> int:
        return 4 * self.num_words

    def fill(self, bitmask: Words, row: int) -> None:
        bitmask[row] = self.words


class Patched(Mask):
    """A shared mask plus a few tokens, with no row of its own: `words` builds one on each use.

    Most of a new schema's masks are of this kind, and are used only once or twice.
    """

    __slots__ = ("_patch", "base", "token_ids", "uses", "whole")

    def __init__(self, base: Mask, token_ids: tuple[int, ...]) -> None:
        untrack(self)
        self.base = base
        self.token_ids = token_ids
        self.whole: Mask | None = None  # its equal with a row, if one was made
        self.uses = 0  # grammars that have taken it from another
        self.shared, self.empty = True, False
        self.id = next(_ids)
        self._patch: tuple[NDArray[np.intp], Words] | None = None

    @property
    def words(self) -> Words:  # type: ignore[override]
        rows = np.empty((1, self.num_words), dtype=np.int32)
        self.fill(rows, 0)
        rows.flags.writeable = False
        words: Words = rows[0]
        return words

    def __contains__(self, token_id: int) -> bool:
        return token_id in self.token_ids or token_id in self.base

    @property
    def num_words(self) -> int:
        return len(self.base.words)

    def fill(self, bitmask: Words, row: int) -> None:
        bitmask[row] = self.base.words
        if len(self.token_ids) <= _FEW and bitmask.flags.c_contiguous:
            octets = bitmask[row].data.cast("B")
            for token_id in self.token_ids:
                octets[token_id >> 3] |= 1 << (token_id & 7)
        else:
            places, words = self._patch or self._find_patch()
            bitmask[row][places] = words

    def _find_patch(self) -> tuple[NDArray[np.intp], Words]:
        bits: dict[int, int] = {}
        for token_id in self.token_ids:
            bits[token_id >> 5] = bits.get(token_id >> 5, 0) | 1 << (token_id & 31)
        places = np.fromiter(bits, np.intp)
        words = np.fromiter(bits.values(), np.uint32).view(np.int32) | self.base.words[places]
        self._patch = places, words
        return places, words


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
