"""The typed tree: shapes that describe values of one type, and formulas over them."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import IntEnum
from fractions import Fraction
from math import inf
from typing import ClassVar, NamedTuple

from structgen.regex.patterns import Pattern
from structgen.regex.quotes import Source

Exact = int | Fraction | float  # a float only for infinity
Conjunction = tuple["Formula", ...]  # all must hold; empty for any value


class Kind(IntEnum):
    NULL = 0
    TRUE = 1
    FALSE = 2
    NUMBER = 3
    STRING = 4
    ARRAY = 5
    OBJECT = 6


class Constant(NamedTuple):
    kind: Kind
    text: bytes


class Interval(NamedTuple):
    """Each end is a value and a nudge: 1 or -1 towards the inside if the value is left out."""

    low: tuple[Exact, int] = (-inf, 0)
    high: tuple[Exact, int] = (inf, 0)


class NumberShape(NamedTuple):
    intervals: tuple[Interval, ...] = (Interval(),)  # sorted, apart
    multiple_of: Exact | None = None
    not_multiple_of: frozenset[Exact] = frozenset()
    integer: bool = False  # written without a point; `multiple_of` is then a whole number

    @property
    def kind(self) -> Kind:
        return Kind.NUMBER


class StringShape(NamedTuple):
    words: frozenset[str] | None = None  # if given, the only field that matters
    excluded: frozenset[str] = frozenset()
    patterns: frozenset[tuple[Pattern, bool]] = frozenset()  # must match, or must not
    min_length: int = 0
    max_length: float = inf
    # It must be a stretch of this. To other validators that is an annotation, so no string fails
    # the shape for that alone.
    source: Source | None = None

    @property
    def kind(self) -> Kind:
        return Kind.STRING


class Contains(NamedTuple):
    """Of the items from `start` on, between `least` and `most` satisfy the formula."""

    formula: "Formula"
    start: int = 0
    least: int = 1
    most: float = inf


@dataclass(slots=True, eq=False)
class ArrayShape:
    kind: ClassVar[Kind] = Kind.ARRAY
    prefix: tuple[Conjunction, ...] = ()
    rest: Conjunction = ()
    min_items: int = 0
    max_items: float = inf
    unique: bool | None = None  # False: some item must repeat
    contains: tuple[Contains, ...] = ()
    checks: Conjunction = ()  # left to the guard

    def item(self, index: int) -> Conjunction:
        return self.prefix[index] if index < len(self.prefix) else self.rest


class Rule(NamedTuple):
    """For keys that the shape does not name: which of them get the formula as their value."""

    value: "Formula"
    pattern: Pattern | None = None  # those that match this,
    unless: tuple[Pattern, ...] = ()  # or, without it, those that match none of these


class Need(NamedTuple):
    """Some member must have such a key and such a value."""

    key: "Formula"
    value: "Formula"


@dataclass(slots=True, eq=False)
class ObjectShape:
    kind: ClassVar[Kind] = Kind.OBJECT
    properties: dict[str, Conjunction] = field(default_factory=dict)  # rules already applied
    required: frozenset[str] = frozenset()  # each is in `properties`
    rules: tuple[Rule, ...] = ()
    names: Conjunction = ()
    needs: tuple[Need, ...] = ()
    min_properties: int = 0
    max_properties: float = inf
    checks: Conjunction = ()  # left to the guard
    # What the options go by; these do not change which values are valid.
    listings: tuple[tuple[str, ...], ...] = ()  # the keys of each `properties` keyword
    speaks_of_others: bool = False
    by_negation: frozenset[str] = frozenset()  # required only so that another schema fails
    conditional: frozenset[str] = frozenset()  # required here, but optional in the whole schema

    def lists_all(self) -> bool:
        """Whether it lists its properties and is silent on others. An empty list says nothing."""
        listed = any(self.listings) or bool(self.listings and self.rules)
        return listed and not self.speaks_of_others


Shape = Constant | NumberShape | StringShape | ArrayShape | ObjectShape

ANY_VALUE: tuple[Shape, ...] = (
    Constant(Kind.NULL, b"null"),
    Constant(Kind.TRUE, b"true"),
    Constant(Kind.FALSE, b"false"),
    NumberShape(),
    StringShape(),
    ArrayShape(),
    ObjectShape(),
)


class Formula:
    """Compared by identity. `pointer` is where in the schema it comes from."""

    __slots__ = ("_negated", "pointer")

    def __init__(self, pointer: str) -> None:
        self.pointer = pointer
        self._negated: Formula | None = None

    @property
    def resolved(self) -> "Formula":
        return self

    @property
    def negated(self) -> "Formula":
        if self._negated is None:
            self._negated = Not(self.pointer, self)
            self._negated._negated = self
        return self._negated


class Atom(Formula):
    """By kind, the shape that a value of that kind must have; None if the kind is not allowed."""

    __slots__ = ("shapes",)

    def __init__(self, pointer: str, shapes: Iterable[Shape | None]) -> None:
        super().__init__(pointer)
        self.shapes = tuple(shapes)

    @classmethod
    def only(cls, pointer: str, *shapes: Shape) -> "Atom":
        """Allow these shapes, one of a kind, and no other kinds."""
        by_kind = {shape.kind: shape for shape in shapes}
        return cls(pointer, [by_kind.get(other.kind) for other in ANY_VALUE])

    @classmethod
    def where(cls, pointer: str, shape: Shape) -> "Atom":
        """Constrain the shape's kind, and allow all others."""
        return cls(pointer, (shape if other.kind is shape.kind else other for other in ANY_VALUE))


class Junction(Formula):
    __slots__ = ("parts",)

    def __init__(self, pointer: str, parts: Iterable[Formula]) -> None:
        super().__init__(pointer)
        self.parts = tuple(parts)


class AllOf(Junction):
    __slots__ = ()


class BesideRef(AllOf):
    """A `$ref`, and the keywords beside it that drafts up to 7 ignore.

    Enforcing those only narrows the values, but negating them would widen them. So a value
    counts as failing only if it fails the reference.
    """

    __slots__ = ("keywords",)

    def __init__(self, reference: Formula, others: Formula, keywords: Iterable[str]) -> None:
        super().__init__(others.pointer, (reference, others))
        self.keywords = tuple(keywords)

    @property
    def negated(self) -> Formula:
        return self.parts[0].resolved.negated


class AnyOf(Junction):
    __slots__ = ()


class OneOf(Junction):
    __slots__ = ()


class Not(Formula):
    __slots__ = ("part",)

    def __init__(self, pointer: str, part: Formula) -> None:
        super().__init__(pointer)
        self.part = part

    @property
    def resolved(self) -> Formula:
        return self.part.resolved.negated


class Subschema(Formula):
    """A place in the document. Its target is read later, so that schemas can form cycles."""

    __slots__ = ("target",)
    target: Formula

    @property
    def resolved(self) -> Formula:
        return self.target.resolved


ALWAYS = Atom("", ANY_VALUE)
NEVER = Atom.only("")
ALWAYS._negated, NEVER._negated = NEVER, ALWAYS
# Stands in for what is left out under `strict=False`: it holds, and so does its negation.
UNENFORCED = Atom("", ANY_VALUE)
UNENFORCED._negated = UNENFORCED


def all_of(conjunction: Conjunction) -> Formula:
    if len(conjunction) == 1:
        return conjunction[0]
    return AllOf(conjunction[0].pointer, conjunction) if conjunction else ALWAYS
