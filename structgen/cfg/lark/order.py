"""Which terminals of a Lark grammar may come after which.

It forgets the stack and the counts of repeats, so it finds too many successors, never too few.
"""

from structgen.cfg.rules import ROOT, Concat, Either, Expr, Ref, Repeat, Rules, Terminal
from structgen.limits import tick
from structgen.regex.terms import Term


class Order:
    """An NFA in which a rule's end leads to every place that calls the rule."""

    def __init__(self, rules: Rules) -> None:
        self._skips: list[list[int]] = []
        self._terminal_at: dict[int, Terminal] = {}
        self._exits: dict[Terminal, int] = {}
        self._ends = {name: (self._node(), self._node()) for name in rules}
        for name, (start, end) in self._ends.items():
            tick()
            self._skips[self._add(rules[name], start)].append(end)

    def first(self) -> list[Terminal]:
        return self._terminals(self._ends[ROOT][0])

    def after(self, terminal: Terminal) -> list[Terminal]:
        return self._terminals(self._exits[terminal])

    def may_be_last(self, terminal: Terminal) -> bool:
        return self._ends[ROOT][1] in self._reached(self._exits[terminal])

    def _add(self, expr: Expr, start: int) -> int:
        match expr:
            case Concat(parts):
                for part in parts:
                    start = self._add(part, start)
                return start
            case Either(parts):
                return self._node(*[self._add(part, start) for part in parts])
            case Repeat(part, low, high):
                first = self._node(start)
                last = self._node(self._add(part, first))
                if high > 1:
                    self._skips[last].append(first)
                return self._node(last, *([] if low else [start]))
            case Ref(name):
                self._skips[start].append(self._ends[name][0])
                return self._node(self._ends[name][1])
            case Terminal(leaf):
                self._terminal_at[self._node(start)] = expr
                nullable = isinstance(leaf, Term) and not leaf.least
                self._exits[expr] = self._node(*([start] if nullable else []))
                return self._exits[expr]
        return start  # the empty text

    def _node(self, *sources: int) -> int:
        for source in sources:
            self._skips[source].append(len(self._skips))
        self._skips.append([])
        return len(self._skips) - 1

    def _terminals(self, node: int) -> list[Terminal]:
        return [self._terminal_at[each] for each in self._reached(node) & self._terminal_at.keys()]

    def _reached(self, start: int) -> set[int]:
        tick()
        reached, pending = {start}, [start]
        while pending:
            for node in self._skips[pending.pop()]:
                if node not in reached:
                    reached.add(node)
                    pending.append(node)
        return reached
