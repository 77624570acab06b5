"""How a character may be spelled, and the lexeme states part of the way through one."""

import json
from bisect import bisect_right
from collections.abc import Iterable
from enum import Enum, auto
from functools import cache
from itertools import pairwise
from operator import itemgetter
from typing import NamedTuple

from structgen.regex import charsets
from structgen.regex.lexeme import Language, Lex

# Sorted ranges of values, each as its start, its end (exclusive) and the state that it leads to.
Segments = tuple[tuple[int, int, Lex], ...]


class Spelling(Enum):
    BARE = auto()
    CANONICAL = auto()  # JSON, as `json.dumps(text, ensure_ascii=False)` writes it
    COMMON_ESCAPES = auto()  # JSON, with every escape of the `COMMONLY_ESCAPED` characters
    ANY_ESCAPE = auto()  # JSON, with every escape


class PythonString(NamedTuple):
    r"""The inside of a Python string that ends at `closer`, with JSON's escapes and Python's.

    With `raw_lines`, line ends and tabs need no escape. If it is `comparable`, a double quote
    between single ones has no escape, since `\"` and `"` differ where texts are compared.
    """

    closer: str
    raw_lines: bool = False
    comparable: bool = False


AnySpelling = Spelling | PythonString


def spell(text: str) -> bytes:
    """The canonical spelling, without quotes. A lone surrogate has only its escape."""
    return json.dumps(text, ensure_ascii=False)[1:-1].encode(errors="backslashreplace")


def spell_as(text: str, spelling: AnySpelling) -> bytes:
    if spelling is Spelling.BARE:
        return text.encode()
    if isinstance(spelling, PythonString) and spelling.closer[0] == "'":
        return b'"'.join(map(spell, text.split('"'))).replace(b"'", b"\\'")
    return spell(text)


@cache
def never_bare(spelling: AnySpelling) -> frozenset[int]:
    """The characters that need an escape."""
    if not isinstance(spelling, PythonString):
        return frozenset(() if spelling is Spelling.BARE else ESCAPED)
    quote = spelling.closer.encode() if len(spelling.closer) == 1 else b""
    return frozenset((*range(0x20), BACKSLASH, *quote)).difference(b"\t\n\r" * spelling.raw_lines)


@cache
def escapable(spelling: AnySpelling) -> charsets.Ranges:
    """The characters that may have an escape."""
    if isinstance(spelling, PythonString) and spelling.comparable and spelling.closer == "'":
        return charsets.complement(charsets.of('"'))
    return COMMONLY_ESCAPED if spelling is Spelling.COMMON_ESCAPES else charsets.EVERY


BACKSLASH = ord("\\")
ESCAPED = {code: spell(chr(code)) for code in (*range(0x20), ord('"'), BACKSLASH)}
SHORT_ESCAPES = dict(zip(b'n"\\/bfrt', b'\n"\\/\b\f\r\t', strict=True))
PYTHON_ESCAPES = SHORT_ESCAPES | dict(zip(b"'av", b"'\a\v", strict=True))
# After a backslash, these begin no escape in Python, and the backslash stays: `"\d"`.
NO_ESCAPES = frozenset(range(0x20, 0x7F)).difference(PYTHON_ESCAPES, b"xuUN01234567")
# What the JSON writers of Python, PHP, Go, Java and .NET escape. No letter or digit is among them.
COMMONLY_ESCAPED = charsets.union(((0, 0x1F), (0x7F, charsets.LAST), *charsets.of("\"\\/<>&'=+`[")))
HIGH_SURROGATES, LOW_SURROGATES, ASTRAL = 0xD800, 0xDC00, 0x10000

_TAIL_DIGITS = {0x80 + value: value for value in range(64)}
_HEX_DIGITS = {ord(digit): int(digit, 16) for digit in "0123456789abcdefABCDEF"}
_end = itemgetter(1)


def window(segments: Segments, base: int, size: int, to: int = 0) -> Segments:
    """The part from `base` to `base + size`, moved so that it starts at `to`."""
    found = []
    for index in range(bisect_right(segments, base, key=_end), len(segments)):
        low, high, target = segments[index]
        if low >= base + size:
            break
        found.append((max(low - base, 0) + to, min(high - base, size) + to, target))
    return tuple(found)


