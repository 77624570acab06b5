"""Sets of token suffixes, and what one terminal makes of them.

A token can span several terminals. Running a terminal over a set of suffixes splits it into the
tokens that end inside the terminal, and the shorter suffixes that are left where it ends. A split
depends on no grammar, so grammars that have a terminal in common share the work.
"""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from structgen.cfg.lexer import InWords
from structgen.grammar.positions.lexemes import LexemeMasks
from structgen.grammar.positions.splits import TokenGroup
from structgen.grammar.positions.store import MaskStore
from structgen.lazy import lazy
from structgen.limits import tick
from structgen.regex import states
from structgen.regex.lexeme import Language, Lex
from structgen.vocabulary.mask import Mask, words_of
from structgen.vocabulary.trie import Trie

Array = NDArray[np.intp]
Offsets = Sequence[int] | Array
Group = TokenGroup | Mask

_END = 0xFF  # follows each token. No UTF-8 text holds it
_FEW = 100  # up to so many suffixes, a plain loop is quicker than arrays
_FEW_TOKENS = 500  # more are kept as a row of bits
_DEAD, _UNKNOWN = 0, -1
_OBJECT_BYTES = 300


class Suffixes:
    """Each suffix is an offset into the splitter's `data`, and none is empty."""

    def __init__(self, splitter: "Splitter", offsets: tuple[int, ...] | Array) -> None:
        self._splitter = splitter
        self.offsets = offsets
        self.splits: dict[Lex, Split] = {}
        self._children: dict[int, tuple[list[int], Suffixes | None]] = {}
        self._tries: dict[bytes, Trie] = {}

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
        firsts = splitter.octets.take(offsets)
        ordered, counts = offsets.take(firsts.argsort(kind="stable")), np.bincount(firsts)
        present = np.flatnonzero(counts)
        ends = counts.take(present).cumsum().tolist()
        splitter.size_bytes += 150 * len(ends)
        spans = zip(present.tolist(), [0, *ends], ends, strict=False)
        return {byte: ordered[start:end] for byte, start, end in spans}

    @lazy
    def first(self) -> int:
        """A bit for each byte that one starts with."""
        return sum([1 << byte for byte in self.by_byte])

    def child(self, byte: int) -> tuple[list[int], "Suffixes | None"]:
        """The tokens that end with this byte, and the others' suffixes after it."""
        found = self._children.get(byte)
        if found is None:
            found = self._children[byte] = self._splitter.past_first(self.by_byte[byte])
        return found

    def trie(self, first: bytes) -> Trie:
        """Those that start with one of the bytes, for the cursor's own walk."""
        if first not in self._tries:
            splitter = self._splitter
            data, owners = splitter.data, splitter.owner_at
            offsets = _as_list(_joined([self.by_byte[b] for b in first if b in self.by_byte]))
            self._tries[first] = Trie.of((data[o : data.find(_END, o)], owners[o]) for o in offsets)
            splitter.size_bytes += _OBJECT_BYTES * (1 + len(offsets))
        return self._tries[first]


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
        tokens: Group | None,
        rests: Suffixes | None,
        by_state: Callable[[], Iterable[tuple[Lex, Offsets]]],
        splitter: "Splitter",
    ) -> None:
        self.tokens = tokens
        self.rests = rests
        self._by_state = by_state
        self._splitter = splitter

    @lazy
    def by_ending(self) -> list[tuple[Lex, Group]]:
        """The tokens by the text that would end the terminal, each group with one such state."""
        found: dict[bytes, tuple[Lex, list[Offsets]]] = {}
        for lex, token_ids in self._by_state():
            found.setdefault(lex.shortest, (lex, []))[1].append(token_ids)
        if len(found) == 1 and self.tokens:
            return [(lex, self.tokens) for lex, _ in found.values()]
        return [(lex, self._splitter.group(_joined(parts))) for lex, parts in found.values()]


class _Table:
    """A lexeme's moves as an array, filled as they are used. A state is its row's offset."""

    def __init__(self) -> None:
        self.states: list[Lex | None] = [None]
        self._rows: dict[Lex | None, int] = {None: _DEAD}
        self.targets = np.full(8 * 256, _UNKNOWN, dtype=np.int32)
        self.accepting = np.zeros(8, dtype=np.bool_)

    def row(self, lex: Lex | None) -> int:
        if lex not in self._rows:
            number = len(self.states)
            if number == len(self.accepting):
                self.targets = np.append(self.targets, np.full_like(self.targets, _UNKNOWN))
                self.accepting = np.append(self.accepting, np.zeros_like(self.accepting))
            self.accepting[number] = lex and lex.accepting
            self.states.append(lex)
            self._rows[lex] = 256 * number
        return self._rows[lex]

    def step(self, cells: NDArray[np.int32]) -> NDArray[np.int32]:
        targets = self.targets.take(cells)
        if targets.min() != _UNKNOWN:
            return targets
        for cell in np.flatnonzero(np.bincount(cells[targets == _UNKNOWN])).tolist():
            lex = self.states[cell >> 8]
            row = self.row(lex and lex.step(cell & 255))
            self.targets[cell] = row
        return self.targets.take(cells)


