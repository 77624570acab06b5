"""Whitespace between JSON's tokens."""

from abc import abstractmethod
from collections.abc import Iterable
from math import inf

from structgen.constraint import Constraint
from structgen.cursor.state import Signature, State, StateTable, Stretch
from structgen.errors import ConstraintError
from structgen.regex import charsets, terms
from structgen.regex.automaton import automaton_of
from structgen.regex.lexeme import Lex
from structgen.regex.patterns import PatternError, pattern_of
from structgen.regex.strings import Spelling, Text, text_of

BLANKS = frozenset(b" \t\n\r")
DEFAULT_PATTERN = r"[ \t]{0,16}(?:(?:\r?\n){1,2}[ \t]{0,128})?"


def whitespace_of(constraint: Constraint) -> Text:
    source = constraint.whitespace_pattern
    if source is None:
        source = "" if constraint.disable_any_whitespace else DEFAULT_PATTERN
    try:
        term = pattern_of(source, search=False).narrow
    except PatternError as error:
        raise ConstraintError(f"whitespace_pattern {source!r} is refused: {error}") from None
    if constraint.whitespace_pattern is not None:
        # `\s` also holds blanks that JSON does not allow; those are just left out.
        loose = pattern_of(r"\s*", search=False).narrow
        blank = terms.repeat(terms.chars(charsets.of(" \t\n\r")), 0, inf)
        other = automaton_of(terms.both((term, terms.negate(loose))))
        term = terms.both((term, blank))
        if other.start.distance < inf or automaton_of(term).start.distance == inf:
            raise ConstraintError(
                f"whitespace_pattern {source!r} must match spaces, tabs and line ends, and no more"
            )
    return text_of(term, Spelling.BARE)


class Place(State):
    """A position where whitespace may come first."""

    space: Lex
    spaced = True

    @abstractmethod
    def take(self, byte: int) -> State | None:
        """Step past the first byte after the whitespace."""

    @abstractmethod
    def onward(self) -> Stretch | None:
        """`stretch`, from after the whitespace."""

    def step(self, byte: int) -> State | None:
        if byte in BLANKS:
            lex = self.space.step(byte) if self.spaced else None
            return Spaced(self, lex) if lex else None
        return self.take(byte) if self.space.accepting or not self.spaced else None

    def stretch(self) -> Stretch | None:
        if self.space.accepting or not self.spaced:
            return self.onward()
        return Spaced(self, self.space).stretch()


class Spaced(State):
    """Part of the way through the whitespace before a place."""

    def __init__(self, place: Place, lex: Lex) -> None:
        self.place = place
        self.lex = lex

    @property
    def first(self) -> Iterable[int]:
        return self.place.first

    def step(self, byte: int) -> State | None:
        if byte in BLANKS:
            lex = self.lex.step(byte)
            return Spaced(self.place, lex) if lex else None
        return self.place.take(byte) if self.lex.accepting else None

    def signature(self, table: StateTable) -> Signature:
        return (self.lex, table.key(self.place)), self.place.detail

    def stretch(self) -> Stretch | None:
        if self.lex.accepting and self.place.space.accepting:
            return b"", self.place
        stretch = self.place.onward()
        return stretch and (self.lex.ending() + stretch[0], stretch[1])


class Mark(Place):
    """Before the one punctuation mark that can come."""

    def __init__(self, space: Lex, byte: int, following: State) -> None:
        self.space = space
        self.byte = byte
        self.next = following

    @property
    def first(self) -> Iterable[int]:
        return (self.byte,)

    def take(self, byte: int) -> State | None:
        return self.next if byte == self.byte else None

    def onward(self) -> Stretch:
        return bytes((self.byte,)), self.next

    def signature(self, table: StateTable) -> Signature:
        return (Mark, self.byte, table.key(self.next)), self.next.detail
