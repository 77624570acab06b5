"""Which items may come next in an array, and the cheapest way to its end."""

import heapq
import itertools
from collections.abc import Iterable
from math import inf

from structgen.lazy import lazy
from structgen.limits import tick
from structgen.schema.forms import Form, Node, NodeOf, NumberForm, Option, ScalarForm, subsets
from structgen.schema.notes import Notes
from structgen.schema.rewrite import MAX_OBLIGATIONS
from structgen.schema.shapes import ArrayShape, Atom

Hits = tuple[int, ...]  # for each `contains`, the items so far that count towards it
_MAX_COUNTED = 1000  # a greater `minContains` is left to the guard


class ArrayForm(Form):
    first = b"["

    def __init__(self, shape: ArrayShape, node_of: NodeOf, notes: Notes) -> None:
        self.low, self.high = shape.min_items, shape.max_items
        self.unique = shape.unique is True
        self.contains = [c for c in shape.contains if c.least <= _MAX_COUNTED][:MAX_OBLIGATIONS]
        self.owing = sum(clause.least for clause in self.contains)
        self.checks = shape.checks
        others = tuple(clause for clause in shape.contains if clause not in self.contains)
        if shape.unique is False or others:
            self.low = max([self.low, *(clause.start + clause.least for clause in others)])
            rest = ArrayShape(unique=shape.unique, contains=others)
            self.checks += (Atom.where("", rest),)
        for clause in shape.contains:
            notes.guarded(clause.formula.pointer, "the items that match are counted")
        length = max([len(shape.prefix), *(clause.start for clause in self.contains)])
        length = int(min(length, self.high))
        self.slots = [self._options(shape, index, node_of) for index in range(length + 1)]
        self._ways: dict[tuple[int, Hits], tuple[float, Option | None]] = {}

    def _options(self, shape: ArrayShape, index: int, node_of: NodeOf) -> list[Option]:
        if index >= self.high:
            return []
        active = [(bit, c) for bit, c in enumerate(self.contains) if c.start <= index]
        options = []
        for meets in subsets(sum(1 << bit for bit, _ in active)):
            # An item that is not counted may match all the same, unless there is a maximum.
            formulas = (
                clause.formula if meets >> bit & 1 else clause.formula.negated
                for bit, clause in active
                if meets >> bit & 1 or clause.most < inf
            )
            options.append(Option(node_of((*shape.item(index), *formulas)), meets))
        return options

    def children(self) -> Iterable[Node]:
        return (option.node for slot in self.slots for option in slot)

    def containers(self) -> Iterable[object]:
        return self, self.contains, self.slots, *self.slots, *itertools.chain(*self.slots)

    def measure(self) -> float:
        self._ways.clear()
        if self.unique and len(self.slots) == 1 and self.low > 1:
            few = [form.few_texts(self.low) for node in self.children() for form in node.forms]
            if None not in few and sum(len(texts or ()) for texts in few) < self.low:
                return inf
        if self.low > self.high:
            return inf
        return 2 + self.way_out(0, (0,) * len(self.contains))[0]

    @lazy
    def endless(self) -> bool:
        """Whether its items are free strings, which no number of taken ones can use up."""
        forms = (form for node in self.children() for form in node.forms)
        return all(isinstance(form, ScalarForm) and form.endless for form in forms)

    @lazy
    def fractions(self) -> bool:
        """Whether an item can be a number with a point."""
        forms = (form for node in self.children() for form in node.forms)
        return any(isinstance(form, NumberForm) and not form.shape.integer for form in forms)

    def next_count(self, count: int) -> int:
        """The count after one more item. It stops growing once no limit depends on it."""
        return count + (self.high < inf or count < max(self.low, len(self.slots) - 1))

    def can_close(self, count: int, hits: Hits) -> bool:
        if count < self.low or not hits:
            return count >= self.low
        return all(hit >= clause.least for hit, clause in zip(hits, self.contains, strict=True))

    def moves(self, count: int, hits: Hits) -> list[tuple[Option, Hits]]:
        """The items that may come next, whether or not the array can end after them."""
        if count >= self.high:
            return []
        found = []
        for option in self.slots[min(count, len(self.slots) - 1)]:
            after = []
            for bit, (hit, clause) in enumerate(zip(hits, self.contains, strict=True)):
                hit += option.meets >> bit & 1
                if hit > (clause.most if clause.most < inf else clause.least):
                    break
                after.append(hit)
            else:
                if option.node.cost < inf:
                    found.append((option, tuple(after)))
        return found

    def way_out(self, count: int, hits: Hits) -> tuple[float, Option | None]:
        """The cost of the items that must still come, and the first of them."""
        if self.can_close(count, hits):
            return 0, None
        if not self.contains:
            last = len(self.slots) - 1
            cost = sum(slot[0].node.cost + 1 for slot in self.slots[count : min(self.low, last)])
            if (rest := self.low - max(count, last)) > 0:
                cost += rest * (self.slots[last][0].node.cost + 1)
            return cost, self.slots[min(count, last)][0]
        if (count, hits) not in self._ways:
            if len(self._ways) > 1024:
                self._ways = {}
            self._ways[count, hits] = self._search(count, hits)
        return self._ways.get((count, hits)) or self._search(count, hits)

    def _search(self, count: int, hits: Hits) -> tuple[float, Option | None]:
        order = itertools.count(1)
        queue: list[tuple[float, int, int, Hits, Option | None]] = [(0, 0, count, hits, None)]
        seen = set()
        while queue:
            tick()
            cost, _, count, hits, first = heapq.heappop(queue)
            if self.can_close(count, hits):
                return cost, first
            if (count, hits) not in seen:
                seen.add((count, hits))
                for option, after in self.moves(count, hits):
                    items = 1
                    if after == hits and count >= len(self.slots) - 1:
                        # An item that counts for nothing can only fill up, and does so last.
                        items = self.low - count if self.can_close(self.low, hits) else 0
                    if items > 0:
                        total = cost + items * (option.node.cost + 1)
                        entry = (total, next(order), count + items, after, first or option)
                        heapq.heappush(queue, entry)
        return inf, None
