"""What a terminal does to its neighbours.

Lark's terminals are greedy: in `"if" NAME "then"`, a name that ran straight into `then` would
take it in, and a comment runs to the end of its line. So a character that would continue any
match of a terminal may not come next. These rewrites put that into the rules, which then need
no lexer.
"""

from collections.abc import Collection, Iterable, Mapping, Set
from dataclasses import dataclass, replace
from functools import lru_cache
from math import inf

from structgen.cfg import regular, rules, states
from structgen.cfg.lark import terminals
from structgen.cfg.order import Order
from structgen.cfg.rules import ROOT, Concat, Either, Expr, Json, Ref, Repeat, Rules, Tokens
from structgen.limits import tick
from structgen.regex import charsets, terms
from structgen.regex.automaton import automaton_of
from structgen.regex.charsets import Ranges
from structgen.regex.terms import ANYTHING, EMPTY, NOTHING, Op, Term

_MAX_STATES = 200
_MAX_UNROLLED = 30
_MAX_COPIED = 20
_JSON_OPENERS = charsets.of('{["-0123456789tfn')


def yield_to_lazy(grammar: Rules, lazy: Set[str]) -> None:
    """Once a lazy terminal has matched, the others that began where it did are out.

    That is how llguidance's free text comes to stop at a trigger. Changes `grammar` in place.
    """
    if not lazy:
        return
    order = Order(grammar)
    rivals: dict[str, set[Term]] = {}
    for row in {order.first, *map(order.after, range(len(order.leaves)))}:
        found = {order.owners[index]: order.leaves[index] for index in row}
        winners = {leaf for name, leaf in found.items() if name in lazy and isinstance(leaf, Term)}
        for name in found.keys() & grammar.keys() if winners else ():
            rivals.setdefault(name, set()).update(winners)
    for name, winners in rivals.items():
        term = grammar[name]
        if not isinstance(term, Term) or not term.plain or term.op in (Op.CHARS, Op.WORDS):
            continue
        beyond = terms.cat(terms.ANY, ANYTHING) if name in lazy else ANYTHING
        taken = terms.cat(terms.alt(winners), beyond)
        grammar[name] = states.plain(terms.both((term, terms.negate(taken))))


def take_boundaries(grammar: Rules, places: Collection[str]) -> dict[str, Ranges]:
    """By terminal, the characters that its own last look-ahead bans, as in `/if(?![a-z])/`.

    The look-ahead is taken off it, in place.
    """
    found = {}
    for name in places:
        if isinstance(term := grammar[name], Term) and not term.plain:
            *head, last = terms.sequence(term)
            rest = terms.cat(*head)
            if rest.least and not regular.looks_outside(rest) and (ban := _banned_by(last, rest)):
                grammar[name], found[name] = states.plain(rest), ban
    return found


def _banned_by(look: Term, before: Term) -> Ranges:
    if look is terminals.anchor(r"\b"):
        word = terms.cat(ANYTHING, terms.chars(terminals.word_characters()))
        if automaton_of(terms.both((before, terms.negate(word)))).start.distance == inf:
            return terminals.word_characters()
    elif look.op is Op.AHEAD and look.parts[0].op is Op.NOT:
        first, *rest = terms.sequence(look.parts[0].parts[0])
        if first.op is Op.CHARS and rest == [ANYTHING]:
            return first.ranges
    return ()


def swallowed_after(
    grammar: Rules, places: Collection[str], ignored: list[Term]
) -> dict[str, Ranges]:
    """By terminal, the characters that may not follow it, where one could.

    Some grammars need a terminal to give text back, as `/.*/ "end"` does. It then may.
    """
    greedy = {name: ranges for name in places if (ranges := _continuers(grammar[name]))}
    order, found = Order(grammar), {}
    has_spaces = any(regular.matches(term, " ") for term in ignored)
    for index, name in enumerate(order.owners):
        if ranges := greedy.get(name, ()):
            openers = {_first_of(order.leaves[other]) for other in order.after(index)} - {()}
            shared = {opener: _common(opener, ranges) for opener in openers}
            apart = has_spaces and not charsets.contains(ranges, ord(" "))
            if any(shared.values()) and (apart or all(a != b for a, b in shared.items())):
                found[name] = ranges
    return found


