"""Text that matches a term, spelled in UTF-8: bare, or escaped as inside a JSON string."""

import json
from bisect import bisect_right
from enum import Enum, auto
from math import inf

from structgen.lazy import interned
from structgen.regex import charsets, terms
from structgen.regex.automaton import FILLERS, Automaton, Char
from structgen.regex.lexeme import Language, Lex, Lexeme
from structgen.regex.terms import ANYTHING, NOTHING, Op, Term

Segments = tuple[tuple[int, int, Lex], ...]


class Spelling(Enum):
    BARE = auto()
    CANONICAL = auto()  # JSON, with the one spelling a character that `json.dumps` gives it
    ANY_ESCAPE = auto()  # JSON, with every escape; only for the term that matches anything


def spell(text: str) -> bytes:
    """The canonical spelling, without quotes. A lone surrogate has only its escape."""
    return json.dumps(text, ensure_ascii=False)[1:-1].encode(errors="backslashreplace")


ESCAPED = {code: spell(chr(code)) for code in (*range(0x20), ord('"'), ord("\\"))}
_TAIL_DIGITS = {0x80 + value: value for value in range(64)}
_HEX_DIGITS = {ord(digit): int(digit, 16) for digit in "0123456789abcdefABCDEF"}
# By lead byte, the bytes to follow and the least code point that needs so many.
_LEADS = {
    **dict.fromkeys(range(0xC2, 0xE0), (1, 0x80)),
    **dict.fromkeys(range(0xE0, 0xF0), (2, 0x800)),
    **dict.fromkeys(range(0xF0, 0xF5), (3, 0x10000)),
}


class Text(Lexeme):
    """The texts that match `term` and not `avoided`.

    A `free` one may end anywhere, and go on from anywhere.
    """

    def __init__(self, term: Term, spelling: Spelling, avoided: Term) -> None:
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

    def but(self, term: Term, spelling: Spelling, avoided: Term) -> "Text":
        """Another lexeme of this kind."""
        return text_of(term, spelling, avoided)

    def _build(self) -> Language:
        return TextLanguage(self)


_text_of = interned(Text)


def text_of(term: Term, spelling: Spelling, avoided: Term = NOTHING) -> Text:
    return _text_of(term, spelling, avoided)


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


class TextLanguage(Language):
    alphabet = bytes(dict.fromkeys((*FILLERS.encode(), *range(256))))

    def __init__(self, text: Text) -> None:
        super().__init__()
        self.text = text
        term = terms.both((text.term, terms.negate(text.avoided)))
        self.start = self.between(Automaton(term).start)

    def between(self, char: Char) -> Lex:
        return self.states.get(char) or self.states.setdefault(char, Between(self, char))

    def digits(self, radix: int, count: int, segments: Segments) -> Lex | None:
        if not count or not segments:
            return segments[0][2] if segments else None
        key = (radix, count, segments)
        return self.states.get(key) or self.states.setdefault(key, _Digits(self, *key))

    def escapes(self, options: tuple[tuple[bytes, Lex], ...]) -> Lex | None:
        if not options or not options[0][0]:
            return options[0][1] if options else None
        return self.states.get(options) or self.states.setdefault(options, _Escape(self, options))


class Between(Lex):
    """Between two characters."""

    __slots__ = ("char",)
    counts = 1
    language: TextLanguage

    def __init__(self, language: TextLanguage, char: Char) -> None:
        super().__init__(language, char.accepting)
        self.char = char

    def least(self, at_least: int) -> float:
        return self.char.least(at_least)

    def ending(self, at_least: int = 0) -> bytes:
        text = self.char.ending(at_least)
        return text.encode() if self.language.text.spelling is Spelling.BARE else spell(text)

    def _move(self, byte: int) -> Lex | None:
        if byte in ESCAPED and self.language.text.spelling is not Spelling.BARE:
            return self._escape() if byte == ord("\\") else None
        if byte < 0x80:
            return self._alive(self.char.after(byte))
        if byte not in _LEADS:
            return None
        count, floor = _LEADS[byte]
        base = (byte & 0x3F >> count) << 6 * count
        end = base + (1 << 6 * count)
        starts, classes, _ = self.char.partition
        segments: list[tuple[int, int, Lex]] = []
        for index in range(bisect_right(starts, max(base, floor)) - 1, len(starts) - 1):
            low, high = max(starts[index], base, floor) - base, min(starts[index + 1], end) - base
            if low >= high:
                break
            if target := self._alive(self.char.target(classes[index])):
                if segments and segments[-1][1:] == (low, target):
                    low = segments.pop()[0]
                segments.append((low, high, target))
        return self.language.digits(64, count, tuple(segments))

    def _alive(self, char: Char | None) -> Lex | None:
        return self.language.between(char) if char and char.distance < inf else None

    def _escape(self) -> Lex | None:
        language = self.language
        if language.text.spelling is Spelling.CANONICAL:
            targets = ((text[1:], self._alive(self.char.after(c))) for c, text in ESCAPED.items())
            return language.escapes(tuple((text, lex) for text, lex in targets if lex))
        # An escape breaks up whatever is avoided, which is avoided only as it is written.
        after = language.start
        # A high surrogate must have its low one: strict parsers refuse either alone.
        low = language.digits(16, 4, ((0xDC00, 0xE000, after),))
        pair = low and language.escapes(((b"\\u", low),))
        assert pair
        code = language.digits(
            16, 4, ((0, 0xD800, after), (0xD800, 0xDC00, pair), (0xE000, 0x10000, after))
        )
        assert code
        return language.escapes((*((bytes([b]), after) for b in b'n"\\/bfrt'), (b"u", code)))


class _Inside(Lex):
    """Part of the way through a character."""

    __slots__ = ()
    language: TextLanguage

    def least(self, at_least: int) -> float:
        return min(target.least(at_least) for target in self._targets())

    def ending(self, at_least: int = 0) -> bytes:
        options = ((byte, self.step(byte)) for byte in self.first)
        byte, target = min(
            ((byte, target) for byte, target in options if target),
            key=lambda option: (option[1].least(at_least), -option[1].counts),
        )
        return bytes([byte]) + target.ending(at_least)

    def _targets(self) -> set[Lex]:
        raise NotImplementedError


class _Digits(_Inside):
    """`count` digits are to come: UTF-8's continuation bytes, or an escape's hex digits."""

    __slots__ = ("count", "radix", "segments")

    def __init__(self, language: TextLanguage, radix: int, count: int, segments: Segments) -> None:
        super().__init__(language, False)
        self.radix, self.count, self.segments = radix, count, segments

    def _targets(self) -> set[Lex]:
        return {target for _, _, target in self.segments}

    def _move(self, byte: int) -> Lex | None:
        value = (_TAIL_DIGITS if self.radix == 64 else _HEX_DIGITS).get(byte)
        if value is None:
            return None
        size = self.radix ** (self.count - 1)
        base = value * size
        segments = tuple(
            (max(low - base, 0), min(high - base, size), target)
            for low, high, target in self.segments
            if low < base + size and high > base
        )
        return self.language.digits(self.radix, self.count - 1, segments)


class _Escape(_Inside):
    __slots__ = ("options",)

    def __init__(self, language: TextLanguage, options: tuple[tuple[bytes, Lex], ...]) -> None:
        super().__init__(language, False)
        self.options = options

    def _targets(self) -> set[Lex]:
        return {target for _, target in self.options}

    def _move(self, byte: int) -> Lex | None:
        return self.language.escapes(
            tuple((text[1:], target) for text, target in self.options if text[0] == byte)
        )
