"""A text lexeme as the plain regular expression that a backend compiles."""

from itertools import pairwise
from math import inf

from structgen.memo import memoized
from structgen.regex import charsets, terms
from structgen.regex.charsets import Ranges
from structgen.regex.spellings import (
    ASTRAL,
    ESCAPED,
    HIGH_SURROGATES,
    LOW_SURROGATES,
    SHORT_ESCAPES,
    Spelling,
    escapable,
)
from structgen.regex.strings import Text
from structgen.regex.terms import ANYTHING, EMPTY, NOTHING, Op, Term

_UNESCAPED = charsets.complement(charsets.union((code, code) for code in ESCAPED))
_MAX_RANGES = 64  # a class with more, such as the letters of every script, is quicker to scan
_MAX_COPIES = 12
_WITH_ESCAPES = (Spelling.COMMON_ESCAPES, Spelling.ANY_ESCAPE)


def suits_backend(text: Text, max_size: float) -> bool:
    """Whether it is a plain regex with few states, each of which costs the backend a mask.

    `max_size` bounds the regex with its counted repeats written out.
    """
    term = text.term
    if not isinstance(text.spelling, Spelling):
        return False
    if not term.plain or text.avoided is not NOTHING or term is EMPTY or term is NOTHING:
        return False
    searches = term.op is Op.CAT and term.parts[0] is ANYTHING
    if searches or not _has_few_states(term, _MAX_COPIES, ()):
        return False
    size = _size(term, text.spelling)
    return size < inf and size <= max_size


