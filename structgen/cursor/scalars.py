"""Positions inside a string or a number."""

from abc import abstractmethod
from collections.abc import Iterable
from math import inf

from structgen.cursor.state import Signature, State, StateTable, Stretch, with_count
from structgen.limits import tick
from structgen.regex.lexeme import Lex
from structgen.regex.strings import Text
from structgen.regex.terms import NOTHING
from structgen.schema.escapes import split_unfinished
from structgen.schema.forms import ScalarForm
from structgen.schema.taken import NONE, Rivals, Taken

QUOTE = ord('"')
# Stands for text that a token would add but that is not spelled out. No real text equals it.
UNSPELLED = b"\xff"
CHUNK = 256  # a long text is kept in pieces of this size, which the positions along it share
_UNBOUNDED: tuple[int, float] = 0, inf
_ROOM = 2  # characters of free text, which have more values than an output can use up


class Recorder(State):
    """The state after a value that must not repeat. It adds the value to those that are taken."""

    taken: Taken

    @abstractmethod
    def record(self, text: bytes, form: ScalarForm | None) -> State | None:
        """`text` lacks a string's quotes if `form` is given. None if it is taken."""

    def forgetting(self) -> State:
        """The same position with nothing taken."""
        raise NotImplementedError


class Scalar(State):
    """Inside a string or number. Its text is kept only if `next` is a `Recorder`.

    `text` is the end of that text, and `earlier` the pieces before it, if it is long. `rivals`
    are the taken values that it could still become; each ends in a quote, a number's too.
    """

    earlier: tuple[bytes, ...] = ()
    feeds_runs = True
    # The shared states of this same value, by lexeme state and count.
    siblings: dict[tuple[Lex, int], State] | None = None

    def __init__(
        self,
        form: ScalarForm,
        lex: Lex,
        count: int,
        following: State,
        text: bytes | None = None,
        rivals: Rivals = NONE,
    ) -> None:
        self.form = form
        self.lex = lex
        self.count = count
        self.next = following
        self.text = text
        self.rivals = rivals
        if following.complete and not form.quoted:
            self.complete = lex.accepting and count >= form.low

    @property
    def first(self) -> Iterable[int]:
        return (*self.lex.first, *self.closers)

    @property
    def plain_first(self) -> Iterable[int]:
        text = self.form.lexeme
        if isinstance(text, Text) and text.avoided is not NOTHING:
            return self.first  # an escape may be the only way past banned text
        return (*self.lex.plain_first, *self.closers)

    @property
    def closers(self) -> Iterable[int]:
        if not self.lex.accepting:
            return ()
        return self.form.quote or self.next.first

    def step(self, byte: int) -> State | None:
        lex = self.lex.step(byte)
        if lex is not None:
            return self._add(lex, self.lex.counts, bytes((byte,)))
        return self._leave(byte)

    def _leave(self, byte: int) -> State | None:
        if self.form.quoted:
            return self.close() if byte == self.form.quote[0] else None
        closed = self.close()
        return closed and closed.step(byte)

    def feed(self, data: bytes) -> State | None:
        lex, chars = self.lex, 0
        for index, byte in enumerate(data):
            following = lex.moves.get(byte) or lex.step(byte)
            if following is None:
                last = self._add(lex, chars, data[:index]) if index else self
                state, rest = last and last._leave(byte), data[index + 1 :]
                return state.feed(rest) if state and rest else state
            chars += lex.counts
            lex = following
        if lex is self.lex and self.text is None and not self.form.counted:
            return self
        return self._add(lex, chars, data)

    def _add(self, lex: Lex, chars: int, data: bytes) -> "Scalar | None":
        state = self.skip(lex, chars, data)
        return state if state is None or not state.rivals.size or state.has_ending() else None

    def skip(self, lex: Lex, chars: int, data: bytes = UNSPELLED) -> "Scalar | None":
        """The state after `chars` more characters, which lead to `lex`. None if it is too long."""
        form = self.form
        count = form.count_after(self.count, lex, chars) if form.counted else 0
        if count is None:
            return None
        if self.text is not None:
            rivals = self.rivals.after(data) if self.rivals.size else NONE
            text, earlier = self.text + data, self.earlier
            if len(text) > 2 * CHUNK:
                earlier, text = (*earlier, text[:-CHUNK]), text[-CHUNK:]
            state = Scalar(form, lex, count, self.next, text, rivals)
            if earlier:
                state.earlier = earlier
            return state
        if lex is self.lex and count == self.count:
            return self
        return Scalar(form, lex, count, self.next)

    def close(self) -> State | None:
        """The state after the lexeme, and after its closing quote."""
        if not self.lex.accepting or self.count < self.form.low:
            return None
        if self.text is None:
            return self.next
        assert isinstance(self.next, Recorder)
        if self.rivals.size and b'"' in self.rivals:
            return None
        return self.next.record(b"".join((*self.earlier, self.text)), self.form)

    def take_marker(self, name: bytes) -> State | None:
        """In markup, a special token can end a key."""
        return self.feed(name) if name[:1] == self.form.quote != b'"' else None

    def has_ending(self) -> bool:
        rivals = self.rivals
        return (
            not rivals.size
            or self.form.endless
            or can_differ(self.form, self.lex, self.count, rivals)
        )

    def _ending(self) -> bytes | None:
        """A short rest that makes no rival, by a breadth-first search along the rivals."""
        form = self.form
        queue, seen = [(b"", self.lex, self.count, self.rivals)], set()
        for path, lex, count, rivals in queue:
            tick()
            if (place := (lex, count, rivals)) in seen:
                continue  # another spelling of the same text
            seen.add(place)
            ending = lex.ending(form.low - count) if count < form.low else lex.shortest
            if ending + b'"' not in rivals:
                return path + ending
            for byte in lex.first:
                after = lex.step(byte)
                assert after
                longer = form.count_after(count, after, lex.counts) if form.counted else 0
                if longer is None:
                    continue
                if not (rest := rivals.child(byte)).size:
                    return path + bytes((byte,)) + after.ending(form.low - longer)
                queue.append((path + bytes((byte,)), after, longer, rest))
        return None

    def stretch(self) -> Stretch | None:
        ending = self._ending()
        last = None if ending is None else self.feed(ending)
        closed = last.close() if isinstance(last, Scalar) else None
        if ending is None or closed is None:
            return None
        return ending + self.form.quote, closed

    def bounds(self, horizon: int) -> tuple[int, float]:
        """The least and the most characters still to come, without limits that no token reaches."""
        form = self.form
        low, high = max(form.low - self.count, 0), form.high - self.count
        if isinstance(form.lexeme, Text) and form.lexeme.free:
            low = min(low, horizon + 1)
        return low, high if high <= horizon + form.lexeme.span + low else inf

    def signature(self, table: StateTable) -> Signature:
        key, form = self.next.key or table.key(self.next), self.form
        detail = None if self.next.detail is None else (form, *self.next.detail)
        bounds = _UNBOUNDED
        if form.counted:
            bounds = self.bounds(table.horizon)
            if bounds != (max(form.low - self.count, 0), form.high - self.count):
                detail = with_count(self.count, detail)
        if self.text is None:
            return (key, self.lex, form.quote, bounds), detail
        detail = None if detail is None or self.earlier else (self.text, *detail)
        if detail and self.text and not self.rivals.size and not table.recurs(detail):
            detail = None
        if not form.endless and (self.rivals.size or not self._has_countless_endings()):
            return (form, self.lex, bounds, key, object() if self.earlier else self.text), detail
        # Only a rival that one token can spell out, quote and all, changes the mask.
        index = table.index
        near = self.rivals.within_a_token(index)
        echoed = not self.earlier and split_unfinished(self.text)[0] in index.quoted
        return (key, form, self.lex, bounds, self.text if echoed else None, near), detail

    def _has_countless_endings(self) -> bool:
        """If so, taking this string leaves a way on from each of its prefixes."""
        text = self.form.lexeme
        if not (self.form.quoted and isinstance(text, Text)):
            return False
        if self.form.high < inf:
            return text.free and self.count + _ROOM <= self.form.high
        return self.lex in self.lex.moves.values()


def can_differ(form: ScalarForm, lex: Lex, count: int, rivals: Rivals) -> bool:
    """Whether a value that has come so far can still end as none of the rivals does."""
    if rivals.memo is None:
        rivals.memo = {}
    found: bool | None = rivals.memo.get((form, lex, count))
    if found is None:
        found = rivals.memo[form, lex, count] = _can_differ(form, lex, count, rivals)
    return found


def _can_differ(form: ScalarForm, lex: Lex, count: int, rivals: Rivals) -> bool:
    pending, seen = [(lex, count, rivals)], set()
    while pending:
        tick()
        here, length, node = pending.pop()
        if here.accepting and length >= form.low and b'"' not in node:
            return True
        for byte in here.first:
            after = here.step(byte)
            assert after
            longer = form.count_after(length, after, here.counts) if form.counted else 0
            if longer is not None:
                if not (child := node.child(byte)).size:
                    return True
                if (place := (after, longer, child)) not in seen:
                    seen.add(place)
                    pending.append(place)
    return False