class SpelledLanguage(Language):
    """Makes the states inside a character. Each method gives None if no way leads on."""

    spelling: AnySpelling

    def digits(self, radix: int, count: int, segments: Segments) -> Lex | None:
        if not count or not segments:
            return segments[0][2] if segments else None
        key = (radix, count, segments)
        return self.states.get(key) or self.states.setdefault(key, _Digits(self, *key))

    def literals(self, options: tuple[tuple[bytes, Lex], ...]) -> Lex | None:
        if not options or not options[0][0]:
            return options[0][1] if options else None
        return self.states.get(options) or self.states.setdefault(options, _Literal(self, options))

    def backslash(self, segments: Segments) -> Lex | None:
        """After a backslash that may begin any escape of these code points."""
        if not segments:
            return None
        kind = _PythonBackslash if isinstance(self.spelling, PythonString) else _Backslash
        key = (kind, segments)
        return self.states.get(key) or self.states.setdefault(key, kind(self, segments))

    def like(self, kind: type["_Like"], between: Lex | None) -> Lex | None:
        if between is None:
            return None
        key = (kind.__name__, between)
        return self.states.get(key) or self.states.setdefault(key, kind(self, between))


class _Inside(Lex):
    """Part of the way through a character."""

    __slots__ = ()
    language: SpelledLanguage

    def least(self, at_least: int) -> float:
        return min(target.least(at_least) for target in self._targets())

    def ending(self, at_least: int = 0) -> bytes:
        options = ((byte, self.step(byte)) for byte in self._candidates())
        byte, target = min(
            ((byte, target) for byte, target in options if target),
            key=lambda option: (option[1].least(at_least), -option[1].counts),
        )
        return bytes([byte]) + target.ending(at_least)

    @property
    def first(self) -> bytes:
        if self._first is None:
            self._first = bytes(byte for byte in self._candidates() if self.step(byte))
        return self._first

    def _candidates(self) -> Iterable[int]:
        """At least the bytes that may come next, the best to close a value with first."""
        raise NotImplementedError

    def _targets(self) -> set[Lex]:
        raise NotImplementedError


class _Digits(_Inside):
    """`count` digits are to come: UTF-8's continuation bytes, or an escape's digits."""

    __slots__ = ("count", "radix", "segments")

    def __init__(
        self, language: SpelledLanguage, radix: int, count: int, segments: Segments
    ) -> None:
        super().__init__(language, False)
        self.radix, self.count, self.segments = radix, count, segments

    def _candidates(self) -> Iterable[int]:
        return _TAIL_DIGITS if self.radix == 64 else b"a0bcdef123456789ABCDEF"

    def _targets(self) -> set[Lex]:
        return {target for _, _, target in self.segments}

    def _move(self, byte: int) -> Lex | None:
        value = (_TAIL_DIGITS if self.radix == 64 else _HEX_DIGITS).get(byte)
        if value is None:
            return None
        size = self.radix ** (self.count - 1)
        segments = window(self.segments, value * size, size)
        return self.language.digits(self.radix, self.count - 1, segments)


class _Literal(_Inside):
    """One of some fixed texts is to come."""

    __slots__ = ("options",)

    def __init__(self, language: SpelledLanguage, options: tuple[tuple[bytes, Lex], ...]) -> None:
        super().__init__(language, False)
        self.options = options

    def _candidates(self) -> Iterable[int]:
        return dict.fromkeys(text[0] for text, _ in self.options)

    def _targets(self) -> set[Lex]:
        return {target for _, target in self.options}

    def _move(self, byte: int) -> Lex | None:
        return self.language.literals(
            tuple((text[1:], target) for text, target in self.options if text[0] == byte)
        )


