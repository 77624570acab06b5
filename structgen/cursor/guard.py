"""The guard's watch over an array or object that is judged when it closes."""

import heapq
import itertools
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import TypeGuard

from structgen.cursor.scalars import UNSPELLED, Recorder, Scalar
from structgen.cursor.spacing import BLANKS, Place, Spaced
from structgen.cursor.state import End, Signature, State, StateTable, Stretch
from structgen.limits import tick
from structgen.schema.evaluate import satisfies
from structgen.schema.shapes import Conjunction
from structgen.schema.taken import NONE, Taken
from structgen.schema.values import canonical

_SEARCH_STEPS = 1500  # positions that searches look at before they give up
_SAMPLES = 3  # bytes that they try where a string or number offers many
_MAX_DEPTH = 12  # guarded values, one inside another, that a way may pass through
_CHUNK = 512  # a long text is kept in pieces, which the positions along it share

_depth = ContextVar("depth", default=0)
_steps_left: ContextVar[Iterator[int] | None] = ContextVar("steps_left", default=None)


@contextmanager
def limited_search() -> Iterator[Iterator[int]]:
    """All searches for a way inside it share one budget, so that many cannot add up to a stall."""
    steps = _steps_left.get() or iter(range(_SEARCH_STEPS))
    token = _steps_left.set(steps)
    try:
        yield steps
    finally:
        _steps_left.reset(token)


class Verdict(End):
    """The end of a guarded value, which counts only if the value passes the checks."""

    def __init__(self, checks: Conjunction) -> None:
        super().__init__()
        self.checks = checks

    def signature(self, table: StateTable) -> Signature:
        return (Verdict, self.checks), ()


class Guard:
    """`taken` are the items that the value must differ from, if it must."""

    def __init__(self, following: State, taken: Taken | None) -> None:
        self.next = following
        self.taken = taken
        self.fresh: list[bytes] = []  # starts of values that differ from all that are taken
        self.last_closed: tuple[bytes, State | None] = (b"", None)

    def record(self, text: bytes) -> State | None:
        """The state after the item, which is taken as written and in its canonical spelling."""
        assert isinstance(self.next, Recorder)
        same = text if UNSPELLED in text else _canonical(text)
        if UNSPELLED not in text and self.taken is not None and same in self.taken:
            return None
        recorded = self.next.record(text, None)
        assert isinstance(recorded, Recorder)
        return recorded if same == text else recorded.record(same, None)


