"""A formula as a union of shapes: references, `allOf`, `not` and `oneOf` all worked in.

The union holds exactly the formula's values. Where it would grow past a budget, an array or
object keeps the formula as a check for the guard instead.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from math import inf

from structgen.errors import ConstraintError
from structgen.limits import tick
from structgen.schema import algebra
from structgen.schema.forms import string_form
from structgen.schema.notes import Notes
from structgen.schema.shapes import (
    ALWAYS,
    ANY_VALUE,
    AllOf,
    AnyOf,
    ArrayShape,
    Atom,
    BesideRef,
    Conjunction,
    Formula,
    Junction,
    Kind,
    Not,
    NumberShape,
    ObjectShape,
    OneOf,
    Shape,
    StringShape,
)

MAX_WAYS = 32  # shapes that negations may split one shape into
MAX_PRODUCT = 256  # shapes that two unions may multiply into
MAX_SCALARS = 4096
MAX_OBLIGATIONS = 3  # `contains` and the like on one shape: each doubles the ways to a member
_LOOK_DOWN = 6  # levels to look below a shape for proof that it is empty
# In steps of rewriting. Past them, negations go to the guard untried; past the last, unions too.
_NODE_BUDGET = 2_000
_SCHEMA_BUDGET = 40_000
_UNION_BUDGET = 100_000

Shapes = Sequence[Shape]


class _OverBudgetError(Exception):
    pass


def key_of(conjunction: Conjunction) -> Hashable:
    """Equal for conjunctions that differ only in order, repetition and references."""
    if len(conjunction) == 1:
        return conjunction[0].resolved
    parts = frozenset(formula.resolved for formula in conjunction) - {ALWAYS}
    return parts if len(parts) > 1 else next(iter(parts), ALWAYS)


class Rewriter:
    """Without `extra_keys`, it leaves out shapes that only keys nobody listed can tell apart,
    and enforces the keywords beside a `$ref` under every draft.
    """

    def __init__(self, notes: Notes, *, extra_keys: bool) -> None:
        self._notes = notes
        self._extra_keys = extra_keys
        self._known: dict[Hashable, Shapes] = {}
        self._looking = 0
        self._open: set[Hashable] = set()
        self._work = [0, 0]  # in all, and when the outermost node was begun
        self._keeping_all = None if extra_keys else Rewriter(Notes(), extra_keys=True)
        self._exact._work = self._work

    @property
    def _exact(self) -> "Rewriter":
        """That no value is left proves nothing once shapes were left out: ask this one."""
        return self._keeping_all or self

    def shapes(self, conjunction: Conjunction) -> Shapes:
        key = key_of(conjunction)
        shapes = self._known.get(key)
        if shapes is None:
            if isinstance(key, Atom):
                shapes = [shape for shape in key.shapes if shape is not None]
            else:
                if not self._open and not self._looking:
                    self._work[1] = self._work[0]
                self._open.add(key)
                try:
                    shapes = self._all(ANY_VALUE, conjunction)
                finally:
                    self._open.discard(key)
            self._known[key] = shapes
        return shapes

    def _all(self, shapes: Shapes, formulas: Iterable[Formula]) -> Shapes:
        """Apply the plainest formulas first: what they rule out need not be split."""
        parts: dict[Formula, None] = {}
        pending = list(formulas)[::-1]
        while pending:
            formula = pending.pop().resolved
            if isinstance(formula, AllOf) and formula not in parts:
                pending += self._enforced_parts(formula)[::-1]
            parts[formula] = None
        before = shapes
        for part in sorted(parts, key=_rank):
            if shapes and not isinstance(part, AllOf):
                shapes = self._within_budget(shapes, part)
        return _unmark_common_keys(shapes, before)

    def _enforced_parts(self, formula: AllOf) -> Sequence[Formula]:
        if not isinstance(formula, BesideRef):
            return formula.parts
        if not self._extra_keys and self._exact.shapes(formula.parts):
            self._notes.rewrote(formula.pointer, "the keywords beside $ref are enforced too")
            return formula.parts
        reason = "the draft in $schema ignores keywords beside $ref"
        reason += "" if self._extra_keys else ", and these contradict it"
        for keyword in formula.keywords:
            self._notes.warn(f"{formula.pointer}/{keyword}", f"not enforced: {reason}")
        return formula.parts[:1]

    def _within_budget(self, shapes: Shapes, formula: Formula) -> Shapes:
        tick()
        self._work[0] += 1
        if isinstance(formula, Atom):
            return self._common(shapes, formula.shapes)
        scalars = [shape for shape in shapes if shape.kind < Kind.ARRAY]
        result = _simplify(self._narrow(scalars, formula)) if scalars else []
        if len(result) > MAX_SCALARS:
            raise ConstraintError(
                f"this splits a string or number over {MAX_SCALARS} ways", pointer=formula.pointer
            )
        containers = [shape for shape in shapes if isinstance(shape, ArrayShape | ObjectShape)]
        found: list[Shape] = []
        # Of each kind, one shape may become as many as the union has: that multiplies nothing.
        firsts = {shape.kind: shape for shape in reversed(containers)}
        for shape in containers:
            try:
                if self._is_spent(formula):
                    raise _OverBudgetError
                ways = _simplify([_mark_keys(way, shape) for way in self._narrow([shape], formula)])
                multiplies = len(ways) > 1 and shape is not firsts[shape.kind]
                if multiplies and len(found) + len(ways) > MAX_PRODUCT:
                    raise _OverBudgetError
                found += ways
            except _OverBudgetError:
                found.append(self._guard(shape, formula))
        return result + _simplify(found)

    def _is_spent(self, formula: Formula) -> bool:
        total, on_node = self._work[0], self._work[0] - self._work[1]
        if not isinstance(formula, Not):
            return on_node > _UNION_BUDGET
        return on_node > (_NODE_BUDGET if total < _SCHEMA_BUDGET else _NODE_BUDGET // 10)

    def _guard(self, shape: ArrayShape | ObjectShape, formula: Formula) -> Shape:
        what = "must not match" if isinstance(formula, Not) else "must match"
        self._notes.guarded(formula.pointer, f"too many ways to rewrite; the closed value {what}")
        return replace(shape, checks=(*shape.checks, formula))

    def _narrow(self, shapes: Shapes, formula: Formula) -> list[Shape]:
        if isinstance(formula, Not):
            return [way for shape in shapes for way in self._without(shape, formula.negated)]
        assert isinstance(formula, Junction)
        if isinstance(formula, OneOf):
            return self._exclusive(shapes, formula)
        return [shape for part in formula.parts for shape in self._all(shapes, (part,))]

    def _common(self, shapes: Shapes, by_kind: Sequence[Shape | None]) -> list[Shape]:
        found = []
        for shape in shapes:
            if (other := by_kind[shape.kind]) is not None:
                self._work[0] += 1
                common = algebra.intersect(shape, other)
                if common is not None and (common is other or not self._is_empty(common)):
                    found.append(common)
        return found

    def _is_empty(self, shape: Shape) -> bool:
        """True only if it is so; the tree finds the rest when it measures each shape."""
        if isinstance(shape, ObjectShape):
            children = [shape.properties[name] for name in shape.required]
        elif isinstance(shape, ArrayShape):
            children = [shape.item(i) for i in range(min(shape.min_items, len(shape.prefix) + 1))]
        elif isinstance(shape, StringShape) and len(shape.patterns) > 1:
            return string_form(shape).measure() == inf
        else:
            return False
        return any(self._look_down(child) == [] for child in children)

    def _look_down(self, conjunction: Conjunction) -> Shapes | None:
        key, exact = key_of(conjunction), self._exact
        if key in exact._known or (key not in exact._open and len(exact._open) <= _LOOK_DOWN):
            exact._looking += 1
            try:
                return exact.shapes(conjunction)
            finally:
                exact._looking -= 1
        return None

    def _without(self, shape: Shape, formula: Formula) -> Shapes:
        if isinstance(formula, Atom) and formula.shapes[shape.kind] is None:
            return (shape,)
        if shape.kind >= Kind.ARRAY and not self._exact._all((shape,), (formula,)):
            return (shape,)
        ways: Shapes
        if isinstance(formula, Atom):
            ways = self._without_shape(shape, formula.shapes[shape.kind])
        elif isinstance(formula, AllOf):
            ways = [way for part in formula.parts for way in self._all((shape,), (part.negated,))]
        else:
            assert isinstance(formula, Junction)
            parts = formula.parts
            ways = self._all((shape,), (part.negated for part in parts))
            if isinstance(formula, OneOf):
                ways = list(ways)
                for index, part in enumerate(parts):
                    if passing := self._all((shape,), (part,)):
                        ways += (w for other in parts[:index] for w in self._all(passing, (other,)))
        ways = _simplify(ways)
        if shape.kind >= Kind.ARRAY and len(ways) > MAX_WAYS:
            raise _OverBudgetError
        return ways

    def _without_shape(self, shape: Shape, other: Shape | None) -> Shapes:
        assert other is not None
        if isinstance(shape, ObjectShape) and isinstance(other, ObjectShape):
            unlisted = other.required - shape.properties.keys()
            if unlisted and shape.lists_all() and not self._extra_keys:
                return self._with((shape,), algebra.without_key(min(unlisted)))
        return [
            way for failure in algebra.complement(other) for way in self._with((shape,), failure)
        ]

    def _with(self, shapes: Shapes, other: Shape) -> Shapes:
        return self._common(shapes, [other] * len(Kind))

    def _exclusive(self, shapes: Shapes, formula: OneOf) -> list[Shape]:
        """Each branch less the others, skipping those that a constant keeps apart from it."""
        parts = formula.parts
        whole = branches = [self._exact._all(shapes, (part,)) for part in parts]
        if self._exact is not self:
            branches = [self._all(shapes, (part,)) for part in parts]
        every = {id(shape): shape for branch in whole + branches for shape in branch}
        tags = {key: self._tags(shape) for key, shape in every.items()}
        counts = Counter(name for tag in tags.values() for name in tag)
        tagged: dict[tuple[Kind, Hashable], set[int]] = {}
        untagged: dict[Kind, set[int]] = {kind: set() for kind in Kind}
        of_kind: dict[Kind, set[int]] = {kind: set() for kind in Kind}
        name = max(counts.keys() - {None}, key=lambda name: (counts[name], name), default=None)

        def values(shape: Shape) -> Iterable[Hashable]:
            return tags[id(shape)].get(name if shape.kind is Kind.OBJECT else None, ())

        for index, branch in enumerate(whole):
            for shape in branch:
                of_kind[shape.kind].add(index)
                for value in values(shape):
                    tagged.setdefault((shape.kind, value), set()).add(index)
                if not values(shape):
                    untagged[shape.kind].add(index)
        result: list[Shape] = []
        for index, branch in enumerate(branches):
            for shape in branch:
                rivals = of_kind[shape.kind]
                if values(shape):
                    sharing = (tagged.get((shape.kind, value), ()) for value in values(shape))
                    rivals = untagged[shape.kind].union(*sharing)
                result += self._less(
                    shape, formula.pointer, [parts[rival] for rival in sorted(rivals - {index})]
                )
        return result

    def _less(self, shape: Shape, pointer: str, others: list[Formula]) -> Shapes:
        ways: Shapes = (shape,)
        for index, other in enumerate(others):
            spent = shape.kind >= Kind.ARRAY and self._is_spent(other.negated)
            fewer = ways if spent else self._all(ways, (other.negated,))
            if spent or (shape.kind >= Kind.ARRAY and len(fewer) > MAX_WAYS):
                rest = AnyOf(pointer, others[index:]).negated
                return [
                    self._guard(w, rest) for w in ways if isinstance(w, ArrayShape | ObjectShape)
                ]
            ways = fewer
        return ways

    def _tags(self, shape: Shape) -> dict[str | None, Iterable[Hashable]]:
        """The few values that a scalar can have, or that each required member can."""
        if not isinstance(shape, ObjectShape):
            return {None: values} if (values := _constants(shape)) else {}
        children = ((name, self._look_down(shape.properties[name])) for name in shape.required)
        return {
            name: [value for child in child_shapes for value in _constants(child)]
            for name, child_shapes in children
            if child_shapes and all(map(_constants, child_shapes))
        }


def _mark_keys(branch: Shape, before: Shape) -> Shape:
    """Mark as `conditional` the keys that one branch of a union adds to `required`.

    Those that only the branch lists stay unmarked: it is then a model with an order of its own.
    """
    if not (isinstance(branch, ObjectShape) and isinstance(before, ObjectShape)):
        return branch
    added = branch.required - branch.conditional - (before.required - before.conditional)
    marked = added.difference(*branch.listings).union(*map(added.intersection, before.listings))
    return replace(branch, conditional=branch.conditional | marked) if marked else branch


def _unmark_common_keys(shapes: Shapes, before: Shapes) -> Shapes:
    """A key that every branch requires is not conditional, unless it was so before the split."""
    objects = [shape for shape in shapes if isinstance(shape, ObjectShape)]
    if not any(shape.conditional for shape in objects):
        return shapes
    common = frozenset.intersection(*(shape.required for shape in objects))
    common = common.difference(*(s.conditional for s in before if isinstance(s, ObjectShape)))
    return [
        replace(shape, conditional=shape.conditional - common)
        if isinstance(shape, ObjectShape) and shape.conditional & common
        else shape
        for shape in shapes
    ]


def _rank(formula: Formula) -> int:
    return 0 if isinstance(formula, Atom) else 2 if isinstance(formula, Not | OneOf) else 1


def _constants(shape: Shape) -> Iterable[Hashable]:
    if isinstance(shape, StringShape):
        return shape.words or ()
    if isinstance(shape, NumberShape) and all(low == high for low, high in shape.intervals):
        return shape.intervals
    return ()


def _simplify(shapes: Shapes) -> list[Shape]:
    """The same union in fewer shapes."""
    if len(shapes) < 2:
        return list(shapes)
    groups: dict[Hashable, list[Shape]] = {}
    whole = {s.kind for s in shapes if s is ANY_VALUE[s.kind] and s.kind is not Kind.OBJECT}
    for shape in shapes:
        if shape.kind not in whole or shape is ANY_VALUE[shape.kind]:
            groups.setdefault(_group(shape), []).append(shape)
    return [group[0] if len(group) == 1 else _merged(group) for group in groups.values()]


def _group(shape: Shape) -> Hashable:
    match shape:
        case StringShape(words=frozenset()):
            return Kind.STRING
        case NumberShape():
            return (Kind.NUMBER, *shape[1:])
        case ArrayShape():
            items = tuple(map(key_of, (*shape.prefix, shape.rest)))
            counts = (shape.min_items, shape.max_items)
            return (items, counts, shape.unique, shape.contains, shape.checks)
        case ObjectShape():
            members = frozenset((name, key_of(value)) for name, value in shape.properties.items())
            counts = (shape.min_properties, shape.max_properties)
            rest = (shape.rules, shape.names, shape.needs, shape.checks, shape.listings)
            return (members, shape.required, counts, rest, shape.speaks_of_others)
    return shape


def _merged(group: list[Shape]) -> Shape:
    first = group[0]
    if isinstance(first, NumberShape):
        intervals = (
            i for shape in group if isinstance(shape, NumberShape) for i in shape.intervals
        )
        return first._replace(intervals=algebra.merge_intervals(intervals))
    if isinstance(first, StringShape) and first.words is not None:
        words = (shape.words or () for shape in group if isinstance(shape, StringShape))
        return StringShape(frozenset[str]().union(*words))
    if isinstance(first, ObjectShape):
        marks = (shape.conditional for shape in group if isinstance(shape, ObjectShape))
        if (conditional := first.conditional.union(*marks)) != first.conditional:
            return replace(first, conditional=conditional)
    return first