class _Backslash(_Inside):
    __slots__ = ("segments",)

    def __init__(self, language: SpelledLanguage, segments: Segments) -> None:
        super().__init__(language, False)
        self.segments = segments

    def _candidates(self) -> Iterable[int]:
        return (*SHORT_ESCAPES, ord("u"))

    def _targets(self) -> set[Lex]:
        return {target for _, _, target in self.segments}

    def _move(self, byte: int) -> Lex | None:
        segments, language = self.segments, self.language
        if byte in SHORT_ESCAPES:
            return language.digits(16, 0, window(segments, SHORT_ESCAPES[byte], 1))
        if byte != ord("u"):
            return None
        above = window(segments, 0xE000, ASTRAL - 0xE000, 0xE000)
        return language.digits(
            16, 4, (*window(segments, 0, HIGH_SURROGATES), *self._pairs(), *above)
        )

    def _pairs(self) -> Iterable[tuple[int, int, Lex]]:
        """A high surrogate must have its low one: strict parsers refuse either alone."""
        astral, language = window(self.segments, ASTRAL, 1 << 20), self.language
        # Between two of these, every high surrogate takes the same low ones.
        cuts = {edge + up >> 10 for *edges, _ in astral for edge in edges for up in (0, 1023)}
        for first, end in pairwise(sorted(cuts)):
            if low := language.digits(16, 4, window(astral, first << 10, 1024, LOW_SURROGATES)):
                pair = language.literals(((b"\\u", low),))
                assert pair
                yield HIGH_SURROGATES + first, HIGH_SURROGATES + end, pair


class _PythonBackslash(_Backslash):
    __slots__ = ()

    def _candidates(self) -> Iterable[int]:
        return (*PYTHON_ESCAPES, *b"uxU0", *sorted(NO_ESCAPES))

    @property
    def plain_first(self) -> bytes:
        """One escape for each character that needs one, so that a search meets each text once."""
        spelling = self.language.spelling
        needed = (code for code in never_bare(spelling) if window(self.segments, code, 1))
        return bytes({spell_as(chr(code), spelling)[1] for code in needed}) or self.first

    def _move(self, byte: int) -> Lex | None:
        segments, language = self.segments, self.language
        if byte in PYTHON_ESCAPES:
            return language.digits(16, 0, window(segments, PYTHON_ESCAPES[byte], 1))
        if byte == ord("x"):
            return language.digits(16, 2, window(segments, 0, 0x100))
        if byte == ord("0"):
            return language.digits(8, 2, window(segments, 0, 0o100))
        if byte == ord("U"):
            return language.digits(16, 8, window(segments, ASTRAL, 1 << 20, ASTRAL))
        if byte in NO_ESCAPES:
            kept = language.digits(16, 0, window(segments, BACKSLASH, 1))
            return language.like(_AfterKeptBackslash, kept and kept.step(byte))
        return super()._move(byte)


class _Like(Lex):
    """Between two characters, with the moves of `between` unless a subclass says otherwise."""

    __slots__ = ("between",)
    counts = 1
    language: SpelledLanguage

    def __init__(self, language: SpelledLanguage, between: Lex) -> None:
        super().__init__(language, between.accepting)
        self.between = between

    @property
    def first(self) -> bytes:
        if self._first is None:
            self._first = bytes(byte for byte in self.between.first if self.step(byte))
        return self._first

    def least(self, at_least: int) -> float:
        return self.between.least(at_least)

    def ending(self, at_least: int = 0) -> bytes:
        return self.between.ending(at_least)

    def _move(self, byte: int) -> Lex | None:
        return self.between.step(byte)


class _AfterKeptBackslash(_Like):
    r"""After `\d`, which was counted as one character and is two."""

    __slots__ = ()
    counts, uncounted = 2, 1

    def least(self, at_least: int) -> float:
        return 1 + self.between.least(max(at_least - 1, 0))

    def ending(self, at_least: int = 0) -> bytes:
        return self.between.ending(max(at_least - 1, 0))


class AfterQuote(_Like):
    """Between triple quotes, after a quote with no escape."""

    __slots__ = ()

    def _move(self, byte: int) -> Lex | None:
        lex = self.between.step(byte)
        return self.language.like(_AfterTwoQuotes, lex.between) if type(lex) is AfterQuote else lex


class _AfterTwoQuotes(_Like):
    __slots__ = ()

    def _move(self, byte: int) -> Lex | None:
        lex = self.between.step(byte)
        return None if type(lex) is AfterQuote else lex
