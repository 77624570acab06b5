"""The guard's watch over an array or object that is judged when it closes."""

import heapq
import itertools
import json
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from structgen.limits import tick
from structgen.schema.cursor.scalars import UNSPELLED, Recorder, Scalar
from structgen.schema.cursor.spacing import BLANKS, Spaced
from structgen.schema.cursor.state import END, Cursor, Hop, Signature, State, union
from structgen.schema.evaluate import satisfies
from structgen.schema.shapes import Conjunction
from structgen.schema.values import canonical

_MAX_TRIES = 200  # endings that a search looks at before it gives up
_SAMPLES = 3  # bytes that it tries where a string or number offers many


class _Watch(NamedTuple):
    checks: Conjunction
    next: State
    taken: tuple[bytes, ...] | None  # the items that the value must differ from, if it must


class Watched(State):
    """`inner` follows the value alone; `text` is the value so far, without whitespace.

    `rivals` are the taken items that start with the same text.
    """

    def __init__(self, watch: _Watch, inner: State, text: bytes, rivals: tuple[bytes, ...]) -> None:
        self.watch = watch
        self.inner = inner
        self.text = text
        self.rivals = tuple(rival for rival in rivals if rival.startswith(text))

    @classmethod
    def start(
        cls,
        inner: State,
        text: bytes,
        checks: Conjunction,
        following: State,
        taken: tuple[bytes, ...] | None,
    ) -> State | None:
        return cls(_Watch(checks, following, taken), inner, text, taken or ())._if_open()

    @property
    def first(self) -> Iterable[int]:
        return self.inner.first

    def threads(self) -> tuple[State, ...]:
        parts = self.inner.threads()
        return (self,) if len(parts) == 1 else tuple(self.around(part) for part in parts)

    def around(self, inner: State, added: bytes = b"") -> "Watched":
        return Watched(self.watch, inner, self.text + added, self.rivals)

    def step(self, byte: int) -> State | None:
        state = self._step(byte)
        if isinstance(state, Watched) and state.watch is self.watch and state.rivals:
            return union([state.around(thread)._if_open() for thread in state.inner.threads()])
        return state

    def _step(self, byte: int) -> State | None:
        inner = self.inner.step(byte)
        if inner is END:
            return self._close(self.text + bytes((byte,)))
        if inner is None:
            return None
        blank = byte in BLANKS and isinstance(core(inner.threads()[0]), Spaced)
        return self.around(inner, b"" if blank else bytes((byte,)))

    def _close(self, text: bytes) -> State | None:
        checks, following, taken = self.watch
        if UNSPELLED not in text:
            if checks and not _passes(checks, text):
                return None
            if taken and _canonical(text) in taken:
                return None
        if taken is None:
            return following
        assert isinstance(following, Recorder)
        recorded = following.record(text, None)
        if UNSPELLED in text or _canonical(text) == text:
            return recorded
        assert isinstance(recorded, Recorder)
        return recorded.record(_canonical(text), None)

    def _if_open(self) -> "Watched | None":
        """None if all that can follow repeats an earlier item."""
        if not self.rivals or isinstance(core(self.inner), Scalar):
            return self
        pending = [self]
        for state in pending:
            tick()
            for byte in state._choices():
                following = state._step(byte)
                if isinstance(following, Watched) and following.watch is self.watch:
                    if not following.rivals:
                        return self
                    pending.append(following)
                elif following:
                    return self
        return None

    def _choices(self) -> list[int]:
        """Bytes to try in a search: no needless whitespace, and few of a scalar's many."""
        found: dict[int, None] = {}
        for thread in self.inner.threads():
            inner = core(thread)
            if isinstance(inner, Scalar):
                ends = list(inner.first)[len(inner.lex.first) :]
                fresh = (byte for byte in inner.lex.first if inner.step(byte))
                count = _SAMPLES + len(self.rivals)
                found.update(dict.fromkeys((*ends, *itertools.islice(fresh, count))))
            else:
                found.update(dict.fromkeys(thread.first))
            hop = inner.hop()
            found.update(dict.fromkeys(hop[0][:1] if hop else b""))
        return list(found)

    def signature(self, cursor: Cursor) -> Signature:
        watch = self.watch
        return (watch.checks, self.text, cursor.key(self.inner), cursor.key(watch.next)), False

    def hop(self) -> Hop | None:
        """Try the value's own shortest ending, then those after ever longer detours."""
        if UNSPELLED in self.text:
            return Watched(self.watch, self.inner, self.text.replace(UNSPELLED, b"1"), ()).hop()
        order = itertools.count(1)
        queue: list[tuple[int, int, bytes, Watched]] = [(0, 0, b"", self)]
        tried: set[bytes] = set()
        while queue and len(tried) < _MAX_TRIES:
            tick()
            _, _, path, state = heapq.heappop(queue)
            way = state.inner.way()
            if way is None:
                continue
            if (ending := path + way.text()) not in tried:
                tried.add(ending)
                if following := self._finish(ending):
                    return ending, following
            for byte in state._choices():
                longer = state._step(byte)
                if isinstance(longer, Watched) and longer.watch is self.watch:
                    rest = longer.inner.way()
                    # A filler in a scalar seldom changes a verdict that one before it did not.
                    detour = 8 * isinstance(core(state.inner.threads()[0]), Scalar)
                    if rest:
                        cost = len(path) + rest.length + detour * (rest.length >= way.length)
                        heapq.heappush(queue, (cost, next(order), path + bytes((byte,)), longer))
        return None

    def _finish(self, ending: bytes) -> State | None:
        state: State | None = self
        for byte in ending:
            state = state._step(byte) if isinstance(state, Watched) else None
        return state


def core(state: State) -> State:
    """The innermost state of one thread."""
    while isinstance(state, Watched):
        state = state.inner.threads()[0]
    return state


def rewrap(state: State, inner: State, added: bytes = b"") -> State:
    """The thread with another core."""
    if isinstance(state, Watched):
        return state.around(rewrap(state.inner, inner, added), added)
    return inner


def if_open(state: State) -> State | None:
    """The check that `step` makes, for a thread that was moved by `rewrap`."""
    if not isinstance(state, Watched):
        return state
    inner = if_open(state.inner)
    return inner and union([state.around(thread)._if_open() for thread in inner.threads()])


# Text that is no JSON had a stand-in put in the middle of a character, for a way's estimate.


@lru_cache(maxsize=64)
def _canonical(text: bytes) -> bytes:
    try:
        return canonical(text)
    except ValueError:
        return text


@lru_cache(maxsize=64)
def _passes(checks: Conjunction, text: bytes) -> bool:
    try:
        value = json.loads(text)
    except ValueError:
        return True
    return satisfies(checks, value)
