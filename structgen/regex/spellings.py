"""How a character may be spelled, and the lexeme states part of the way through one."""

import json
from bisect import bisect_right
from collections.abc import Iterable
from enum import Enum, auto
from itertools import pairwise
from operator import itemgetter

from structgen.regex import charsets
from structgen.regex.lexeme import Language, Lex

# Sorted ranges of values, each as its start, its end (exclusive) and the state that it leads to.
Segments = tuple[tuple[int, int, Lex], ...]


class Spelling(Enum):
    BARE = auto()
    CANONICAL = auto()  # JSON, as `json.dumps(text, ensure_ascii=False)` writes it
    COMMON_ESCAPES = auto()  # JSON, with every escape of the `COMMONLY_ESCAPED` characters
    ANY_ESCAPE = auto()  # JSON, with every escape


def spell(text: str) -> bytes:
    """The canonical spelling, without quotes. A lone surrogate has only its escape."""
    return json.dumps(text, ensure_ascii=False)[1:-1].encode(errors="backslashreplace")


BACKSLASH = ord("\\")
ESCAPED = {code: spell(chr(code)) for code in (*range(0x20), ord('"'), BACKSLASH)}
SHORT_ESCAPES = dict(zip(b'n"\\/bfrt', b'\n"\\/\b\f\r\t', strict=True))
# What the JSON writers of Python, PHP, Go, Java and .NET escape. No letter or digit is among them.
COMMONLY_ESCAPED = charsets.union(((0, 0x1F), (0x7F, charsets.LAST), *charsets.of("\"\\/<>&'=+`[")))
ESCAPABLE = {Spelling.COMMON_ESCAPES: COMMONLY_ESCAPED, Spelling.ANY_ESCAPE: charsets.EVERY}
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
        key = (_Backslash, segments)
        return self.states.get(key) or self.states.setdefault(key, _Backslash(self, segments))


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
    """`count` digits are to come: UTF-8's continuation bytes, or an escape's hex digits."""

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
