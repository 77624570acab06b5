"""Sets of token suffixes, and what one terminal makes of them.

A token can span several terminals. Running a terminal over a set of suffixes splits it into the
tokens that end inside the terminal, and the shorter suffixes that are left where it ends. A split
depends on no grammar, so grammars that have a terminal in common share the work.
"""

from array import array
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import cast

import numpy as np
from numpy.typing import NDArray

from structgen.cfg.lexer import ENDED, InWords
from structgen.grammar.positions.lexemes import LexemeMasks
from structgen.grammar.positions.splits import TokenGroup
from structgen.grammar.positions.store import MaskStore
from structgen.grammar.recursive.moves import ALL_KINDS, END, KINDS, MoveTable, twin_of
from structgen.lazy import lazy
from structgen.limits import tick
from structgen.regex import states
from structgen.regex.lexeme import Lex
from structgen.vocabulary.mask import Mask, Words, words_of
from structgen.vocabulary.trie import Trie

Array = NDArray[np.signedinteger]
Offsets = Sequence[int] | Array
Group = TokenGroup | Mask
Packed = bytes | Mask
"""Token ids as 32-bit integers, which are quick to join, or if they are many as a row of bits."""

_FEW = 100  # up to so many suffixes, a plain loop is quicker than arrays
_FEW_TOKENS = 2000  # more are kept as a row of bits
_OBJECT_BYTES = 300


class Suffixes:
    """Each suffix is an offset into the splitter's `data`, and none is empty."""

    def __init__(self, splitter: "Splitter", offsets: tuple[int, ...] | Array) -> None:
        self._splitter = splitter
        self.offsets = offsets
        self.splits: dict[Lex, Split] = {}
        self._children: dict[int, tuple[list[int], Suffixes | None]] = {}
        self._in_order: dict[int, tuple[list[bytes], list[int]]] = {}

    @lazy
    def by_byte(self) -> dict[int, Offsets]:
        """By their first byte."""
        offsets, splitter = self.offsets, self._splitter
        splitter.size_bytes += _OBJECT_BYTES + 10 * len(offsets)
        if isinstance(offsets, tuple):
            data, groups = splitter.data, dict[int, list[int]]()
            for offset in offsets:
                groups.setdefault(data[offset], []).append(offset)
            return dict(groups)
        by_byte = _by_key(offsets, splitter.octets.take(offsets))
        splitter.size_bytes += 150 * len(by_byte)
        return by_byte

    @lazy
    def first(self) -> int:
        """A bit for each byte that one starts with."""
        return sum([1 << byte for byte in self.by_byte])

    def in_order(self, byte: int) -> tuple[list[bytes], list[int]]:
        """The sorted texts of those that start with the byte, and their offsets."""
        if byte not in self._in_order:
            data, offsets = self._splitter.data, _as_list(self.by_byte[byte])
            pairs = sorted([(data[at : data.find(END, at)], at) for at in offsets])
            self._in_order[byte] = [text for text, _ in pairs], [at for _, at in pairs]
            self._splitter.size_bytes += 100 * len(pairs)
        return self._in_order[byte]

    def child(self, byte: int) -> tuple[list[int], "Suffixes | None"]:
        """The tokens that end with this byte, and the others' suffixes after it."""
        found = self._children.get(byte)
        if found is None:
            found = self._children[byte] = self._splitter.past_first(self.by_byte[byte])
        return found


def _as_list(offsets: Offsets) -> Sequence[int]:
    return offsets.tolist() if isinstance(offsets, np.ndarray) else offsets


def _joined(parts: Sequence[Offsets]) -> Offsets:
    if len(parts) == 1:
        return parts[0]
    if sum(map(len, parts)) > _FEW:
        return np.concatenate([part for part in parts if len(part)])
    return [offset for part in parts for offset in _as_list(part)]


