"""A trie over byte strings whose nodes are made when first visited."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence, Set
from operator import itemgetter

from structgen.schema.lazy import lazy

_Run = tuple[Sequence[tuple[bytes, int]], int, int, int]  # sorted entries, start, end, depth
_word = itemgetter(0)


class Trie:
    """`values` are those of the words that end here."""

    _among: tuple[Set[bytes], frozenset[bytes]] | None = None

    def __init__(self, runs: list[_Run]) -> None:
        self._runs = runs
        self.values: list[int] = []
        for entries, start, end, depth in runs:
            while start < end and len(entries[start][0]) == depth:
                self.values.append(entries[start][1])
                start += 1

    @classmethod
    def of(cls, entries: Iterable[tuple[bytes, int]]) -> "Trie":
        ordered = sorted(entries)
        return cls([(ordered, 0, len(ordered), 0)])

    @classmethod
    def merged(cls, tries: Sequence["Trie"]) -> "Trie":
        return tries[0] if len(tries) == 1 else cls([run for trie in tries for run in trie._runs])

    @lazy
    def children(self) -> dict[int, "Trie"]:
        runs: dict[int, list[_Run]] = {}
        for entries, start, end, depth in self._runs:
            while start < end:
                word, stop = entries[start][0], start + 1
                if len(word) > depth:
                    byte = word[depth]
                    if byte == 0xFF:
                        stop = end
                    elif stop < end:
                        following = word[:depth] + bytes((byte + 1,))
                        stop = bisect_left(entries, following, stop, end, key=_word)
                    runs.setdefault(byte, []).append((entries, start, stop, depth + 1))
                start = stop
        return {byte: Trie(child) for byte, child in runs.items()}

    def __iter__(self) -> Iterator[tuple[bytes, int]]:
        """The rest of each word from here on, with its value."""
        for entries, start, end, depth in self._runs:
            for word, value in entries[start:end]:
                yield word[depth:], value

    def find(self, path: bytes) -> "Trie | None":
        node: Trie | None = self
        for byte in path:
            node = node.children.get(byte) if node else None
        return node

    def among(self, texts: Set[bytes]) -> frozenset[bytes]:
        """Which of the texts are the rest of a word, less its last byte."""
        if self._among is None or self._among[0] is not texts:
            self._among = texts, frozenset(rest[:-1] for rest, _ in self if rest[:-1] in texts)
        return self._among[1]

    @lazy
    def bits(self) -> int:
        """Bit v is set for each value v from here on."""
        return sum(1 << value for _, value in self)

    @lazy
    def shortest(self) -> tuple[bytes, int]:
        return min(self, key=lambda entry: len(entry[0]))
