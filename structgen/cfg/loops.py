"""Rewrites that keep the language: recursion at either end of a rule becomes a loop, and rules
are written into their users. What is left is recursion that nests, and rules too large to copy.
"""

from collections import Counter
from collections.abc import Collection, Set
from math import inf

from structgen.cfg import regular, rules
from structgen.cfg.rules import ROOT, Concat, Either, Expr, Ref, Repeat, Rules, concat, either
from structgen.errors import ConstraintError
from structgen.limits import tick
from structgen.regex import charsets, terms
from structgen.regex.terms import EMPTY, NOTHING, Op, Term

# How much the copies of one rule may add: a regular one, and any other, cheapest first.
_REGULAR_GROWTH = 20_000
_GROWTH = (0, 40, 600)
_TOTAL_GROWTH = 400_000
_MAX_SIZE = 100_000
_MAX_DEPTH = 40

_FIRST, _LAST = 0, -1


def simplify(grammar: Rules, kept: Collection[str] = ()) -> Rules:
    """The rules in `kept` stay rules."""
    body = {name: as_loops(name, expr) for name, expr in rules.trim(grammar).items()}
    if any(ROOT in rules.references(expr) for expr in body.values()):
        inner = Ref(f"{ROOT}#{len(body)}")
        while inner.name in body:
            inner = Ref(f"{inner.name}#")
        body = {
            inner.name if name == ROOT else name: _replaced(expr, {ROOT: inner})
            for name, expr in body.items()
        } | {ROOT: inner}
    inliner = _Inliner(body, {ROOT, *kept})
    inliner.regular_rules()
    for growth in _GROWTH:
        for name in reversed(list(body)):
            inliner.inline(name, growth)
    inliner.regular_rules()
    return rules.trim(body)


def _replaced(expr: Expr, bodies: Rules) -> Expr:
    return rules.substitute(expr, lambda ref: bodies.get(ref.name, ref))


class _Inliner:
    """Works on `grammar` in place."""

    def __init__(self, grammar: Rules, kept: Set[str]) -> None:
        self._grammar = grammar
        self._kept = kept
        self._room = _TOTAL_GROWTH
        self._count()

    def _count(self) -> None:
        self._users = rules.users_of(self._grammar)
        self._uses = Counter(
            name for body in self._grammar.values() for name in rules.references(body)
        )

    def _may_inline(self, name: str, growth: int) -> bool:
        body = self._grammar[name]
        size, depth = regular.extent(body)
        added = (size - 1) * max(self._uses[name] - 1, 0)
        if isinstance(body, Term):
            growth = _REGULAR_GROWTH
        if name in self._kept or added > min(growth, self._room):
            return False
        if size > _MAX_SIZE or depth > _MAX_DEPTH or name in rules.references(body):
            return False
        self._room -= added
        return True

    def regular_rules(self) -> None:
        """All at once, so that a rule with many of them is rewritten only once."""
        grammar = self._grammar
        found: Rules = {}
        order = dict.fromkeys(rules.regular_rules(grammar))
        for name in order:
            tick()
            grammar[name] = _replaced(grammar[name], found)
            if isinstance(grammar[name], Term) and self._may_inline(name, 0):
                found[name] = grammar.pop(name)
        for name in grammar.keys() - order:
            grammar[name] = as_loops(name, _replaced(grammar[name], found))
        self._count()

    def inline(self, name: str, growth: int) -> None:
        grammar = self._grammar
        if not self._may_inline(name, growth):
            return
        body = grammar.pop(name)
        self._uses.subtract(rules.references(body))
        for user in filter(grammar.__contains__, self._users.pop(name)):
            tick()
            self._uses.subtract(rules.references(grammar[user]))
            grammar[user] = as_loops(user, _replaced(grammar[user], {name: body}))
            self._uses.update(used := rules.references(grammar[user]))
            for each in used:
                self._users[each][user] = None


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
                if inner == Ref(name) and _is_run(edge) and pads in ([], [edge]):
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
    return _replaced(solved, {padded.name: concat([*pads, Ref(name)][::order])})


def _is_run(expr: Expr) -> bool:
    return isinstance(expr, Term) and expr.op is Op.REPEAT and (expr.low, expr.high) == (0, inf)


def _split(expr: Expr, name: str, end: int) -> tuple[Expr, Expr]:
    """The texts that have the rule at that end, less the rule; and the others."""

    def joined(edge: Expr, rest: Expr) -> Expr:
        return concat([edge, rest] if end == _FIRST else [rest, edge])

    tick()
    if name not in (_openers(expr, frozenset()) if end == _FIRST else rules.references(expr)):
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
    return plain and rules.is_nullable(expr, frozenset())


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


def _openers(expr: Expr, nullable: Set[str]) -> list[str]:
    match expr:
        case Ref(name):
            return [name]
        case Repeat(part):
            return _openers(part, nullable)
        case Concat(parts) | Either(parts):
            found = []
            for part in parts:
                found += _openers(part, nullable)
                if isinstance(expr, Concat) and not rules.is_nullable(part, nullable):
                    break
            return found
    return []


def left_recursive(grammar: Rules) -> list[str]:
    """The rules that can open with themselves, and those between two such."""
    nullable = rules.nullable_rules(grammar)
    openers = {name: _openers(body, nullable) for name, body in grammar.items()}
    opened = rules.users_of({name: Concat(tuple(map(Ref, openers[name]))) for name in grammar})
    clear = {*rules.clear_of_cycles(openers), *rules.clear_of_cycles(opened)}
    return [name for name in grammar if name not in clear]


def without_left_recursion(grammar: Rules) -> Rules:
    """For what `simplify` left: recursion through large rules, or behind ones that may be empty.

    No rule but the root matches the empty text any more, and each then has the earlier ones that
    it opens with written in.
    """
    if not left_recursive(grammar):
        return grammar
    optional: Rules = {name: Repeat(Ref(name), 0, 1) for name in rules.nullable_rules(grammar)}
    grammar = {name: _replaced(body, optional) for name, body in grammar.items()}
    grammar |= {name: _not_empty(grammar[name]) for name in optional.keys() - {ROOT}}
    cyclic = left_recursive(grammar)
    for index, name in enumerate(cyclic):
        body = grammar[name]
        for earlier in cyclic[:index]:
            rest, others = _split(body, earlier, _FIRST)
            body = either([concat([grammar[earlier], rest]), others])
            if regular.extent(body).size > _MAX_SIZE:
                raise ConstraintError(
                    "the grammar's left recursion runs through too many rules",
                    hint="write it with * or +",
                )
        rest, others = _split(body, name, _FIRST)
        grammar[name] = concat([others, rules.repeat(rest, 0, inf)])
    return rules.trim(grammar)
