"""A text lexeme as the plain regular expression that a backend compiles."""

from math import inf

from structgen.regex import charsets, terms
from structgen.regex.charsets import Ranges
from structgen.regex.strings import ESCAPED, Spelling, Text
from structgen.regex.terms import ANYTHING, EMPTY, NOTHING, Op, Term

_UNESCAPED = charsets.complement(charsets.union((code, code) for code in ESCAPED))
_HEX = "[0-9A-Fa-f]"
_ANY_ESCAPE = (
    r"\x5c(?:[\x22\x2f\x5cbfnrt]|u(?:"
    rf"[0-9A-Ca-cEFef]{_HEX}{{3}}|[Dd][0-7]{_HEX}{{2}}|"
    rf"[Dd][89ABab]{_HEX}{{2}}\x5cu[Dd][C-Fc-f]{_HEX}{{2}}))"
)
_MAX_COPIES = 12


def suits_backend(text: Text, max_size: float) -> bool:
    """Whether it is a plain regex with few states, each of which costs the backend a mask.

    `max_size` bounds the regex with its counted repeats written out.
    """
    term = text.term
    if not term.plain or text.avoided is not NOTHING or term is EMPTY or term is NOTHING:
        return False
    searches = term.op is Op.CAT and term.parts[0] is ANYTHING
    return not searches and _has_few_states(term, _MAX_COPIES, ()) and _size(term) <= max_size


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
    if text.spelling is Spelling.ANY_ESCAPE:
        return f"(?:{_class(_UNESCAPED)}|{_ANY_ESCAPE})*"
    return render(text.term, escaped=text.spelling is not Spelling.BARE)


def _size(term: Term) -> float:
    match term.op:
        case Op.CHARS:
            return 1 + len(term.ranges) // 4
        case Op.WORDS:
            return sum(map(len, term.words))
        case Op.REPEAT:
            return _size(term.parts[0]) * (term.high if term.high < inf else term.low + 1)
    return sum(map(_size, terms.sequence(term) if term.op is Op.CAT else term.parts))


def render(term: Term, *, escaped: bool) -> str:
    """A plain term that matches some text other than the empty one, as a regex."""
    match term.op:
        case Op.CHARS:
            return _escaped_class(term.ranges) if escaped else _class(term.ranges)
        case Op.CAT:
            return "".join(render(part, escaped=escaped) for part in terms.sequence(term))
        case Op.REPEAT:
            high = "" if term.high == inf else int(term.high)
            counts = {(0, ""): "*", (1, ""): "+", (0, 1): "?"}
            count = counts.get((term.low, high), f"{{{term.low},{high}}}")
            return f"(?:{render(term.parts[0], escaped=escaped)}){count}"
        case Op.WORDS:
            options = ["".join(_character(ord(c)) for c in word) for word in term.words]
        case _:
            options = [
                "" if part is EMPTY else render(part, escaped=escaped) for part in term.parts
            ]
    return f"(?:{'|'.join(filter(None, options))})" + ("?" if "" in options else "")


def _escaped_class(ranges: Ranges) -> str:
    endings: dict[bytes, list[int]] = {}
    for code, text in ESCAPED.items():
        if charsets.contains(ranges, code):
            endings.setdefault(text[:-1], []).append(text[-1])
    if not endings:
        return _class(ranges)
    options = [
        "".join(map(_character, head)) + _class(charsets.union((last, last) for last in lasts))
        for head, lasts in endings.items()
    ]
    if plain := charsets.intersection(ranges, _UNESCAPED):
        options.insert(0, _class(plain))
    return f"(?:{'|'.join(options)})"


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
