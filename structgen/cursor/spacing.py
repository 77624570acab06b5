"""Whitespace between JSON's tokens."""

from abc import abstractmethod
from collections.abc import Iterable
from math import inf
from typing import NamedTuple

from structgen.constraint import Constraint
from structgen.cursor.state import MAX_RUN, Signature, State, StateTable, Stretch
from structgen.errors import ConstraintError
from structgen.regex import charsets, terms
from structgen.regex.automaton import automaton_of
from structgen.regex.lexeme import Lex
from structgen.regex.patterns import PatternError, pattern_of
from structgen.regex.spellings import Spelling
from structgen.regex.strings import Text, text_of
from structgen.regex.terms import Op, Term

_BLANK_BYTES = b" \t\n\r"
BLANKS = frozenset(_BLANK_BYTES)
DEFAULT_PATTERN = r"[ \t]{0,16}(?:(?:\r?\n){1,2}[ \t]{0,128})?"
SPACED = "spaced"  # in place of a pattern: a space after each comma and colon, and none elsewhere
_MAX_RUN = 256  # blanks that a pattern may require; its automaton has a state for each


class Gaps(NamedTuple):
    """The start of the whitespace after a comma or a colon, and of that elsewhere."""

    after_separator: Lex
    elsewhere: Lex


class Spacing(NamedTuple):
    """`Gaps` as a constraint holds them, since a lexeme's states can be dropped."""

    after_separator: Text
    elsewhere: Text

    @property
    def start(self) -> Gaps:
        return Gaps(self.after_separator.start, self.elsewhere.start)


def spacing_of(constraint: Constraint) -> Spacing:
    if constraint.whitespace_pattern == SPACED:
        return Spacing(
            *(whitespace_of(Constraint("json", "", whitespace_pattern=gap)) for gap in (" ", ""))
        )
    return Spacing(*[whitespace_of(constraint)] * 2)


def whitespace_of(constraint: Constraint) -> Text:
    source = constraint.whitespace_pattern
    if source is None:
        source = "" if constraint.disable_any_whitespace else DEFAULT_PATTERN
    try:
        term = pattern_of(source, search=False).narrow
    except PatternError as error:
        raise ConstraintError(f"whitespace_pattern {source!r} is refused: {error}") from None
    if constraint.whitespace_pattern is not None:
        term = _only_blanks(term, source)
    return text_of(term, Spelling.BARE)


def _only_blanks(term: Term, source: str) -> Term:
    """Leave out the spaces of `\\s` that JSON does not allow, and refuse any other text."""
    if _longest_count(term, upper=not term.plain) > _MAX_RUN:
        raise ConstraintError(
            f"whitespace_pattern {source[:80]!r} counts more than the limit of {_MAX_RUN} blanks",
            hint="lower the count",
        )
    loose = pattern_of(r"\s*", search=False).narrow
    if term.plain:  # then no automaton is needed, which could have a state for each count
        used = terms.characters(term)
        has_other = charsets.intersection(used, terms.characters(loose)) != used
        term = _plain_blanks(term)
    else:
        has_other = automaton_of(terms.both((term, terms.negate(loose)))).start.distance < inf
        term = terms.both((term, _plain_blanks(loose)))
    if has_other or automaton_of(term).start.distance == inf:
        raise ConstraintError(
            f"whitespace_pattern {source!r} must match spaces, tabs and line ends, and no more",
            hint=f'the word {SPACED!r} asks for ", " and ": "',
        )
    return term


def _plain_blanks(term: Term) -> Term:
    """Those texts of a plain term that hold only JSON's blanks."""
    match term.op:
        case Op.CHARS:
            return terms.chars(charsets.intersection(term.ranges, charsets.of(" \t\n\r")))
        case Op.WORDS:
            rests = (word[term.offset :] for word in term.words)
            return terms.words(rest for rest in rests if BLANKS.issuperset(map(ord, rest)))
        case Op.CAT:
            return terms.cat(*map(_plain_blanks, terms.sequence(term)))
        case Op.ALT:
            return terms.alt(list(map(_plain_blanks, term.parts)))
        case Op.REPEAT:
            return terms.repeat(_plain_blanks(term.parts[0]), term.low, term.high)
    return term


def _longest_count(term: Term, *, upper: bool) -> float:
    """The most characters that any branch requires; with `upper`, that any finite count allows."""
    if term.op is Op.WORDS:
        return max(map(len, term.words))
    parts = terms.sequence(term) if term.op is Op.CAT else term.parts
    counts = [_longest_count(part, upper=upper) for part in parts]
    if term.op is Op.REPEAT:
        return counts[0] * max(term.high if upper and term.high < inf else term.low, 1)
    return sum(counts) if term.op is Op.CAT else max(counts, default=1)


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

    def feed(self, data: bytes) -> State | None:
        if data and self.spaced and len(data) <= MAX_RUN:
            return self.feed_after(self.space, data)
        return State.feed(self, data)

    def feed_after(self, lex: Lex, data: bytes) -> State | None:
        """`feed`, from that state of the whitespace."""
        rest = data.lstrip(_BLANK_BYTES)
        for byte in data[: len(data) - len(rest)]:
            if (following := lex.moves.get(byte) or lex.step(byte)) is None:
                return None
            lex = following
        if not rest:
            return Spaced(self, lex)
        state = self.take(rest[0]) if lex.accepting else None
        return state.feed(rest[1:]) if state and len(rest) > 1 else state

    def stretch(self) -> Stretch | None:
        if self.space.accepting or not self.spaced:
            return self.onward()
        return Spaced(self, self.space).stretch()


class Spaced(State):
    """Inside the whitespace before a `Place`."""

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

    def feed(self, data: bytes) -> State | None:
        return self.place.feed_after(self.lex, data)

    def signature(self, table: StateTable) -> Signature:
        return (table.key(self.place), Spaced, self.lex), self.place.detail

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
        return (table.key(self.next), Mark, self.space, self.byte), self.next.detail
