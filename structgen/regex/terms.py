"""Regular expressions with intersection, negation and look-around, and their derivatives.

The derivative of a term by a character matches what may follow that character. Terms are
interned and kept in a normal form, so that one term has finitely many derivatives: they are
the states of its automaton.
"""

from array import array
from bisect import bisect_left
from collections.abc import Collection, Hashable, Iterable, Iterator
from enum import IntEnum, auto
from math import inf
from operator import attrgetter, le
from weakref import WeakValueDictionary

from structgen.limits import tick
from structgen.memo import Allocations
from structgen.regex import charsets
from structgen.regex.charsets import Ranges
from structgen.untracked import untrack


class Op(IntEnum):
    EMPTY = auto()
    CHARS = auto()
    WORDS = auto()  # the rest, from `offset` on, of each of some sorted words
    CAT = auto()  # always nested to the right
    ALT = auto()
    REPEAT = auto()
    AND = auto()  # AND and NOT stand only at the top, or at the top of a look-around
    NOT = auto()
    AHEAD = auto()  # its part describes all that follows
    BEHIND = auto()  # its part describes all that went before


_TERM_BYTES = 400  # with its key and its weak reference
_OUTLINE = 4  # parts of two sequences to compare for one that covers the other
_SHORT_COUNT = 4
_NONE: frozenset["Term"] = frozenset()
_Outline = tuple[Hashable, tuple[float, ...]]


_BEHIND, _COUNTING, _LEAST = map(attrgetter, ("behind", "counting", "least"))
_PLAIN, _REACH = map(attrgetter, ("plain", "reach"))


class Term:
    """`plain` terms use no operator past REPEAT, and for them `least` is exact.

    A `counting` one has a repeat with more than a short count somewhere inside. `reach` is
    how many parts of a sequence can hold its first character.
    """

    __slots__ = (
        "__weakref__",
        "behind",
        "counting",
        "high",
        "least",
        "low",
        "offset",
        "op",
        "outline",
        "parts",
        "plain",
        "ranges",
        "reach",
        "words",
    )
    behind: frozenset["Term"]  # the look-behinds anywhere inside it
    ranges: Ranges
    words: list[str]
    offset: int
    low: int
    high: float

    def __init__(self, op: Op, parts: tuple["Term", ...], least: float, plain: bool) -> None:
        untrack(self)
        Allocations.add(_TERM_BYTES + 24 * len(parts))
        self.op = op
        self.parts = parts
        self.least = least
        self.plain = plain
        self.behind = _NONE if plain else _NONE.union(*map(_BEHIND, parts))
        self.counting: bool = any(map(_COUNTING, parts))
        self.reach = 1
        self.outline: _Outline | None = None


_interned: WeakValueDictionary[Hashable, Term] = WeakValueDictionary()

EMPTY = Term(Op.EMPTY, (), 0, True)
NOTHING = Term(Op.ALT, (), inf, True)


def _intern(key: tuple[Hashable, ...], term: Term) -> None:
    untrack(key)
    _interned[key] = term


def chars(ranges: Ranges) -> Term:
    if not ranges:
        return NOTHING
    term = _interned.get(ranges)
    if term is None:
        term = Term(Op.CHARS, (), 1, True)
        term.ranges = ranges
        Allocations.add(120 * len(ranges))
        _interned[ranges] = term
    return term


def words(texts: Iterable[str]) -> Term:
    return _words(sorted(set(texts)), 0)


def _words(texts: list[str], offset: int) -> Term:
    if not texts:
        return NOTHING
    if len(texts) == 1 and len(texts[0]) == offset:
        return EMPTY
    key = (offset, *texts)
    term = _interned.get(key)
    if term is None:
        term = Term(Op.WORDS, (), min(map(len, texts)) - offset, True)
        term.words, term.offset = texts, offset
        Allocations.add(sum(map(len, texts)) + 70 * len(texts))
        _interned[key] = term
    return term


def cat(*terms: Term) -> Term:
    result = terms[-1] if terms else EMPTY
    for term in terms[-2::-1]:
        for head in reversed(sequence(term)):
            result = _prepend(head, result)
    return result


def sequence(term: Term) -> list[Term]:
    heads = []
    while term.op is Op.CAT:
        head, term = term.parts
        heads.append(head)
    return [*heads, term]


