"""A grammar as rules. Whatever is regular in a rule is one term of `structgen.regex`."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from itertools import groupby
from math import inf
from operator import is_not, itemgetter
from typing import cast

from structgen.limits import tick
from structgen.regex import charsets, terms
from structgen.regex.charsets import Ranges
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


@dataclass(frozen=True, slots=True)
class EndName:
    """The name of an end-of-sequence token at the end of a literal. The output may end here."""

    name: str


@dataclass(eq=False, slots=True)
class Terminal:
    """One use of a Lark terminal. Ignored text may come before it, so it is never joined to its
    neighbours. `banned` are the characters that may not come right after it.
    """

    leaf: Term | Tokens | Json
    banned: Ranges = ()


Atom = Term | Tokens | Json | EndName | Terminal
Leaf = Atom | Ref
Expr = Leaf | Concat | Either | Repeat
Rules = dict[str, Expr]
Derivation = Atom | tuple["Derivation", ...]
"""A sequence of atoms as nested tuples, which share their parts."""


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
            solid = [each for each in parts if not is_nullable(each)]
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


def with_parts(expr: Expr, change: Callable[[Expr], Expr]) -> Expr:
    """The expression with each of its direct parts changed; itself if none was."""
    match expr:
        case Concat(parts) | Either(parts):
            changed = list(map(change, parts))
            if any(map(is_not, changed, parts)):
                return concat(changed) if isinstance(expr, Concat) else either(changed)
        case Repeat(part, low, high) if (inner := change(part)) is not part:
            return repeat(inner, low, high)
    return expr


def map_leaves(expr: Expr, change: Callable[[Leaf], Expr]) -> Expr:
    if isinstance(expr, Concat | Either | Repeat):
        return with_parts(expr, lambda part: map_leaves(part, change))
    return change(expr)


def substitute(expr: Expr, bodies: Rules) -> Expr:
    return map_leaves(expr, lambda x: bodies.get(x.name, x) if isinstance(x, Ref) else x)


def reachable(rules: Rules) -> Rules:
    """The root first, then the rules that it leads to."""
    kept: Rules = {}
    pending = [ROOT]
    for name in pending:
        if name not in kept:
            tick()
            kept[name] = rules[name]
            pending += references(rules[name])
    return kept


def regular_rules(rules: Rules) -> list[str]:
    """The rules from which no recursion can be reached, each after those that it uses."""
    return clear_of_cycles({name: references(body) for name, body in rules.items()})


def clear_of_cycles(edges: dict[str, list[str]]) -> list[str]:
    """The names from which no cycle can be reached, each after those that it leads to."""
    order = TopologicalSorter(edges)
    with suppress(CycleError):  # It still gives all that does not depend on a cycle.
        order.prepare()
    found: list[str] = []
    while ready := order.get_ready():
        found += ready
        order.done(*ready)
    return found


def last_references(expr: Expr) -> list[str]:
    """The rules that it calls in tail position."""
    match expr:
        case Ref(name):
            return [name]
        case Concat(parts):
            return last_references(parts[-1])
        case Either(parts):
            return [name for part in parts for name in last_references(part)]
        case Repeat(part, _, 1):
            return last_references(part)
    return []


def is_nullable(expr: Expr) -> bool:
    """Whether it matches the empty text without calling a rule."""
    match expr:
        case Concat(parts):
            return all(map(is_nullable, parts))
        case Either(parts):
            return any(map(is_nullable, parts))
        case Repeat(part, low):
            return not low or is_nullable(part)
    return isinstance(expr, Term) and not expr.least


def shortest(rules: Rules, length: Callable[[Atom], float]) -> dict[str, tuple[float, Derivation]]:
    """Each rule's shortest derivation, with its length: infinite if the rule can never finish.

    It asks for the length of every atom.
    """
    never: tuple[float, Derivation] = (inf, ())
    found = dict.fromkeys(rules, never)
    users: dict[str, dict[str, None]] = {name: {} for name in rules}
    pending, queued = deque(reversed(rules)), set(rules)

    def of(expr: Expr) -> tuple[float, Derivation]:
        if type(expr) is Ref:
            users[expr.name][name] = None
            return found[expr.name]
        if type(expr) is Concat:
            lengths, parts = zip(*map(of, expr.parts), strict=True)
            return sum(lengths), parts
        if type(expr) is Either:
            return min(map(of, expr.parts), key=itemgetter(0))
        if type(expr) is Repeat:
            size, part = of(expr.part)
            return (size * expr.low, (part,) * expr.low) if expr.low else (0, ())
        atom = cast(Atom, expr)
        return (size, atom) if (size := length(atom)) else (0, ())

    while pending:
        tick()
        queued.remove(name := pending.popleft())
        if (best := of(rules[name]))[0] < found[name][0]:
            found[name] = best if best[0] else (0, ())
            again = [user for user in users[name] if user not in queued]
            pending += again
            queued.update(again)
    return found


def trim(rules: Rules) -> Rules:
    """Without the alternatives that can never finish, which would be dead ends."""
    lengths = shortest(rules, lambda atom: inf if atom is NOTHING else 1)
    dead: Rules = {name: NOTHING for name, (length, _) in lengths.items() if length == inf}
    return reachable({name: substitute(body, dead) for name, body in rules.items()})
