"""Cuts a grammar's terms into lexemes that a greedy lexer can take without changing the language.

Such a lexer runs all lexemes that may come next side by side, and ends one only when none can
go on. So it loses a text where one lexeme is complete, and a character that may follow it also
continues a lexeme. That lexeme is then opened into its parts, down to single characters.
"""

from collections.abc import Sequence
from functools import lru_cache
from math import inf

from structgen.cfg import regular
from structgen.cfg.order import Order
from structgen.cfg.rules import Expr, Leaf, Rules
from structgen.limits import tick
from structgen.regex import charsets, terms
from structgen.regex.automaton import Char, automaton_of
from structgen.regex.charsets import Ranges
from structgen.regex.terms import Op, Term

_BUDGET = 60_000
_NODES_A_STEP = 10
_LONG_REPEAT = 4

_Running = frozenset[tuple[Term, Char]]
# Where some lexemes are complete: those, and the characters that continue each lexeme.
_Stop = tuple[frozenset[Term], frozenset[tuple[Term, Ranges]]]


class Lexemes:
    """`quick` is False where words must be parsed a character at a time, which is slow.

    With `or_quit`, the search ends as soon as that is known, and `opened` is then of no use.
    """

    def __init__(self, grammar: Rules, *, or_quit: bool = False) -> None:
        self._open: set[Term] = set()
        self._known: dict[frozenset[Term], set[_Stop]] = {}
        self._work = sum(regular.extent(body).size for body in grammar.values())
        self.quick = True
        while self._work <= _BUDGET:
            order = Order(grammar, self.opened)
            wide = {index for index, leaf in enumerate(order.leaves) if regular.is_wide_class(leaf)}
            self.quick = wide.isdisjoint(order.after(*wide))
            if (or_quit and not self.quick) or not (clashing := self._clashing(order)):
                break
            self._open |= clashing
        self.quick &= self._work <= _BUDGET

    def opened(self, term: Term) -> Expr:
        """The term if it is a lexeme, and otherwise its parts."""
        if term.op in (Op.EMPTY, Op.CHARS) or (term not in self._open and self._work <= _BUDGET):
            return term
        return regular.parts_of(term)

    def _clashing(self, order: Order) -> set[Term]:
        """Runs the lexer on every text at once. Equal terms are one lexeme to it."""
        found: set[Term] = set()
        self._work += len(order.leaves)
        others = (i for i, leaf in enumerate(order.leaves) if not isinstance(leaf, Term))
        rows = [order.first, *map(order.after, others)]
        seen = set(rows)
        openers: dict[frozenset[int], Ranges] = {}
        for row in rows:
            places: dict[Term, list[int]] = {}
            for index in row:
                if isinstance(leaf := order.leaves[index], Term):
                    places.setdefault(leaf, []).append(index)
            if (lexemes := frozenset(places)) not in self._known:
                self._known[lexemes] = self._stops(lexemes)
            for complete, going_on in self._known[lexemes]:
                ended = frozenset(index for term in complete for index in places[term])
                if ended not in openers:
                    after = order.after(*ended)
                    leaves = (order.leaves[index] for index in after)
                    openers[ended] = _first_of_any(frozenset(leaves))
                    rows += {after} - seen
                    seen.add(after)
                found.update(term for term, on in going_on if _overlap(on, openers[ended]))
                self._work += 1 + (order.work + len(going_on)) // _NODES_A_STEP
                order.work = 0
            if self._work > _BUDGET:
                return set()
        return found

    def _stops(self, row: frozenset[Term]) -> set[_Stop]:
        stops = set()
        pending: list[_Running] = [frozenset((t, automaton_of(_uncounted(t)).start) for t in row)]
        seen: set[_Running] = set()
        while pending and self._work <= _BUDGET:
            tick()
            running = pending.pop()
            codes = _samples(frozenset(state for _, state in running))
            self._work += len(running) * (1 + len(codes) // 8)
            for code in codes:
                after = frozenset((t, to) for t, state in running if (to := state.after(code)))
                if after and after not in seen:
                    seen.add(after)
                    pending.append(after)
                    if complete := frozenset(term for term, state in after if state.accepting):
                        going_on = frozenset((t, _next_characters(state)) for t, state in after)
                        stops.add((complete, going_on))
        return stops


def _samples(states: frozenset[Char]) -> Sequence[int]:
    """A character for each way in which the states can move together."""
    if len(states) == 1:
        return next(iter(states)).partition.samples
    partitions = list({id(state.partition): state.partition for state in states}.values())
    return sorted({start for partition in partitions for start in partition.starts[:-1]})


@lru_cache(maxsize=4096)
def _next_characters(state: Char) -> Ranges:
    return charsets.union(span for ranges, _ in regular.moves(state) for span in ranges)


@lru_cache(maxsize=256)
def _first_of_any(leaves: frozenset[Leaf]) -> Ranges:
    options = (leaf for leaf in leaves if isinstance(leaf, Term))
    return charsets.union(span for term in options for span in regular.first_characters(term))


@lru_cache(maxsize=4096)
def _overlap(first: Ranges, second: Ranges) -> bool:
    return bool(charsets.intersection(first, second))


@lru_cache(maxsize=1024)
def _uncounted(term: Term) -> Term:
    """At least the term's texts, with no long count for the search to go through."""
    match term.op:
        case Op.CAT:
            return terms.cat(*map(_uncounted, terms.sequence(term)))
        case Op.ALT:
            return terms.alt(map(_uncounted, term.parts))
        case Op.REPEAT:
            high = term.high if term.high <= _LONG_REPEAT else inf
            return terms.repeat(_uncounted(term.parts[0]), min(term.low, _LONG_REPEAT), high)
    return term
