"""Turns a rule's recursion at either of its ends into loops, and keeps the language."""

from math import inf

from structgen.cfg import regular, rules
from structgen.cfg.rules import Concat, Either, Expr, Ref, Repeat, concat, either
from structgen.limits import tick
from structgen.regex import charsets, terms
from structgen.regex.terms import EMPTY, NOTHING, Op, Term

_FIRST, _LAST = 0, -1


def as_loops(name: str, body: Expr) -> Expr:
    """`A = A a | b A | A c A | d` is `b* d a* (c b* d a*)*`, whatever the small letters hold."""
    if name not in rules.references(body):
        return body
    body = _unpadded(name, _unpadded(name, body, _LAST), _FIRST)
    match body:
        case Concat((*head, Repeat(part, 0, high))) if high == inf:
            # `A = d (c A)*` says the same as `A = d | A c A`.
            if _split(part, name, _LAST)[0] is not NOTHING:
                body = either([concat(head), concat([Ref(name), part])])
    opening, others = _split(body, name, _FIRST)
    between, after = _split(opening, name, _LAST)
    before, base = _split(others, name, _LAST)
    if opening is NOTHING and before is NOTHING:
        return body
    item = concat([rules.repeat(before, 0, inf), base, rules.repeat(after, 0, inf)])
    if between is EMPTY:
        return rules.repeat(item, 1, inf)
    return concat([item, rules.repeat(concat([between, item]), 0, inf)])


def _unpadded(name: str, body: Expr, end: int) -> Expr:
    """`A = b A w* | d` is `d | b+ d w*`, since the runs of `w` join. The same goes in reverse."""
    padded = Ref(f"{name} padded")
    pads: list[Expr] = []

    def marked(expr: Expr) -> Expr:
        match expr:
            case Either(parts):
                return either(map(marked, parts))
            case Repeat(part, 0, 1):
                return rules.repeat(marked(part), 0, 1)
            case Concat(parts):
                edge, inner, *rest = parts if end == _FIRST else parts[::-1]
                if inner == Ref(name) and is_run(edge) and pads in ([], [edge]):
                    pads[:], turned = [edge], [padded, *rest]
                else:
                    turned = [marked(edge), inner, *rest]
                return concat(turned if end == _FIRST else turned[::-1])
        return expr

    turn, others = _split(marked(body), padded.name, end)
    if turn is NOTHING:
        return body
    order = 1 if end == _FIRST else -1
    edge = others.parts[end] if isinstance(others, Concat) else others
    if isinstance(edge, Term) and terms.sequence(edge)[end] is pads[0]:
        solved = concat([others, rules.repeat(turn, 0, inf)][::order])
    else:
        solved = either([others, concat([*pads, others, rules.repeat(turn, 1, inf)][::order])])
    return rules.substitute(solved, {padded.name: concat([*pads, Ref(name)][::order])})


def is_run(expr: Expr) -> bool:
    return isinstance(expr, Term) and expr.op is Op.REPEAT and (expr.low, expr.high) == (0, inf)


def _split(expr: Expr, name: str, end: int) -> tuple[Expr, Expr]:
    """The texts that have the rule at that end, less the rule; and the others."""

    def joined(edge: Expr, rest: Expr) -> Expr:
        return concat([edge, rest] if end == _FIRST else [rest, edge])

    tick()
    if name not in (_openers(expr) if end == _FIRST else rules.references(expr)):
        return NOTHING, expr
    found: Expr = NOTHING
    match expr:
        case Ref():
            return EMPTY, NOTHING
        case Either(parts):
            splits = [_split(part, name, end) for part in parts]
            found, others = either(a for a, _ in splits), either(b for _, b in splits)
        case Concat(parts):
            edge, rest = parts[end], concat(parts[1:] if end == _FIRST else parts[:-1])
            skipped: tuple[Expr, Expr] = NOTHING, NOTHING
            if end == _FIRST and _may_skip(edge):
                edge, skipped = _not_empty(edge), _split(rest, name, end)
            pairs = zip(_split(edge, name, end), skipped, strict=True)
            found, others = (either([joined(part, rest), other]) for part, other in pairs)
        case Repeat(part, low, high) if end == _FIRST or high == 1:
            if end == _FIRST and _may_skip(part):
                part, low = _not_empty(part), 0
            rest = rules.repeat(part, max(low - 1, 0), high - 1)
            found, others = (joined(one, rest) for one in _split(part, name, end))
            others = others if low else either([others, EMPTY])
    return (NOTHING, expr) if found is NOTHING else (found, others)


def _may_skip(expr: Expr) -> bool:
    plain = all(leaf.plain for leaf in rules.leaves(expr) if isinstance(leaf, Term))
    return plain and rules.is_nullable(expr)


def _not_empty(expr: Expr) -> Expr:
    """Less the way through it that takes no text and no rule."""
    if not _may_skip(expr):
        return expr
    match expr:
        case Term():
            return regular.starting_with(expr, charsets.EVERY)
        case Either(parts):
            return either(map(_not_empty, parts))
        case Concat(parts):
            return either(concat([_not_empty(p), *parts[i + 1 :]]) for i, p in enumerate(parts))
        case Repeat(part, _, high):
            return rules.repeat(_not_empty(part), 1, high)
    return expr


def _openers(expr: Expr) -> list[str]:
    match expr:
        case Ref(name):
            return [name]
        case Repeat(part):
            return _openers(part)
        case Concat(parts) | Either(parts):
            found = []
            for part in parts:
                found += _openers(part)
                if isinstance(expr, Concat) and not rules.is_nullable(part):
                    break
            return found
    return []
