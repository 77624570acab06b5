"""A trie over tokens, whose nodes are made when first visited."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from structgen.untracked import untrack

Entries = Sequence[tuple[bytes, int]]
_NO_CHILDREN: dict[int, "Trie"] = {}


class Trie:
    """A node. `values` are the ids of the tokens that end here.

    Nodes are many and live long, so they are hidden from the garbage collector.
    """

    __slots__ = ("_run", "children", "values")
    children: dict[int, "Trie"]

    def __init__(self, entries: Entries, start: int, end: int, depth: int) -> None:
        """For `entries[start:end]`, which are sorted and share their first `depth` bytes."""
        untrack(self)
        self._run = entries, start, end, depth
        self.values: tuple[int, ...] = ()
        while start < end and len(entries[start][0]) == depth:
            self.values += (entries[start][1],)
            start += 1
        if start == end:
            self.children = _NO_CHILDREN

    @classmethod
    def of(cls, entries: Iterable[tuple[bytes, int]]) -> "Trie":
        ordered = tuple(sorted(entries))
        return cls(ordered, 0, len(ordered), 0)

    @classmethod
    def merged(cls, tries: Sequence["Trie"]) -> "Trie":
        return tries[0] if len(tries) == 1 else _Merged(tries)

    def __getattr__(self, name: str) -> dict[int, "Trie"]:
        if name != "children":
            raise AttributeError(name)
        self.children = self._children()
        untrack(self.children)
        return self.children

    def _children(self) -> dict[int, "Trie"]:
        entries, start, end, depth = self._run
        children, start = {}, start + len(self.values)
        while start < end:
            text, stop = entries[start][0], start + 1
            if (byte := text[depth]) == entries[end - 1][0][depth]:
                stop = end
            elif entries[stop][0][depth] == byte:
                stop = bisect_left(entries, (text[:depth] + bytes((byte + 1,)),), stop, end)
            children[byte] = Trie(entries, start, stop, depth + 1)
            start = stop
        return children

    def expand(self, alphabet: bytes, depth: int) -> None:
        """Make the children of the first `depth` levels of texts in the alphabet, ahead of use."""
        for byte in self.children.keys() & alphabet if depth else ():
            self.children[byte].expand(alphabet, depth - 1)

    def token_ids(self) -> Iterator[int]:
        """The tokens that end at this node or below it."""
        entries, start, end, _ = self._run
        return (token_id for _, token_id in entries[start:end])

    def remainders(self) -> Iterator[tuple[int, int]]:
        """The tokens that go on below this node, each with the number of its further bytes."""
        entries, start, end, depth = self._run
        return ((i, len(text) - depth) for text, i in entries[start:end] if text[depth:])

    def along(self, path: bytes) -> list["Trie"]:
        """The nodes on the path, as far as it leads."""
        nodes, node = [], self
        for byte in path:
            if byte not in node.children:
                break
            node = node.children[byte]
            nodes.append(node)
        return nodes


class _Merged(Trie):
    """The union of some tries. Where only one of them goes on, it has that one's own node."""

    __slots__ = ("_parts",)

    def __init__(self, parts: Sequence[Trie]) -> None:
        untrack(self)
        self._parts = tuple(parts)
        untrack(self._parts)
        self.values = tuple([token_id for part in parts for token_id in part.values])

    def _children(self) -> dict[int, Trie]:
        groups: dict[int, list[Trie]] = {}
        for part in self._parts:
            for byte, child in part.children.items():
                groups.setdefault(byte, []).append(child)
        return {byte: Trie.merged(group) for byte, group in groups.items()}

    def token_ids(self) -> Iterator[int]:
        return chain.from_iterable(part.token_ids() for part in self._parts)

    def remainders(self) -> Iterator[tuple[int, int]]:
        return chain.from_iterable(part.remainders() for part in self._parts)
