"""What grammars need to know of a term."""

from collections.abc import Iterator
from math import inf
from typing import NamedTuple
from weakref import WeakKeyDictionary

from structgen.cfg import rules
from structgen.cfg.rules import Concat, Either, Expr, Json, Repeat, Tokens
from structgen.regex import charsets, terms
from structgen.regex.automaton import Automaton, Char
from structgen.regex.charsets import Ranges
from structgen.regex.terms import ANY, ANYTHING, EMPTY, NOTHING, Op, Term

Table = dict[Char, list[tuple[Ranges, Char]]]

_WIDE = 20
_JSON_OPENERS = charsets.of('{["-0123456789tfn')


class Extent(NamedTuple):
    """Of an expression written out, with no part shared."""

    size: int
    depth: int


_extents: WeakKeyDictionary[Term, Extent] = WeakKeyDictionary()


def extent(expr: Expr) -> Extent:
    match expr:
        case Term():
            return _extents.get(expr) or _measure(expr)
        case Concat(parts) | Either(parts):
            return _around(list(map(extent, parts)))
        case Repeat(part):
            return _around([extent(part)])
    return Extent(1, 0)


def _around(parts: list[Extent]) -> Extent:
    depth = max((part.depth for part in parts), default=0)
    return Extent(1 + sum(part.size for part in parts), 1 + depth)


