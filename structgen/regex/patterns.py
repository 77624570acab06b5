r"""A regular expression's text as terms.

ECMA-262, Python and Rust read `\d`, `\w`, `\s`, `.` and `$` differently, and any of them may
judge the output. So a pattern has two terms: `narrow` matches only what all of them match,
and `wide` all that any does. Text that must match follows the first; text that must not
avoids the second. Where the judge is known, a `Dialect` names it.
"""

import re
import unicodedata
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from functools import cache
from importlib import import_module
from math import inf
from typing import Any

import regex

from structgen.errors import ConstraintError
from structgen.lazy import lazy
from structgen.limits import tick
from structgen.memo import memoized
from structgen.regex import charsets, terms
from structgen.regex.charsets import Ranges
from structgen.regex.terms import ANY, ANYTHING, EMPTY, NOTHING, Term

_parser: Any = import_module("re._parser")

_NEWLINE = terms.chars(charsets.of("\n"))
_LINE_ENDS = charsets.of("\n\r\u2028\u2029")
_ASCII: dict[str, Ranges] = {
    "DIGIT": ((0x30, 0x39),),
    "WORD": ((0x30, 0x39), (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A)),
    "SPACE": charsets.of(" \t\n\r\f\v"),
}
_SPACES = charsets.union(
    (*_ASCII["SPACE"], (0x2000, 0x200A), *charsets.of("\xa0\u1680\u2028\u2029\u202f\u205f\u3000"))
)
_DISPUTED_SPACES = charsets.of("\x1c\x1d\x1e\x1f\x85\ufeff")
_UNICODE = {"DIGIT": r"\d", "WORD": r"[\w\p{N}]"}
_SELECTORS = (0xE0100, 0xE01EF)  # marks, and so part of a word in Rust
_HIGH, _LOW = range(0xD800, 0xDC00), range(0xDC00, 0xE000)
_ASKS_FOR_UNICODE = re.compile(r"(?:\(\?[a-z]+\))*\(\?[a-z]*u[a-z]*\)").match
_POSIX = "alnum|alpha|ascii|blank|cntrl|digit|graph|lower|print|punct|space|upper|word|xdigit"

_PIECE = re.compile(
    r"\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|\\[pPux]\{[^}]*\}|\\[pP][A-Z]|\\c[A-Za-z]|\\.|"
    rf"\[:(?:{_POSIX}):\]|\[\^\]|\(\?<(?![=!])[^>]*>|.",
    re.DOTALL,
)
_SET = re.compile(rf"\\[dDwWsSpP]|\[:(?:{_POSIX}):\]")
_PROPERTY = re.compile(r"[A-Z]|\{\^?[A-Za-z][\w =:.&-]*\}", re.ASCII).fullmatch
_RANGE = re.compile(r"(?:\\[xuUN0-9][\w{}]*|\\.|[^\\\]])-[^\]]", re.DOTALL)


class PatternError(ValueError):
    """The text is no regular expression, or none that an automaton can follow."""


class Dialect(Enum):
    r"""Who reads the pattern. Under the last two, `\w` and `\b` know the letters of any script."""

    ANY = "any"
    PYTHON = "python"
    RUST = "rust"  # Pydantic's default engine, whose `\w` takes combining marks too


class Pattern:
    """With `search`, a match anywhere counts, as in JSON Schema; else the whole text must.

    If it `is_format`, it spells a value such as a URL, which is no free text however long it is.
    """

    max_length = inf  # bounds `narrow` alone

    def __init__(
        self,
        source: str,
        *,
        search: bool,
        wide_source: str | None = None,
        dialect: Dialect = Dialect.ANY,
        is_format: bool = False,
    ) -> None:
        self.source = source
        self.is_format = is_format
        self._dialect = dialect
        self._search = search
        self._wide_source = wide_source or source
        self.narrow = _term(source, search, dialect, wide=False)

    @lazy
    def wide(self) -> Term:
        return _term(self._wide_source, self._search, self._dialect, wide=True)

    def term(self, positive: bool) -> Term:
        return self.narrow if positive else terms.negate(self.wide)


def unenforced() -> Pattern:
    """Stands in for a pattern that is left out: all text passes, as a match and as a miss."""
    pattern = Pattern("", search=True)
    pattern.wide = NOTHING
    return pattern


def pattern_of(
    source: str, *, search: bool, dialect: Dialect = Dialect.ANY, is_format: bool = False
) -> Pattern:
    return (_remembered if len(source) < 20_000 else Pattern)(
        source, search=search, dialect=dialect, is_format=is_format
    )


