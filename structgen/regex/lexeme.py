"""What the automata of strings, numbers and whitespace have in common."""

from abc import abstractmethod
from collections.abc import Hashable, KeysView
from contextlib import suppress
from math import inf
from typing import ClassVar
from weakref import WeakSet


class Lex:
    """A state inside one lexeme. Every state has a way to the lexeme's end."""

    __slots__ = ("_first", "_shortest", "accepting", "language", "moves", "source")
    created: ClassVar[int] = 0
    counts: ClassVar[int] = 0  # 1 if the next byte starts a character, for length limits
    uncounted: ClassVar[int] = 0  # characters so far that only the next byte's `counts` includes

    def __init__(self, language: "Language", accepting: bool) -> None:
        Lex.created += 1
        self.language = language
        self.accepting = accepting
        self.moves: dict[int, Lex | None] = {}
        self.source: tuple[Lex, int] | None = None
        self._first: bytes | None = None
        self._shortest: bytes | None = None

    def step(self, byte: int) -> "Lex | None":
        try:
            return self.moves[byte]
        except KeyError:
            target = self._move(byte)
            if target is not None and target.source is None and not target.is_start():
                target.source = (self, byte)
            self.moves[byte] = target
            return target

    def among(self, candidates: KeysView[int]) -> set[int]:
        """At least those of many bytes that may come next."""
        return candidates & self.first

    def digits_lead_alike(self) -> bool:
        """Whether every digit leads to the same state, or else none does."""
        after = self.step(ord("0"))
        return all(self.step(byte) is after for byte in b"123456789")

    def is_start(self) -> bool:
        return self is self.language.start

    @property
    def first(self) -> bytes:
        """The bytes that may come next."""
        if self._first is None:
            self._first = bytes(byte for byte in self.language.alphabet if self.step(byte))
        return self._first

    @property
    def plain_first(self) -> bytes:
        """`first`, less a backslash that can only respell a character which needs no escape."""
        return self.first

    @property
    def shortest(self) -> bytes:
        """`ending`, with no least length."""
        if self._shortest is None:
            self._shortest = self.ending()
        return self._shortest

    def path(self) -> bytes:
        """Some bytes that lead here from the start."""
        steps, state = [], self
        while state.source:
            state, byte = state.source
            steps.append(byte)
        return bytes(reversed(steps))

    def least(self, at_least: int) -> float:
        """The fewest further characters, of at least that many, that end the lexeme."""
        return 0

    @abstractmethod
    def ending(self, at_least: int = 0) -> bytes:
        """Bytes that end the lexeme soonest."""

    @abstractmethod
    def _move(self, byte: int) -> "Lex | None": ...


class Language:
    """The states of one lexeme's automaton, shared by every schema that has the lexeme."""

    alphabet: ClassVar[bytes]
    start: Lex

    def __init__(self) -> None:
        self.states: dict[Hashable, Lex] = {}


class Lexeme:
    """A lexeme as a schema holds it: its states can be dropped, and grow again when walked."""

    _all: ClassVar[WeakSet["Lexeme"]] = WeakSet()
    # A bound on the characters that any state needs to reach the end.
    span: float = inf

    def __init__(self) -> None:
        self._language: Language | None = None
        self._used = False

    @property
    def start(self) -> Lex:
        language, self._used = self._language, True
        if language is None:
            language = self._language = self._build()
            Lexeme._all.add(self)
        return language.start

    @abstractmethod
    def _build(self) -> Language: ...

    @staticmethod
    def forget_states(keep: int) -> None:
        """Drop all states, but for at most `keep` of lexemes that were used since the last time."""
        kept = []
        with suppress(KeyError):
            while True:
                lexeme = Lexeme._all.pop()
                size = len(lexeme._language.states) if lexeme._language else 0
                if lexeme._used and size <= keep // 8:
                    keep -= size
                    kept.append(lexeme)
                else:
                    lexeme._language = None
                lexeme._used = False
        Lexeme._all.update(kept)
