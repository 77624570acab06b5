"""Prefix caching: one sequence's blocks, and which of them it shares with others.

A full block's key is a hash of its tokens, of the key before it, and at the root, of the prompt's
media. The block in which a prompt ends has a key too, so that the same prompt again needs only
its last token read. That block is copied, since each sequence goes on to write in it.
"""

import hashlib
from array import array

from structgen.engine.blocks import BlockPool
from structgen.engine.config import BLOCK_SIZE, num_blocks
from structgen.engine.messages import Request, Row


class BlockTable:
    """`token_ids` is the sequence's own list, which grows. With no `root`, nothing is shared.

    Blocks are published as they are scheduled, so that the rows of one step share them already.
    Until finite logits have followed, what is in them is `unproven`.
    """

    def __init__(
        self, pool: BlockPool, request: Request, token_ids: list[int], root: bytes | None
    ) -> None:
        self.blocks: list[int] = []
        self.num_computed = 0
        self.num_cached: int | None = None
        self.publishes = False
        self._pool = pool
        self._token_ids = token_ids
        self._prompt_length = len(request.prompt_token_ids)
        self._media = request.media
        self._shares = root is not None
        self._keys = [(root or b"") + (request.media.digest if request.media else b"")]
        self._source: int | None = None
        self._num_published = self._num_proven = 0

    def start(self) -> bool:
        """Take blocks for all tokens, cached ones first. False if there is no room."""
        found, source = self._find() if self._shares else ([], None)
        num_new = num_blocks(len(self._token_ids)) - len(found)
        if source and not self._pool.has_room(num_new, [*found, source]):
            source = None
        length = self._prompt_length - 1 if source else len(found) * BLOCK_SIZE
        if self._media and length < self._media.end:
            # The model places media only in a prompt that it reads from the start.
            found, source, length = [], None, 0
        if not self._pool.has_room(num_blocks(len(self._token_ids)) - len(found), found):
            return False
        self._pool.hold([*found, source] if source else found)
        self.blocks, self._source = found, source
        self.num_computed = self._num_published = self._num_proven = length
        self.publishes = self._shares
        if self.num_cached is None:
            self.num_cached = min(length, self._prompt_length)
        return self.extend()

    def extend(self) -> bool:
        """Take blocks for the tokens that have been added. False if there is no room."""
        if num_new := num_blocks(len(self._token_ids)) - len(self.blocks):
            if not self._pool.has_room(num_new):
                return False
            self.blocks += [self._pool.take() for _ in range(num_new)]
        return True

    def next_row(self, sequence_id: int, max_tokens: int) -> Row:
        start, total = self.num_computed, len(self._token_ids)
        media = self._media.inputs if self._media and not start else None
        end = self._prompt_length if media else min(total, start + max_tokens)
        # A row that copies may run after the others, which must not count on its blocks.
        if self.publishes and not self._source:
            self._publish(end)
        token_ids = self._token_ids[start:end]
        return Row(sequence_id, start, token_ids, end == total, media, self.blocks, self._source)

    def has_read(self, row: Row) -> None:
        self.num_computed = row.end
        if row.sample:
            self._num_proven = row.end
        self._release_source()

    def unproven(self) -> list[int]:
        return self.blocks[self._num_proven // BLOCK_SIZE :]

    def release(self) -> None:
        if self._num_published > self._num_proven:
            self._pool.forget(self.unproven())
        self._release_source()
        self._pool.release(self.blocks)
        self.blocks, self.num_computed = [], 0

    def _release_source(self) -> None:
        if self._source:
            self._pool.release([self._source])
            self._source = None

    def _find(self) -> tuple[list[int], int | None]:
        """Full blocks short of the last token, whose logits are needed, and one to copy."""
        found: list[int] = []
        while len(found) < (len(self._token_ids) - 1) // BLOCK_SIZE and (
            block := self._pool.find(self._key(len(found) + 1))
        ):
            found.append(block)
        index, rest = divmod(self._prompt_length - 1, BLOCK_SIZE)
        return found, self._pool.find(self._last_key()) if rest and len(found) == index else None

    def _publish(self, end: int) -> None:
        for index in range(self._num_published // BLOCK_SIZE, end // BLOCK_SIZE):
            self._pool.publish(self._key(index + 1), self.blocks[index])
        index, rest = divmod(self._prompt_length - 1, BLOCK_SIZE)
        if rest and self._num_published < self._prompt_length - 1 <= end:
            self._pool.publish(self._last_key(), self.blocks[index])
        self._num_published = end

    def _key(self, count: int) -> bytes:
        """Of the first `count` blocks."""
        while (known := len(self._keys)) <= count:
            token_ids = self._token_ids[(known - 1) * BLOCK_SIZE : known * BLOCK_SIZE]
            self._keys.append(_hash(self._keys[-1], token_ids))
        return self._keys[count]

    def _last_key(self) -> bytes:
        """Of the prompt without its last token."""
        end = self._prompt_length - 1
        index = end // BLOCK_SIZE
        return _hash(self._key(index), self._token_ids[index * BLOCK_SIZE : end])


def _hash(parent: bytes, token_ids: list[int]) -> bytes:
    return hashlib.sha256(array("q", [len(token_ids), *token_ids]).tobytes() + parent).digest()
