"""What every position can do, and the table that tells equal positions."""

import itertools
import re
from abc import abstractmethod
from collections.abc import Hashable, Iterable, Set
from typing import Any

MAX_THREADS = 4096
_MAX_RUN = 128  # longer text is fed a byte at a time, since `feed` calls itself
_MAX_SHARED_COUNT = 512

# What a key leaves out of a state. None where that is one output's own, such as its text.
Detail = tuple[int, ...] | None
Signature = tuple[tuple[Hashable, ...], Detail]
Hop = tuple[bytes, "State"]

_keys = itertools.count()
_VALUE_MAY_BEGIN = re.compile(rb"[:,\[]").search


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


class State:
    """An immutable position. But for the guard's rare dead ends, each has a way to the end.

    The attributes from `key` on are filled in when they are first needed.
    """

    feeds_runs = False  # its `feed` is quicker than a byte at a time
    complete = False  # the document may end here
    key: int | None = None  # equal keys have equal masks
    detail: Detail = None
    jumps: dict[int, "State"] | None = None  # by token, for a state that outputs share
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
        """What decides the mask here, and what else there is to the state."""

    @abstractmethod
    def hop(self) -> Hop | None:
        """The first stretch of a short way to the end; None if none is found."""

    def feed(self, data: bytes) -> "State | None":
        state = self
        for index, byte in enumerate(data):
            if index and state.feeds_runs and len(data) <= _MAX_RUN:
                return state.feed(data[index:])
            following = state.step(byte)
            if following is None:
                return None
            state = following
        return state

    def threads(self) -> tuple["State", ...]:
        """The readings of the text so far that are still open."""
        return (self,)

    def strands(self) -> Iterable["State"]:
        """The threads, with those inside a watched value apart too."""
        return (self,)

    def local(self) -> Hashable:
        """Readings that are equal in this can share a state, with a union as its `next`."""
        return self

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


class End(State):
    complete = _planned = True
    first = b""

    def __init__(self) -> None:
        self._way = Way(b"", None)

    def step(self, byte: int) -> None:
        return None

    def signature(self, cursor: "Cursor") -> Signature:
        return (End,), ()

    def hop(self) -> None:
        return None


END = End()


class Union(State):
    def __init__(self, parts: tuple[State, ...]) -> None:
        self.parts = parts
        for part in parts:
            if part.complete:
                self.complete = True

    def step(self, byte: int) -> State | None:
        return union([part.step(byte) for part in self.parts])

    def feed(self, data: bytes) -> State | None:
        # Readings merge only where a value begins, so until then each can go its own way.
        if _VALUE_MAY_BEGIN(data):
            return super().feed(data)
        return union([part.feed(data) for part in self.parts])

    @property
    def first(self) -> Iterable[int]:
        return {byte: None for part in self.parts for byte in part.first}

    def threads(self) -> tuple[State, ...]:
        return self.parts

    def strands(self) -> Iterable[State]:
        return [strand for part in self.parts for strand in part.strands()]

    def signature(self, cursor: "Cursor") -> Signature:
        keys = [cursor.key(part) for part in self.parts]
        detail: Detail = ()
        for part in self.parts:
            detail = None if detail is None or part.detail is None else detail + part.detail
        return (Union, *keys), detail

    def hop(self) -> Hop | None:
        ways = [(way.length, i) for i, part in enumerate(self.parts) if (way := part.way())]
        return (b"", self.parts[min(ways)[1]]) if ways else None


def union(states: Iterable[State | None]) -> State | None:
    alive = [state for state in states if state is not None]
    if len(alive) < 2:
        return alive[0] if alive else None
    found: dict[Hashable, Any] = {}
    followers: dict[Hashable, list[State]] = {}
    for state in alive:
        for thread in state.threads():
            local = thread.local()
            if (twin := found.setdefault(local, thread)) is not thread:
                followers.setdefault(local, [twin.next]).append(thread.next)  # type: ignore[attr-defined]
    for local, following in followers.items():
        found[local] = found[local].followed_by(union(following))
    if len(found) > MAX_THREADS:
        raise OverflowError(f"the output fits over {MAX_THREADS} branches of the schema at once")
    parts: tuple[State, ...] = tuple(found.values())
    return parts[0] if len(parts) == 1 else Union(parts)


class Cursor:
    """One grammar's positions.

    Keys leave out what no single token can reach. For that the cursor is told the longest
    token's length, the most items that one can begin, and all text that one has before a quote.
    """

    def __init__(self, horizon: int, most_items: int, quoted: Set[bytes]) -> None:
        self.horizon = horizon
        self.most_items = most_items
        self.quoted = quoted
        self.sharing = False  # only worth its memory once a second output comes
        self.size = 0  # keys and shared states
        self._keys: dict[Hashable, int] = {}
        self._shared: dict[Hashable, State] = {}
        self._siblings: dict[Hashable, dict[Any, State]] = {}

    def key(self, state: State) -> int:
        key = state.key
        if key is None:
            signature, state.detail = state.signature(self)
            key = self._keys.get(signature)
            if key is None:
                key = self._keys[signature] = next(_keys)
                self.size += 1
            state.key = key
        return key

    def siblings(self, form: Hashable, following: State) -> dict[Any, State]:
        """One table for the shared states of one value."""
        return self._siblings.setdefault((form, following.key, following.detail), {})

    def settle(self, state: State) -> State:
        """The state, or an earlier one just like it, which remembers where tokens lead."""
        key = self.key(state)
        if state.detail is None or not self.sharing:
            return state
        shared = self._shared.setdefault((key, state.detail), state)
        if shared.jumps is None:
            shared.jumps = {}
            self.size += 1
        return shared


def with_count(count: int, detail: Detail) -> Detail:
    """Outputs share the states of short runs, and seldom meet far into a long one."""
    return None if detail is None or count > _MAX_SHARED_COUNT else (count, *detail)