class Guarded(State):
    """`inner` follows the value alone, up to a `Verdict`.

    `earlier` and `text` are the value so far, without whitespace. `rivals` are the rest of
    the taken items that start the same way.
    """

    def __init__(
        self,
        guard: Guard,
        inner: State,
        text: bytes,
        rivals: Taken = NONE,
        earlier: tuple[bytes, ...] = (),
    ) -> None:
        self.guard = guard
        self.inner = inner
        self.rivals = rivals
        if len(text) > _CHUNK and not rivals.size:
            earlier, text = (*earlier, text), b""
        self.earlier = earlier
        self.text = text

    @property
    def first(self) -> Iterable[int]:
        return self.inner.first

    def parses(self) -> Iterable[State]:
        return map(self.around, self.inner.parses())

    def around(self, inner: State, added: bytes = b"") -> "Guarded":
        rivals = self.rivals.after(added) if self.rivals.size else NONE
        return Guarded(self.guard, inner, self.text + added, rivals, self.earlier)

    def step(self, byte: int) -> State | None:
        state = self._step(byte)
        return state.if_open() if self._is_inside(state) else state

    def _is_inside(self, state: State | None) -> TypeGuard["Guarded"]:
        return type(state) is Guarded and state.guard is self.guard

    def _step(self, byte: int) -> State | None:
        inner = self.inner.step(byte)
        if inner is None:
            return None
        if inner.complete:
            return self._close(inner, b"".join((*self.earlier, self.text, bytes((byte,)))))
        blank = byte in BLANKS and type(core(inner)) is Spaced
        return self.around(inner, b"" if blank else bytes((byte,)))

    def _close(self, ends: State, text: bytes) -> State | None:
        guard = self.guard
        if UNSPELLED not in text:
            verdicts = (end for end in ends.alternatives() if isinstance(end, Verdict))
            if not any(not end.checks or _passes(end.checks, text) for end in verdicts):
                return None
        if guard.taken is None:
            return guard.next
        closed = guard.last_closed
        if closed[0] != text:
            closed = guard.last_closed = text, guard.record(text)
        return closed[1]

    def if_open(self) -> "Guarded | None":
        """None if all that can follow repeats an earlier item."""
        if not self.rivals.size or any(text.startswith(self.text) for text in self.guard.fresh):
            return self
        pending = [self]
        for state in pending:
            tick()
            for byte in state._choices():
                following = state._step(byte)
                if self._is_inside(following) and following.rivals.size:
                    pending.append(following)
                elif following:
                    self.guard.fresh = [*self.guard.fresh[-3:], state.text]
                    return self
        return None

    def _choices(self) -> Iterator[int]:
        """Bytes to try in a search: no needless whitespace, and few of a scalar's many."""
        seen = set()
        for inner in map(core, self.parses()):
            choices = inner.first
            if isinstance(inner, Scalar):
                fresh = (byte for byte in inner.lex.first if inner.step(byte))
                samples = itertools.islice(fresh, _SAMPLES + len(self.rivals.children))
                choices = itertools.chain(samples, inner.closers, _owed_blanks(inner.next)[:1])
            elif blanks := _owed_blanks(inner):
                choices = blanks[:1]
            for byte in choices:
                if byte not in seen:
                    seen.add(byte)
                    yield byte

    def signature(self, table: StateTable) -> Signature:
        if self.text != UNSPELLED or self.earlier:
            return (object(),), None
        distinct = self.guard.taken is not None
        return (Guarded, distinct, table.key(self.inner), table.key(self.guard.next)), None

    def stretch(self) -> Stretch | None:
        """Try the value's own shortest endings, then those after ever longer detours."""
        if UNSPELLED in (text := b"".join((*self.earlier, self.text))):
            return Guarded(self.guard, self.inner, text.replace(UNSPELLED, b"1")).stretch()
        if (depth := _depth.get()) >= _MAX_DEPTH:
            return None
        token = _depth.set(depth + 1)
        try:
            return self._stretch()
        finally:
            _depth.reset(token)

    def _stretch(self) -> Stretch | None:
        tried = set()
        # An array that may close at once has that reading last.
        for part in reversed(self.inner.alternatives()):
            if completion := part.completion():
                tried.add(ending := completion.text())
                if len(ending) == 1 and (following := self._finish(ending)):
                    return ending, following
        for ending in sorted(tried, key=lambda ending: (len(ending), ending)):
            if following := self._finish(ending):
                return ending, following
        with limited_search() as steps:
            return self._search(steps, tried)

    def _search(self, steps: Iterator[int], tried: set[bytes]) -> Stretch | None:
        queue: list[tuple[int, int, bytes, Guarded]] = [(0, 0, b"", self)]
        while queue and next(steps, None) is not None:
            tick()
            _, _, path, state = heapq.heappop(queue)
            here = state.inner.completion()
            in_scalar = isinstance(core(state), Scalar)
            for byte, order in zip(state._choices(), steps, strict=False):
                longer = state._step(byte)
                if here and self._is_inside(longer) and (rest := longer.inner.completion()):
                    ending = path + bytes((byte,)) + rest.text()
                    if ending not in tried and (following := self._finish(ending)):
                        return ending, following
                    tried.add(ending)
                    # More filler in a scalar seldom changes a verdict that the first did not.
                    cost = len(ending) + 16 * (in_scalar and rest.length >= here.length)
                    heapq.heappush(queue, (cost, order, path + bytes((byte,)), longer))
        return None

    def _finish(self, ending: bytes) -> State | None:
        state: State | None = self
        for byte in ending:
            state = state._step(byte) if self._is_inside(state) else None
        return state


def _owed_blanks(state: State) -> bytes:
    if isinstance(state, Spaced):
        return state.lex.shortest
    return state.space.shortest if isinstance(state, Place) and state.spaced else b""


def core(state: State) -> State:
    """The innermost state of the first parse."""
    state = state.alternatives()[0]
    while type(state) is Guarded:
        state = state.inner.alternatives()[0]
    return state


def guards(parse: State) -> Iterator[Guarded]:
    while type(parse) is Guarded:
        yield parse
        parse = parse.inner


def rewrap(parse: State, inner: State, added: bytes = b"") -> State:
    """The parse with another core."""
    if type(parse) is Guarded:
        return parse.around(rewrap(parse.inner, inner, added), added)
    return inner


def blind(parse: State) -> State:
    """The parse with its guarded text forgotten: every value that it can close passes."""
    if type(parse) is Guarded:
        return Guarded(parse.guard, blind(parse.inner), UNSPELLED)
    return parse


def if_open(parse: State) -> State | None:
    """The check that `step` makes, for a parse that was moved by `rewrap`."""
    if type(parse) is not Guarded:
        return parse
    inner = if_open(parse.inner)
    return inner and parse.around(inner).if_open()


@lru_cache(maxsize=64)
def _canonical(text: bytes) -> bytes:
    try:
        return canonical(text)
    except ValueError:  # see `_passes`
        return text


@lru_cache(maxsize=64)
def _passes(checks: Conjunction, text: bytes) -> bool:
    try:
        value = json.loads(text)
    except ValueError:  # `stretch` put its stand-in in the middle of a character
        return True
    return satisfies(checks, value)
