"""The vocabulary spelled in a lexeme's character classes, so that equivalent tokens merge.

A lexeme has few classes. Spelled by class, a hundred thousand tokens often become a few thousand,
and a scan has to follow only those.
"""

import re
from bisect import bisect_right
from collections.abc import Hashable, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from structgen.limits import tick
from structgen.regex import charsets
from structgen.regex.states import Classes, Footing

Numbers = NDArray[np.intp]

_PRIVATE = 0xF0000  # from here on, code points stand for pieces
# What is no whole character, or need not stand for itself: an escape, a character's first
# bytes at a token's end, any other stray byte, and a character whose code point we use.
_PIECE = re.compile(
    r"\\(?:u[ -~]{0,4}|[x0][ -~]{0,2}|U[ -~]{0,8}|[ -~])?|"
    r"[\udcc2-\udcf4][\udc80-\udcbf]{0,2}\Z|"
    r"[\udc80-\udcff\U000f0000-\U0010ffff]"
)
_LEAST_CODES = {2: 0x80, 3: 0x800, 4: 0x10000}  # by the length in UTF-8
_SPARSE, _SMALL_TABLE = 16, 1 << 16  # past these, to sort is quicker than to mark a table
_WIDE = 48  # from so many nodes on, arrays are quicker than a plain loop


class _Fragment(NamedTuple):
    """An incomplete UTF-8 sequence, which can go on to any code point from `low` to `high`."""

    letter: int
    missing: int
    low: int
    high: int


class Letters:
    """Each token as a sequence of letters. A letter is a whole character, or else a piece: an
    escape, an incomplete UTF-8 sequence or a stray byte.

    The symbols of `trie` are the letters, numbered from 1.
    """

    def __init__(self, texts: Sequence[bytes | None], width: int) -> None:
        pieces: dict[str, str] = {}

        def stand_in(found: re.Match[str]) -> str:
            return pieces.setdefault(found[0], chr(_PRIVATE + len(pieces)))

        decoded = (text.decode(errors="surrogateescape") if text else "" for text in texts)
        spelled = [_PIECE.sub(stand_in, text) for text in decoded]
        codes = np.frombuffer("".join(spelled).encode("utf-32-le"), dtype="<u4")
        present = np.bincount(codes, minlength=1) > 0
        letters = (np.cumsum(present) - 1).take(codes)
        self.codes = np.flatnonzero(present)
        characters = [chr(code) for code in self.codes.tolist() if code < _PRIVATE]
        self.texts = [text.encode(errors="surrogateescape") for text in (*characters, *pieces)]
        self.num_characters = len(characters)
        fragments = [
            _fragment(letter, self.texts[letter])
            for letter, piece in enumerate(pieces, len(characters))
            if "\udcc2" <= piece[0] <= "\udcf4"
        ]
        self._fragments = np.array(fragments, dtype=np.intp).reshape(-1, 4).T
        leads = {
            letter: self.texts[letter][0] for letter in range(len(characters), len(self.texts))
        }
        self._escapes = [letter for letter, lead in leads.items() if lead == ord("\\")]
        self._strays = [letter for letter, lead in leads.items() if 0x80 <= lead < 0xC2]
        lengths = np.fromiter(map(len, spelled), np.intp, len(spelled))
        self.trie = _trie_of(letters + 1, lengths, len(self.texts) + 1, width)

    def alike(self, classes: Classes) -> Numbers:
        """For each letter, the first letter of its class; -1 if the lexeme never takes it."""
        partition, used = classes.partition, classes.used
        starts, count = np.array(partition.starts), self.num_characters
        first = np.arange(len(self.texts))
        kinds_from, is_used = np.array(partition.classes), np.array(used)
        kinds = kinds_from.take(starts.searchsorted(self.codes[:count], "right") - 1)
        first[:count] = np.where(is_used.take(kinds), _first_alike(first[:count], kinds), -1)
        # A fragment has a class if all the characters that it can become are in one range.
        letters, missing, *ends = self._fragments
        low, high = starts.searchsorted(ends, "right")
        kinds = kinds_from.take(low - 1)
        whole = (low == high) & (missing > 0) & (kinds >= 0)
        letters, kinds = letters[whole], kinds[whole]
        twins = _first_alike(letters, 4 * kinds + missing[whole])
        first[letters] = np.where(is_used.take(kinds), twins, -1)
        seen: dict[Hashable, int] = {}
        if classes.footing is not Footing.IN_CHARACTER:
            first[self._strays] = -1
        for letter in self._escapes if classes.footing is not Footing.IN_ESCAPE else ():
            text = self.texts[letter]
            if not classes.escapes:
                spelled = tuple(
                    partition.classes[bisect_right(partition.starts, c) - 1] for c in text
                )
                first[letter] = seen.setdefault(spelled, letter)
            elif not classes.is_python and text[1:2] not in b'"\\/bfnrtu':
                first[letter] = -1
        return first


def _first_alike(letters: Numbers, kinds: Numbers) -> Numbers:
    """For each letter, the least one of its kind."""
    least = np.full(kinds.max(initial=0) + 2, letters.max(initial=0))
    np.minimum.at(least, kinds, letters)
    return least.take(kinds)