def _has_few_states(term: Term, copies: float, looping: Ranges) -> bool:
    """A count over what an earlier loop takes too may start anywhere, and so doubles the states."""
    if not term.counting:
        return True
    if term.op is Op.REPEAT:
        part, count = term.parts[0], max(term.low, 1) if term.high == inf else term.high
        if term.high == inf and count == 1:
            looping = charsets.union(looping + terms.characters(part))
        if count > copies or (count > 1 and charsets.intersection(terms.characters(part), looping)):
            return False
        return _has_few_states(part, copies // count, looping)
    for part in terms.sequence(term) if term.op is Op.CAT else term.parts:
        if not _has_few_states(part, copies, looping):
            return False
        if term.op is Op.CAT and _loops(part):
            looping = charsets.union(looping + terms.characters(part))
    return True


def _loops(term: Term) -> bool:
    parts = terms.sequence(term) if term.op is Op.CAT else term.parts
    return (term.op is Op.REPEAT and term.high == inf) or any(map(_loops, parts))


def backend_regex(text: Text) -> str:
    """For a lexeme that `suits_backend`."""
    assert isinstance(text.spelling, Spelling)
    return _render(text.term, text.spelling)


def _size(term: Term, spelling: Spelling) -> float:
    match term.op:
        case Op.CHARS if len(term.ranges) > _MAX_RANGES:
            return inf
        case Op.CHARS:
            escapes = _spelled_class(term.ranges, spelling).count("|")
            return 1 + len(term.ranges) // 4 + escapes * (spelling in _WITH_ESCAPES)
        case Op.WORDS:
            return sum(map(len, term.words))
        case Op.REPEAT:
            return _size(term.parts[0], spelling) * (term.high if term.high < inf else term.low + 1)
    parts = terms.sequence(term) if term.op is Op.CAT else term.parts
    return sum(_size(part, spelling) for part in parts)


def render(term: Term, *, escaped: bool) -> str:
    """A plain term that matches some text other than the empty one, as a regex."""
    return _render(term, Spelling.CANONICAL if escaped else Spelling.BARE)


def _render(term: Term, spelling: Spelling) -> str:
    match term.op:
        case Op.CHARS:
            return _spelled_class(term.ranges, spelling)
        case Op.CAT:
            return "".join(_render(part, spelling) for part in terms.sequence(term))
        case Op.REPEAT:
            high = "" if term.high == inf else int(term.high)
            counts = {(0, ""): "*", (1, ""): "+", (0, 1): "?"}
            count = counts.get((term.low, high), f"{{{term.low},{high}}}")
            return f"(?:{_render(term.parts[0], spelling)}){count}"
        case Op.WORDS:
            options = [
                "".join(_spelled_class(((code, code),), spelling) for code in map(ord, word))
                for word in term.words
            ]
        case _:
            options = ["" if part is EMPTY else _render(part, spelling) for part in term.parts]
    return f"(?:{'|'.join(filter(None, options))})" + ("?" if "" in options else "")


@memoized(512)
def _spelled_class(ranges: Ranges, spelling: Spelling) -> str:
    if spelling is Spelling.BARE:
        return _class(ranges)
    if spelling is Spelling.CANONICAL:
        escapes = _canonical_escapes(ranges)
    else:
        escapes = _every_escape(charsets.intersection(ranges, escapable(spelling)))
    if not escapes:
        return _class(ranges)
    plain = charsets.intersection(ranges, _UNESCAPED)
    return _either([_class(plain)] * bool(plain) + [rf"\x5c{_either(escapes)}"])


def _canonical_escapes(ranges: Ranges) -> list[str]:
    """What may follow the backslash."""
    endings: dict[bytes, list[int]] = {}
    for code, text in ESCAPED.items():
        if charsets.contains(ranges, code):
            endings.setdefault(text[1:-1], []).append(text[-1])
    return [
        "".join(map(_character, head)) + _class(charsets.union((last, last) for last in lasts))
        for head, lasts in endings.items()
    ]


def _every_escape(ranges: Ranges) -> list[str]:
    """What may follow the backslash."""
    if not ranges:
        return []
    basic, astral = _window(ranges, 0, ASTRAL), _window(ranges, ASTRAL, 1 << 20)
    units = [_hex(basic, 4)] if basic else []
    # Between two of these, every high surrogate takes the same low ones.
    cuts = {edge + up >> 10 for low, high in astral for edge in (low, high + 1) for up in (0, 1023)}
    for first, end in pairwise(sorted(cuts)):
        if lows := _window(astral, first << 10, 1024, LOW_SURROGATES):
            highs = ((HIGH_SURROGATES + first, HIGH_SURROGATES + end - 1),)
            units.append(rf"{_hex(highs, 4)}\x5cu{_hex(lows, 4)}")
    letters = [letter for letter, code in SHORT_ESCAPES.items() if charsets.contains(ranges, code)]
    short = [_class(charsets.union((letter, letter) for letter in letters))] if letters else []
    return [*short, f"u{_either(units)}"]


@memoized(2048)
def _hex(ranges: Ranges, count: int) -> str:
    """The numbers in the ranges, as so many hex digits of either case."""
    if not count:
        return ""
    size, digits = 16 ** (count - 1), dict[Ranges, str]()
    for value in range(16):
        if rest := _window(ranges, value * size, size):
            digits[rest] = digits.get(rest, "") + f"{value:x}{value:X}"
    return _either([_class(charsets.of(d)) + _hex(rest, count - 1) for rest, d in digits.items()])


def _window(ranges: Ranges, base: int, size: int, to: int = 0) -> Ranges:
    return tuple(
        (max(low - base, 0) + to, min(high - base, size - 1) + to)
        for low, high in ranges
        if low < base + size and high >= base
    )


def _either(options: list[str]) -> str:
    return options[0] if len(options) == 1 else f"(?:{'|'.join(options)})"


def _class(ranges: Ranges) -> str:
    if len(ranges) == 1 and ranges[0][0] == ranges[0][1]:
        return _character(ranges[0][0])
    members = (
        _character(low) if low == high else f"{_character(low)}-{_character(high)}"
        for low, high in ranges
    )
    return f"[{''.join(members)}]"


def _character(code: int) -> str:
    if code < 0x80:
        return chr(code) if chr(code).isalnum() else rf"\x{code:02x}"
    return rf"\u{code:04x}" if code <= 0xFFFF else rf"\U{code:08x}"
