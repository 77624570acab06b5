"""Positions inside a string or a number."""

from abc import abstractmethod
from collections.abc import Hashable, Iterable
from math import inf

from structgen.cursor.state import Signature, State, StateTable, Stretch, with_count
from structgen.limits import tick
from structgen.regex.lexeme import Lex
from structgen.regex.strings import Text
from structgen.schema.forms import ScalarForm
from structgen.schema.taken import NONE, Taken

QUOTE = ord('"')
# Stands for text that a token would add but that is not spelled out. No real text equals it.
UNSPELLED = b"\xff"


class Recorder(State):
    """A state that must be told the value before it, so that none comes twice."""

    taken: Taken

    @abstractmethod
    def record(self, text: bytes, form: ScalarForm | None) -> State | None:
        """`text` lacks a string's quotes if `form` is given."""


class Scalar(State):
    """`text` is kept only for a `Recorder`. `rivals` hold the rest of each value that the text
    may not become and still could; each ends in a quote, a number's too.
    """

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
        rivals: Taken = NONE,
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
    def closers(self) -> Iterable[int]:
        if not self.lex.accepting:
            return ()
        return self.form.quote or self.next.first

    def step(self, byte: int) -> State | None:
        lex = self.lex.step(byte)
        if lex is not None:
            return self._add(lex, self.lex.counts, bytes((byte,)))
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
                state = last and last.step(byte)
                return state and state.feed(data[index + 1 :])
            chars += lex.counts
            lex = following
        return self._add(lex, chars, data)

    def _add(self, lex: Lex, chars: int, data: bytes) -> "Scalar | None":
        state = self.skip(lex, chars, data)
        return state if state is None or not state.rivals.size or state.has_ending() else None

    def skip(self, lex: Lex, chars: int, data: bytes = UNSPELLED) -> "Scalar | None":
        """Move on by so many characters that lead to `lex`."""
        form = self.form
        count = form.count_after(self.count, lex, chars) if form.counted else 0
        if count is None:
            return None
        if self.text is not None:
            rivals = self.rivals.after(data) if self.rivals.size else NONE
            return Scalar(form, lex, count, self.next, self.text + data, rivals)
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
        return None if b'"' in self.rivals else self.next.record(self.text, self.form)

    def take_marker(self, name: bytes) -> State | None:
        """A key in markup may end at one."""
        return self.feed(name) if name[:1] == self.form.quote != b'"' else None

    def has_ending(self) -> bool:
        rivals = self.rivals
        return (
            not rivals.size
            or self.form.endless
            or can_differ(self.form, self.lex, self.count, rivals)
        )

    def _ending(self) -> bytes | None:
        queue = [(b"", self)]
        for path, state in queue:
            tick()
            missing = state.form.low - state.count
            ending = state.lex.ending(missing) if missing > 0 else state.lex.shortest
            if ending + b'"' not in state.rivals:
                return path + ending
            for byte in state.lex.first:
                lex, data = state.lex.step(byte), bytes((byte,))
                longer = state._add(lex, state.lex.counts, data) if lex else None
                if longer and not longer.rivals.size:
                    return path + data + longer.lex.ending(longer.form.low - longer.count)
                queue += [(path + data, longer)] if longer else []
        return None

    def stretch(self) -> Stretch | None:
        ending = self._ending()
        last = None if ending is None else self.feed(ending)
        closed = last.close() if isinstance(last, Scalar) else None
        if ending is None or closed is None:
            return None
        return ending + self.form.quote, closed

    def bounds(self, horizon: int) -> tuple[int, float]:
        """The least and the most characters still to come, as far as one token can tell."""
        form = self.form
        low, high = max(form.low - self.count, 0), form.high - self.count
        if isinstance(form.lexeme, Text) and form.lexeme.free:
            low = min(low, horizon + 1)
        return low, high if high <= horizon + form.lexeme.span + low else inf

    def signature(self, table: StateTable) -> Signature:
        key, form = table.key(self.next), self.form
        detail = self.next.detail
        bounds: Hashable = None
        if form.counted:
            bounds = self.bounds(table.horizon)
            if bounds != (max(form.low - self.count, 0), form.high - self.count):
                detail = with_count(self.count, detail)
        if self.text is None:
            return (form, self.lex, bounds, key), detail
        # Outputs meet in the text that they have in common with a rival, such as a key's name.
        detail = (self.text, *detail) if detail is not None and self.rivals.size else None
        if not form.endless:
            return (form, self.lex, bounds, key, self.text), detail
        # Only a rival that one token can spell out, quote and all, changes the mask.
        index = table.index
        near = self.rivals.within(index.closed, index.closed_trie)
        text = self.text if self.text in index.quoted else None
        return (form, self.lex, bounds, key, text, near), detail


def can_differ(form: ScalarForm, lex: Lex, count: int, rivals: Taken) -> bool:
    """Whether a value that has come so far can still end as none of the rivals does."""
    if rivals.memo is None:
        rivals.memo = {}
    pending = [(lex, count, rivals)] if (form, lex, count) not in rivals.memo else []
    while pending:
        tick()
        here, length, node = pending.pop()
        if here.accepting and length >= form.low and b'"' not in node:
            rivals.memo[form, lex, count] = True
            break
        for byte in here.first:
            after = here.step(byte)
            assert after
            longer = form.count_after(length, after, here.counts) if form.counted else 0
            if longer is not None:
                pending.append((after, longer, node.children.get(byte, NONE)))
                if not pending[-1][2].size:
                    return bool(rivals.memo.setdefault((form, lex, count), True))
    return bool(rivals.memo.setdefault((form, lex, count), False))
