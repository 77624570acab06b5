"""The texts that a value or key must differ from, as immutable tries that are cheap to add to.

They hold each text in its canonical spelling, and match it in any spelling.
"""

import json
from abc import abstractmethod
from collections.abc import Collection, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from structgen.regex.spellings import BACKSLASH
from structgen.schema import escapes
from structgen.vocabulary.index import TokenIndex

_BUCKET = 12
_MOST_ADDED, _LONG = 32, 128
_NO_TEXTS = frozenset[bytes]()
_IN_ESCAPE = bytes(range(0x20, 0x7F))


class Rivals:
    """A trie node: the rest of each taken text that starts as the value so far does.

    `size` is 0 if there is none. `memo` caches results for the subtree, and so stays valid when
    texts are added elsewhere.
    """

    __slots__ = ("memo", "size")
    size: int
    memo: dict[Hashable, Any] | None

    @property
    @abstractmethod
    def edges(self) -> "dict[int, Any]":
        """The children by the next byte of the canonical spelling."""

    @property
    def first(self) -> Collection[int]:
        """At least the bytes for which `child` is not empty."""
        return self.edges.keys() | (BACKSLASH,)

    def child(self, byte: int) -> "Rivals":
        if byte == BACKSLASH and self.size:
            return _InEscape(self, b"\\")
        child: Rivals = self.edges.get(byte, NONE)
        return child

    def after(self, data: bytes) -> "Rivals":
        if BACKSLASH not in data:
            return self._along(data)
        data, unfinished = escapes.split_unfinished(data)
        node = self._descend(data)
        if not (unfinished and node.size):
            return node
        leads = node.edges.keys()
        if unfinished[2:] and leads.isdisjoint((BACKSLASH, *escapes.first_bytes(unfinished))):
            return NONE
        return _InEscape(node, unfinished)

    def _descend(self, data: bytes) -> "Rivals":
        """Follow canonical text. The same text always gives the same node."""
        node = self
        for byte in data:
            if not (node := node.edges.get(byte, NONE)).size:
                break
        return node

    def _along(self, data: bytes) -> "Rivals":
        """`_descend`, but it may give a new node that is equal."""
        return self._descend(data)

    @property
    def ends(self) -> bool:
        """Whether a text ends here."""
        return False

    def __contains__(self, text: bytes) -> bool:
        return self.after(text).ends

    def within_a_token(self, index: TokenIndex) -> frozenset[bytes]:
        """The spellings of the texts that one token can hold, up to their closing quote."""
        if self.memo is None:
            self.memo = {}
        if (trie := index.closed_trie) not in self.memo:
            found, pending = [], [(b"", self, trie)]
            for start, node, place in pending:
                found += [start] * (bool(place.values) and node.ends)
                for byte in place.children.keys() & node.first:
                    if (child := node.child(byte)).size:
                        pending.append((start + bytes((byte,)), child, place.children[byte]))
            self.memo[trie] = frozenset(found)
        within: frozenset[bytes] = self.memo[trie]
        return within


class _InEscape(Rivals):
    """Part of the way through an escape. It may stand for more characters than `base` has."""

    __slots__ = ("_base", "_unfinished")

    def __init__(self, base: Rivals, unfinished: bytes) -> None:
        self._base, self._unfinished = base, unfinished
        self.size, self.memo = base.size, None

    @property
    def edges(self) -> dict[int, Any]:
        return {}

    @property
    def first(self) -> Collection[int]:
        return _IN_ESCAPE

    def child(self, byte: int) -> Rivals:
        return self.after(bytes((byte,)))

    def after(self, data: bytes) -> Rivals:
        return self._base.after(self._unfinished + data)


class Taken(Rivals):
    """A set of texts. A small subtree is a tuple of whole texts, read from the offset `start`.

    Adding shares all but one path with the old set. `added` are the texts that came by `add`, as
    long as they are few and short. `recurs` is for the caller's use.
    """

    __slots__ = ("_edges", "_ends", "_start", "_texts", "_unadded", "added", "recurs")

    def __init__(self, texts: tuple[bytes, ...], start: int = 0) -> None:
        """The texts are canonical, and all differ."""
        self._texts: tuple[bytes, ...] | None = texts
        self._start = start
        self._edges: dict[int, Taken] | None = None
        self._ends = False  # only used without `_texts`
        self.size = len(texts)
        self.memo = None
        self.added: frozenset[bytes] | None = _NO_TEXTS
        self._unadded: Taken | None = None  # the set without those
        self.recurs: bool | None = None

    @property
    def edges(self) -> dict[int, "Taken"]:
        if self._edges is None:
            start = self._start
            groups: dict[int, list[bytes]] = {}
            for text in self._texts or ():
                if len(text) > start:
                    groups.setdefault(text[start], []).append(text)
            self._edges = {byte: Taken(tuple(texts), start + 1) for byte, texts in groups.items()}
        return self._edges

    @property
    def ends(self) -> bool:
        return self._ends if self._texts is None else self._start in map(len, self._texts)

    def _along(self, data: bytes) -> "Taken":
        node, done = self, 0
        while done < len(data) and (node.size > _BUCKET or node._edges is not None):
            node, done = node.edges.get(data[done], NONE), done + 1
        if done == len(data) or not node.size:
            return node
        data, start = data[done:], node._start
        texts = [text for text in node._texts or () if text.startswith(data, start)]
        return Taken(tuple(texts), start + len(data)) if texts else NONE

    def __contains__(self, text: bytes) -> bool:
        if self._texts is not None and self.size <= _BUCKET and not self._start:
            return escapes.respelled(text) in self._texts
        return self._along(escapes.respelled(text)).ends

    def add(self, text: bytes) -> "Taken":
        """Only for the root of a trie."""
        text = escapes.respelled(text)
        if text in self:
            return self
        path: list[Taken] = []
        node = self
        while len(path) < len(text) and (node._texts is None or node.size >= _BUCKET):
            path.append(node)
            node = node.edges.get(text[len(path) - 1], NONE)
        if node._texts is None:
            added = _branch(node.edges, node.size + 1, True)
        else:
            added = Taken((*node._texts, text), len(path))
        for byte, node in reversed(list(zip(text, path, strict=False))):
            added = _branch(node.edges | {byte: added}, node.size + 1, node.ends)
        few = self.added is not None and len(self.added) < _MOST_ADDED and len(text) < _LONG
        added.added = (self.added or _NO_TEXTS) | {text} if few else None
        added._unadded = (self._unadded or self) if few else None
        return added

    def key(self) -> Hashable:
        """Equal for equal small sets. Large ones are compared by identity."""
        return frozenset(self._texts) if self._texts is not None and self.size <= _BUCKET else self

    def within_a_token(self, index: TokenIndex) -> frozenset[bytes]:
        texts, start = self._texts, self._start
        if self._unadded and self.added and not index.closed_with_escapes:
            return self._unadded.within_a_token(index) | (index.closed & self.added)
        if texts is None:
            return super().within_a_token(index)
        if self.memo and (known := self.memo.get(index.closed_trie)) is not None:
            return known  # type: ignore[no-any-return]
        longest = start + index.horizon
        found = index.closed.intersection([text[start:] for text in texts if len(text) <= longest])
        if texts and index.closed_with_escapes:
            found = found.union(filter(self.__contains__, index.closed_with_escapes))
        if self.size > 1:
            self.memo = self.memo or {}
            self.memo[index.closed_trie] = found
        return found


