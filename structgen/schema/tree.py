"""Builds the tree of a schema: every node that an output can reach, and what each costs."""

import json
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import Any, NoReturn

from structgen.constraint import Constraint
from structgen.errors import ConstraintError
from structgen.limits import Limits, tick
from structgen.regex.quotes import source_of
from structgen.regex.strings import Text
from structgen.schema import reader
from structgen.schema.array_form import ArrayForm
from structgen.schema.bans import NO_BANS, Bans
from structgen.schema.forms import Form, Node, ScalarForm, WordsForm, number_form
from structgen.schema.notes import Notes
from structgen.schema.object_form import ObjectForm, is_stray
from structgen.schema.rewrite import Rewriter, key_of
from structgen.schema.shapes import (
    ANY_VALUE,
    ArrayShape,
    Conjunction,
    Constant,
    NumberShape,
    ObjectShape,
    Shape,
    StringShape,
)
from structgen.untracked import untrack

# Measured with tracemalloc over real schemas, and rounded up.
_BYTES_A_NODE = 1500
_BYTES_A_MEMBER = 500


@dataclass(frozen=True)
class Tree:
    root: Node
    notes: Notes
    texts: tuple[Text, ...]  # the string lexemes, whose masks a backend computes
    size_bytes: int


def build_tree(constraint: Constraint, limits: Limits, bans: Bans = NO_BANS) -> Tree:
    """Raises `ConstraintError` for a schema that is malformed, unsatisfiable or out of reach."""
    notes = Notes(strict=constraint.strict)
    source = None if constraint.source is None else source_of(constraint.source)
    schema = _parse(constraint.text)
    formula = reader.read(schema, notes, limits, text=constraint.text, source=source)
    builder = _Builder(constraint, notes, limits, bans)
    root = builder.build((formula,))
    if root.cost == inf and not constraint.extra_keys:
        # The default must never make a satisfiable schema unsatisfiable.
        builder = _Builder(replace(constraint, extra_keys=True), notes, limits, bans)
        root = builder.build((formula,))
    if root.cost == inf:
        builder.blame((formula,))
    size_bytes = builder.size_bytes + len(constraint.text) + (source.size_bytes if source else 0)
    return Tree(root, notes, tuple(builder.texts), size_bytes)