_remembered = memoized(1024)(Pattern)


def syntax_tree(source: str) -> Any:
    """As Python's parser gives it."""
    with _refusing(), warnings.catch_warnings(action="ignore"):
        return _parser.parse(_as_python(source))


def _term(source: str, search: bool, dialect: Dialect, wide: bool) -> Term:
    parsed = syntax_tree(source)
    # Python sets this flag unasked.
    flags = parsed.state.flags & ~(0 if _ASKS_FOR_UNICODE(source) else re.UNICODE)
    with _refusing():
        return _Converter(wide, dialect).anchored(list(parsed), flags, search, search)


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except (PatternError, ConstraintError):
        raise
    except (re.error, regex.error, OverflowError, ValueError) as error:
        raise PatternError(f"it is not a valid regular expression ({error})") from None
    except RecursionError:
        raise PatternError("its groups nest too deeply") from None


def _as_python(source: str) -> str:
    """Respell what ECMA-262 and Rust have and Python's parser lacks."""
    pieces: list[str] = []
    opened = -1  # the index of the first piece inside the open class
    previous = ""
    for found in _PIECE.finditer(source):
        piece, inside = found[0], opened >= 0
        if piece == "[" and not inside:
            opened = len(pieces) + 1
        elif piece == "^" and opened == len(pieces) and pieces[-1] == "[":
            opened += 1
        elif piece == "]" and inside and opened < len(pieces):
            opened = -1
        elif piece == "[^]":
            piece, opened = (r"\[\^]", -1) if inside else (r"[\s\S]", -1)
        elif piece.startswith("(?<") and not inside:
            piece = "(?:"
        elif piece.startswith("[:") and inside:
            ranges = charsets.matching(f"[{piece}]", 0x7F)
            piece = _class_body(ranges)
        elif piece[0] == "\\" and len(piece) > 1:
            piece = _escape(piece, inside)
        elif piece == "-" and inside and _is_plain_hyphen(previous, source, found.end()):
            piece = r"\-"
        pieces.append(piece)
        previous = found[0]
    return "".join(pieces)


def _is_plain_hyphen(previous: str, source: str, after: int) -> bool:
    r"""ECMA-262 takes the hyphen of `[\w-.]` for itself, since a set can bound no range.

    What reads in two ways, as `[\w--_]` and `[\w-a-z]` do, is left for the parser to refuse.
    """
    if previous == "-" or source.startswith("-", after):
        return False
    if _SET.match(source, after):
        return True
    return bool(_SET.match(previous)) and not _RANGE.match(source, after)


def _escape(piece: str, inside: bool) -> str:
    letter, rest = piece[1], piece[2:]
    if letter in "pP" and rest:
        if not _PROPERTY(rest):
            raise ValueError(f"{piece[:40]} names no property")
        body = _class_body(charsets.matching(piece))
        return body if inside else f"[{body}]"
    if letter in "ux" and rest.startswith("{"):
        return rf"\U{rest[1:-1]:0>8}"
    if letter == "u" and rest:
        pair = piece.encode().decode("unicode_escape")
        return pair.encode("utf-16", "surrogatepass").decode("utf-16")
    if letter == "c" and rest:
        return rf"\x{ord(rest) % 32:02x}"
    return r"\Z" if letter == "z" else piece


def _class_body(ranges: Ranges) -> str:
    return "".join(rf"\U{low:08x}-\U{high:08x}" for low, high in ranges)


@cache
def _category(name: str, most: bool, script: int, dialect: Dialect) -> Ranges:
    """As the dialect with the `most` characters in the set reads it, or that with the fewest.

    `script` is the flag `a` or `u`, if the pattern has one.
    """
    base = name.rsplit("_", 1)[1]
    any_script = script or base == "SPACE" or (base == "WORD" and dialect is not Dialect.ANY)
    if script == re.ASCII or not (most or any_script):
        ranges = _ASCII[base]
    elif base == "SPACE" and dialect is Dialect.RUST:
        ranges = charsets.union((*_SPACES, (0x85, 0x85)))
    elif base == "SPACE":
        ranges = charsets.union(_SPACES + _DISPUTED_SPACES) if most else _SPACES
    elif most:
        exact = base == "WORD" and dialect is Dialect.RUST
        ranges = charsets.matching(r"\w" if exact else _UNICODE[base], charsets.LAST_LETTER)
        ranges += (_SELECTORS,) * (base == "WORD")
    else:
        shorthand = rf"\{base[0].lower()}"
        newest = charsets.matching(shorthand, charsets.LAST_LETTER)
        ranges = charsets.intersection(newest, charsets.in_python(shorthand))
        if dialect is Dialect.RUST:
            ranges = charsets.union(ranges + _long_assigned(newest, ranges))
    return charsets.complement(ranges) if "_NOT_" in name else ranges