def _prepend(head: Term, tail: Term) -> Term:
    if head is NOTHING or tail is EMPTY:
        return head
    if tail is NOTHING or head is EMPTY or (tail is ANYTHING and head.plain and not head.least):
        return tail
    if tail is ANYTHING and _is_stretchy(head):
        return cat(repeat(head.parts[0], head.low, head.low), tail)
    if head is ANYTHING:
        # The search is over with the fewest turns of a repeat.
        while tail.op is Op.CAT and _is_stretchy(tail.parts[0]):
            first, tail = tail.parts
            tail = cat(repeat(first.parts[0], first.low, first.low), tail)
        if tail is ANYTHING:
            return tail
    if head.op is Op.AHEAD:
        second, rest = tail.parts if tail.op is Op.CAT else (tail, EMPTY)
        if second.op is Op.AHEAD:
            return _prepend(ahead(both((head.parts[0], second.parts[0]))), rest)
    key = (head, tail)
    term = _interned.get(key)
    if term is None:
        term = Term(Op.CAT, key, head.least + tail.least, head.plain and tail.plain)
        term.reach = 1 if head.least else 1 + tail.reach
        _intern(key, term)
    return term


def _is_stretchy(term: Term) -> bool:
    return term.op is Op.REPEAT and term.plain and term.low < term.high


def alt(terms: Iterable[Term]) -> Term:
    parts = _flatten(terms, Op.ALT)
    if len(parts) > 1:
        parts = _without_covered(parts)
    if len(parts) < 2:
        return next(iter(parts), NOTHING)
    if ANYTHING in parts:
        return ANYTHING
    return _combine(Op.ALT, parts, min(map(_LEAST, parts)), all(map(_PLAIN, parts)))


def _without_covered(parts: dict[Term, None]) -> dict[Term, None]:
    """Drop a sequence if another is the same but for higher limits on its optional repeats.

    Without this, a pattern such as `(.{1,63}-){1,9}` has a state for each placing of the dashes.
    """
    outlines = [part.outline or _outline(part) for part in parts]
    if len(dict(outlines)) == len(parts):
        return parts
    kept: dict[Hashable, list[tuple[tuple[float, ...], Term]]] = {}
    for part, (outline, highs) in zip(parts, outlines, strict=True):
        rivals = kept.setdefault(outline, [])
        if not any(all(map(le, highs, other)) for other, _ in rivals):
            rivals[:] = [rival for rival in rivals if not all(map(le, rival[0], highs))]
            rivals.append((highs, part))
    return {part: None for rivals in kept.values() for _, part in rivals}


def _outline(term: Term) -> _Outline:
    """The sequence but for the limits on its first optional repeats, and those limits."""
    heads: list[int] = []  # by id, since a term that held itself would wait for the collector
    highs: list[float] = []
    rest = term
    while rest is not EMPTY and len(heads) < _OUTLINE:
        head, rest = rest.parts if rest.op is Op.CAT else (rest, EMPTY)
        optional = head.op is Op.REPEAT and not head.low
        heads.append(-id(head.parts[0]) if optional else id(head))
        highs += [head.high] if optional else []
    term.outline = array("q", (*heads, id(rest))).tobytes(), tuple(highs)  # bytes keep their hash
    return term.outline


def both(terms: Iterable[Term]) -> Term:
    parts = _flatten(terms, Op.AND)
    parts.pop(ANYTHING, None)
    if NOTHING in parts or any(part.op is Op.NOT and part.parts[0] in parts for part in parts):
        return NOTHING
    if len(parts) < 2:
        return next(iter(parts), ANYTHING)
    return _combine(Op.AND, parts, max(map(_LEAST, parts)), False)


def _flatten(terms: Iterable[Term], op: Op) -> dict[Term, None]:
    parts: dict[Term, None] = {}
    for term in terms:
        if term.op is not op:
            parts[term] = None
        else:
            parts.update(dict.fromkeys(term.parts))
    return parts


def _combine(op: Op, parts: Collection[Term], least: float, plain: bool) -> Term:
    key = (op, *sorted(parts, key=id))
    term = _interned.get(key)
    if term is None:
        term = Term(op, tuple(parts), least, plain)
        term.reach = max(map(_REACH, parts))
        untrack(term.parts)
        _intern(key, term)
    return term


def negate(term: Term) -> Term:
    if term is ANYTHING or term is NOTHING:
        return NOTHING if term is ANYTHING else ANYTHING
    return term.parts[0] if term.op is Op.NOT else _combine(Op.NOT, (term,), 0, False)


def repeat(part: Term, low: int, high: float) -> Term:
    if part is EMPTY or high == 0 or (part is NOTHING and low == 0):
        return EMPTY
    if part is NOTHING or low == high == 1:
        return part
    if part.plain and not part.least:
        low = 0
    key = (part, low, high)
    term = _interned.get(key)
    if term is None:
        term = Term(Op.REPEAT, (part,), part.least * low, part.plain)
        term.low, term.high = low, high
        term.counting |= (low if high == inf else high) > _SHORT_COUNT
        untrack(term.parts)
        _intern(key, term)
    return term


def ahead(rest: Term) -> Term:
    if rest is ANYTHING or rest is NOTHING:
        return EMPTY if rest is ANYTHING else NOTHING
    return _combine(Op.AHEAD, (rest,), 0, False)


def behind(past: Term) -> Term:
    term = _combine(Op.BEHIND, (past,), 0, False)
    term.behind = past.behind | {past}
    return term


