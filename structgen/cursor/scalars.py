"""Positions inside a string or a number."""

from abc import abstractmethod
from collections.abc import Hashable, Iterable, Iterator
from math import inf

from structgen.cursor.state import Signature, State, StateTable, Stretch, with_count
from structgen.limits import tick
from structgen.regex.lexeme import Lex
from structgen.regex.strings import Text
from structgen.schema.forms import ScalarForm

QUOTE = ord('"')
# Stands for text that a token would add but that is not spelled out. No real text equals it.
UNSPELLED = b"\xff"


class Recorder(State):
    """A state that must be told the value before it, so that none comes twice."""

    taken: tuple[bytes, ...]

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
        rivals: tuple[bytes, ...] = (),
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
        return state if state is None or not state.rivals or state.has_ending() else None

    def skip(
        self, lex: Lex, chars: int, data: bytes = UNSPELLED, rivals: list[bytes] | None = None
    ) -> "Scalar | None":
        """Move on by so many characters that lead to `lex`. `rivals` are those left, if known."""
        form = self.form
        count = form.count_after(self.count, lex, chars) if form.counted else 0
        if count is None:
            return None
        if self.text is None:
            return Scalar(form, lex, count, self.next)
        if rivals is None:
            rivals = [rival[len(data) :] for rival in self.rivals if rival.startswith(data)]
        return Scalar(form, lex, count, self.next, self.text + data, tuple(rivals))

    def close(self) -> State | None:
        """The state after the lexeme, and after its closing quote."""
        if not self.lex.accepting or self.count < self.form.low or b'"' in self.rivals:
            return None
        if self.text is None:
            return self.next
        assert isinstance(self.next, Recorder)
        return self.next.record(self.text, self.form)

    def take_marker(self, name: bytes) -> State | None:
        """A key in markup may end at one."""
        return self.feed(name) if name[:1] == self.form.quote != b'"' else None

    def has_ending(self) -> bool:
        return not self.rivals or self.form.endless or self._ending() is not None

    def _ending(self) -> bytes | None:
        queue = [(b"", self)]
        for path, state in queue:
            tick()
            missing = state.form.low - state.count
            ending = state.lex.ending(missing) if missing > 0 else state.lex.shortest
            if ending + b'"' not in state.rivals:
                return path + ending
            for data, longer in state._longer():
                if not longer.rivals:
                    return path + data + longer.lex.ending(longer.form.low - longer.count)
                queue.append((path + data, longer))
        return None

    def _longer(self) -> Iterator[tuple[bytes, "Scalar"]]:
        """Each next byte with its state. The rivals are dealt out once, as they may be many."""
        rivals: dict[bytes, list[bytes]] = {}
        for rival in self.rivals:
            rivals.setdefault(rival[:1], []).append(rival[1:])
        for byte in self.lex.first:
            lex, data = self.lex.step(byte), bytes((byte,))
            if lex and (longer := self.skip(lex, self.lex.counts, data, rivals.get(data, []))):
                yield data, longer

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
        if not form.endless:
            return (form, self.lex, bounds, key, self.text), None
        # Only a rival that one token can spell out, quote and all, changes the mask.
        near = frozenset([rival for rival in self.rivals if rival[:-1] in table.quoted])
        text = self.text if self.text in table.quoted else None
        return (form, self.lex, bounds, key, text, near), None