class Split:
    """`tokens` end inside the terminal, or with it. `rests` are what others have left after it."""

    def __init__(
        self,
        tokens: Packed,
        rests: Iterable[Suffixes | None],
        by_state: Callable[[], Iterable[tuple[Lex, Offsets]]],
        splitter: "Splitter",
    ) -> None:
        self.tokens = tokens
        self.rests = tuple(filter(None, rests))
        self._by_state = by_state
        self._splitter = splitter

    @lazy
    def by_ending(self) -> list[tuple[Lex, Group]]:
        """The tokens by the text that would end the terminal, each group with one such state."""
        found: dict[bytes, tuple[Lex, list[Offsets]]] = {}
        for lex, token_ids in self._by_state():
            found.setdefault(lex.shortest, (lex, []))[1].append(token_ids)
        if len(found) == 1 and isinstance(self.tokens, Mask):
            return [(lex, self.tokens) for lex, _ in found.values()]
        return [(lex, self._splitter.group(_joined(parts))) for lex, parts in found.values()]


class Splitter:
    """One for a vocabulary. `size_bytes` is what it has kept since it last charged the store."""

    def __init__(self, store: MaskStore) -> None:
        self._store = store
        self._width = store.index.width
        texts = [text if text and END not in text else b"" for text in store.index.texts]
        self.data = b"\xff".join([*texts, b""])
        self.octets = np.frombuffer(self.data, dtype=np.uint8)
        self._lengths = lengths = np.fromiter(map(len, texts), np.intp, len(texts))
        self._ends = np.cumsum(lengths + 1) - 1
        self._owners = np.repeat(np.arange(len(texts), dtype=np.int32), lengths + 1)
        self.owner_at = self._owners.data
        self._kinds = self._kinds_from_each_offset()
        self.size_bytes = 0
        self.forget()

    def _kinds_from_each_offset(self) -> NDArray[np.uint64]:
        """A bit for each kind of byte in the suffix, so that one test can settle it."""
        kinds = np.array(KINDS, dtype=np.uint64).take(self.octets)
        fragments = np.array(self._store.index.fragments, dtype=np.intp)
        kinds[self._ends.take(fragments[self._lengths.take(fragments) > 0]) - 1] = ALL_KINDS
        places = self._ends[self._lengths > 1] - 2
        while len(places):
            kinds[places] |= kinds.take(places + 1)
            places = places[self.octets.take(places - 1) != END] - 1
        return kinds

    def forget(self) -> None:
        self.whole = Suffixes(self, (self._ends - self._lengths)[self._lengths > 0])
        self._known: dict[tuple[int, ...] | bytes, Suffixes] = {}
        self._below: dict[Trie, Suffixes | None] = {}
        self._tries: dict[tuple[Suffixes, bytes], Trie] = {}
        self._spare_table: list[MoveTable] = []  # empty while a thread uses it
        self._groups: dict[bytes, TokenGroup] = {}

    def below(self, node: Trie) -> Suffixes | None:
        """What is left of the tokens that go on past a node of the cursor's walk."""
        if node is self._store.index.trie:
            return self.whole
        if node not in self._below:
            pairs = np.array(list(node.remainders()), dtype=np.intp).reshape(-1, 2)
            pairs = pairs[self._lengths.take(pairs[:, 0]) > 0]
            self._below[node] = self._suffixes(self._ends.take(pairs[:, 0]) - pairs[:, 1])
        return self._below[node]

    def trie(self, suffixes: Suffixes, first: bytes) -> Trie:
        """Those that start with one of the bytes, for the cursor's own walk."""
        if (suffixes, first) not in self._tries:
            data, owners, by_byte = self.data, self.owner_at, suffixes.by_byte
            offsets = _as_list(_joined([by_byte[byte] for byte in first if byte in by_byte]))
            entries = ((data[at : data.find(END, at)], owners[at]) for at in offsets)
            self._tries[suffixes, first] = Trie.of(entries)
            self.size_bytes += _OBJECT_BYTES * (1 + len(offsets))
        return self._tries[suffixes, first]

    def holding(self, text: bytes, at_start: bool) -> TokenGroup:
        """The tokens that hold the text, or that start with it."""
        wanted = b"\xff" * at_start + text
        if wanted not in self._groups:
            data, found, offset = b"\xff" + self.data, [], -1
            while (offset := data.find(wanted, offset + 1)) >= 0:
                found.append(self.owner_at[offset - 1 + at_start])
            self._groups[wanted] = TokenGroup(found)
            self.size_bytes += _OBJECT_BYTES + 40 * len(found)
        return self._groups[wanted]

    def _suffixes(self, offsets: Offsets) -> Suffixes | None:
        if len(offsets) <= _FEW:
            return self._sorted(sorted(set(_as_list(offsets))))
        ordered = np.sort(np.asarray(offsets, np.int32)).astype(np.intp)
        return self._sorted(ordered[np.append(True, ordered[1:] != ordered[:-1])])

    def _sorted(self, offsets: Offsets) -> Suffixes | None:
        """Equal sets are one object, which bounds the work for an ambiguous grammar."""
        key = np.asarray(offsets).tobytes() if len(offsets) > _FEW else tuple(_as_list(offsets))
        found = self._known.get(key)
        if found is None and key:
            kept = key if isinstance(key, tuple) else np.frombuffer(key, np.intp)
            found = self._known[key] = Suffixes(self, kept)
            self.size_bytes += 3 * _OBJECT_BYTES + len(key) * (40 if kept is key else 1)
        return found

    def past_first(self, offsets: Offsets) -> tuple[list[int], Suffixes | None]:
        if len(offsets) > _FEW:
            later = np.asarray(offsets) + 1
            ended = self.octets.take(later) == END
            return self._owners.take(later[ended]).tolist(), self._sorted(later[~ended])
        data, owners, plain = self.data, self.owner_at, _as_list(offsets)
        return (
            [owners[offset] for offset in plain if data[offset + 1] == END],
            self._sorted([offset + 1 for offset in plain if data[offset + 1] != END]),
        )

    def packed(self, token_ids: Offsets) -> Packed:
        if len(token_ids) > _FEW_TOKENS:
            self.size_bytes += self._width // 8
            return Mask(words_of(np.asarray(token_ids), self._width))
        self.size_bytes += 4 * len(token_ids)
        return array("i", _as_list(token_ids)).tobytes()

    def group(self, token_ids: Offsets) -> Group:
        if len(token_ids) > _FEW_TOKENS:
            return cast(Mask, self.packed(token_ids))
        self.size_bytes += _OBJECT_BYTES + 40 * len(token_ids)
        return TokenGroup(_as_list(token_ids))

    def union(self, parts: Collection[Packed]) -> Words:
        few = b"".join([part for part in parts if isinstance(part, bytes)])
        words = words_of(np.frombuffer(few, np.int32), self._width)
        for part in parts:
            if isinstance(part, Mask):
                words |= part.words
        return words

    def compacted(self, parts: Collection[Packed]) -> tuple[Packed, ...]:
        """The same tokens in at most two parts."""
        rows = [part for part in parts if isinstance(part, Mask)]
        few = b"".join([part for part in parts if isinstance(part, bytes)])
        if len(rows) > 1 or len(few) > 4 * _FEW_TOKENS:
            self.size_bytes += self._width // 8
            return (Mask(self.union([*rows, few])),)
        self.size_bytes += len(few)
        return (*rows, few)

    def split(self, suffixes: Suffixes, lex: Lex, lexemes: LexemeMasks) -> Split:
        """The terminal takes at least one byte of each suffix, from the state `lex`."""
        if type(lex) is InWords:
            words = lex.many_rests()
            split = self._by_list(suffixes, lex, words) if words else self._by_words(suffixes, lex)
        elif suffixes is self.whole and states.text_at(lex).term.counting:
            split = self._by_scan(lex, lexemes)
        elif suffixes is self.whole and (twin := twin_of(lex)) is not lex:
            split = suffixes.splits.get(twin) or self.split(suffixes, twin, lexemes)
        else:
            alive = [offsets for byte, offsets in suffixes.by_byte.items() if lex.step(byte)]
            is_most = 2 * sum(map(len, alive)) > len(suffixes.offsets) > _FEW
            split = self._run(suffixes.offsets if is_most else _joined(alive), lex)
        suffixes.splits[lex] = split
        self.size_bytes += 2 * _OBJECT_BYTES
        return split

    def _split_of(self, inside: dict[Lex, list[int]], rests: Iterable[Suffixes | None]) -> Split:
        token_ids = [token_id for ids in inside.values() for token_id in ids]
        self.size_bytes += 8 * len(token_ids) + 100 * len(inside)
        return Split(self.packed(token_ids), rests, inside.items, self)

    def _by_words(self, suffixes: Suffixes, start: Lex) -> Split:
        """Few bytes can come next, so this goes down from child to child, as in a trie.

        Words of different lengths leave sets of their own. Joined, those of `-` and `--` would
        make ever new sets out of a token of many dashes.
        """
        inside: dict[Lex, list[int]] = {}
        exits: dict[int, list[Suffixes]] = {}
        pending = [(suffixes, start, 0)]
        for node, lex, depth in pending:
            tick()
            for byte in lex.first:
                if byte in node.by_byte and (following := lex.moves[byte]):
                    ended, child = node.child(byte)
                    if ended:
                        inside.setdefault(following, []).extend(ended)
                    if child and following.accepting:
                        exits.setdefault(depth, []).append(child)
                    if child and following is not ENDED:
                        pending.append((child, following, depth + 1))
        return self._split_of(inside, map(self._merged, exits.values()))

    def _by_list(self, suffixes: Suffixes, start: Lex, words: list[bytes]) -> Split:
        """A long list of names has too many nodes to visit, so its prefixes are looked up."""
        inside: dict[int, bytes] = {}  # by offset
        exits: list[int] = []
        for word in words:
            if word[0] not in suffixes.by_byte:
                continue
            tick()
            texts, offsets = suffixes.in_order(word[0])
            index = 0
            for size in range(1, len(word) + 1):
                index = bisect_left(texts, prefix := word[:size], index)
                while index < len(texts) and texts[index] == prefix:
                    inside[offsets[index]] = prefix
                    index += 1
                if index == len(texts) or not texts[index].startswith(prefix):
                    break
            else:
                end = bisect_left(texts, word + b"\xff", index)
                exits += [offset + len(word) for offset in offsets[index:end]]

        def by_state() -> Iterator[tuple[Lex, Offsets]]:
            ends = ((states.after(start, text), at) for at, text in inside.items())
            return ((lex, [self.owner_at[at]]) for lex, at in ends if lex)

        self.size_bytes += 120 * len(inside)
        tokens = self.packed([self.owner_at[at] for at in inside])
        return Split(tokens, [self._suffixes(exits)], by_state, self)

    def _merged(self, sets: list[Suffixes]) -> Suffixes | None:
        return self._suffixes(_joined([each.offsets for each in sets])) if sets[1:] else sets[0]

    def _by_scan(self, lex: Lex, lexemes: LexemeMasks) -> Split:
        """A count gives a terminal many states. A scan is slower to set up, but quicker after."""
        horizon, whole = self._store.index.horizon, self.whole
        twin = states.within(lex, horizon) if lex.least(0) <= horizon else lex
        if twin is not lex and states.within(twin, horizon) is twin:
            return whole.splits.get(twin) or self.split(whole, twin, lexemes)
        scan = lexemes.scan(lex)
        leaving = np.asarray(whole.offsets)[
            scan.numbers.take(self._owners.take(whole.offsets)) == 0
        ]
        rests = self._run(leaving, lex).rests

        def by_state() -> Iterable[tuple[Lex, Offsets]]:
            token_ids = np.flatnonzero(scan.numbers)
            lexes = [None, *(state for state, _ in scan.groups)]
            return _grouped(lexes, token_ids, scan.numbers.take(token_ids))

        return Split(lexemes.inside(lex, 0, float("inf")), rests, by_state, self)

    def _run(self, offsets: Offsets, lex: Lex) -> Split:
        """A token that stays inside is allowed whatever follows, so it leaves no suffix."""
        if len(offsets) <= _FEW:
            stayed, exits = self._run_each(_as_list(offsets), [lex] * len(offsets))
            return self._split_of(stayed, [self._suffixes(exits)])
        try:
            table = self._spare_table.pop()
        except IndexError:
            table = MoveTable()
        places, size = np.asarray(offsets), table.targets.nbytes
        rows = np.full(len(places), table.row(lex), dtype=np.int32)
        settled: list[tuple[Array, NDArray[np.int32]]] = []
        left: list[Array] = []
        while len(places) > _FEW:
            tick()
            goes_on = (self._kinds.take(places) & table.leaving.take(rows >> 8)).astype(np.bool_)
            settled.append((places[~goes_on], rows[~goes_on]))
            places, rows = places[goes_on], rows[goes_on]
            if len(settled) > 1:
                left.append(places[table.accepting.take(rows >> 8)])
            rows = table.step(rows + self.octets.take(places))
            alive = np.flatnonzero(rows)
            places, rows = places.take(alive) + 1, rows.take(alive)
        left.append(places[table.accepting.take(rows >> 8)])
        lexes = [table.states[row >> 8] for row in rows.tolist()]
        stayed, exits = self._run_each(places.tolist(), lexes)
        for state, ids in stayed.items():
            settled.append((self._ends.take(ids), np.full(len(ids), table.row(state), np.int32)))
        self._spare_table[:] = [table]
        ends, last_rows = map(np.concatenate, zip(*settled, strict=True))
        token_ids = self._owners.take(ends)
        is_inside = np.zeros(self._width, dtype=np.bool_)
        is_inside[token_ids] = True
        places = np.concatenate([*left, np.array(exits, dtype=np.intp)])
        self.size_bytes += table.targets.nbytes - size + 8 * len(token_ids)
        return Split(
            self.packed(token_ids),
            [self._suffixes(places[~is_inside.take(self._owners.take(places))])],
            lambda: _grouped(table.states, token_ids, last_rows >> 8),
            self,
        )

    def _run_each(
        self, offsets: Sequence[int], lexes: Sequence[Lex | None]
    ) -> tuple[dict[Lex, list[int]], list[int]]:
        data, owners = self.data, self.owner_at
        stayed: dict[Lex, list[int]] = {}
        exits: list[int] = []
        for start, first in zip(offsets, lexes, strict=True):
            lex, offset, count = first, start, len(exits)
            while lex and (byte := data[offset]) != END:
                lex = lex.moves.get(byte) or lex.step(byte)
                offset += 1
                if lex and lex.accepting:
                    exits.append(offset)
            if lex:
                stayed.setdefault(lex, []).append(owners[offset])
                del exits[count:]
        return stayed, exits


def _grouped(
    lexes: Sequence[Lex | None], token_ids: Array, numbers: NDArray[np.integer]
) -> list[tuple[Lex, Offsets]]:
    """The tokens by state, given each one's index into `lexes`."""
    groups = _by_key(token_ids, numbers.astype(np.min_scalar_type(len(lexes))))
    return [(lex, ids) for number, ids in groups.items() if (lex := lexes[number])]


def _by_key(values: Array, keys: NDArray[np.integer]) -> dict[int, Offsets]:
    """The values in their order, grouped by their small keys."""
    ordered, counts = values.take(keys.argsort(kind="stable")), np.bincount(keys)
    present = np.flatnonzero(counts)
    ends = counts.take(present).cumsum().tolist()
    spans = zip(present.tolist(), [0, *ends], ends, strict=False)
    return {key: ordered[start:end] for key, start, end in spans}
