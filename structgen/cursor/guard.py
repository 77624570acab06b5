"""Positions inside an array or object that is judged, from its text, when it closes."""

import heapq
import itertools
import json
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeGuard

from structgen.cursor.scalars import CHUNK, UNSPELLED, Recorder, Scalar
from structgen.cursor.spacing import BLANKS, Place, Spaced
from structgen.cursor.state import End, Signature, State, StateTable, Stretch
from structgen.lazy import lazy
from structgen.limits import tick
from structgen.schema.evaluate import satisfies
from structgen.schema.forms import Form
from structgen.schema.shapes import Conjunction
from structgen.schema.taken import NONE, Rivals

_SEARCH_STEPS = 1500  # positions that searches look at before they give up
_SAMPLES = 3  # bytes that they try where a string or number offers many
_MAX_DEPTH = 12  # guarded values, one inside another, that a completion may pass through
_LOOKAHEAD_STEPS = 5000  # after so many repeats of taken items, a new one is assumed to exist
_RECENT_CLOSES = 2  # each keeps its own version of the taken items alive
_OPEN = "open"  # the key of `if_open` in a memo

_depth = ContextVar("depth", default=0)
_steps_left: ContextVar[Iterator[int] | None] = ContextVar("steps_left", default=None)


@contextmanager
def limited_search() -> Iterator[Iterator[int]]:
    """All searches for a completion within this context share one budget of steps."""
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
    """What follows a guarded value. With `distinct`, that is a `Recorder` of the items so far.

    It reads JSON. `tags/guarded.py` has the guards for markup.
    """

    closers = b"]}"  # the bytes that can end the value
    span_blanks = b""  # whitespace that a span takes, and that is left out of the text

    def __init__(self, following: State, distinct: bool) -> None:
        self.next = following
        self.distinct = distinct
        self._closed: dict[Hashable, State | None] = {}

    @lazy
    def blind(self) -> "Guard":
        """The guard with no item taken."""
        if not (self.distinct and isinstance(self.next, Recorder)):
            return Guard(self.next, False)
        return Guard(self.next.forgetting(), False)

    @property
    def unrivalled(self) -> "Guard":
        """`blind`, for a value that already differs from every taken one."""
        return self.blind

    def is_blank(self, inner: State) -> bool:
        """Whether a blank that leads there stands between the value's tokens."""
        return type(inner) is Spaced

    def takes_marker(self, inner: State, name: bytes) -> bool:
        return False

    def close(self, text: bytes, verdicts: tuple[Conjunction, ...]) -> State | None:
        """The state after the value, if it passes one of the verdicts and is not taken."""
        closed = self._closed  # many tokens close the same text
        if (text, verdicts) not in closed:
            if len(closed) >= _RECENT_CLOSES:
                closed = self._closed = {}
            closed[text, verdicts] = self._close(text, verdicts)
        return closed[text, verdicts]

    def _close(self, text: bytes, verdicts: tuple[Conjunction, ...]) -> State | None:
        if UNSPELLED not in text and all(verdicts) and not _passes(verdicts, text):
            return None
        if self.distinct and isinstance(self.next, Recorder):
            return self.next.record(text, None)
        return self.next