def swallowed_after_ignored(ignored: Mapping[str, Term], grammar: Rules) -> dict[str, Ranges]:
    """Ignored text never gives back. That it swallows more of its own kind changes nothing."""
    leaves = {*rules.all_leaves(grammar), *ignored.values()}
    return {
        name: ranges
        for name, term in ignored.items()
        if (ranges := _continuers(term))
        and any(_common(_first_of(leaf), ranges) for leaf in leaves - {term})
    }


@lru_cache(maxsize=1024)
def _continuers(leaf: Expr) -> Ranges:
    """The characters that make a longer match of every match."""
    if not isinstance(leaf, Term) or not leaf.plain or leaf.op in (Op.CHARS, Op.WORDS):
        return ()
    table = regular.table_of(leaf, _MAX_STATES) or {}
    common = charsets.EVERY if table and leaf is not NOTHING else ()
    for state, moves in table.items():
        if state.accepting:
            longer = (span for ranges, target in moves if target.accepting for span in ranges)
            common = _common(common, charsets.union(longer))
    return common


_common = lru_cache(maxsize=4096)(charsets.intersection)


def _first_of(leaf: Expr) -> Ranges:
    if isinstance(leaf, Term):
        return regular.first_characters(leaf)
    return _JSON_OPENERS if isinstance(leaf, Json) else ()


def keep_apart(grammar: Rules, swallowed: Mapping[str, Ranges]) -> Rules:
    """Less the texts in which one of these rules is followed by one of its characters."""
    return _Separator(grammar, swallowed).rules() if swallowed else grammar


@dataclass(frozen=True)
class _Edges:
    """How the texts of an expression open, and what their last terminals ban after them."""

    first: Ranges = ()
    bans: frozenset[Ranges] = frozenset()
    nullable: bool = False


@dataclass(frozen=True)
class _Wanted:
    """The texts that open with none of `banned` and end in one of `bans`; and perhaps no text."""

    banned: Ranges
    bans: frozenset[Ranges]
    empty: bool

    def of(self, edges: _Edges) -> "_Wanted":
        """The same, less what says nothing about these texts."""
        banned = self.banned if _common(self.banned, edges.first) else ()
        return _Wanted(banned, self.bans & edges.bans, self.empty and edges.nullable)


