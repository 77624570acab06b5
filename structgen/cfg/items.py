"""A grammar's LR(0) item sets, built as far as they are used.

As in Aycock and Horspool's practical Earley parser, the items that a set predicts are a set of
their own, and the dot skips whatever may be empty. Each rule is an NFA, so that loops and options
need no rules of their own.
"""

import heapq
import itertools
from collections.abc import Iterable
from functools import reduce
from math import inf
from operator import or_
from typing import NamedTuple, cast

from structgen.cfg import rules
from structgen.cfg.lexer import Ban, Lexer, Matching, Symbol
from structgen.cfg.rules import ROOT, Atom, Concat, Derivation, Either, Expr, Ref, Repeat, Rules
from structgen.lazy import lazy
from structgen.limits import tick
from structgen.regex.terms import EMPTY, Term

START = "(start)"

Ending = tuple[float, Derivation]
"""The length of a shortest way to the end of a rule, and its atoms."""


class Dot:
    """A place in a rule, before a symbol or a call by name, or else before nothing.

    `skips` are the places that it leads to without any text.
    """

    __slots__ = ("ending", "next", "rule", "skips", "wants")
    next: "Dot"

    def __init__(self, rule: str, ending: Ending, skips: Iterable["Dot"] = ()) -> None:
        self.rule = rule
        self.ending = ending
        self.skips = tuple(skips)
        self.wants: Symbol | str | None = None


class Automaton:
    """`lengths` has each rule's shortest derivation. `size` counts what it has built since
    `forget`, roughly in objects.
    """

    def __init__(self, grammar: Rules, lexer: Lexer) -> None:
        self.lexer = lexer
        self._grammar = grammar
        self.lengths = rules.shortest(grammar, lambda atom: lexer.symbol(atom).length)
        self.length = self.lengths[ROOT][0]
        self._starts: dict[str, Items] = {}
        self._items: dict[frozenset[Dot], Items] = {}
        self._predictions: dict[frozenset[str], Items] = {}
        self.size = 0

    def forget(self) -> None:
        self._starts, self._items, self._predictions = {}, {}, {}

    def start(self) -> "Items":
        """Before the root and then the end of the text."""
        last = _before(self.lexer.end, Dot(START, (0, ())), (0, ()), skipped=False)
        return self.closure([_before(ROOT, last, self.lengths[ROOT], not self.lengths[ROOT][0])])

    def items(self, dots: Iterable[Dot]) -> "Items":
        key = frozenset(dots)
        items = self._items.get(key)
        if items is None:
            items = self._items[key] = Items(self, key)
            self.size += 2 + len(key) // 4
        return items

    def closure(self, dots: Iterable[Dot]) -> "Items":
        tick()
        found = set(dots)
        pending = list(found)
        for dot in pending:
            for other in dot.skips:
                if other not in found:
                    found.add(other)
                    pending.append(other)
        return self.items([dot for dot in pending if dot.wants or not dot.skips])

    def prediction(self, called: frozenset[str]) -> "Items":
        """The starts of these rules, and of all that they can open with."""
        items = self._predictions.get(called)
        if items is None:
            dots: list[Dot] = []
            seen, pending = set(called), list(called)
            for name in pending:
                start = self._starts.get(name) or self._start_of(name)
                dots += start.dots
                if not start.called <= seen:
                    pending += start.called - seen
                    seen |= start.called
            items = self._predictions[called] = self.items(dots)
        return items

    def _start_of(self, name: str) -> "Items":
        start = self._starts[name] = self.closure([_RuleBuilder(self, name).build()]).open
        return start

    def body(self, name: str) -> Expr:
        return self._grammar[name]

    def tail_cycle(self, name: str) -> set[str]:
        """The rules that this one calls last, directly or not, and that call it last in turn."""
        callees, callers = self._tail_calls
        if not (callees.get(name) and callers[name]):
            return set()
        return _reached(name, callees) & _reached(name, callers)

    @lazy
    def _tail_calls(self) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
        """Forwards and backwards, among the rules that lead to a cycle of them."""
        every = {name: rules.last_references(body) for name, body in self._grammar.items()}
        kept = every.keys() - rules.clear_of_cycles(every)
        callees = {name: [each for each in every[name] if each in kept] for name in kept}
        callers: dict[str, list[str]] = {name: [] for name in kept}
        for name, called in callees.items():
            for each in called:
                callers[each].append(name)
        return callees, callers


def _reached(start: str, edges: dict[str, list[str]]) -> set[str]:
    found: set[str] = set()
    pending = [start]
    while pending:
        tick()
        new = [name for name in edges[pending.pop()] if name not in found]
        found.update(new)
        pending += new
    return found