def _measure(term: Term) -> Extent:
    chain = []
    while term.op is Op.CAT and term not in _extents:
        chain.append(term)
        term = term.parts[1]
    if term in _extents:
        found = _extents[term]
    elif term.op is Op.CHARS:
        found = Extent(1 + len(term.ranges) // 4, 0)
    elif term.op is Op.WORDS:
        found = Extent(sum(map(len, term.words)), 0)
    else:
        found = _around(list(map(extent, term.parts)))
    _extents[term] = found
    for link in reversed(chain):
        head = extent(link.parts[0])
        found = _extents[link] = Extent(found.size + head.size, max(found.depth, head.depth + 1))
    return found


def first_characters(term: Term) -> Ranges:
    sets: set[Ranges] = set()
    terms.first_sets(term, sets)
    return charsets.union(span for ranges in sets for span in ranges)


def last_characters(term: Term) -> Ranges:
    """At least those that its texts end in."""
    if term.op is Op.CHARS:
        return term.ranges
    if term.op is Op.WORDS:
        return charsets.of("".join(word[-1:] for word in term.words))
    parts = [] if term.op in (Op.AHEAD, Op.BEHIND) else [*term.parts]
    if term.op is Op.CAT:
        parts = terms.sequence(term)
        parts = parts[max((i for i, part in enumerate(parts) if part.least), default=0) :]
    return charsets.union(span for part in parts for span in last_characters(part))


def first_of(leaf: Term | Tokens | Json) -> Ranges:
    """The characters that its text may start with. Tokens have no text."""
    if isinstance(leaf, Term):
        return first_characters(leaf)
    return _JSON_OPENERS if isinstance(leaf, Json) else ()


def is_wide(ranges: Ranges) -> bool:
    """With so many characters to choose from at each step, thousands of tokens fit."""
    return sum(high - low + 1 for low, high in ranges) >= _WIDE


def is_wide_class(expr: Expr) -> bool:
    return isinstance(expr, Term) and expr.op is Op.CHARS and is_wide(expr.ranges)


def parts_of(term: Term) -> Concat | Either | Repeat:
    """A plain term that is not a single character, taken apart by one level."""
    match term.op:
        case Op.CAT:
            return Concat(tuple(terms.sequence(term)))
        case Op.REPEAT:
            return Repeat(term.parts[0], term.low, term.high)
        case Op.WORDS if len(term.words) == 1:
            return Concat(tuple(map(rules.literal, term.words[0])))
        case Op.WORDS:
            return Either(tuple(map(rules.literal, term.words)))
    return Either(term.parts)


def least_length(term: Term) -> float:
    """The characters of its shortest text; infinite if it has none."""
    return term.least if term.plain else Automaton(term).start.distance


def matches(term: Term, text: str) -> bool:
    return Automaton(term).matches(text)


def starting_with(term: Term, allowed: Ranges) -> Term:
    """The texts of a plain term that open with one of the characters, so never the empty one."""
    firsts = first_characters(term)
    if term.least and charsets.intersection(firsts, allowed) == firsts:
        return term
    match term.op:
        case Op.CHARS:
            return terms.chars(charsets.intersection(term.ranges, allowed))
        case Op.WORDS:
            return terms.words(w for w in term.words if charsets.contains(allowed, ord(w[0])))
        case Op.CAT:
            options = []
            while term is not EMPTY:
                head, term = term.parts if term.op is Op.CAT else (term, EMPTY)
                options.append(terms.cat(starting_with(head, allowed), term))
                if head.least:
                    break
            return terms.alt(options)
        case Op.REPEAT:
            rest = terms.repeat(term.parts[0], max(term.low - 1, 0), term.high - 1)
            return terms.cat(starting_with(term.parts[0], allowed), rest)
    return terms.alt([starting_with(part, allowed) for part in term.parts])


def before_suffix(term: Term, suffix: str) -> Term:
    """What stands before the suffix, in those texts that end in a literal that ends in it."""
    match term.op:
        case Op.WORDS:
            ending = (word for word in term.words if word.endswith(suffix))
            return terms.alt(rules.literal(word.removesuffix(suffix)) for word in ending)
        case Op.ALT:
            return terms.alt(before_suffix(part, suffix) for part in term.parts)
        case Op.CAT:
            parts, options = terms.sequence(term), []
            while parts:
                last = parts.pop()
                if (head := before_suffix(last, suffix)) is not NOTHING:
                    options.append(terms.cat(*parts, head))
                if last.least:
                    break
            return terms.alt(options)
        case Op.REPEAT:
            earlier = terms.repeat(term.parts[0], max(term.low - 1, 0), term.high - 1)
            return terms.cat(earlier, before_suffix(term.parts[0], suffix))
    return NOTHING


def moves(state: Char) -> Iterator[tuple[Ranges, Char]]:
    """Each state that one character leads to, with all the characters that do."""
    starts, classes, _ = state.partition
    found: dict[Char, list[tuple[int, int]]] = {}
    for start, end, index in zip(starts, starts[1:], classes, strict=False):
        if target := state.target(index):
            found.setdefault(target, []).append((start, end - 1))
    return ((charsets.union(spans), target) for target, spans in found.items())


def table_of(start: Char, max_states: int) -> Table | None:
    """The moves of each state, the start first. None if there are too many."""
    states = [start]
    table: Table = {}
    for state in states:
        if state not in table:
            if len(table) == max_states:
                return None
            table[state] = list(moves(state))
            states += [target for _, target in table[state]]
    return table


def shortest_matches(term: Term) -> Term:
    """Those that hold no shorter match at their start."""
    return terms.both((term, terms.negate(terms.cat(term, ANY, ANYTHING))))


def looks_outside(term: Term, before: float = 0, after: float = 0) -> bool:
    """Whether its look-around may see past a match that has so many characters on each side."""
    if term.plain:
        return False
    if term.op is Op.AHEAD or term.op is Op.BEHIND:
        seen = term.parts[0]
        return reach(seen, term.op) > (after if term.op is Op.AHEAD else before)
    if term.op is not Op.CAT:
        return any(looks_outside(part, before, after) for part in term.parts)
    after += term.least
    for part in terms.sequence(term):
        after -= part.least
        if looks_outside(part, before, after):
            return True
        before += part.least
    return False


def without_looking_outside(term: Term, before: float = 0, after: float = 0) -> Term:
    """Less each look-around that `looks_outside` finds."""
    if not looks_outside(term, before, after):
        return term
    if term.op is Op.CAT:
        parts, after = [], after + term.least
        for part in terms.sequence(term):
            after -= part.least
            parts.append(without_looking_outside(part, before, after))
            before += part.least
        return terms.cat(*parts)
    if term.op is not Op.ALT and term.op is not Op.REPEAT:
        return EMPTY
    parts = [without_looking_outside(part, before, after) for part in term.parts]
    return terms.alt(parts) if term.op is Op.ALT else terms.repeat(parts[0], term.low, term.high)


def reach(seen: Term, side: Op) -> float:
    """How many characters decide a look-around."""
    if seen.op in (Op.NOT, Op.AND, Op.ALT):
        return max((reach(part, side) for part in seen.parts), default=0)
    parts = terms.sequence(seen)
    if parts[-1 if side is Op.AHEAD else 0] is not ANYTHING:
        return longest(seen) + 1  # It must also see that the text ends there.
    return sum(map(longest, parts[:-1] if side is Op.AHEAD else parts[1:]))


def longest(term: Term) -> float:
    """The most characters that a text of the term has."""
    match term.op:
        case Op.EMPTY | Op.CHARS:
            return term.least
        case Op.WORDS:
            return max(map(len, term.words))
        case Op.CAT:
            return sum(map(longest, terms.sequence(term)))
        case Op.ALT:
            return max(map(longest, term.parts), default=0)
        case Op.REPEAT:
            return longest(term.parts[0]) * term.high
    return inf
