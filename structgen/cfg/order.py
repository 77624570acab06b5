"""Which leaves of a grammar may come after which.

It forgets the stack and the counts of repeats, so it finds too many successors, never too few.
"""

from collections.abc import Callable

from structgen.cfg.rules import ROOT, Concat, Either, Expr, Json, Ref, Repeat, Rules, Tokens
from structgen.limits import tick
from structgen.regex.terms import Term


class Order:
    """Leaves are known by their index in `leaves`; `owners` has the rule that each stands in.

    `opened` may give a term's parts, which then count as leaves in its place.
    """

    def __init__(self, rules: Rules, opened: Callable[[Term], Expr] = lambda term: term) -> None:
        self.leaves: list[Term | Tokens | Json] = []
        self.owners: list[str] = []
        self._opened = opened
        self._skips: list[list[int]] = []
        self._leaf_at: dict[int, int] = {}
        self._exits: list[int] = []
        self.work = 0  # the nodes that its searches have visited
        self._ends = {name: (self._node(), self._node()) for name in rules}
        for name, (start, end) in self._ends.items():
            self._skips[self._add(rules[name], start)].append(end)
            self.owners += [name] * (len(self.leaves) - len(self.owners))
        self.first = self._reached([self._ends[ROOT][0]])

    def after(self, *leaves: int) -> frozenset[int]:
        return self._reached([self._exits[leaf] for leaf in leaves])

    def _add(self, expr: Expr, start: int) -> int:
        match self._opened(expr) if isinstance(expr, Term) else expr:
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
            case leaf:
                self._leaf_at[self._node(start)] = len(self.leaves)
                self.leaves.append(leaf)
                nullable = isinstance(leaf, Term) and not leaf.least
                self._exits.append(self._node(*([start] if nullable else [])))
                return self._exits[-1]

    def _node(self, *sources: int) -> int:
        for source in sources:
            self._skips[source].append(len(self._skips))
        self._skips.append([])
        return len(self._skips) - 1

    def _reached(self, nodes: list[int]) -> frozenset[int]:
        tick()
        reached, pending = set(nodes), list(nodes)
        while pending:
            for node in self._skips[pending.pop()]:
                if node not in reached:
                    reached.add(node)
                    pending.append(node)
        self.work += len(reached)
        return frozenset(self._leaf_at[node] for node in reached if node in self._leaf_at)
