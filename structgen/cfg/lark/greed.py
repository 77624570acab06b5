"""Finds the characters that may not follow each terminal of a Lark grammar.

Lark's terminals are greedy: in `"if" NAME "then"`, a name that ran straight into `then` would
take it in, and a comment runs to the end of its line. So a character that would continue every
match of a terminal may not come next. Literals ban nothing, and most other terminals can be
settled without looking at their neighbours.
"""

from collections.abc import Set
from functools import cache
from math import inf

from structgen.cfg import regular, rules, states
from structgen.cfg.lark import terminals
from structgen.cfg.lark.order import Order
from structgen.cfg.rules import Terminal
from structgen.cfg.syntax import Cfg
from structgen.lazy import lazy
from structgen.regex import charsets, terms
from structgen.regex.automaton import Automaton
from structgen.regex.charsets import Ranges
from structgen.regex.terms import ANYTHING, NOTHING, Op, Term

_MAX_STATES = 200


def apply_greed(cfg: Cfg, shortest_match: Set[Terminal]) -> None:
    """Set each terminal's `banned`. `shortest_match` are those of `[lazy]` rules."""
    _Greed(cfg).apply(shortest_match)


class _Greed:
    def __init__(self, cfg: Cfg) -> None:
        self._cfg = cfg
        self._used = [leaf for leaf in rules.all_leaves(cfg.rules) if isinstance(leaf, Terminal)]
        self._continuers = cache(_continuers)
        self._first = cache(regular.first_of)
        self._all_banned = cache(_all_banned)
        self._has_spaces = any(
            isinstance(each.leaf, Term) and regular.matches(each.leaf, " ") for each in cfg.ignored
        )

    @lazy
    def _order(self) -> Order:
        return Order(self._cfg.rules)

    def apply(self, shortest_match: Set[Terminal]) -> None:
        if shortest_match:
            self._yield_to(shortest_match)
        for terminal in self._cfg.ignored:
            assert isinstance(terminal.leaf, Term)
            terminal.banned = self._continuers(terminal.leaf)
        for terminal in self._used:
            if isinstance(terminal.leaf, Term):
                self._ban_after(terminal, terminal.leaf)

    def _ban_after(self, terminal: Terminal, term: Term) -> None:
        """Some grammars need a terminal to give text back, as `/.*/ "end"` does. It then may."""
        term, boundary = _without_boundary(term)
        terminal.leaf = term
        greedy = self._continuers(_without_outer_looks(term))
        if greedy and not any(self._shut_out(terminal, greedy)):
            terminal.banned = greedy
        if boundary:
            terminal.banned = charsets.union(terminal.banned + boundary)
            shut_out = self._shut_out(terminal, terminal.banned)
            self._cfg.has_dead_ends |= any(shut_out)
            alone = shut_out and all(shut_out) and not self._cfg.ignored
            if alone and not self._order.may_be_last(terminal):
                terminal.leaf = NOTHING

    def _shut_out(self, terminal: Terminal, banned: Ranges) -> list[bool]:
        """For each terminal that may come next, whether the ban would rule it out."""
        if self._has_spaces and not charsets.contains(banned, ord(" ")):
            return []  # A space can stand between.
        following = {each.leaf for each in self._order.after(terminal)}
        return [self._all_banned(self._first(leaf), banned) for leaf in following]

    def _yield_to(self, shortest_match: Set[Terminal]) -> None:
        """Once a lazy terminal has matched, the others that began where it did are out.

        That is how llguidance's free text comes to stop at a trigger.
        """
        rivals: dict[Terminal, set[Term]] = {}
        for row in (self._order.first(), *map(self._order.after, self._used)):
            winners = {x.leaf for x in row if x in shortest_match and isinstance(x.leaf, Term)}
            for terminal in row if winners else ():
                rivals.setdefault(terminal, set()).update(winners)
        for terminal, winners in rivals.items():
            term = terminal.leaf
            if isinstance(term, Term) and term.plain and term.op not in (Op.CHARS, Op.WORDS):
                beyond = terms.cat(terms.ANY, ANYTHING) if terminal in shortest_match else ANYTHING
                taken = terms.cat(terms.alt(winners), beyond)
                terminal.leaf = states.plain(terms.both((term, terms.negate(taken))))


def _all_banned(first: Ranges, banned: Ranges) -> bool:
    return bool(first) and charsets.intersection(first, banned) == first


def _without_boundary(term: Term) -> tuple[Term, Ranges]:
    """The term less a last look-ahead such as that of `/if(?![a-z])/`, and what that bans."""
    if not term.plain:
        *head, last = terms.sequence(term)
        rest = terms.cat(*head)
        if rest.least and not regular.looks_outside(rest) and (ban := _banned_by(last, rest)):
            return states.plain(rest), ban
    return term, ()


def _without_outer_looks(term: Term) -> Term:
    r"""`/(?!if\b)\w+\b/` is as greedy as `/\w+/`. A last look-ahead that needs text may cut it."""
    if term.plain:
        return term
    parts = terms.sequence(term)
    while parts and not regular.last_characters(parts[0]):
        del parts[0]
    while parts and (
        parts[-1] is terminals.anchor(r"\b")
        or (parts[-1].op is Op.AHEAD and parts[-1].parts[0].op is Op.NOT)
    ):
        del parts[-1]
    return terms.cat(*parts)


def _banned_by(look: Term, before: Term) -> Ranges:
    if look is terminals.anchor(r"\b"):
        word = terms.cat(ANYTHING, terms.chars(terminals.word_characters()))
        if Automaton(terms.both((before, terms.negate(word)))).start.distance == inf:
            return terminals.word_characters()
    elif look.op is Op.AHEAD and look.parts[0].op is Op.NOT:
        first, *rest = terms.sequence(look.parts[0].parts[0])
        if first.op is Op.CHARS and rest == [ANYTHING]:
            return first.ranges
    return ()


def _continuers(term: Term) -> Ranges:
    """The characters that make a longer match of every match."""
    if not term.plain or regular.longest(term) < inf:
        return ()
    table = regular.table_of(Automaton(term).start, _MAX_STATES) or {}
    common = charsets.EVERY if table else ()
    for state, moves in table.items():
        if state.accepting:
            longer = (span for ranges, target in moves if target.accepting for span in ranges)
            common = charsets.intersection(common, charsets.union(longer))
    return common