def _before(wants: Symbol | str, following: Dot, own: Ending, skipped: bool) -> Dot:
    length, rest = following.ending
    ending = (own[0] + length, (own[1], rest)) if own[0] else following.ending
    dot = Dot(following.rule, ending, [following] if skipped else ())
    dot.wants, dot.next = wants, following
    return dot


class _RuleBuilder:
    """Thompson's construction, from the rule's end backwards. What can never finish is left out.

    A tail call within a cycle of such calls becomes a jump to a copy of the called rule, so that
    right recursion through several rules does not deepen the stack.
    """

    def __init__(self, automaton: Automaton, name: str) -> None:
        self._automaton = automaton
        self._name = name
        self._end = Dot(name, (0, ()))
        self._cycle = automaton.tail_cycle(name)
        self._entries: dict[str, Dot] = {}
        self._unbuilt: list[str] = []

    def build(self) -> Dot:
        start = self._entry(self._name)
        for name in self._unbuilt:
            tick()
            body = self._dot(self._automaton.body(name), self._end)
            assert body
            self._entries[name].skips = (body,)
        return start

    def _entry(self, name: str) -> Dot:
        if name not in self._entries:
            self._entries[name] = Dot(self._name, self._automaton.lengths[name])
            self._unbuilt.append(name)
        return self._entries[name]

    def _dot(self, expr: Expr, following: Dot) -> Dot | None:
        automaton = self._automaton
        automaton.size += 1
        if type(expr) is Concat:
            dot: Dot | None = following
            for part in reversed(expr.parts):
                dot = dot and self._dot(part, dot)
            return dot
        if type(expr) is Either:
            return self._fork([self._dot(part, following) for part in expr.parts])
        if type(expr) is Repeat:
            return self._repeat(expr, following)
        if type(expr) is Ref:
            name, ending = expr.name, automaton.lengths[expr.name]
            if ending[0] == inf:
                return None
            if following is self._end and name in self._cycle:
                return self._entry(name)
            if not isinstance(expr := automaton.body(name), Term):
                return _before(name, following, ending, not ending[0])
        if expr is EMPTY:
            return following
        atom = cast(Atom, expr)
        symbol = automaton.lexer.symbol(atom)
        length = symbol.length
        return _before(symbol, following, (length, atom), not length) if length < inf else None

    def _fork(self, options: list[Dot | None]) -> Dot | None:
        dots = [dot for dot in options if dot]
        if len(dots) < 2:
            return dots[0] if dots else None
        return Dot(self._name, min([dot.ending for dot in dots], key=_length), dots)

    def _repeat(self, expr: Repeat, following: Dot) -> Dot | None:
        dot: Dot | None = following
        copies = expr.low
        if expr.high == inf:
            loop = Dot(self._name, following.ending)
            body = self._dot(expr.part, loop)
            loop.skips = (body, following) if body else (following,)
            dot, copies = (body, copies - 1) if copies else (loop, 0)
        else:
            for _ in range(int(expr.high) - copies):
                dot = self._fork([following, dot and self._dot(expr.part, dot)])
        for _ in range(copies):
            dot = dot and self._dot(expr.part, dot)
        return dot


def _length(ending: Ending) -> float:
    return ending[0]


class Shift(NamedTuple):
    """A symbol that may come next. `source` wants it, and is a prediction if it is `called`.

    For ignored text, `source` is None. For a leaf that the lexer cannot run, `matching` is.
    """

    symbol: Symbol
    matching: Matching | None
    source: "Items | None"
    called: bool


