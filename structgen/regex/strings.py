"""Text that matches a term, spelled in UTF-8: bare, or escaped as inside a string."""

from bisect import bisect_right
from collections.abc import Iterator, KeysView
from math import inf

from structgen.lazy import interned
from structgen.regex import charsets, terms
from structgen.regex.automaton import FILLERS, Automaton, Char
from structgen.regex.lexeme import Language, Lex, Lexeme
from structgen.regex.spellings import (
    BACKSLASH,
    ESCAPED,
    AfterQuote,
    AnySpelling,
    PythonString,
    SpelledLanguage,
    Spelling,
    escapable,
    never_bare,
    spell_as,
)
from structgen.regex.terms import ANYTHING, NOTHING, Op, Term

_NON_ASCII = charsets.complement(((0, 0x7F),))
# By lead byte, the bytes to follow and the least code point that needs so many.
_LEADS = {
    **dict.fromkeys(range(0xC2, 0xE0), (1, 0x80)),
    **dict.fromkeys(range(0xE0, 0xF0), (2, 0x800)),
    **dict.fromkeys(range(0xF0, 0xF5), (3, 0x10000)),
}


class Text(Lexeme):
    """The texts that match `term` and not `avoided`.

    A `free` one may end anywhere, and go on from anywhere. If any text will do and any escape is
    allowed, an escape breaks up what is avoided. Otherwise that is avoided in every spelling.
    """

    def __init__(self, term: Term, spelling: AnySpelling, avoided: Term) -> None:
        super().__init__()
        self.term = term
        self.spelling = spelling
        self.avoided = avoided
        options = avoided.parts if avoided.op is Op.ALT else (avoided,)
        self.free = term is ANYTHING and all(terms.sequence(o)[-1] is ANYTHING for o in options)
        self.span = _span(term)
        if avoided is not NOTHING and not self.free:
            # What any text must avoid is never so much that one more letter would not do.
            self.span = 1 if term is ANYTHING else inf

    def but(self, term: Term, spelling: AnySpelling, avoided: Term) -> "Text":
        """Another lexeme of this kind."""
        return text_of(term, spelling, avoided)

    def _build(self) -> Language:
        return TextLanguage(self)


_text_of = interned(Text)


def text_of(term: Term, spelling: AnySpelling, avoided: Term = NOTHING) -> Text:
    return _text_of(term, spelling, avoided)


def json_spelling(term: Term) -> Spelling:
    r"""The escapes to allow in a JSON string of this term.

    Where `\u00` can begin a character beyond ASCII, it must be able to go on to any other too.
    ASCII text such as a date takes only the common ones, which keeps its automaton small.
    """
    return Spelling.ANY_ESCAPE if _may_hold(term, _NON_ASCII) else Spelling.COMMON_ESCAPES


def containing(part: Term) -> Term:
    return terms.cat(ANYTHING, part, ANYTHING)


def may_contain(term: Term, part: Term) -> bool:
    """False only if no text of the term has a character that `part` can start with."""
    starts: set[charsets.Ranges] = set()
    terms.first_sets(part, starts)
    return _may_hold(term, charsets.union(span for ranges in starts for span in ranges))


def _may_hold(term: Term, characters: charsets.Ranges) -> bool:
    match term.op:
        case Op.CHARS:
            return bool(charsets.intersection(term.ranges, characters))
        case Op.WORDS:
            return bool(charsets.intersection(charsets.of("".join(term.words)), characters))
        case Op.AND:
            return all(_may_hold(part, characters) for part in term.parts)
        case Op.NOT:
            return True
        case Op.AHEAD | Op.BEHIND:
            return False
    parts = terms.sequence(term) if term.op is Op.CAT else term.parts
    return any(_may_hold(part, characters) for part in parts)


def _span(term: Term) -> float:
    if term is ANYTHING:
        return 0
    match term.op:
        case Op.EMPTY:
            return 0
        case Op.CHARS:
            return 1
        case Op.WORDS:
            return max(map(len, term.words))
        case Op.CAT:
            return sum(map(_span, terms.sequence(term)))
        case Op.ALT:
            return max(map(_span, term.parts), default=0)
        case Op.REPEAT:
            return _span(term.parts[0]) * max(term.low, 1)
    return inf


