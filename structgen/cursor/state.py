"""The interface of the cursor's states, unions of them, and the table that finds equal ones."""

import itertools
import re
from abc import abstractmethod
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

from structgen.lazy import lazy
from structgen.limits import tick
from structgen.untracked import untrack
from structgen.vocabulary.index import TokenIndex

MAX_ALTERNATIVES = 4096
MAX_RUN = 128  # longer text is fed a byte at a time, since `feed` calls itself
_MAX_SHARED_COUNT = 512
_BATCH = 32
_MAX_SEEN, _SEEN_WEIGHT = 1 << 14, 0.1  # hashes; and each one's memory, as a share of a state's
_FEW_KEYS = 4

# The part of a state that its key leaves out. States with equal keys and details are equal.
# None if the state holds something that outputs seldom share, such as its text.
Detail = tuple[Hashable, ...] | None
# The values that a key is made from, and the detail. A negative key is common to all grammars. A
# signature gets one if it starts with one, and must then hold no object of a single grammar.
Signature = tuple[tuple[Hashable, ...], Detail]
Stretch = tuple[bytes, "State"]  # the first bytes of a completion, and the state after them

COMMON = -1  # starts a common signature that depends on no other state
_own_keys, _common_keys = itertools.count(), itertools.count(-2, -1)
_VALUE_MAY_BEGIN = re.compile(rb"[:,\[]").search


class ByToken(bytes):
    """A stretch that is one token: any of the `ids` or, if `negated`, any other."""

    ids: frozenset[int]
    negated: bool

    @classmethod
    def of(cls, ids: frozenset[int], negated: bool) -> "ByToken":
        chunk = cls(b"\xfe")
        chunk.ids, chunk.negated = ids, negated
        return chunk


class Completion:
    """Bytes that end the document: a chunk, then the rest. `prices` is for the caller's use."""

    __slots__ = ("chunk", "length", "prices", "rest")

    def __init__(self, chunk: bytes, rest: "Completion | None") -> None:
        self.chunk = chunk
        self.rest = rest
        self.length: int = len(chunk) + (rest.length if rest else 0)
        self.prices: Any = None

    def text(self) -> bytes:
        chunks, completion = [self.chunk], self
        while completion.rest:
            completion = completion.rest
            chunks.append(completion.chunk)
        return b"".join(chunks)


class State:
    """An immutable position in a constraint. Each can reach a valid end, but for rare dead ends
    under the guard.

    The attributes from `key` on are filled in when they are first needed.
    """

    feeds_runs = False  # its `feed` is quicker than a byte at a time
    complete = False  # the document may end here
    key: int | None = None  # equal keys have equal masks
    detail: Detail = None
    transitions: dict[int, "State"] | None = None  # by token; only if outputs share the state
    forced: bytes | None = None
    is_deep = False  # closing must look at its budget again on arriving here
    reserving: Any = None  # closing's own completion from here, in a tuple
    _completion: Completion | None = None
    _planned = _interned = False

    @abstractmethod
    def step(self, byte: int) -> "State | None": ...

    @property
    @abstractmethod
    def first(self) -> Iterable[int]:
        """At least the bytes that `step` takes, whitespace between tokens aside."""

    @abstractmethod
    def signature(self, table: "StateTable") -> Signature:
        """The values that determine the mask, from which the key is made; and the detail."""

    @abstractmethod
    def stretch(self) -> Stretch | None:
        """The first part of a short completion. None if no completion is found."""

    def feed(self, data: bytes) -> "State | None":
        state = self
        for index, byte in enumerate(data):
            if index and state.feeds_runs and len(data) <= MAX_RUN:
                return state.feed(data[index:])
            following = state.step(byte)
            if following is None:
                return None
            state = following
        return state

    @property
    def plain_first(self) -> Iterable[int]:
        """`first`, without bytes that only start another JSON spelling of the same character."""
        return self.first

    @lazy
    def first_bytes(self) -> bytes:
        return bytes(sorted(set(self.first)))

    def take_marker(self, name: bytes) -> "State | None":
        """Step past a special token with this name. Only markup takes one, never a JSON value."""
        return None

    def take_token(self, token_id: int) -> "State | None":
        """Step past a token that is asked for by its id."""
        return None

    def alternatives(self) -> tuple["State", ...]:
        """The readings of the text so far that are still open."""
        return (self,)

    def parses(self) -> Iterable["State"]:
        """`alternatives`, with the alternatives inside each guarded value split up as well."""
        return (self,)

    def local(self) -> Hashable:
        """The state without its `next`. `union` merges alternatives that are equal in this."""
        return self

    def completion(self) -> Completion | None:
        stretches: list[tuple[State, bytes]] = []
        state: State | None = self
        while state is not None and not state._planned:
            chunk, following = state.stretch() or (b"", None)
            stretches.append((state, chunk))
            state = following
        completion = state._completion if state else None
        for state, chunk in reversed(stretches):
            completion = Completion(chunk, completion) if completion and chunk else completion
            state._completion, state._planned = completion, True
        return completion