def _fragment(letter: int, data: bytes) -> _Fragment:
    size = 2 + (data[0] >= 0xE0) + (data[0] >= 0xF0)
    code = data[0] & 0x7F >> size
    for byte in data[1:]:
        code = code << 6 | byte & 0x3F
    missing = size - len(data)
    low, high = code << 6 * missing, (code + 1 << 6 * missing) - 1
    whole = _LEAST_CODES[size] <= low and high <= charsets.LAST and missing > 0
    return _Fragment(letter, missing if whole else 0, low, high)


class Level(NamedTuple):
    start: int  # its first node
    parents: Numbers
    symbols: Numbers


class ArrayTrie:
    """A trie stored level by level in arrays. Node 0 is dead, and node 1 is the root.

    `nodes` gives each token's node. The wide `levels` come first. The deep nodes, which are few,
    follow in `tail`, each as its parent and its symbol.
    """

    def __init__(self, levels: list[Level], tail: list[tuple[int, int]], nodes: Numbers) -> None:
        wide = max((i + 1 for i, level in enumerate(levels) if len(level[1]) >= _WIDE), default=0)
        self.levels = levels[:wide]
        narrow = (zip(p.tolist(), s.tolist(), strict=True) for _, p, s in levels[wide:])
        self.tail: list[tuple[int, int]] = [*chain.from_iterable(narrow), *tail]
        self.nodes = nodes
        self.size = 2 + sum(len(level.parents) for level in levels) + len(tail)


def _trie_of(symbols: Numbers, lengths: Numbers, num_symbols: int, width: int) -> ArrayTrie:
    """Build the trie from all tokens' symbols, concatenated, and their lengths."""
    starts = np.cumsum(lengths) - lengths
    nodes: Numbers = np.zeros(width, dtype=np.intp)
    token_ids = np.flatnonzero(lengths)
    places: Numbers = np.ones(len(token_ids), dtype=np.intp)
    levels: list[Level] = []
    start, count = 1, 1
    while len(token_ids):
        column = symbols.take(starts.take(token_ids) + len(levels))
        found, places = _ranked(places * num_symbols + column, count + 1, num_symbols)
        levels.append(Level(start + count, found // num_symbols + start - 1, found % num_symbols))
        start, count = start + count, len(found)
        nodes[token_ids] = places + start - 1
        longer = lengths.take(token_ids) > len(levels)
        token_ids, places = token_ids[longer], places[longer]
    return ArrayTrie(levels, [], nodes)


class ClassTrie(ArrayTrie):
    """The letters' trie with `alike` letters merged. `symbols` has one sample of each class."""

    def __init__(self, letters: Letters, alike: Numbers) -> None:
        samples, symbol_of = np.unique(np.append(-1, alike), return_inverse=True)
        self.symbols = [b"", *(letters.texts[letter] for letter in samples[1:].tolist())]
        whole, width = letters.trie, len(self.symbols)
        merged: Numbers = np.zeros(whole.size, dtype=np.intp)  # by the whole trie's node
        merged[1] = 1
        levels: list[Level] = []
        start, count = 1, 1
        for first, parents, symbols in whole.levels:
            tick()
            above = merged.take(parents)
            alive = np.flatnonzero(above)
            cells = (above.take(alive) - (start - 1)) * width + symbol_of.take(symbols.take(alive))
            found, places = _ranked(cells, count + 1, width)
            levels.append(Level(start + count, found // width + start - 1, found % width))
            start, count = start + count, len(found)
            merged[first:][alive] = (places + (start - 1)) * (places > 0)
            if not count:
                break
        tail: dict[tuple[int, int], int] = {}
        nodes, symbol_at = merged.data, symbol_of.data
        for node, (parent, symbol) in enumerate(whole.tail, whole.size - len(whole.tail)):
            pair = nodes[parent], symbol_at[symbol]
            if all(pair):
                nodes[node] = tail.setdefault(pair, start + count + len(tail))
        super().__init__(levels, list(tail), merged.take(whole.nodes))
        is_end = np.zeros(self.size, dtype=np.bool_)
        is_end[0] = is_end[self.nodes] = True
        self.ends = np.flatnonzero(is_end)
        self.size_bytes = self.nodes.nbytes + 24 * self.size + 100 * len(self.tail)


def _ranked(pairs: Numbers, height: int, width: int) -> tuple[Numbers, Numbers]:
    """Number the distinct cells of a table, leaving out row 0 and column 0.

    Returns those cells in order, and for each of `pairs` its rank from 1, or 0 if it was left out.
    """
    if height * width > _SPARSE * len(pairs) + _SMALL_TABLE:
        alive = np.where((pairs >= width) & (pairs % width > 0), pairs, 0)
        found, ranks = np.unique(np.append(alive, 0), return_inverse=True)
        return found[1:], ranks[:-1]
    met = np.zeros((height, width), dtype=np.bool_)
    met.ravel()[pairs] = True
    met[0] = met[:, 0] = False
    found = np.flatnonzero(met)
    rank_of = np.zeros(met.size, dtype=np.int32)
    rank_of[found] = np.arange(1, len(found) + 1)
    return found, rank_of.take(pairs).astype(np.intp)