def _branch(edges: dict[int, Taken], size: int, ends: bool) -> Taken:
    node = Taken(())
    node._texts, node._edges, node.size, node._ends = None, edges, size, ends
    return node


NONE = Taken(())


class AnyOrder(NamedTuple):
    """An object's members, each as a list of parts."""

    members: list[list["Part"]]
    separator: bytes = b","


class OneOf(NamedTuple):
    spellings: set[bytes]


Part = bytes | AnyOrder | OneOf
# The rest of a text, as a linked list: a part, how much of it is done, and what follows it.
# That is an offset for bytes, and a bit for each member of an object.
_Rest = tuple[Part, int, "_Rest | None"]


class TakenContainers(Rivals):
    """Arrays and objects as text without whitespace, with each object's keys in every order.

    A node's children are made when it is first visited, from those of the `older` node that it
    replaces and from the texts that are `new` since then.
    """

    __slots__ = ("_edges", "_new", "_older")

    def __init__(self, new: list[_Rest | None], older: "TakenContainers | None") -> None:
        self._new, self._older = new, older
        self._edges: dict[int, TakenContainers] | None = None if new else {}
        self.size = len(new) + (older.size if older else 0)
        self.memo = None

    @property
    def edges(self) -> dict[int, "TakenContainers"]:
        if self._edges is None:
            groups: dict[int, list[_Rest | None]] = {}
            node: TakenContainers | None = self
            while node and node._edges is None:
                for rest in filter(None, node._new):
                    for byte, following in _steps(rest):
                        groups.setdefault(byte, []).append(following)
                node = node._older
            known = node.edges if node else {}
            self._edges = known | {
                byte: TakenContainers(new, known.get(byte)) for byte, new in groups.items()
            }
        return self._edges

    def add(self, text: bytes) -> "TakenContainers":
        try:
            parts = _parts(json.loads(text, parse_int=_number, parse_float=_number))
        except (ValueError, RecursionError):  # a completion's stand-in text, or too deep to parse
            parts = [escapes.respelled(text)]
        return self.with_parts(parts)

    def with_parts(self, parts: Iterable[Part]) -> "TakenContainers":
        """`add`, for a value in other markup than JSON. No text among the parts is empty."""
        return TakenContainers([_linked(parts, None)], self)


NO_CONTAINERS = TakenContainers([], None)


def _number(text: str) -> bytes | OneOf:
    whole, _, fraction = text.partition(".")
    if not fraction.isdigit() or not fraction.endswith("0"):
        return text.encode()
    return OneOf({text.encode(), f"{whole}.{fraction.rstrip('0')}".rstrip(".").encode()})


def _parts(value: Any) -> list[Part]:
    if isinstance(value, bytes | OneOf):
        return [value]
    if isinstance(value, list):
        return [b"[", *[part for item in value for part in (b",", *_parts(item))][1:], b"]"]
    if isinstance(value, dict):
        members = [[*_parts(key), b":", *_parts(item)] for key, item in value.items()]
        return [b"{", AnyOrder(members), b"}"] if members else [b"{}"]
    return [json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace")]


def _linked(parts: Iterable[Part], rest: _Rest | None) -> _Rest:
    for part in reversed(list(parts)):
        rest = (part, 0, rest)
    assert rest
    return rest


def _steps(rest: _Rest) -> Iterator[tuple[int, _Rest | None]]:
    """Each byte that can come next, with what is left after it."""
    part, done, following = rest
    if isinstance(part, bytes):
        yield part[done], (part, done + 1, following) if done + 1 < len(part) else following
    elif isinstance(part, OneOf):
        for spelling in part.spellings:
            yield from _steps((spelling, 0, following))
    else:
        last = done.bit_count() + 1 == len(part.members)
        for index, member in enumerate(part.members):
            if not done >> index & 1:
                after = following if last else (part, done | 1 << index, following)
                if part.separator and not last:
                    after = (part.separator, 0, after)
                yield from _steps(_linked(member, after))