class Splitter:
    """One for a vocabulary. `size_bytes` is what it has kept since it last charged the store."""

    def __init__(self, store: MaskStore) -> None:
        self._store = store
        self._width = store.index.width
        texts = [text if text and _END not in text else b"" for text in store.index.texts]
        self.data = b"\xff".join([*texts, b""])
        self.octets = np.frombuffer(self.data, dtype=np.uint8)
        self._lengths = lengths = np.fromiter(map(len, texts), np.intp, len(texts))
        self._ends = np.cumsum(lengths + 1) - 1
        self._owners = np.repeat(np.arange(len(texts), dtype=np.int32), lengths + 1)
        self.owner_at = self._owners.data
        self.size_bytes = 0
        self.forget()

    def forget(self) -> None:
        self.whole = Suffixes(self, (self._ends - self._lengths)[self._lengths > 0])
        self._known: dict[tuple[int, ...] | bytes, Suffixes] = {}
        self._below: dict[Trie, Suffixes | None] = {}
        self._tables: dict[Language, _Table] = {}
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
        """Equal sets are one object, which bounds the work for an ambiguous grammar."""
        key: tuple[int, ...] | bytes
        if len(offsets) > _FEW:
            ordered = np.sort(offsets).astype(np.intp, copy=False)
            offsets = ordered[np.append(True, ordered[1:] != ordered[:-1])]
        if len(offsets) > _FEW:
            key = np.asarray(offsets).tobytes()
        elif not (key := tuple(sorted(set(_as_list(offsets))))):
            return None
        found = self._known.get(key)
        if found is None:
            kept = key if isinstance(key, tuple) else np.frombuffer(key, np.intp)
            found = self._known[key] = Suffixes(self, kept)
            self.size_bytes += 3 * _OBJECT_BYTES + len(key) * (40 if kept is key else 1)
        return found

    def past_first(self, offsets: Offsets) -> tuple[list[int], Suffixes | None]:
        if len(offsets) > _FEW:
            later = np.asarray(offsets) + 1
            ended = self.octets.take(later) == _END
            return self._owners.take(later[ended]).tolist(), self._suffixes(later[~ended])
        data, owners, plain = self.data, self.owner_at, _as_list(offsets)
        return (
            [owners[offset] for offset in plain if data[offset + 1] == _END],
            self._suffixes([offset + 1 for offset in plain if data[offset + 1] != _END]),
        )

    def group(self, token_ids: Offsets) -> Group:
        if len(token_ids) > _FEW_TOKENS:
            self.size_bytes += self._width // 8
            return Mask(words_of(np.asarray(token_ids), self._width))
        self.size_bytes += _OBJECT_BYTES + 40 * len(token_ids)
        return TokenGroup(_as_list(token_ids))

    def union(self, groups: list[Group]) -> Group:
        if len(groups) == 1:
            return groups[0]
        token_ids = [i for group in groups if type(group) is TokenGroup for i in group.values]
        rows = [group for group in groups if isinstance(group, Mask)]
        if not rows:
            return self.group(token_ids)
        self.size_bytes += self._width // 8
        return Mask(self._store.words([*rows, TokenGroup(token_ids)]))

    def split(self, suffixes: Suffixes, lex: Lex, lexemes: LexemeMasks) -> Split:
        """The terminal takes at least one byte of each suffix, from the state `lex`."""
        tick()
        if type(lex) is InWords:
            split = self._by_words(suffixes, lex)
        elif suffixes is self.whole and states.text_at(lex).term.counting:
            split = self._by_scan(lex, lexemes)
        else:
            alive = [offsets for byte, offsets in suffixes.by_byte.items() if lex.step(byte)]
            split = self._split_of(*self._run(_joined(alive), lex))
        suffixes.splits[lex] = split
        self.size_bytes += 2 * _OBJECT_BYTES
        return split

    def _split_of(self, inside: list[tuple[Lex, Offsets]], rests: Suffixes | None) -> Split:
        token_ids = _joined([ids for _, ids in inside])
        self.size_bytes += 8 * len(token_ids) + 100 * len(inside)
        return Split(self.group(token_ids) if len(token_ids) else None, rests, lambda: inside, self)

    def _by_words(self, suffixes: Suffixes, start: Lex) -> Split:
        """Few bytes can come next, so this goes down from child to child, as in a trie."""
        inside: list[tuple[Lex, Offsets]] = []
        exits: list[Suffixes] = []
        pending = [(suffixes, start)]
        for node, lex in pending:
            tick()
            for byte in lex.first:
                if byte in node.by_byte and (following := lex.moves[byte]):
                    ended, child = node.child(byte)
                    if ended:
                        inside.append((following, ended))
                    if child and following.accepting:
                        exits.append(child)
                    if child and following.first:
                        pending.append((child, following))
        rests = exits[0] if len(exits) == 1 else self._suffixes(_joined([e.offsets for e in exits]))
        return self._split_of(inside, rests)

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
        _, rests = self._run(leaving, lex)

        def by_state() -> Iterable[tuple[Lex, Offsets]]:
            return _grouped([None, *(state for state, _ in scan.groups)], scan.numbers)

        return Split(lexemes.inside(lex, 0, float("inf")), rests, by_state, self)

    def _run(self, offsets: Offsets, lex: Lex) -> tuple[list[tuple[Lex, Offsets]], Suffixes | None]:
        """The tokens that stay inside, by state. They are allowed whatever follows the terminal,
        so only the other tokens leave suffixes.
        """
        if len(offsets) <= _FEW:
            stayed, exits = self._run_each(_as_list(offsets), [lex] * len(offsets))
            return list(stayed.items()), self._suffixes(exits)
        table = self._tables.pop(lex.language, None) or _Table()  # out of others' reach meanwhile
        places, size = np.asarray(offsets), table.targets.nbytes
        rows = np.full(len(places), table.row(lex), dtype=np.int32)
        last_rows = np.zeros(len(self._lengths), dtype=np.int32)  # by token
        left: list[Offsets] = []
        octets = self.octets.take(places)
        while len(places) > _FEW:
            tick()
            rows = table.step(rows + octets)
            alive = np.flatnonzero(rows)
            places, rows = places.take(alive) + 1, rows.take(alive)
            octets = self.octets.take(places)
            if (ended := np.flatnonzero(octets == _END)).size:
                last_rows[self._owners.take(places.take(ended))] = rows.take(ended)
            left.append(places[table.accepting.take(rows >> 8)])
        lexes = [table.states[row >> 8] for row in rows.tolist()]
        stayed, exits = self._run_each(places.tolist(), lexes)
        places = np.concatenate([*left, np.array(exits, dtype=np.intp)])
        for state, token_ids in stayed.items():
            last_rows[token_ids] = table.row(state)
        inside = _grouped(table.states, last_rows >> 8)
        self._tables[lex.language] = table
        self.size_bytes += table.targets.nbytes - size
        return inside, self._suffixes(places[last_rows.take(self._owners.take(places)) == 0])

    def _run_each(
        self, offsets: Sequence[int], lexes: Sequence[Lex | None]
    ) -> tuple[dict[Lex, list[int]], list[int]]:
        data, owners = self.data, self.owner_at
        stayed: dict[Lex, list[int]] = {}
        exits: list[int] = []
        for start, first in zip(offsets, lexes, strict=True):
            lex, offset, count = first, start, len(exits)
            while lex and (byte := data[offset]) != _END:
                lex = lex.moves.get(byte) or lex.step(byte)
                offset += 1
                if lex and lex.accepting:
                    exits.append(offset)
            if lex:
                stayed.setdefault(lex, []).append(owners[offset])
                del exits[count:]
        return stayed, exits


def _grouped(
    lexes: Sequence[Lex | None], numbers: NDArray[np.integer]
) -> list[tuple[Lex, Offsets]]:
    """The tokens by state, given each one's index into `lexes`, or 0."""
    token_ids = np.flatnonzero(numbers)
    own = numbers.take(token_ids).astype(np.min_scalar_type(len(lexes)))
    ordered, counts = token_ids.take(own.argsort(kind="stable")), np.bincount(own)
    present = np.flatnonzero(counts)
    ends = counts.take(present).cumsum().tolist()
    spans = zip(present.tolist(), [0, *ends], ends, strict=False)
    return [(lex, ordered[start:end]) for n, start, end in spans if (lex := lexes[n])]