class End(State):
    complete = _planned = True
    first = b""

    def __init__(self) -> None:
        self._completion = Completion(b"", None)

    def step(self, byte: int) -> None:
        return None

    def signature(self, table: "StateTable") -> Signature:
        return (COMMON, End), ()

    def stretch(self) -> None:
        return None


END = End()


class Union(State):
    """Several readings of the same text, as in an NFA."""

    def __init__(self, parts: tuple[State, ...]) -> None:
        self.parts = parts
        for part in parts:
            if part.complete:
                self.complete = True

    def step(self, byte: int) -> State | None:
        return union([part.step(byte) for part in _ticking(self.parts)])

    def feed(self, data: bytes) -> State | None:
        # Readings merge only where a value begins, so until then each can go its own way.
        if _VALUE_MAY_BEGIN(data):
            return super().feed(data)
        return union([part.feed(data) for part in _ticking(self.parts)])

    @property
    def first(self) -> Iterable[int]:
        return {byte: None for part in self.parts for byte in part.first}

    @property
    def plain_first(self) -> Iterable[int]:
        return {byte: None for part in self.parts for byte in part.plain_first}

    def alternatives(self) -> tuple[State, ...]:
        return self.parts

    def parses(self) -> Iterable[State]:
        found: list[State] = []
        for part in self.parts:
            found += part.parses()
        return found

    def signature(self, table: "StateTable") -> Signature:
        keys = [table.key(part) for part in _ticking(self.parts)]
        details = [part.detail for part in self.parts]
        distinct = frozenset(keys)
        base = max(distinct) if len(distinct) <= _FEW_KEYS else Union
        return (base, distinct), None if None in details else (tuple(keys), tuple(details))

    def stretch(self) -> Stretch | None:
        completions = [
            (completion.length, i)
            for i, part in enumerate(self.parts)
            if (completion := part.completion())
        ]
        return (b"", self.parts[min(completions)[1]]) if completions else None


def _ticking(states: Sequence[State]) -> Iterable[State]:
    """The states, with a check of the deadline between batches if they are many."""
    if len(states) <= _BATCH:
        return states
    return itertools.chain.from_iterable(_batches(states))


def _batches(states: Sequence[State]) -> Iterator[Sequence[State]]:
    for start in range(0, len(states), _BATCH):
        tick()
        yield states[start : start + _BATCH]