ANY = chars(charsets.EVERY)
ANYTHING = repeat(ANY, 0, inf)


def nullable(term: Term, true: Collection[Term]) -> bool:
    """Whether the text may end here. `true` holds the look-behinds that hold here."""
    if term.plain or term.least:
        return not term.least
    match term.op:
        case Op.CAT:
            return all(nullable(part, true) for part in sequence(term))
        case Op.AND | Op.AHEAD:
            return all(nullable(part, true) for part in term.parts)
        case Op.ALT:
            return any(nullable(part, true) for part in term.parts)
        case Op.REPEAT:
            return term.low == 0 or nullable(term.parts[0], true)
        case Op.NOT:
            return not nullable(term.parts[0], true)
    return term.parts[0] in true


def derive(term: Term, code: int, true: Collection[Term]) -> Term:
    op = term.op
    if op is Op.CHARS:
        return EMPTY if charsets.contains(term.ranges, code) else NOTHING
    if term.plain and (op is Op.CAT or op is Op.ALT):
        return alt([cat(derive(head, code, ()), tail) for head, tail in _all_leading(term)])
    if op is Op.CAT:
        options = []
        condition = ANYTHING
        for head, tail in _leading(term):
            options.append(cat(ahead(condition), derive(head, code, true), tail))
            if not head.plain:
                condition = both((condition, skipping(head, code, true)))
        return alt(options)
    if op is Op.REPEAT:
        part = term.parts[0]
        first = derive(part, code, true)
        if first is NOTHING:
            return NOTHING
        result = cat(first, repeat(part, max(term.low - 1, 0), term.high - 1))
        if part.plain or term.low < 2:
            return result
        skipped = ahead(skipping(part, code, true))
        return alt((result, cat(skipped, first, repeat(part, 0, term.high - 1))))
    if op is Op.WORDS:
        prefix = term.words[0][: term.offset] + chr(code)
        start = bisect_left(term.words, prefix)
        end = bisect_left(term.words, True, start, key=lambda word: not word.startswith(prefix))
        return _words(term.words[start:end], term.offset + 1)
    if op is Op.ALT or op is Op.AND:
        tick()
        return (alt if op is Op.ALT else both)([derive(part, code, true) for part in term.parts])
    return negate(derive(term.parts[0], code, true)) if op is Op.NOT else NOTHING


def _all_leading(term: Term) -> Iterator[tuple[Term, Term]]:
    """`_leading` over a choice of sequences. They often share a tail, which is visited once."""
    tick()
    seen = set()
    for part in term.parts if term.op is Op.ALT else (term,):
        for pair in _leading(part):
            if pair in seen:
                break
            seen.add(pair)
            yield pair


def _leading(term: Term) -> Iterator[tuple[Term, Term]]:
    """The parts of a sequence that can hold its first character, each with what follows it."""
    while term.op is Op.CAT:
        head, term = term.parts
        yield head, term
        if head.least:
            return
    yield term, EMPTY


def skipping(term: Term, code: int, true: Collection[Term]) -> Term:
    """What must come after the next character for `term` to match no text before it."""
    if term.plain or term.least:
        return NOTHING if term.least else ANYTHING
    match term.op:
        case Op.CAT:
            return both([skipping(part, code, true) for part in sequence(term)])
        case Op.ALT:
            return alt([skipping(part, code, true) for part in term.parts])
        case Op.REPEAT:
            return skipping(term.parts[0], code, true) if term.low else ANYTHING
        case Op.AHEAD:
            return derive(term.parts[0], code, true)
    return ANYTHING if term.parts[0] in true else NOTHING


def every_set(term: Term) -> set[Ranges]:
    """Sets that tell apart any two characters that the term does, wherever they stand."""
    found: set[Ranges] = set()
    seen, pending = {term}, [term]
    for each in pending:
        tick()
        if each.op is Op.CHARS:
            found.add(each.ranges)
        elif each.op is Op.WORDS:
            found.update(((code, code),) for code in map(ord, set("".join(each.words))))
        pending += (part for part in each.parts if part not in seen)
        seen.update(each.parts)
    return found


def characters(term: Term) -> Ranges:
    """At least those that a plain term's texts hold."""
    return charsets.union(span for ranges in every_set(term) for span in ranges)


def first_sets(term: Term, found: set[Ranges]) -> None:
    """Collect sets that tell apart any two characters with different derivatives."""
    if term.op is Op.CHARS:
        found.add(term.ranges)
    elif term.op is Op.WORDS:
        firsts = {word[term.offset : term.offset + 1] for word in term.words}
        found.update(((ord(first), ord(first)),) for first in firsts if first)
    elif term.op is Op.CAT or term.op is Op.ALT:
        for head, _ in _all_leading(term):
            first_sets(head, found)
    elif term.op is not Op.BEHIND:
        for part in term.parts:
            first_sets(part, found)
