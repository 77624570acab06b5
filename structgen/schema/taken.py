"""The texts that a value or key must differ from: an immutable set that is cheap to add to."""

from collections.abc import Hashable, Iterator
from typing import Any

from structgen.vocabulary.trie import Trie

_BUCKET = 12


class Taken:
    """A trie whose small subtrees are plain tuples. Adding shares all but one path with the old.

    `memo` is for what is worked out about a subtree, which so outlasts additions elsewhere.
    """

    __slots__ = ("_children", "_texts", "ends", "memo", "size")

    def __init__(self, texts: tuple[bytes, ...]) -> None:
        self._texts: tuple[bytes, ...] | None = texts
        self._children: dict[int, Taken] | None = None
        self.size = len(texts)
        self.ends = b"" in texts
        self.memo: dict[Hashable, Any] | None = None

    @property
    def children(self) -> dict[int, "Taken"]:
        if self._children is None:
            rests: dict[int, list[bytes]] = {}
            for text in filter(None, self._texts or ()):
                rests.setdefault(text[0], []).append(text[1:])
            self._children = {byte: Taken(tuple(texts)) for byte, texts in rests.items()}
        return self._children

    def after(self, data: bytes) -> "Taken":
        """The rest of each text that starts so."""
        node, start = self, 0
        while start < len(data) and (node.size > _BUCKET or node._children is not None):
            node, start = node.children.get(data[start], NONE), start + 1
        if start == len(data) or not node.size:
            return node
        data, size = data[start:], len(data) - start
        texts = [text[size:] for text in node._texts or () if text.startswith(data)]
        return Taken(tuple(texts)) if texts else NONE

    def __contains__(self, text: bytes) -> bool:
        if self._texts is not None and self.size <= _BUCKET:
            return text in self._texts
        return self.after(text).ends

    def __iter__(self) -> Iterator[bytes]:
        pending = [(b"", self)]
        for start, node in pending:
            if node._texts is not None:
                yield from (start + text for text in node._texts)
            else:
                yield from [start] * node.ends
                pending += ((start + bytes((byte,)), each) for byte, each in node.children.items())

    def add(self, text: bytes) -> "Taken":
        path: list[Taken] = []
        node = self
        while len(path) < len(text) and (node._texts is None or node.size >= _BUCKET):
            path.append(node)
            node = node.children.get(text[len(path) - 1], NONE)
        rest = text[len(path) :]
        if node._texts is None:
            added = node._with(node.children, node.size + (not node.ends), True)
        else:
            added = node if rest in node._texts else Taken((*node._texts, rest))
        growth = added.size - node.size
        for byte, node in reversed(list(zip(text, path, strict=False))):
            added = node._with(node.children | {byte: added}, node.size + growth, node.ends)
        return added

    def _with(self, children: dict[int, "Taken"], size: int, ends: bool) -> "Taken":
        node = Taken(())
        node._texts, node._children, node.size, node.ends = None, children, size, ends
        return node

    def key(self) -> Hashable:
        """Equal for equal small sets. Outputs seldom meet in a large one."""
        return frozenset(self._texts) if self._texts is not None and self.size <= _BUCKET else self

    def within(self, texts: frozenset[bytes], trie: Trie) -> frozenset[bytes]:
        """Those that are among the texts, which the trie holds too."""
        if self._texts is not None and self.size <= _BUCKET:
            return texts.intersection(self._texts)
        if self.memo is None:
            self.memo = {}
        if trie not in self.memo:
            found, pending = [], [(b"", self, trie)]
            for start, node, place in pending:
                found += [start] * (node.ends and bool(place.values))
                for byte in node.children.keys() & place.children.keys():
                    pending.append(
                        (start + bytes((byte,)), node.children[byte], place.children[byte])
                    )
            self.memo[trie] = frozenset(found)
        within: frozenset[bytes] = self.memo[trie]
        return within


NONE = Taken(())