def _long_assigned(ranges: Ranges, less: Ranges) -> Ranges:
    """Those that Python's Unicode tables have, which are older than any other reader's."""
    rest = charsets.intersection(ranges, charsets.complement(less))
    codes = (code for low, high in rest for code in range(low, high + 1))
    return charsets.union((c, c) for c in codes if unicodedata.category(chr(c)) != "Cn")


class _Converter:
    def __init__(self, wide: bool, dialect: Dialect) -> None:
        self.wide = wide
        self.dialect = dialect

    def anchored(self, items: list[Any], flags: int, left: bool | None, right: bool | None) -> Term:
        """Convert a sequence whose left and right may be the pattern's own ends.

        True stands for an end that any text may adjoin, False for the end of the text,
        and None for no end of the pattern. Anchors there vanish, which keeps the term plain.
        """
        after, items = EMPTY, _joined_surrogates(items)
        if not flags & re.MULTILINE:
            while left is not None and (rest := _without_start(items)) is not None:
                items, left = rest, False
            while right is not None and items and _is_anchor(items[-1], "AT_END"):
                if self.wide and right:
                    after = terms.repeat(_NEWLINE, 0, 1)
                items, right = items[:-1], False
        if not items:
            return ANYTHING if left or right else after
        last = len(items) - 1
        return terms.cat(
            *(
                self._item(item, flags, left if i == 0 else None, right if i == last else None)
                for i, item in enumerate(items)
            ),
            after,
        )

    def _item(self, item: Any, flags: int, left: bool | None, right: bool | None) -> Term:
        tick()
        op, value = item[0].name, item[1]
        if op == "BRANCH":
            return terms.alt([self.anchored(list(part), flags, left, right) for part in value[1]])
        if op == "SUBPATTERN":
            if value[1] & _parser.TYPE_FLAGS:
                flags &= ~_parser.TYPE_FLAGS
            return self.anchored(list(value[3]), (flags | value[1]) & ~value[2], left, right)
        term = self._inner(op, value, flags)
        return terms.cat(ANYTHING if left else EMPTY, term, ANYTHING if right else EMPTY)

    def _inner(self, op: str, value: Any, flags: int) -> Term:
        match op:
            case "LITERAL":
                return self._class([(_parser.LITERAL, value)], flags)
            case "NOT_LITERAL":
                return self._class([(_parser.NEGATE, None), (_parser.LITERAL, value)], flags)
            case "IN":
                return self._class(value, flags)
            case "ANY":
                ends = _NEWLINE.ranges if self.wide or self.dialect is Dialect.RUST else _LINE_ENDS
                return ANY if flags & re.DOTALL else terms.chars(charsets.complement(ends))
            case "MAX_REPEAT" | "MIN_REPEAT":
                low, high, body = value
                part = self.anchored(list(body), flags, None, None)
                return terms.repeat(part, low, inf if high == _parser.MAXREPEAT else high)
            case "ASSERT" | "ASSERT_NOT":
                forwards, positive = value[0] > 0, op == "ASSERT"
                inner = _Converter(self.wide == positive, self.dialect)
                left, right = (None, True) if forwards else (True, None)
                body = inner.anchored(list(value[1]), flags, left, right)
                if not forwards and _looks_ahead(body):
                    raise PatternError("a look-ahead inside a look-behind cannot be enforced")
                look = terms.ahead if forwards else terms.behind
                return look(body if positive else terms.negate(body))
            case "AT":
                return self._anchor(value.name, flags)
            case "FAILURE":
                return NOTHING
        what = "back-references" if "GROUPREF" in op else "atomic groups and possessive repeats"
        raise PatternError(f"{what} cannot be enforced")

    def _anchor(self, name: str, flags: int) -> Term:
        lines = flags & re.MULTILINE
        if name.startswith("AT_BEGINNING"):
            line = terms.cat(ANYTHING, _NEWLINE) if lines and name == "AT_BEGINNING" else NOTHING
            return terms.behind(terms.alt((EMPTY, line)))
        if name.startswith("AT_END"):
            line = terms.cat(_NEWLINE, ANYTHING) if lines and name == "AT_END" else NOTHING
            return terms.ahead(terms.alt((EMPTY, line, _NEWLINE if self.wide else NOTHING)))
        word, maybe = (
            terms.chars(_category("_WORD", most, flags & _parser.TYPE_FLAGS, self.dialect))
            for most in (self.wide, not self.wide)
        )
        after = (terms.cat(ANYTHING, word), terms.negate(terms.cat(ANYTHING, maybe)))
        before = (terms.cat(word, ANYTHING), terms.negate(terms.cat(maybe, ANYTHING)))
        pairs = zip(after, before[::-1] if name == "AT_BOUNDARY" else before, strict=True)
        return terms.alt([terms.cat(terms.behind(past), terms.ahead(rest)) for past, rest in pairs])

    def _class(self, members: list[Any], flags: int) -> Term:
        negated = members[0][0].name == "NEGATE"
        listed = charsets.union(
            (value, value) if op.name == "LITERAL" else value
            for op, value in members
            if op.name in ("LITERAL", "RANGE")
        )
        if flags & re.IGNORECASE:
            loose, ascii_only = self.wide != negated, bool(flags & re.ASCII)
            listed = charsets.either_case(listed, loose=loose, ascii_only=ascii_only)
        names = tuple(value.name for op, value in members if op.name == "CATEGORY")
        if names:
            script = flags & _parser.TYPE_FLAGS
            ranges = _with_categories(listed, names, negated, self.wide, script, self.dialect)
            return terms.chars(ranges)
        return terms.chars(charsets.complement(listed) if negated else listed)


