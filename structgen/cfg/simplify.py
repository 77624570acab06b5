"""Rewrites that keep a grammar's language and make it cheaper to parse.

The parser takes any grammar. It is only slow to take a word one character at a time, so loops
over characters become terms, which the lexer runs.
"""

from math import inf

from structgen.cfg import loops, regular, rules
from structgen.cfg.rules import ROOT, Concat, Either, Expr, Leaf, Ref, Repeat, Rules, Terminal
from structgen.cfg.syntax import Cfg
from structgen.limits import tick
from structgen.regex import terms
from structgen.regex.terms import ANYTHING, Op, Term

_MAX_JOINED_SIZE = 400
_MAX_WHOLE_SIZE = 100_000
_MAX_COUNT = 128  # the parser has a state for each turn of a counted repeat


def simplify(cfg: Cfg) -> Rules:
    grammar = rules.reachable(cfg.rules)
    for name, body in grammar.items():
        # With ignored text between the terminals there is nothing to join, and left recursion
        # costs the parser nothing.
        if not cfg.ignored or name in rules.last_references(body):
            grammar[name] = loops.as_loops(name, body)
    # Blanks around a rule's call of itself hide that the call is at its end.
    blanks = {name: body for name, body in grammar.items() if loops.is_run(body)}
    for name, body in grammar.items() if blanks else ():
        if name in rules.references(body):
            padded = rules.substitute(body, blanks)
            if (solved := loops.as_loops(name, padded)) != padded:
                grammar[name] = solved
    return _Simplifier(grammar, joins=not cfg.ignored).rules()


class _Simplifier:
    def __init__(self, grammar: Rules, joins: bool) -> None:
        self._grammar = grammar
        self._added: Rules = {}
        self._terms: dict[str, Term] = {}  # the rules that are regular and small
        for name in rules.regular_rules(grammar) if joins else ():
            if term := self._joined(grammar[name]):
                self._terms[name] = term

    def rules(self) -> Rules:
        return {name: self._rewrite(body) for name, body in self._grammar.items()} | self._added

    def _joined(self, expr: Expr) -> Term | None:
        size, known = 0, self._terms
        for leaf in rules.leaves(expr):
            term = known.get(leaf.name) if isinstance(leaf, Ref) else leaf
            if not isinstance(term, Term):
                return None
            if (size := size + regular.extent(term).size) > _MAX_JOINED_SIZE:
                return None
        joined = rules.map_leaves(expr, lambda x: known[x.name] if isinstance(x, Ref) else x)
        return joined if isinstance(joined, Term) else None

    def _rewrite(self, expr: Expr) -> Expr:
        if isinstance(expr, Ref):
            term = self._terms.get(expr.name)
            return term if term and term.op is Op.CHARS else expr
        if not isinstance(expr, Repeat) or expr.high <= 1:
            return rules.with_parts(expr, self._rewrite)
        tick()
        if (term := self._joined(expr.part)) and term.least <= 1:
            return rules.repeat(term, expr.low, expr.high)
        part = self._rewrite(expr.part)
        if isinstance(part, Term):
            return rules.repeat(part, expr.low, expr.high)
        if expr.low <= 1 and expr.high == inf:
            return Repeat(_in_runs(part), expr.low, inf)
        return self._counted(part, expr.low, expr.high)

    def _rule(self, body: Expr) -> Ref:
        if isinstance(body, Ref):
            return body
        self._added[name := f"({len(self._added)})"] = body
        return Ref(name)

    def _counted(self, part: Expr, low: int, high: float) -> Expr:
        """A large count is halved, by repeating pairs."""
        part = self._rule(part)
        if (low if high == inf else high) <= _MAX_COUNT:
            return rules.repeat(part, low, high)
        if low and low < high:
            return Concat((self._counted(part, low, low), self._counted(part, 0, high - low)))
        if not low and high % 2 == 0:
            return Repeat(Concat((part, self._counted(part, 0, high - 1))), 0, 1)
        pairs = self._counted(Concat((part, part)), low // 2, high // 2)
        return rules.concat([pairs, rules.repeat(part, low % 2, high % 2)])


def _in_runs(part: Expr) -> Expr:
    """The part of `(a | x)*` as that of `(a+ | x)*`, where `a` is a wide class."""
    match part:
        case Either(parts):
            return Either(tuple(map(_in_runs, parts)))
        case Term(op=Op.ALT):
            return Either(tuple(map(_in_runs, part.parts)))
        case Term() if regular.is_wide_class(part):
            return terms.repeat(part, 1, inf)
        case Terminal(Term() as term, ()) if regular.is_wide_class(term):
            return Terminal(terms.repeat(term, 1, inf))
    return part


def as_term(cfg: Cfg) -> Term | None:
    """The whole grammar as one term. None if it nests, has tokens or %json, or is too large."""

    def with_ban(terminal: Terminal) -> Expr:
        banned = terms.cat(terms.chars(terminal.banned), ANYTHING)
        return rules.concat([terminal.leaf, terms.ahead(terms.negate(banned))])

    def spelled_out(leaf: Leaf) -> Expr:
        return rules.concat([gap, with_ban(leaf)]) if isinstance(leaf, Terminal) else leaf

    gap = rules.repeat(rules.either(map(with_ban, cfg.ignored)), 0, inf)
    bodies = {name: rules.map_leaves(body, spelled_out) for name, body in cfg.rules.items()}
    bodies = rules.trim(bodies)
    while True:
        name, body = bodies.popitem()
        body = loops.as_loops(name, body)
        if name in rules.references(body) or regular.extent(body).size > _MAX_WHOLE_SIZE:
            return None
        if name == ROOT:
            whole = rules.concat([body, gap])
            return whole if isinstance(whole, Term) else None
        for user, text in bodies.items():
            tick()
            bodies[user] = rules.substitute(text, {name: body})