class _Separator:
    """Makes a copy of a rule for each different thing that its users want of its edges."""

    def __init__(self, grammar: Rules, swallowed: Mapping[str, Ranges]) -> None:
        self._grammar = dict(grammar)
        self._swallowed = swallowed
        self._edges = dict.fromkeys(grammar, _Edges())
        users = rules.users_of(grammar)
        wave = set(grammar)
        while wave:
            found = {name: self._edges_of(grammar[name]) for name in wave}
            for name in wave & swallowed.keys():
                found[name] = replace(found[name], bans=frozenset([swallowed[name]]))
            wave = {
                user for name in wave if found[name] != self._edges[name] for user in users[name]
            }
            self._edges |= found
        self._copies: dict[tuple[Expr, _Wanted], Ref] = {}
        self._unwritten: list[tuple[Expr, _Wanted]] = []

    def rules(self) -> Rules:
        written = {ROOT: self._whole(Ref(ROOT))}
        for expr, wanted in self._unwritten:
            body = self._grammar[expr.name] if isinstance(expr, Ref) else expr
            if isinstance(expr, Ref) and expr.name in self._swallowed and wanted.bans:
                plain = replace(wanted, bans=frozenset([()]))
                written[self._copies[expr, wanted].name] = self._only(body, plain)
            else:
                written[self._copies[expr, wanted].name] = self._only(body, wanted)
        return written

    def _edges_of(self, expr: Expr) -> _Edges:
        tick()
        match expr:
            case Ref(name):
                return self._edges[name]
            case Repeat(part, low):
                edges = self._edges_of(part)
                return edges if low else replace(edges, nullable=True)
            case Either(parts):
                all_edges = list(map(self._edges_of, parts))
                return _joined(all_edges, all_edges, any(each.nullable for each in all_edges))
            case Concat(parts):
                all_edges = list(map(self._edges_of, parts))
                solid = [index for index, each in enumerate(all_edges) if not each.nullable]
                if not solid:
                    return _joined(all_edges, all_edges, True)
                return _joined(all_edges[: solid[0] + 1], all_edges[solid[-1] :], False)
        nullable = isinstance(expr, Term) and not expr.least
        return _Edges(_first_of(expr), frozenset([] if expr is EMPTY else [()]), nullable)

    def _whole(self, expr: Expr) -> Expr:
        return self._only(expr, _Wanted((), self._edges_of(expr).bans, True))

    def _copy(self, expr: Expr, wanted: _Wanted) -> Ref:
        if (expr, wanted) not in self._copies:
            name = expr.name if isinstance(expr, Ref) else ""
            self._copies[expr, wanted] = Ref(f"{name}/{len(self._copies)}")
            self._unwritten.append((expr, wanted))
        return self._copies[expr, wanted]

    def _only(self, expr: Expr, wanted: _Wanted) -> Expr:
        edges = self._edges_of(expr)
        wanted = wanted.of(edges)
        if not wanted.bans:
            return EMPTY if wanted.empty else NOTHING
        match expr:
            case Ref():
                return self._copy(expr, wanted)
            case Either(parts):
                return rules.either([self._only(part, wanted) for part in parts])
            case Concat(parts):
                cut = 1 if len(parts) <= _MAX_UNROLLED else len(parts) // 2
                return self._pair(rules.concat(parts[:cut]), rules.concat(parts[cut:]), wanted)
            case Repeat():
                return self._repeat(expr, edges, wanted)
            case Term() if expr.plain and (wanted.banned or wanted.empty != edges.nullable):
                solid = regular.starting_with(expr, charsets.complement(wanted.banned))
                return rules.either([solid, EMPTY if wanted.empty else NOTHING])
            case Tokens():
                return expr
        return (
            NOTHING if edges.first and _common(edges.first, wanted.banned) == edges.first else expr
        )

    def _pair(self, head: Expr, tail: Expr, wanted: _Wanted) -> Expr:
        before, after = self._edges_of(head), self._edges_of(tail)
        groups: dict[_Wanted, set[Ranges]] = {}
        for ban in sorted(before.bans):
            groups.setdefault(_Wanted(ban, wanted.bans, ban in wanted.bans).of(after), set()).add(
                ban
            )
        skipped = wanted.of(after) if before.nullable else None
        if skipped:
            groups.setdefault(skipped, set())
        large = len(groups) > 1 and regular.extent(tail).size > _MAX_COPIED
        return rules.either(
            rules.concat(
                [
                    self._only(head, _Wanted(wanted.banned, frozenset(bans), rest == skipped)),
                    self._copy(tail, rest) if large else self._only(tail, rest),
                ]
            )
            for rest, bans in groups.items()
        )

    def _repeat(self, expr: Repeat, edges: _Edges, wanted: _Wanted) -> Expr:
        part, low, high = expr.part, expr.low, expr.high
        clashes = high > 1 and any(_common(ban, edges.first) for ban in edges.bans)
        untouched = wanted == _Wanted((), edges.bans, edges.nullable) and not clashes
        if untouched or (low if high == inf else high) > _MAX_UNROLLED:
            return rules.repeat(self._whole(part), low, high)
        rest = rules.repeat(part, max(low - 1, 0), high - 1)
        name = self._copy(rest, _Wanted((), frozenset(), False)).name
        self._grammar[name], self._edges[name] = rest, self._edges_of(rest)
        some = self._pair(part, Ref(name) if high > 1 else EMPTY, wanted)
        return rules.either([some, EMPTY if wanted.empty else NOTHING])


def _joined(opening: Iterable[_Edges], closing: Iterable[_Edges], nullable: bool) -> _Edges:
    first = charsets.union(span for ranges in {each.first for each in opening} for span in ranges)
    return _Edges(first, frozenset().union(*(each.bans for each in closing)), nullable)
