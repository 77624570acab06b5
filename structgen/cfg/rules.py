"""A grammar as rules. Whatever is regular in a rule is one term of `structgen.regex`."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from contextlib import suppress
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from itertools import groupby
from math import inf

from structgen.limits import tick
from structgen.regex import charsets, terms
from structgen.regex.terms import EMPTY, NOTHING, Op, Term

ROOT = "root"


@dataclass(frozen=True, slots=True)
class Concat:
    parts: tuple["Expr", ...]


@dataclass(frozen=True, slots=True)
class Either:
    parts: tuple["Expr", ...]


@dataclass(frozen=True, slots=True)
class Repeat:
    part: "Expr"
    low: int
    high: float


@dataclass(frozen=True, slots=True)
class Ref:
    name: str


@dataclass(frozen=True, slots=True)
class Tokens:
    """One token out of these names and ids, or if `negated` any other."""

    members: tuple[str | range, ...]
    negated: bool = False


@dataclass(frozen=True, slots=True)
class Json:
    """A JSON value. `schema` is text, and `place` says where it stands in the grammar."""

    schema: str
    place: str


Leaf = Term | Ref | Tokens | Json
Expr = Leaf | Concat | Either | Repeat
Rules = dict[str, Expr]


def literal(text: str) -> Term:
    """A surrogate is in no output, so text that holds one matches nothing."""
    if len(text) == 1:
        return terms.chars(charsets.of(text))
    return terms.words([text]) if text.encode(errors="ignore").decode() == text else NOTHING


def concat(parts: Iterable[Expr]) -> Expr:
    joined: list[Expr] = []
    flat = (one for part in parts for one in (part.parts if isinstance(part, Concat) else [part]))
    for regular, group in groupby(flat, lambda part: isinstance(part, Term)):
        tick()
        run = list(group)
        joined += [terms.cat(*(part for part in run if isinstance(part, Term)))] if regular else run
    if any(part is NOTHING for part in joined):
        return NOTHING
    kept = [part for part in joined if part is not EMPTY] or [EMPTY]
    return kept[0] if len(kept) == 1 else Concat(tuple(kept))


def either(parts: Iterable[Expr]) -> Expr:
    """Alternatives that open or end with the same rule come to share it."""
    regular: list[Term] = []
    others: list[Expr] = []
    pending = list(parts)[::-1]
    while pending:
        match part := pending.pop():
            case Term():
                regular.append(part)
            case Either():
                pending += part.parts[::-1]
            case Repeat(inner, 0, 1):
                pending += [EMPTY, inner]
            case _:
                others.append(part)
    term = union(regular)
    others = _shared(_shared(list(dict.fromkeys(others)), 0), -1)
    if not others:
        return term
    others += [] if term is EMPTY or term is NOTHING else [term]
    result = others[0] if len(others) == 1 else Either(tuple(others))
    return repeat(result, 0, 1) if term is EMPTY else result


def union(options: list[Term]) -> Term:
    """Single characters become one class, and literals one sorted list."""
    flat = [one for term in options for one in (term.parts if term.op is Op.ALT else [term])]
    ranges = charsets.union(span for term in flat if term.op is Op.CHARS for span in term.ranges)
    words = [word for term in flat if term.op is Op.WORDS for word in term.words]
    rest = [term for term in flat if term.op not in (Op.CHARS, Op.WORDS)]
    return terms.alt([terms.chars(ranges), terms.words(words), *rest])


def _shared(options: list[Expr], end: int) -> list[Expr]:
    groups: dict[Ref | int, list[tuple[Expr, ...]]] = {}
    for index, option in enumerate(options):
        parts = option.parts if isinstance(option, Concat) else (option,)
        edge = parts[end]
        groups.setdefault(edge if isinstance(edge, Ref) else index, []).append(parts)
    shared: list[Expr] = []
    for group in groups.values():
        if len(group) == 1:
            shared.append(concat(group[0]))
        elif end == 0:
            shared.append(concat([group[0][0], either(concat(parts[1:]) for parts in group)]))
        else:
            shared.append(concat([either(concat(parts[:-1]) for parts in group), group[0][-1]]))
    return shared


def repeat(part: Expr, low: int, high: float) -> Expr:
    if high == inf:
        part = _one_turn(part)
    if isinstance(part, Term):
        return terms.repeat(part, low, high)
    if isinstance(part, Repeat) and part.low <= 1 and (high == inf or (low, high) == (0, 1)):
        return Repeat(part.part, low * part.low, high * part.high)
    return EMPTY if not high else part if low == high == 1 else Repeat(part, low, high)


def _one_turn(part: Expr) -> Expr:
    """Less the loops that an endless loop around it stands in for, as in `(a+ | b)+`.

    With them, a text could be cut into turns in ever more ways.
    """
    match part:
        case Repeat(inner, low) if low <= 1:
            return repeat(_one_turn(inner), low, 1)
        case Either(parts):
            return either(map(_one_turn, parts))
        case Term(op=Op.REPEAT, plain=True) if part.low <= 1:
            return repeat(_one_turn(part.parts[0]), part.low, 1)
        case Term(op=Op.ALT, plain=True):
            return either(map(_one_turn, part.parts))
        case Concat(parts) if all(each.plain for each in leaves(part) if isinstance(each, Term)):
            solid = [each for each in parts if not is_nullable(each, frozenset())]
            if not solid:
                return either(map(_one_turn, parts))
            if len(solid) == 1:
                return concat(_one_turn(each) if each is solid[0] else each for each in parts)
    return part


def leaves(expr: Expr) -> Iterator[Leaf]:
    pending = [expr]
    while pending:
        match expr := pending.pop():
            case Concat(parts) | Either(parts):
                pending += parts[::-1]
            case Repeat(part):
                pending.append(part)
            case _:
                yield expr


def all_leaves(rules: Rules) -> Iterator[Leaf]:
    return (leaf for body in rules.values() for leaf in leaves(body))


def references(expr: Expr) -> list[str]:
    return [leaf.name for leaf in leaves(expr) if isinstance(leaf, Ref)]


def substitute(expr: Expr, replace: Callable[[Ref], Expr]) -> Expr:
    match expr:
        case Ref():
            return replace(expr)
        case Concat(parts):
            return concat([substitute(part, replace) for part in parts])
        case Either(parts):
            return either([substitute(part, replace) for part in parts])
        case Repeat(part, low, high):
            return repeat(substitute(part, replace), low, high)
    return expr


def clear_of_cycles(edges: Mapping[str, Iterable[str]]) -> list[str]:
    """The names from which no cycle can be reached, each after those that it leads to."""
    order = TopologicalSorter(edges)
    with suppress(CycleError):  # It still gives all that does not depend on a cycle.
        order.prepare()
    found: list[str] = []
    while ready := order.get_ready():
        found += ready
        order.done(*ready)
    return found


def regular_rules(rules: Rules) -> list[str]:
    """The rules from which no recursion can be reached, each after those that it uses."""
    return clear_of_cycles({name: references(body) for name, body in rules.items()})


def users_of(rules: Rules) -> dict[str, dict[str, None]]:
    users: dict[str, dict[str, None]] = {name: {} for name in rules}
    for name, body in rules.items():
        for used in references(body):
            users[used][name] = None
    return users


def _can_match(expr: Expr, known: Set[str], leaf: Callable[[Leaf], bool]) -> bool:
    match expr:
        case Ref(name):
            return name in known
        case Concat(parts):
            return all(_can_match(part, known, leaf) for part in parts)
        case Either(parts):
            return any(_can_match(part, known, leaf) for part in parts)
        case Repeat(part, low):
            return not low or _can_match(part, known, leaf)
    return leaf(expr)


def _matching(rules: Rules, leaf: Callable[[Leaf], bool]) -> set[str]:
    """The rules that can be finished with only such leaves."""
    users = users_of(rules)
    known: set[str] = set()
    wave = set(rules)
    while wave:
        tick()
        found = {name for name in wave - known if _can_match(rules[name], known, leaf)}
        known |= found
        wave = {user for name in found for user in users[name]}
    return known


def _is_nullable_leaf(leaf: Leaf) -> bool:
    return isinstance(leaf, Term) and not leaf.least


def nullable_rules(rules: Rules) -> set[str]:
    return _matching(rules, _is_nullable_leaf)


def is_nullable(expr: Expr, nullable: Set[str]) -> bool:
    """Whether it may match the empty text, given the rules that may."""
    return _can_match(expr, nullable, _is_nullable_leaf)


def trim(rules: Rules) -> Rules:
    """The root first, then the rules it reaches that can finish. The others would be dead ends."""
    finishing = _matching(rules, lambda leaf: leaf is not NOTHING)
    kept: Rules = {}
    pending = [ROOT]
    while pending:
        if (name := pending.pop()) not in kept:
            kept[name] = substitute(rules[name], lambda r: r if r.name in finishing else NOTHING)
            pending += references(kept[name])
    return kept
