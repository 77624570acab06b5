"""One vocabulary's masks and intermediate results, within a limit in bytes."""

from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, Protocol, TypeVar
from weakref import WeakSet

import numpy as np

from structgen.backend.pool import BackendPool
from structgen.cursor.spacing import Gaps
from structgen.grammar.positions.splits import Split, TokenGroup
from structgen.grammar.positions.tables import Retired, Table
from structgen.limits import once
from structgen.memo import Allocations
from structgen.regex.lexeme import Lex, Lexeme
from structgen.untracked import untrack
from structgen.vocabulary.index import TokenIndex
from structgen.vocabulary.mask import Mask, Patched, Words, num_words, unpack
from structgen.vocabulary.trie import Trie

T = TypeVar("T")
TokenSet = Mask | TokenGroup | Trie

# A value's tokens: those that stay inside, those to check one by one, and the others' tails.
ValueTokens = tuple[tuple[TokenSet, ...], tuple[int, ...], Trie | None]

# The tokens below a node, and those among them that must be tried one by one.
Beyond = tuple[tuple[TokenSet, ...], tuple[int, ...]]

ENTRY_BYTES = 200
STATE_BYTES = 1000
_FEW = 64  # up to so many bits, a plain loop sets them sooner than numpy
MOST_IN_A_PATCH = 128
_RECENT = 4
_CHECK_BYTES = 4096  # that are charged between two looks at the limit
_FEW_BANNED = 8
_FEW_TOKENS = 12_000  # that are walked byte by byte in well under a second
TOKEN_BYTES = 1000  # for a token's nodes in a trie


class Forgetful(Protocol):
    def forget(self) -> None:
        """Drop all that can be computed again."""


