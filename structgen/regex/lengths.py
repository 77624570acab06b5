"""Takes out of a term the counts that only bound the whole text's length.

A counter follows those. Left in, they would multiply the states of all that stands beside them.
"""

from math import inf
from typing import NamedTuple

from structgen.regex import charsets, terms
from structgen.regex.terms import ANYTHING, EMPTY, Op, Term

# Up to these counts a repeat stays: alone, and beside other conditions on the same text.
_LONG_ALONE = 32
_LONG_BESIDE = 4


class Bounded(NamedTuple):
    term: Term
    low: int = 0
    high: float = inf


def without_length(term: Term) -> Bounded:
    """The same texts, as those of a term that have from `low` to `high` characters."""
    conditions = _conditions(term)
    longest = _LONG_ALONE if term.plain else _LONG_BESIDE
    found = [_as_length(each, conditions) or _uncounted(each, longest) for each in conditions]
    return Bounded(
        terms.both([each.term for each in found]),
        max(each.low for each in found),
        min(each.high for each in found),
    )


def _conditions(term: Term) -> list[Term]:
    """Terms that the whole text must each match."""
    if term.op is Op.AND:
        return [each for part in term.parts for each in _conditions(part)]
    head, rest = term.parts if term.op is Op.CAT else (term, EMPTY)
    return _conditions(head.parts[0]) + _conditions(rest) if head.op is Op.AHEAD else [term]


def _as_length(term: Term, conditions: list[Term]) -> Bounded | None:
    """`(?=.{8})` and `(?!.{255})`, beside a condition that allows only what the dot takes."""
    body = term.parts[0] if term.op is Op.NOT else term
    if body.op is not Op.CAT or body.parts[1] is not ANYTHING or not body.parts[0].counting:
        return None
    run = body.parts[0]
    if run.op is not Op.REPEAT or run.parts[0].op is not Op.CHARS:
        return None
    for other in conditions:
        if other.plain:
            used = terms.characters(other)
            if charsets.intersection(used, run.parts[0].ranges) == used and other is not term:
                return (
                    Bounded(ANYTHING, run.low)
                    if body is term
                    else Bounded(ANYTHING, 0, run.low - 1)
                )
    return None


def _uncounted(term: Term, longest: int) -> Bounded:
    if not term.counting:
        return Bounded(term)
    if term.op is Op.ALT:
        options = [_uncounted(part, longest) for part in term.parts]
        alike = len({option[1:] for option in options}) == 1
        return (
            Bounded(terms.alt([o.term for o in options]), *options[0][1:])
            if alike
            else Bounded(term)
        )
    parts = terms.sequence(term)
    runs = [
        i for i, part in enumerate(parts) if part.op is Op.REPEAT and _width(part.parts[0]) == 1
    ]
    if not runs:
        return Bounded(term)
    index = max(runs, key=lambda i: (parts[i].high - parts[i].low, parts[i].low))
    run = parts[index]
    rest = _total_width(parts[:index] + parts[index + 1 :])
    if rest is None or (run.low if run.high == inf else run.high) <= longest:
        return Bounded(term)
    parts[index] = terms.repeat(run.parts[0], 0, inf)
    return Bounded(terms.cat(*parts), rest + run.low, rest + run.high)


def _width(term: Term) -> int | None:
    """The length of its texts, if all have the same."""
    match term.op:
        case Op.EMPTY | Op.AHEAD | Op.BEHIND:
            return 0
        case Op.CHARS:
            return 1
        case Op.CAT:
            return _total_width(terms.sequence(term))
        case Op.ALT:
            widths = set(map(_width, term.parts))
            return widths.pop() if len(widths) == 1 else None
        case Op.REPEAT if term.low == term.high:
            width = _width(term.parts[0])
            return width and width * term.low
    return None


def _total_width(parts: list[Term]) -> int | None:
    widths = [width for part in parts if (width := _width(part)) is not None]
    return sum(widths) if len(widths) == len(parts) else None