def union(states: Iterable[State | None]) -> State | None:
    """Alternatives that differ only in `next` become one state, with a union as its `next`."""
    alive = [state for state in states if state is not None]
    if len(alive) < 2:
        return alive[0] if alive else None
    one, other = alive[:2]
    nested = isinstance(one, Union) or isinstance(other, Union)
    if len(alive) == 2 and type(one) is not type(other) and not nested:
        return Union((one, other))
    found: dict[Hashable, Any] = {}
    followers: dict[Hashable, list[State]] = {}
    for state in _ticking(alive):
        for alternative in state.alternatives():
            local = alternative.local()
            if (twin := found.setdefault(local, alternative)) is not alternative:
                followers.setdefault(local, [twin.next]).append(alternative.next)  # type: ignore[attr-defined]
    for local, following in followers.items():
        tick()
        found[local] = found[local].followed_by(union(following))
    if len(found) > MAX_ALTERNATIVES:
        raise OverflowError(
            f"the output fits over {MAX_ALTERNATIVES} branches of the schema at once"
        )
    parts: tuple[State, ...] = tuple(found.values())
    return parts[0] if len(parts) == 1 else Union(parts)


class StateTable:
    """Gives one grammar's states their keys, and interns the states that outputs share.

    A key leaves out whatever no single token of the vocabulary can depend on. `common_keys` is the
    table of those that all grammars share.
    """

    def __init__(self, index: TokenIndex, common_keys: dict[Hashable, int]) -> None:
        self._common_keys = common_keys
        self.common_size = 0  # keys that this table added to those
        self.index = index
        self.horizon = index.horizon
        self.sharing = False  # only worth its memory once a second output comes
        self.size = 0.0  # keys and shared states
        self._keys: dict[Hashable, int] = {}
        self._shared: dict[Hashable, State] = {}
        self._siblings: dict[Hashable, dict[Any, State]] = {}
        self._seen: dict[int, None] = {}
        self.by_form: dict[Hashable, Any] = {}  # what signatures need to know about a form

    def key(self, state: State) -> int:
        key = state.key
        if key is None:
            signature, state.detail = state.signature(self)
            if type(base := signature[0]) is int and base < 0:
                key = self.common_key(signature)
            elif (key := self._keys.get(signature)) is None:
                key = self._keys[signature] = next(_own_keys)
                self.size += 1
            state.key = key
        return key

    def common_key(self, signature: tuple[Hashable, ...]) -> int:
        """A negative number for the values, which is quicker to compare than they are."""
        key = self._common_keys.get(signature)
        if key is None:
            key = self._common_keys[signature] = next(_common_keys)
            untrack(signature)
            self.common_size += 1
            self.size += 0.5
        return key

    def identity(self, state: State) -> State | None:
        """Stands for a state that has a key; None if it has no detail. Once outputs share, it is
        one object for all equal states.
        """
        if state.detail is None or not self.sharing:
            return None if state.detail is None else state
        found = self._shared.setdefault((state.key, state.detail), state)
        if found is state and not state._interned:
            state._interned = True
            self.size += 1
        return found

    def recurs(self, value: Hashable) -> bool:
        """Whether it was asked about before. A state that holds text is shared only then."""
        if not self.sharing:
            return False
        if (hashed := hash(value)) in self._seen:
            return True
        if len(self._seen) >= _MAX_SEEN:
            self.size -= _SEEN_WEIGHT * len(self._seen)
            self._seen.clear()
        self._seen[hashed] = None
        self.size += _SEEN_WEIGHT
        return False

    def tables(self) -> Iterable[dict[Any, Any]]:
        """Any of them may be emptied at any time."""
        return self._keys, self._shared, self._siblings, self._seen, self.by_form

    def siblings(self, form: Hashable, following: State) -> dict[Any, State]:
        """The shared states inside one scalar value, by lexeme state and length."""
        return self._siblings.setdefault((form, following.key, following.detail), {})

    def settle(self, state: State) -> State:
        """The shared state that equals this one, if there is to be one. It caches transitions."""
        self.key(state)
        if not self.sharing:
            if type(state) is not Union or len(state.parts) <= _BATCH:
                return state
            self.sharing = True  # such a step is slow, so even the first output shares
        if (shared := self.identity(state)) is None:
            return state
        if shared.transitions is None:
            shared.transitions = {}
        return shared


def with_count(count: int, detail: Detail) -> Detail:
    """The detail with a count added. States with a high count are too rare to share."""
    return None if detail is None or count > _MAX_SHARED_COUNT else (count, *detail)
