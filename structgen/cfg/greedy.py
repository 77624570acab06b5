"""Which loops of a recursive grammar a greedy lexer can take whole without changing the language.

A loop qualifies if no character can be read both inside it and by another part of the grammar.
The search forgets the stack and the counts of repeats, so it errs only towards too few loops.
"""

from contextlib import suppress
from graphlib import CycleError, TopologicalSorter

from structgen.cfg.rules import (
    Chars,
    Concat,
    Either,
    Expr,
    Ref,
    Repeat,
    Rules,
    references,
)

_BUDGET = 300_000


class _OverBudgetError(Exception):
    pass


def regular_rules(rules: Rules) -> set[str]:
    """The rules from which no recursion can be reached."""
    order = TopologicalSorter({name: references(body) for name, body in rules.items()})
    with suppress(CycleError):  # It still gives all that does not depend on a cycle.
        order.prepare()
    found: set[str] = set()
    while ready := order.get_ready():
        found.update(ready)
        order.done(*ready)
    return found


def safe_loops(rules: Rules, regular: set[str]) -> set[int]:
    """The `id` of each `Repeat` that can be one lexeme."""
    unsafe: set[int] = set()
    work = 0
    with suppress(_OverBudgetError, RecursionError):
        while True:
            # Taking a loop apart lays open the ones inside it, so the search starts again.
            graph = _Graph(rules, regular, unsafe, work)
            if not (found := graph.unsafe_loops()):
                return set(graph.loops.values())
            unsafe |= found
            work = graph.work
    return set()


class _Graph:
    def __init__(self, rules: Rules, regular: set[str], unsafe: set[int], work: int) -> None:
        self._rules = rules
        self._regular = regular
        self._unsafe = unsafe
        self.work = work
        self._skips: list[list[int]] = []
        self._reads: dict[int, tuple[Chars, int]] = {}
        self._entry_of: dict[int, int] = {}  # For a node just after a character inside a loop.
        self.loops: dict[int, int] = {}  # By its entry, the id of each loop.
        self._ends = {name: (self._node(), self._node()) for name in rules}
        for name, (start, end) in self._ends.items():
            self._skips[self._add(rules[name], start, None)].append(end)

    def unsafe_loops(self) -> set[int]:
        clashing: set[int | None] = set()
        pending = [frozenset([self._ends["root"][0]])]
        seen = set(pending)
        while pending:
            state = pending.pop()
            entries = {self._entry_of.get(node) for node in state}
            reached = self._closure(state)
            # A loop that can start again right after itself would swallow its next turn.
            clashing |= entries if len(entries) > 1 else entries & reached
            reads = [self._reads[node] for node in reached if node in self._reads]
            for code in {low for chars, _ in reads for low, _ in chars.ranges}:
                self._spend(len(reads))
                target = frozenset(
                    node for chars, node in reads if any(a <= code <= b for a, b in chars.ranges)
                )
                if target not in seen:
                    seen.add(target)
                    pending.append(target)
        return {loop for entry, loop in self.loops.items() if entry in clashing}

    def _add(self, expr: Expr, start: int, entry: int | None) -> int:
        match expr:
            case Chars():
                before, after = self._node(start), self._node()
                self._reads[before] = expr, after
                if entry is not None:
                    self._entry_of[after] = entry
                return after
            case Concat(parts):
                for part in parts:
                    start = self._add(part, start, entry)
                return start
            case Either(parts):
                return self._node(*[self._add(part, start, entry) for part in parts])
            case Repeat(part, least, most):
                hopeful = entry is None and most != 1 and id(expr) not in self._unsafe
                if hopeful and references(part) <= self._regular:
                    start = entry = self._node(start)
                    self.loops[entry] = id(expr)
                first = self._node(start)
                last = self._add(part, first, entry)
                if most != 1:
                    self._skips[last].append(first)
                return self._node(last, *([] if least else [start]))
            case Ref(name) if entry is not None:
                return self._add(self._rules[name], start, entry)
            case Ref(name):
                self._skips[start].append(self._ends[name][0])
                return self._node(self._ends[name][1])

    def _node(self, *sources: int) -> int:
        self._spend(1)
        for source in sources:
            self._skips[source].append(len(self._skips))
        self._skips.append([])
        return len(self._skips) - 1

    def _closure(self, state: frozenset[int]) -> set[int]:
        reached, pending = set(state), list(state)
        while pending:
            fresh = set(self._skips[pending.pop()]) - reached
            reached |= fresh
            pending += fresh
        self._spend(len(reached))
        return reached

    def _spend(self, work: int) -> None:
        self.work += work
        if self.work > _BUDGET:
            raise _OverBudgetError