class TextLanguage(SpelledLanguage):
    alphabet = bytes(dict.fromkeys((*FILLERS.encode(), *range(256))))

    def __init__(self, text: Text) -> None:
        super().__init__()
        self.text = text
        self.spelling = spelling = text.spelling
        self.never_bare = never_bare(spelling)
        closer = spelling.closer if isinstance(spelling, PythonString) else ""
        self.tripled = ord(closer[0]) if len(closer) == 3 else None
        term = terms.both((text.term, terms.negate(text.avoided)))
        self.start = self.between(Automaton(term).start)

    def between(self, char: Char) -> Lex:
        return self.states.get(char) or self.states.setdefault(char, Between(self, char))


class Between(Lex):
    """Between two characters."""

    __slots__ = ("_live", "char")
    counts = 1
    language: TextLanguage

    def __init__(self, language: TextLanguage, char: Char) -> None:
        super().__init__(language, char.accepting)
        self.char = char
        self._live: bytes | None = None

    def least(self, at_least: int) -> float:
        return self.char.least(at_least)

    def ending(self, at_least: int = 0) -> bytes:
        return spell_as(self.char.ending(at_least), self.language.spelling)

    @property
    def plain_first(self) -> bytes:
        first = self.first
        if BACKSLASH not in first or self.language.text.spelling is Spelling.BARE:
            return first
        needed = any(self._alive(self.char.after(code)) for code in self.language.never_bare)
        return first if needed else first.replace(b"\\", b"")

    def among(self, candidates: KeysView[int]) -> set[int]:
        """It finds the moves on ASCII a range at a time."""
        if self._live is None:
            live, tripled = set(_LEADS), self.language.tripled
            special = {*self.language.never_bare, tripled}
            for low, end, lex in self._segments(0, 0x80):
                codes = [code for code in range(low, end) if code not in special]
                if codes:
                    self.step(codes[0])  # which notes the way there
                    self.moves.update(dict.fromkeys(codes, lex))
                    live.update(codes)
            self._live = bytes({*live, BACKSLASH, tripled or BACKSLASH})
        return candidates & self._live

    def _move(self, byte: int) -> Lex | None:
        if byte in self.language.never_bare:
            return self._escape() if byte == BACKSLASH else None
        if byte == self.language.tripled:
            return self.language.like(AfterQuote, self._alive(self.char.after(byte)))
        if byte < 0x80:
            return self._alive(self.char.after(byte))
        if byte not in _LEADS:
            return None
        count, floor = _LEADS[byte]
        base = (byte & 0x3F >> count) << 6 * count
        segments = self._segments(max(base, floor), base + (1 << 6 * count))
        return self.language.digits(
            64, count, tuple([(low - base, end - base, lex) for low, end, lex in segments])
        )

    def _segments(self, first: int, end: int) -> Iterator[tuple[int, int, Lex]]:
        """The ranges of code points from `first` up to `end` that may come next."""
        starts, classes, _ = self.char.partition
        start, previous = first, None
        for index in range(bisect_right(starts, first) - 1, len(starts)):
            low = min(max(starts[index], first), end)
            target = self._alive(self.char.target(classes[index])) if low < end else None
            if target is not previous:
                if previous:
                    yield start, low, previous
                start, previous = low, target
            if low == end:
                break

    def _alive(self, char: Char | None) -> Lex | None:
        return self.language.between(char) if char and char.distance < inf else None

    def _escape(self) -> Lex | None:
        language, text = self.language, self.language.text
        if text.spelling is Spelling.CANONICAL:
            targets = ((data[1:], self._alive(self.char.after(c))) for c, data in ESCAPED.items())
            return language.literals(tuple((data, lex) for data, lex in targets if lex))
        ranges = escapable(text.spelling)
        if text.term is ANYTHING and text.spelling is not Spelling.COMMON_ESCAPES:
            return language.backslash(tuple((lo, hi + 1, language.start) for lo, hi in ranges))
        return language.backslash(
            tuple(segment for low, high in ranges for segment in self._segments(low, high + 1))
        )