class MaskStore:
    """Caches in two generations. Each time that half of the limit has been added, the entries that
    were not used since the previous time are dropped.

    The state caches of its `users` are emptied then too: they would keep old masks alive, and are
    quick to rebuild. Keys are never reused, so entries may be dropped at any time, on any thread.
    """

    def __init__(self, pool: BackendPool) -> None:
        self.pool = pool
        self.limits = pool.limits
        self.index = TokenIndex(pool.vocabulary)
        self._tables: list[Table[Any, Any]] = []
        self._made: dict[object, Any] = {}
        self._retired = Retired()
        self.once = once
        self._merge, self._group = self.merge, self.group  # one bound method for all splits
        self._groups: dict[tuple[int, ...], TokenGroup] = self.table()
        self._by_content: dict[bytes, Mask] = self.table()
        self._patched: dict[tuple[int, tuple[int, ...]], Mask] = self.table()
        self._by_parts: dict[tuple[TokenSet, ...], Mask] = self.table()
        self.splits: dict[tuple[Trie, Lex, bytes, bytes | None], Split] = self.table()
        self._merged: dict[frozenset[Trie], Trie] = self.table()
        self._holding: dict[bytes, tuple[Trie | None]] = self.table()
        self._leaving: dict[tuple[Lex, Mask], Trie] = self.table()
        # For the states that look the same in many grammars: see `StateTable` and `StateCache`.
        self.common_keys: dict[Hashable, int] = self.table()
        self.common_masks: dict[tuple[int, object], Mask] = self.table()
        self.common_beyond: dict[tuple[int, Trie, bool], Beyond] = self.table()
        # By a value's outline, its whitespace and where it begins.
        self.values: dict[tuple[int, Gaps, Trie], ValueTokens] = self.table()
        # By a mask's id, a request's end-of-sequence ids, and whether those are allowed.
        self.with_ends: dict[tuple[int, frozenset[int], bool], Mask] = self.table()
        self._singles: dict[int, TokenGroup] = {}
        self.users: WeakSet[Forgetful] = WeakSet()
        self.recent: deque[object] = deque(maxlen=_RECENT)  # only keeps them alive
        self.empty = Mask(np.zeros(num_words(self.index.width), dtype=np.int32), shared=True)
        self._young_bytes = self._old_bytes = self._unchecked = 0
        self._allocated_before = _allocated()

    @property
    def size_bytes(self) -> int:
        return self._old_bytes + self._young_bytes + _allocated() - self._allocated_before

    def only(self, make: Callable[["MaskStore"], T]) -> T:
        """The store's single instance of `make(self)`, which is freed with the store."""
        made: T = self._made.get(make) or self._made.setdefault(make, make(self))
        return made

    def table(self) -> dict[Any, Any]:
        """A new cache that ages with the store. Whoever fills it charges for the entries."""
        self._tables.append(Table(self._promoted))
        return self._tables[-1]

    def _promoted(self, entry: object) -> None:
        size = getattr(entry, "size_bytes", 0)
        self._young_bytes += ENTRY_BYTES + size
        self._old_bytes = max(self._old_bytes - ENTRY_BYTES - size, 0)

    def charge(self, size_bytes: int) -> None:
        self._young_bytes += size_bytes
        if self._retired.tables:
            self._retired.free_some()
        self._unchecked += size_bytes
        if self._unchecked < _CHECK_BYTES:
            return
        self._unchecked = 0
        limit, size = self.limits.mask_cache_bytes, self.size_bytes
        if size - self._old_bytes > limit // 2 or size > limit:
            self._age()

    def refund(self, size_bytes: int) -> None:
        self._young_bytes -= size_bytes

    def retire(self, *tables: dict[Any, Any]) -> None:
        """Empty the tables now, and free their entries a few at a time in later calls."""
        for table in filter(None, tables):
            self._retired.tables.append(table.copy())
            table.clear()

    def _age(self) -> None:
        limit = self.limits.mask_cache_bytes
        self._old_bytes = min(self.size_bytes - self._old_bytes, limit // 2)
        self._young_bytes, self._allocated_before = 0, _allocated()
        for table in self._tables:
            self._retired.tables.append(table.old)
            table.old = table.copy()
            table.clear()
        Lexeme.forget_states(keep=limit // 8 // STATE_BYTES)
        with suppress(KeyError):
            while True:
                self.users.pop().forget()
        self.recent.clear()

    def clear(self) -> None:
        self._age()
        self._age()
        self._retired.tables.clear()

    def mask_of(self, words: Words) -> Mask:
        """Equal rows become one mask, which takes one slot on the device."""
        content = words.tobytes()
        mask = self._by_content.get(content)
        if mask is None:
            mask = self._by_content[content] = Mask(np.frombuffer(content, np.int32), shared=True)
            self.charge(len(content) + 2 * ENTRY_BYTES)
        return mask

    def patched(self, base: Mask, token_ids: tuple[int, ...]) -> Mask:
        """The mask of `base` and the ids. The ids must be sorted, and `base` not patched itself."""
        key = (base.id, token_ids)
        mask = self._patched.get(key)
        if mask is None:
            mask = self._patched[key] = Patched(base, token_ids)
            self.charge(4 * ENTRY_BYTES + 20 * len(token_ids))
        return mask

    def whole(self, mask: Mask) -> Mask:
        """An equal mask that has a row of its own, which is quicker to apply than a patched one."""
        if not isinstance(mask, Patched):
            return mask
        mask.whole = mask.whole or self.mask_of(mask.words)
        return mask.whole

    def split(self, trie: Trie, lex: Lex, quote: bytes = b"", before: bytes | None = None) -> Split:
        key = (trie, lex, quote, before)
        return self.splits.get(key) or self.once(self.splits, key, partial(self._split, *key))

    def _split(self, trie: Trie, lex: Lex, quote: bytes, before: bytes | None) -> Split:
        key = (trie, lex, quote, before)
        split = self.splits[key] = Split(trie, lex, self._group, self._merge, quote, before)
        untrack(key)
        self.charge(split.size_bytes)
        return split

    def holding(self, wanted: bytes) -> Trie | None:
        """A trie of the tokens that hold one of these bytes; None if there are too many."""
        found = self._holding.get(wanted)
        if found is None:
            flags = self.index.holding(wanted)
            count = int(np.count_nonzero(flags))
            few = count <= _FEW_TOKENS
            found = self._holding[wanted] = (self.index.trie_of(flags) if few else None,)
            self.charge(ENTRY_BYTES + TOKEN_BYTES * count * few)
        return found[0]

    def leaving(self, lex: Lex, inside: Mask) -> Trie:
        """The tokens that begin inside a lexeme, and do not stay there."""
        trie = self._leaving.get((lex, inside))
        if trie is None:
            flags = self.index.holding(lex.first, first=True)
            flags &= ~unpack(inside.words)[: len(flags)]
            trie = self._leaving[lex, inside] = self.index.trie_of(flags)
            self.charge(ENTRY_BYTES + 8 * int(np.count_nonzero(flags)))
        return trie

    def single(self, token_id: int) -> TokenGroup:
        return self._singles.get(token_id) or self._singles.setdefault(
            token_id, TokenGroup([token_id])
        )

    def group(self, token_ids: list[int]) -> TokenGroup:
        """Equal sets become one group, so that their unions are found again."""
        key = tuple(sorted(token_ids))
        group = self._groups.get(key)
        if group is None:
            group = self._groups[key] = TokenGroup(key, self.index.width)
            self.charge(ENTRY_BYTES + group.size_bytes)
        return group

    def merge(self, tries: list[Trie]) -> Trie:
        key = frozenset(tries)
        merged = self._merged.get(key)
        if merged is None:
            merged = self._merged[key] = Trie.merged(tries)
            untrack(key)
            self.charge(STATE_BYTES * len(tries))  # it grows as it is walked
        return merged

    def combine(self, parts: Iterable[TokenSet], banned: Collection[int] = ()) -> Mask:
        key = tuple(parts)
        mask = self._by_parts.get(key)
        if mask is None:
            mask = self._by_parts[key] = self._union(key)
            untrack(key)
            self.charge(ENTRY_BYTES + 8 * len(key))
        if len(banned) > _FEW_BANNED:
            return Mask(self.words([mask], banned))  # one output's own
        return self.mask_of(self.words([mask], banned)) if banned else mask

    def _union(self, parts: tuple[TokenSet, ...]) -> Mask:
        rows, token_ids = _sorted_out(parts)
        if len(parts) == 1 and type(parts[0]) is Mask and parts[0].shared:
            return parts[0]
        if not 0 < len(token_ids) <= MOST_IN_A_PATCH:
            return self.mask_of(self.words(parts))
        base = self.combine(rows) if rows else self.empty
        return self.patched(base, tuple(sorted(set(token_ids))))

    def words(self, parts: Iterable[TokenSet], banned: Iterable[int] = ()) -> Words:
        words = self.empty.words.copy()
        rows, token_ids = _sorted_out(parts)
        for mask in rows:
            words |= mask.words
        if len(token_ids) > _FEW:
            np.bitwise_or.at(words, *_bits(token_ids))
        else:
            octets = words.data.cast("B")
            for token_id in token_ids:
                octets[token_id >> 3] |= 1 << (token_id & 7)
        if banned:
            places, bits = _bits(list(banned))
            np.bitwise_and.at(words, places, ~bits)
        return words


def _allocated() -> int:
    """Keys hold DFA states, and through them whole patterns whose grammars may be long gone."""
    return Allocations.total + Lex.created * STATE_BYTES


def _sorted_out(parts: Iterable[TokenSet]) -> tuple[list[Mask], list[int]]:
    """The masks among the parts, and the token ids of all other parts."""
    rows: list[Mask] = []
    token_ids: list[int] = []
    for part in parts:
        if isinstance(part, Trie):
            token_ids += part.values
        elif isinstance(part, Mask):
            rows.append(part)
        elif part.mask:
            rows.append(part.mask)
        else:
            token_ids += part.values
    return rows, token_ids


def _bits(token_ids: list[int]) -> tuple[Words, Words]:
    array = np.array(token_ids, dtype=np.int32)
    return array >> 5, np.left_shift(np.int32(1), array & 31)