class Guarded(State):
    """`inner` follows the value alone, up to a `Verdict`.

    `earlier` and `text` are the value so far, without whitespace. `rivals` are the taken items
    that start the same way. `forms` are those that the value was opened with, as long as `inner`
    holds all their readings. Then the forms and the text determine `inner`, so that results can
    be cached in the rivals.
    """

    def __init__(
        self,
        guard: Guard,
        inner: State,
        text: bytes,
        rivals: Rivals = NONE,
        earlier: tuple[bytes, ...] = (),
        forms: tuple[Form, ...] = (),
    ) -> None:
        self.guard = guard
        self.inner = inner
        self.rivals = rivals
        if len(text) > CHUNK:
            earlier, text = (*earlier, text), b""
        self.earlier = earlier
        self.text = text
        self.forms = forms

    @property
    def first(self) -> Iterable[int]:
        return self.inner.first

    @property
    def plain_first(self) -> Iterable[int]:
        return self.inner.plain_first

    def parses(self) -> Iterable[State]:
        return [
            self if inner is self.inner else self.around(inner) for inner in self.inner.parses()
        ]

    def around(self, inner: State, added: bytes = b"", forms: tuple[Form, ...] = ()) -> "Guarded":
        rivals = self.rivals.after(added) if self.rivals.size else NONE
        return Guarded(self.guard, inner, self.text + added, rivals, self.earlier, forms)

    def step(self, byte: int) -> State | None:
        state = self.step_unchecked(byte)
        return state.if_open() if self.is_inside(state) else state

    def take_marker(self, name: bytes) -> State | None:
        return self.feed(name) if self.guard.takes_marker(self.inner, name) else None

    def is_inside(self, state: State | None) -> TypeGuard["Guarded"]:
        return type(state) is Guarded and state.guard is self.guard

    def step_unchecked(self, byte: int) -> State | None:
        """`step`, without asking whether the value can still differ from the taken ones."""
        inner = self.inner.step(byte)
        if inner is None:
            return None
        if inner.complete:
            verdicts = tuple(end.checks for end in inner.alternatives() if isinstance(end, Verdict))
            return self.guard.close(b"".join((*self.earlier, self.text, bytes((byte,)))), verdicts)
        blank = byte in BLANKS and self.guard.is_blank(core(inner))
        return self.around(inner, b"" if blank else bytes((byte,)), self.forms)

    def memo(self) -> dict[Hashable, Any]:
        """A cache for what depends on `inner` and the rivals alone."""
        if not self.forms:
            return {}
        if self.rivals.memo is None:
            self.rivals.memo = {}
        # The rivals do not show whitespace or the choice of escapes; the lexeme's state does.
        place = (self.forms, getattr(core(self), "lex", None))
        memo: dict[Hashable, Any] = self.rivals.memo.setdefault(place, {})
        return memo

    def if_open(self) -> "Guarded | None":
        """None if all that can follow repeats an earlier item."""
        if not self.rivals.size:
            return self
        memo = self.memo()
        if _OPEN not in memo:
            self._search_for_new(memo)
        return self if memo[_OPEN] else None

    def _search_for_new(self, memo: dict[Hashable, Any]) -> None:
        """A depth-first search for text that no rival has. It notes each position's result."""
        stack, steps = [(memo, self._followers())], 0
        while stack:
            tick()
            state = next(stack[-1][1], None)
            if state is None:
                stack.pop()[0][_OPEN] = False
                continue
            steps += 1
            if not self.is_inside(state) or not state.rivals.size or steps > _LOOKAHEAD_STEPS:
                break
            if _OPEN not in (known := state.memo()):
                stack.append((known, state._followers()))
            elif known[_OPEN]:
                break
        for known, _ in stack:
            known[_OPEN] = True

    def _followers(self) -> Iterator[State]:
        """The states one byte on, first those that no rival shares."""
        choices = sorted(self._choices(), key=self.rivals.first.__contains__)
        return filter(None, map(self.step_unchecked, choices))

    def _choices(self) -> Iterator[int]:
        """Bytes to try in a search: no needless whitespace, and few of a scalar's many."""
        seen = set()
        for inner in map(core, self.parses()):
            choices = inner.plain_first
            if isinstance(inner, Scalar) and self.guard.is_blank(inner):
                choices = inner.closers
            elif isinstance(inner, Scalar):
                lex = inner.lex
                inside = (byte for byte in choices if lex.step(byte) and inner.step(byte))
                samples = itertools.islice(inside, _SAMPLES + len(self.rivals.first) - 1)
                choices = itertools.chain(samples, inner.closers, owed_blanks(inner.next)[:1])
            elif blanks := owed_blanks(inner):
                choices = blanks[:1]
            for byte in choices:
                if byte not in seen:
                    seen.add(byte)
                    yield byte

    def signature(self, table: StateTable) -> Signature:
        if self.text != UNSPELLED or self.earlier:
            return (object(),), None
        guard = self.guard
        keys = table.key(self.inner), table.key(guard.next)
        return (Guarded, guard.distinct, guard.closers, *keys), None

    def stretch(self) -> Stretch | None:
        """Try the value's shortest endings first, and then search best-first for longer ones."""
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
                longer = state.step_unchecked(byte)
                if here and self.is_inside(longer) and (rest := longer.inner.completion()):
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
            state = state.step_unchecked(byte) if self.is_inside(state) else None
        return state


def owed_blanks(state: State) -> bytes:
    """The whitespace that must come before the next token of JSON."""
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
    """The parse with its innermost state replaced, after the text `added`."""
    if type(parse) is Guarded:
        return parse.around(rewrap(parse.inner, inner, added), added)
    return inner


def blind(parse: State) -> State:
    """The parse with its guarded text and taken items forgotten, so that any value may close."""
    if type(parse) is Guarded:
        guard = parse.guard.blind if parse.rivals.size else parse.guard.unrivalled
        return Guarded(guard, blind(parse.inner), UNSPELLED)
    return parse


def if_open(parse: State) -> State | None:
    """The check that `step` makes, for a parse that was moved by `rewrap`."""
    if type(parse) is not Guarded:
        return parse
    inner = if_open(parse.inner)
    return inner and parse.around(inner).if_open()


def _passes(verdicts: Iterable[Conjunction], text: bytes) -> bool:
    try:
        value = json.loads(text)
    except ValueError:  # `stretch` put its stand-in in the middle of a character
        return True
    return any(satisfies(checks, value) for checks in verdicts)