class Items:
    """A set of dots. `done` are the rules that end here, `called` those that a dot is before."""

    def __init__(self, automaton: Automaton, dots: frozenset[Dot]) -> None:
        self._automaton = automaton
        self.dots = dots
        self._waiting: dict[Symbol | str | None, list[Dot]] = {}
        for dot in dots:
            self._waiting.setdefault(dot.wants, []).append(dot)
        self.done = frozenset([dot.rule for dot in self._waiting.pop(None, ())])
        self.called = frozenset([wants for wants in self._waiting if type(wants) is str])
        self._after: dict[Symbol | str, Items] = {}
        self._shifts: dict[tuple[Ban, bool], list[Shift]] = {}
        self._first: dict[Ban, int] = {}
        self._leaves: dict[Ban, list[Shift]] = {}
        self._reduced: dict[frozenset[str], tuple[Items, set[str]]] = {}
        self._resumed: dict[frozenset[str], tuple[Items, Items]] = {}
        self._returns: dict[str, dict[str, Ending]] = {}

    @lazy
    def open(self) -> "Items":
        """Without the ends of rules."""
        return self._automaton.items([dot for dot in self.dots if dot.wants]) if self.done else self

    @lazy
    def calls(self) -> "Items":
        """Only the dots before calls: all that matters once a call has begun."""
        return self._automaton.items([dot for dot in self.dots if type(dot.wants) is str])

    @lazy
    def predicted(self) -> "Items":
        return self._automaton.prediction(self.called)

    @lazy
    def symbols(self) -> list[Symbol]:
        return [wants for wants in self._waiting if type(wants) is Symbol]

    @lazy
    def may_end(self) -> bool:
        return self._automaton.lexer.end in self._waiting

    def first(self, ban: Ban) -> int:
        """A bit for each byte that the next terminal may start with."""
        if ban not in self._first:
            bits = (shift.matching.first for shift in self.shifts(ban) if shift.matching)
            self._first[ban] = reduce(or_, bits, 0)
        return self._first[ban]

    def leaves(self, ban: Ban) -> list[Shift]:
        """The shifts that the lexer cannot run, the end of the text included."""
        if ban not in self._leaves:
            self._leaves[ban] = [shift for shift in self.shifts(ban) if not shift.matching]
        return self._leaves[ban]

    def after(self, wanted: Symbol | str) -> "Items":
        items = self._after.get(wanted)
        if items is None:
            dots = [dot.next for dot in self._waiting.get(wanted, ())]
            items = self._after[wanted] = self._automaton.closure(dots)
        return items

    def target(self, shift: Shift) -> "Items":
        return shift.source.after(shift.symbol) if shift.source else self.open

    def shifts(self, ban: Ban) -> list[Shift]:
        """Ignored text is among them only if something can follow it."""
        found = self._shifts.get((ban, False))
        if found is None:
            predicted = self.predicted
            if (ban, True) not in predicted._shifts:
                predicted._shifts[ban, True] = predicted._own_shifts(ban, called=True)
            found = self._own_shifts(ban, called=False) + predicted._shifts[ban, True]
            for symbol in self._automaton.lexer.ignored:
                if symbol.ban is ban and symbol.is_run:
                    continue
                matching, wanted = ban.matching(symbol), (*self.symbols, *predicted.symbols)
                if matching and any(map(symbol.ban.reaches, wanted)):
                    found.append(Shift(symbol, matching, None, False))
            self._shifts[ban, False] = found
            self._automaton.size += 1 + len(found) // 16
        return found

    def _own_shifts(self, ban: Ban, called: bool) -> list[Shift]:
        tick()
        return [
            Shift(symbol, ban.matching(symbol) if type(symbol.leaf) is Term else None, self, called)
            for symbol in self.symbols
            if ban.allows(symbol)
        ]

    def resumed(self, done: frozenset[str]) -> tuple["Items", "Items"]:
        """Where rules that began here lead once they end: the predicted items that go on, with no
        further rule ending among them, and these items themselves. Either may be empty.
        """
        found = self._resumed.get(done)
        if found is None:
            inner, ended = self.predicted._reduce(done)
            dots = [dot.next for name in self.called & ended for dot in self._waiting[name]]
            found = self._resumed[done] = inner, self._automaton.closure(dots)
        return found

    def _reduce(self, done: frozenset[str]) -> tuple["Items", set[str]]:
        """For a prediction: the items that go on, and all the rules that end with these."""
        found = self._reduced.get(done)
        if found is None:
            dots: list[Dot] = []
            ended, pending = set(done), list(done)
            for name in pending:
                if name in self.called:
                    items = self.after(name)
                    dots += items.dots
                    pending += items.done - ended
                    ended |= items.done
            inner = self._automaton.items([dot for dot in dots if dot.wants])
            found = self._reduced[done] = inner, ended
            self._automaton.size += 1 + len(ended) // 8
        return found

    @lazy
    def endings(self) -> dict[str, Ending]:
        """For each rule that a dot is in, the shortest way to its end."""
        found: dict[str, Ending] = {}
        for dot in self.dots:
            if dot.rule not in found or dot.ending[0] < found[dot.rule][0]:
                found[dot.rule] = dot.ending
        return found

    def returns(self, done: str) -> dict[str, Ending]:
        """`endings`, from the end of a rule that began here. By Dijkstra's algorithm."""
        found = self._returns.get(done)
        if found is None:
            found, seen, order = {}, set(), itertools.count(1)
            queue: list[tuple[float, int, str, Derivation]] = [(0, 0, done, ())]
            while queue:
                length, _, name, atoms = heapq.heappop(queue)
                if name in seen:
                    continue
                seen.add(name)
                for dot in self._waiting.get(name, ()):
                    more, rest = dot.next.ending
                    if dot.rule not in found or length + more < found[dot.rule][0]:
                        found[dot.rule] = length + more, (atoms, rest)
                for dot in self.predicted._waiting.get(name, ()):
                    more, rest = dot.next.ending
                    step = (length + more, next(order), dot.rule, (atoms, rest) if more else atoms)
                    heapq.heappush(queue, step)
            self._returns[done] = found
            self._automaton.size += 2
        return found