@memoized(512)
def _with_categories(
    listed: Ranges, names: tuple[str, ...], negated: bool, wide: bool, script: int, dialect: Dialect
) -> Ranges:
    def reading(most: bool) -> Ranges:
        categories = (_category(name, most, script, dialect) for name in names)
        ranges = charsets.union(sum(categories, listed))
        return charsets.complement(ranges) if negated else ranges

    if wide:
        return charsets.union(reading(False) + reading(True))
    if not negated and not any("_NOT_" in name for name in names):
        return reading(False)
    return charsets.intersection(reading(False), reading(True))


def _joined_surrogates(items: list[Any]) -> list[Any]:
    r"""JavaScript spells a range beyond U+FFFF by its halves: `\ud83d[\ude00-\ude4f]`."""
    joined: list[Any] = []
    for item in items:
        highs = _halves(joined[-1], _HIGH) if joined else []
        op, value = item
        if highs and (lows := _halves(item, _LOW)):
            starts = (0x10000 + (code - _HIGH.start << 10) for span in highs for code in span)
            spans = (
                (start + low[0] - _LOW.start, start + low[-1] - _LOW.start)
                for start in starts
                for low in lows
            )
            joined[-1] = (_parser.IN, [(_parser.RANGE, span) for span in charsets.union(spans)])
        elif highs and op is _parser.BRANCH:
            joined[-1] = (op, (None, [[joined[-1], *part] for part in value[1]]))
        elif highs and op is _parser.SUBPATTERN:
            joined[-1] = (op, (*value[:3], [joined[-1], *value[3]]))
        else:
            joined.append(item)
    return joined


def _halves(item: Any, half: range) -> list[range]:
    """What a character or a class matches, if that lies wholly in this half of the surrogates."""
    spans = []
    for op, value in item[1] if item[0] is _parser.IN else (item,):
        if op is not _parser.LITERAL and op is not _parser.RANGE:
            return []
        low, high = value if op is _parser.RANGE else (value, value)
        if low not in half or high not in half:
            return []
        spans.append(range(low, high + 1))
    return spans


def _without_start(items: list[Any]) -> list[Any] | None:
    """The sequence less a `^` that comes before any text, as in `(?=^a)b` too; or else None."""
    for index, (op, value) in enumerate(items):
        if _is_anchor((op, value), "AT_BEGINNING"):
            return items[:index] + items[index + 1 :]
        if op not in (_parser.ASSERT, _parser.ASSERT_NOT) or value[0] < 0:
            break
        if op is _parser.ASSERT and (body := _without_start(list(value[1]))) is not None:
            return [*items[:index], (op, (1, body)), *items[index + 1 :]]
    return None


def _is_anchor(item: Any, name: str) -> bool:
    return bool(item[0].name == "AT" and item[1].name.startswith(name))


def _looks_ahead(term: Term) -> bool:
    return not term.plain and (term.op is terms.Op.AHEAD or any(map(_looks_ahead, term.parts)))
