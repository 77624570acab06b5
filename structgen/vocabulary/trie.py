"""A trie over tokens, whose nodes are made when first visited."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence

from structgen.untracked import untrack

_Run = tuple[Sequence[tuple[bytes, int]], int, int, int]  # sorted entries, start, end, depth
_NO_CHILDREN: dict[int, "Trie"] = {}


class Trie:
    """A node. `values` are the ids of the tokens that end here.

    Nodes are many and live long, so they are hidden from the garbage collector.
    """

    __slots__ = ("_runs", "children", "values")
    children: dict[int, "Trie"]

    def __init__(self, runs: tuple[_Run, ...]) -> None:
        untrack(self)
        self._runs = runs
        values, leaf = [], True
        for entries, start, end, depth in runs:
            while start < end and len(entries[start][0]) == depth:
                values.append(entries[start][1])
                start += 1
            leaf &= start == end
        self.values = tuple(values)
        if leaf:
            self.children = _NO_CHILDREN

    @classmethod
    def of(cls, entries: Iterable[tuple[bytes, int]]) -> "Trie":
        ordered = tuple(sorted(entries))
        return cls(((ordered, 0, len(ordered), 0),))

    @classmethod
    def merged(cls, tries: Sequence["Trie"]) -> "Trie":
        return tries[0] if len(tries) == 1 else cls(tuple(r for trie in tries for r in trie._runs))

    def __getattr__(self, name: str) -> dict[int, "Trie"]:
        if name != "children":
            raise AttributeError(name)
        runs: dict[int, list[_Run]] = {}
        for entries, start, end, depth in self._runs:
            while start < end:
                text, stop = entries[start][0], start + 1
                if len(text) > depth:
                    byte = text[depth]
                    if byte == 0xFF:
                        stop = end
                    elif stop < end:
                        following = text[:depth] + bytes((byte + 1,))
                        stop = bisect_left(entries, (following,), stop, end)
                    runs.setdefault(byte, []).append((entries, start, stop, depth + 1))
                start = stop
        self.children = {byte: Trie(tuple(child)) for byte, child in runs.items()}
        untrack(self.children)
        return self.children

    def token_ids(self) -> Iterator[int]:
        """The tokens that end at this node or below it."""
        return (entry[1] for entries, start, end, _ in self._runs for entry in entries[start:end])

    def remainders(self) -> Iterator[tuple[int, int]]:
        """The tokens that go on below this node, each with the number of its further bytes."""
        for entries, start, end, depth in self._runs:
            yield from ((i, len(text) - depth) for text, i in entries[start:end] if text[depth:])

    def along(self, path: bytes) -> list["Trie"]:
        """The nodes on the path, as far as it leads."""
        nodes, node = [], self
        for byte in path:
            if byte not in node.children:
                break
            node = node.children[byte]
            nodes.append(node)
        return nodes
