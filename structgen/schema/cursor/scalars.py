"""Positions inside a string, a number, or a word from a fixed list."""

from abc import abstractmethod
from collections.abc import Hashable, Iterable
from math import inf
from typing import Protocol

from structgen.limits import tick
from structgen.schema.cursor.state import Cursor, Hop, Signature, State, with_count
from structgen.schema.forms import ScalarForm
from structgen.schema.lexemes.lexeme import Lex
from structgen.schema.lexemes.strings import Text
from structgen.schema.trie import Trie

QUOTE = ord('"')
# Stands for text that a token would add but that is not spelled out. No real text equals it.
UNSPELLED = b"\xff"


class Recorder(State):
    """A state that must be told the value before it, so that none comes twice."""

    taken: tuple[bytes, ...]

    @abstractmethod
    def record(self, text: bytes, form: ScalarForm | None) -> State | None:
        """`text` lacks a string's quotes if `form` is given."""


class WordList(Protocol):
    @property
    def texts(self) -> list[bytes]: ...


class Word(State):
    """Part of the way through one of the words whose bits are in `allowed`."""

    def __init__(self, form: WordList, trie: Trie, allowed: int, following: State) -> None:
        self.form = form
        self.trie = trie
        self.allowed = allowed  # negative if it only leaves out some
        self.next = following

    @property
    def first(self) -> Iterable[int]:
        return self.trie.children

    def step(self, byte: int) -> State | None:
        child = self.trie.children.get(byte)
        if child is None or (self.allowed != -1 and not child.bits & self.allowed):
            return None
        if child.values:
            return self.finish(child.values[0])
        return type(self)(self.form, child, self.allowed, self.next)

    def finish(self, index: int) -> State | None:
        return self.next

    def signature(self, cursor: Cursor) -> Signature:
        return (type(self), self.trie, self.allowed, cursor.key(self.next)), self.next.detail

    def hop(self) -> Hop | None:
        rest, index = self.trie.shortest
        if not self.allowed >> index & 1:
            allowed = (entry for entry in self.trie if self.allowed >> entry[1] & 1)
            rest, index = min(allowed, key=lambda entry: len(entry[0]))
        following = self.finish(index)
        return (rest, following) if following else None


class DistinctWord(Word):
    next: Recorder

    def finish(self, index: int) -> State | None:
        return self.next.record(self.form.texts[index], None)


class Scalar(State):
    """`text` is kept only for a `Recorder`. `rivals` hold the rest of each value that the text
    may not become and still could; each ends in a quote, a number's too.
    """

    def __init__(
        self,
        form: ScalarForm,
        lex: Lex,
        count: int,
        following: State,
        text: bytes | None = None,
        rivals: tuple[Trie, ...] = (),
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
        if not self.lex.accepting:
            return self.lex.first
        return (*self.lex.first, *((QUOTE,) if self.form.quoted else self.next.first))

    def step(self, byte: int) -> State | None:
        lex = self.lex.step(byte)
        if lex is not None:
            state = self._add(byte, lex)
            return state if state is None or state.has_ending() else None
        if self.form.quoted:
            return self.close() if byte == QUOTE else None
        closed = self.close()
        return closed and closed.step(byte)

    def feed(self, data: bytes) -> State | None:
        if self.rivals:
            return super().feed(data)
        lex, chars = self.lex, 0
        for index, byte in enumerate(data):
            following = lex.moves.get(byte) or lex.step(byte)
            if following is None:
                state = self.skip(lex, chars, data[:index]) if index else self
                return state and State.feed(state, data[index:])
            chars += lex.counts
            lex = following
        return self.skip(lex, chars, data)

    def skip(self, lex: Lex, chars: int, data: bytes = UNSPELLED) -> "Scalar | None":
        """Move on by text that leads to `lex` and is the start of no rival."""
        form, count = self.form, 0
        if form.counted:
            count = self.count + chars
            least = lex.least(form.low - count)
            if count + least > form.high or least == inf:
                return None
            if form.high == inf:
                count = min(count, form.low)
        text = None if self.text is None else self.text + data
        return Scalar(form, lex, count, self.next, text)

    def in_free_text(self) -> bool:
        """Whether only the number of plain characters that follow matters, not which they are."""
        lexeme = self.form.lexeme
        return self.lex.accepting and self.text is None and isinstance(lexeme, Text) and lexeme.free

    def _add(self, byte: int, lex: Lex) -> "Scalar | None":
        state = self.skip(lex, self.lex.counts, bytes((byte,)))
        if state and self.rivals:
            children = (rival.children.get(byte) for rival in self.rivals)
            state.rivals = tuple(child for child in children if child)
        return state

    def close(self) -> State | None:
        """The state after the lexeme, and after its closing quote."""
        if not self.lex.accepting or self.count < self.form.low or self._is_rival(b""):
            return None
        if self.text is None:
            return self.next
        assert isinstance(self.next, Recorder)
        return self.next.record(self.text, self.form)

    def _is_rival(self, rest: bytes) -> bool:
        return any(rival.find(rest + b'"') for rival in self.rivals)

    def has_ending(self) -> bool:
        return not self.rivals or self.form.endless or self._ending() is not None

    def _ending(self) -> bytes | None:
        queue = [(b"", self)]
        for path, state in queue:
            tick()
            missing = state.form.low - state.count
            ending = state.lex.ending(missing) if missing > 0 else state.lex.shortest
            if not state._is_rival(ending):
                return path + ending
            for byte in state.lex.first:
                lex = state.lex.step(byte)
                if lex and (longer := state._add(byte, lex)):
                    if not longer.rivals:
                        return path + bytes((byte,)) + lex.ending(longer.form.low - longer.count)
                    queue.append((path + bytes((byte,)), longer))
        return None

    def hop(self) -> Hop | None:
        ending = self._ending()
        last = None if ending is None else self.feed(ending)
        closed = last.close() if isinstance(last, Scalar) else None
        if ending is None or closed is None:
            return None
        return ending + b'"' * self.form.quoted, closed

    def bounds(self, horizon: int) -> tuple[int, float]:
        """The least and the most characters still to come, as far as one token can tell."""
        form = self.form
        low, high = max(form.low - self.count, 0), form.high - self.count
        if isinstance(form.lexeme, Text) and form.lexeme.free:
            low = min(low, horizon + 1)
        return low, high if high <= horizon + form.lexeme.span + low else inf

    def signature(self, cursor: Cursor) -> Signature:
        key, form = cursor.key(self.next), self.form
        detail = self.next.detail
        bounds: Hashable = None
        if form.counted:
            bounds = self.bounds(cursor.horizon)
            if bounds != (max(form.low - self.count, 0), form.high - self.count):
                detail = with_count(self.count, detail)
        if self.text is None:
            return (form, self.lex, bounds, key), detail
        if not form.endless:
            return (form, self.lex, bounds, key, self.text), None
        # Only a rival that one token can spell out, quote and all, changes the mask.
        near = frozenset[bytes]().union(*[rival.among(cursor.quoted) for rival in self.rivals])
        text = self.text if self.text in cursor.quoted else None
        return (form, self.lex, bounds, key, text, near), None