def _parse(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise ConstraintError(f"the schema is not valid JSON: {error}") from None


class _Builder:
    def __init__(self, constraint: Constraint, notes: Notes, limits: Limits, bans: Bans) -> None:
        self._constraint = constraint
        self._bans = bans
        self._notes = notes
        self._limits = limits
        self._rewriter = Rewriter(notes, extra_keys=constraint.extra_keys)
        self._nodes: dict[Hashable, Node] = {}
        self._shapes: dict[Node, Sequence[Shape]] = {}
        self._order: list[Node] = []
        self.texts: dict[Text, None] = {}
        self.size_bytes = 0

    def build(self, conjunction: Conjunction) -> Node:
        root = self._node(conjunction)
        parents: dict[Node, dict[Node, None]] = {}
        for node in self._order:
            tick()
            node.forms = self._forms(node)
            for form in node.forms:
                for child in form.children():
                    parents.setdefault(child, {})[node] = None
            self._check_size()
        self._measure(parents)
        for node in self._order:
            if len(node.forms) > 1 or node.cost == inf:
                node.forms = sorted((f for f in node.forms if f.cost < inf), key=lambda f: f.cost)
            for form in node.forms:
                self._collect_texts(form)
        _untrack_tree(root, parents)
        return root

    def _node(self, conjunction: Conjunction) -> Node:
        key = key_of(conjunction)
        node = self._nodes.get(key)
        if node is None:
            pointer = conjunction[0].pointer if conjunction else ""
            shapes = self._rewriter.shapes(conjunction)
            node = self._nodes[key] = Node(pointer, tuple(shapes) == ANY_VALUE)
            self._shapes[node] = shapes
            self._order.append(node)
            self.size_bytes += _BYTES_A_NODE
        return node

    def _check_size(self) -> None:
        if self.size_bytes > (limit := self._limits.compile_memory_bytes // 4):
            raise ConstraintError(
                f"the rewritten schema is larger than the limit of {limit} bytes",
                hint="simplify it, or raise STRUCTGEN_COMPILE_MEMORY_BYTES",
            )

    def _forms(self, node: Node) -> list[Form]:
        forms: list[Form] = []
        words: list[bytes] = []
        for shape in self._wanted(self._shapes[node]):
            match shape:
                case Constant():
                    words.append(shape.text)
                case StringShape(words=None):
                    forms.append(self._bans.form(shape))
                case StringShape():
                    spelled = map(self._bans.spell, sorted(shape.words or ()))
                    words += (b'"%s"' % word for word in spelled if word is not None)
                case NumberShape():
                    forms.append(number_form(self._spelled(shape)))
                case ArrayShape():
                    forms.append(ArrayForm(shape, self._node, self._notes))
                case ObjectShape():
                    options, shapes_of = self._constraint, self._rewriter.shapes
                    forms.append(ObjectForm(shape, options, self._node, shapes_of, self._bans))
                    self.size_bytes += _BYTES_A_NODE + _BYTES_A_MEMBER * len(shape.properties)
        self.size_bytes += 200 * len(words)
        return [*forms, WordsForm(list(dict.fromkeys(words)))] if words else forms

    def _spelled(self, shape: NumberShape) -> NumberShape:
        """By default, an enum of whole numbers is written as one, and parses as one."""
        if self._constraint.extra_keys or shape.multiple_of:
            return shape
        whole = all(low == high and isinstance(low[0], int) for low, high in shape.intervals)
        return shape._replace(integer=True) if whole else shape

    def _wanted(self, shapes: Sequence[Shape]) -> Sequence[Shape]:
        if self._constraint.extra_keys or len(shapes) < 2:
            return shapes
        # `properties` or `items` without `type` also allows a number, which nobody means.
        stated = [shape for shape in shapes if shape is not ANY_VALUE[shape.kind]]
        one_kind = len({shape.kind for shape in stated}) == 1 and all(map(_has_members, stated))
        if one_kind and len(shapes) - len(stated) == len(ANY_VALUE) - 1:
            shapes = stated
        kept = [s for s in shapes if not (isinstance(s, ObjectShape) and is_stray(s))]
        return kept if any(isinstance(s, ObjectShape) for s in kept) else shapes

    def _measure(self, parents: dict[Node, dict[Node, None]]) -> None:
        """Costs start infinite and only fall, so a cycle with no way out stays infinite."""
        stale = dict.fromkeys(self._order)
        while stale:
            for node in reversed(self._order if len(stale) > 64 else list(stale)):
                if stale.pop(node, True):
                    continue
                tick()
                cost = inf
                for form in node.forms:
                    form.cost = form.measure()
                    cost = form.cost if form.cost < cost else cost
                if cost < node.cost:
                    node.cost = cost
                    stale.update(parents.get(node, ()))

    def _collect_texts(self, form: Form) -> None:
        scalars = [form]
        if isinstance(form, ObjectForm):
            scalars = [extra.key for extra in form.usable_extras]
        elif isinstance(form, ArrayForm) and form.unique:
            items = (item for node in form.children() for item in node.forms)
            scalars = [item.distinct for item in items if isinstance(item, ScalarForm)]
        for scalar in scalars:
            if isinstance(scalar, ScalarForm) and type(scalar.lexeme) is Text:
                self.texts[scalar.lexeme] = None

    def blame(self, conjunction: Conjunction) -> NoReturn:
        """Follow what must be present down to the subschema that no value satisfies."""
        seen: set[Node] = set()
        while (node := self._node(conjunction)) not in seen:
            seen.add(node)
            children = (child for shape in self._shapes[node] for child in _unavoidable(shape))
            nodes = self._nodes
            empty = next(
                (c for c in children if c and nodes.get(key_of(c), node).cost == inf), None
            )
            if empty is None and any(getattr(s, "source", None) for s in self._shapes[node]):
                raise ConstraintError(
                    "no stretch of the source satisfies this schema", pointer=conjunction[0].pointer
                )
            if empty is None:
                raise ConstraintError(
                    "no value satisfies this schema: its keywords contradict each other",
                    pointer=conjunction[0].pointer,
                )
            conjunction = empty
        raise ConstraintError(
            "no finite value satisfies this schema: it must contain itself",
            pointer=conjunction[0].pointer,
            hint="make the recursive member optional or nullable",
        )


def _untrack_tree(root: Node, parents: dict[Node, dict[Node, None]]) -> None:
    """The nodes that no cycle leads to. `parents` is used up."""
    ready = [] if root in parents else [root]
    for node in ready:
        untrack(node)
        untrack(node.forms)
        for form in node.forms:
            for container in form.containers():
                untrack(container)
            for child in form.children():
                if parents[child].pop(node, True) is None and not parents[child]:
                    ready.append(child)


def _has_members(shape: Shape) -> bool:
    if isinstance(shape, ObjectShape):
        return bool(shape.listings or shape.required)
    return isinstance(shape, ArrayShape) and bool(shape.prefix or shape.rest)


def _unavoidable(shape: Shape) -> list[Conjunction]:
    if isinstance(shape, ObjectShape):
        return [value for name, value in shape.properties.items() if name in shape.required]
    if isinstance(shape, ArrayShape):
        return [shape.item(i) for i in range(min(shape.min_items, len(shape.prefix) + 1))]
    return []
