"""What every position can do, and the table that tells equal positions."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Set
from typing import Any

MAX_THREADS = 4096

Signature = tuple[tuple[Hashable, ...], bool]
Hop = tuple[bytes, "State"]

_keys = itertools.count()


class Way:
    """Bytes that end the document: a chunk, then the rest. `prices` is for the caller's use."""

    __slots__ = ("chunk", "length", "prices", "rest")

    def __init__(self, chunk: bytes, rest: "Way | None") -> None:
        self.chunk = chunk
        self.rest = rest
        self.length: int = len(chunk) + (rest.length if rest else 0)
        self.prices: Any = None

    def text(self) -> bytes:
        chunks, way = [self.chunk], self
        while way.rest:
            way = way.rest
            chunks.append(way.chunk)
        return b"".join(chunks)


class State(ABC):
    """An immutable position. But for the guard's rare dead ends, each has a way to the end.

    The attributes from `key` on are filled in when they are first needed.
    """

    complete = False  # the document may end here
    key: int | None = None  # equal keys have equal masks
    exact = False  # equal keys also have equal futures
    jumps: dict[int, "State"] | None = None
    forced: bytes | None = None
    _way: Way | None = None
    _planned = False

    @abstractmethod
    def step(self, byte: int) -> "State | None": ...

    @property
    @abstractmethod
    def first(self) -> Iterable[int]:
        """At least the bytes that `step` takes, whitespace between tokens aside."""

    @abstractmethod
    def signature(self, cursor: "Cursor") -> Signature:
        """What decides the mask here, and whether that is all there is to the state."""

    @abstractmethod
    def hop(self) -> Hop | None:
        """The first stretch of a short way to the end; None if none is found."""

    def feed(self, data: bytes) -> "State | None":
        state: State | None = self
        for byte in data:
            if state is None:
                break
            state = state.step(byte)
        return state

    def threads(self) -> tuple["State", ...]:
        """The readings of the text so far that are still open."""
        return (self,)

    def way(self) -> Way | None:
        hops: list[tuple[State, bytes]] = []
        state: State | None = self
        while state is not None and not state._planned:
            chunk, following = state.hop() or (b"", None)
            hops.append((state, chunk))
            state = following
        way = state._way if state else None
        for state, chunk in reversed(hops):
            way = Way(chunk, way) if way and chunk else way
            state._way, state._planned = way, True
        return way


class _End(State):
    complete = exact = _planned = True
    key = next(_keys)
    first = b""

    def __init__(self) -> None:
        self._way = Way(b"", None)

    def step(self, byte: int) -> None:
        return None

    def signature(self, cursor: "Cursor") -> Signature:
        return (), True

    def hop(self) -> None:
        return None


END = _End()


class Union(State):
    def __init__(self, parts: tuple[State, ...]) -> None:
        self.parts = parts
        self.complete = any(part.complete for part in parts)

    def step(self, byte: int) -> State | None:
        return union([part.step(byte) for part in self.parts])

    @property
    def first(self) -> Iterable[int]:
        return {byte: None for part in self.parts for byte in part.first}

    def threads(self) -> tuple[State, ...]:
        return self.parts

    def signature(self, cursor: "Cursor") -> Signature:
        keys = tuple(cursor.key(part) for part in self.parts)
        return (Union, *keys), all(part.exact for part in self.parts)

    def hop(self) -> Hop | None:
        ways = [(way.length, i) for i, part in enumerate(self.parts) if (way := part.way())]
        return (b"", self.parts[min(ways)[1]]) if ways else None


class Mergeable(State):
    """A state that readings can share when they differ only in what comes after it."""

    next: State

    @abstractmethod
    def local(self) -> Hashable: ...

    @abstractmethod
    def followed_by(self, following: State) -> State: ...


def union(states: Iterable[State | None]) -> State | None:
    alive = [state for state in states if state is not None]
    if len(alive) < 2:
        return alive[0] if alive else None
    groups: dict[Hashable, list[State]] = {}
    for thread in dict.fromkeys(thread for state in alive for thread in state.threads()):
        groups.setdefault(thread.local() if isinstance(thread, Mergeable) else thread, []).append(
            thread
        )
    if len(groups) > MAX_THREADS:
        raise OverflowError(f"the output fits over {MAX_THREADS} branches of the schema at once")
    parts = tuple(group[0] if len(group) == 1 else _merge(group) for group in groups.values())
    return parts[0] if len(parts) == 1 else Union(parts)


def _merge(group: list[Any]) -> Any:
    following = union(state.next for state in group)
    assert following
    if following is group[0].next:
        return group[0]
    return group[0].followed_by(following)


class Cursor:
    """One grammar's positions.

    Keys leave out what no single token can reach. For that the cursor is told the longest
    token's length, and `quoted`: all text that stands just before a quote in some token.
    """

    def __init__(self, horizon: int, quoted: Set[bytes]) -> None:
        self.horizon = horizon
        self.quoted = quoted
        self._keys: dict[Hashable, int] = {}
        self._twins: dict[int, State] = {}

    def __len__(self) -> int:
        return len(self._keys)

    def key(self, state: State) -> int:
        if state.key is None:
            signature, state.exact = state.signature(self)
            state.key = self._keys.setdefault((signature, state.exact), next(_keys))
        return state.key

    def settle(self, state: State) -> State:
        """The state, or an earlier one just like it, which remembers where tokens lead."""
        key = self.key(state)
        return self._twins.setdefault(key, state) if state.exact else state
