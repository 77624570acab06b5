"""What a tool's schema says of the value at a path. Most markup does not tell 7 from "7"."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from structgen.errors import ConstraintError
from structgen.limits import Deadline, Limits
from structgen.memo import memoized
from structgen.schema import algebra, reader
from structgen.schema.evaluate import satisfies
from structgen.schema.notes import Notes
from structgen.schema.shapes import (
    ALWAYS,
    AllOf,
    ArrayShape,
    Atom,
    Formula,
    Junction,
    Kind,
    ObjectShape,
    OneOf,
)
from structgen.schema.values import kind_of

Path = tuple[str | int, ...]
_ALL = frozenset(Kind)
_SECONDS = 0.25  # for one question, which is asked beside a server's other requests
_BYTES_A_CHARACTER = 20  # of a schema, once it is read
_FAULTS = (ConstraintError, RecursionError, OverflowError)


class Kinds(NamedTuple):
    """`stated` leaves out the branches that say nothing of the value, and `allowed` does not.

    If it `depends`, other values of the call may rule some of them out.
    """

    stated: frozenset[Kind] | None
    allowed: frozenset[Kind]
    depends: bool = False


_SILENT = Kinds(None, _ALL)


class ArgumentTypes:
    """A schema that cannot be read says nothing."""

    def __init__(self, text: str) -> None:
        self._root: Formula = ALWAYS
        self.size_bytes = _BYTES_A_CHARACTER * len(text)
        try:
            with Deadline(_SECONDS):
                self._root = reader.read(json.loads(text), Notes(strict=False), Limits(), text=text)
        except _FAULTS:
            pass

    def kinds(self, path: Path) -> Kinds:
        return self._ask(path, lambda atom: {shape.kind for shape in atom.shapes if shape})

    def fits(self, path: Path, value: Any) -> bool:
        """False only if no valid arguments have the value there."""
        kind = kind_of(value)
        return (
            kind in self._ask(path, lambda a: {kind} if satisfies((a,), value) else set()).allowed
        )

    def holds(self, arguments: Any) -> bool:
        """Whether they are valid by every reading of the schema."""
        return self._judge(self._root, arguments)

    def fails(self, arguments: Any) -> bool:
        """Whether they are invalid by every reading."""
        return self._judge(self._root.negated, arguments)

    def _judge(self, formula: Formula, arguments: Any) -> bool:
        try:
            with Deadline(_SECONDS):
                return satisfies((formula,), arguments)
        except _FAULTS:
            return False

    def _ask(self, path: Path, leaf: Callable[[Atom], set[Kind]]) -> Kinds:
        try:
            with Deadline(_SECONDS):
                return _Walk(path, leaf).at(self._root, 0)
        except _FAULTS:
            return _SILENT


@memoized(256)
def types_of(text: str) -> ArgumentTypes:
    return ArgumentTypes(text)


class _Walk:
    def __init__(self, path: Path, leaf: Callable[[Atom], set[Kind]]) -> None:
        self._path = path
        self._leaf = leaf
        self._found: dict[tuple[Formula, int], Kinds] = {}

    def at(self, formula: Formula, depth: int) -> Kinds:
        key = formula.resolved, depth
        if key not in self._found:
            self._found[key] = self._find(*key)
        return self._found[key]

    def _find(self, formula: Formula, depth: int) -> Kinds:
        if isinstance(formula, Junction):
            parts = [self.at(part, depth) for part in formula.parts]
            if isinstance(formula, AllOf):
                return _both(parts)
            return _either(parts, depth < len(self._path) or isinstance(formula, OneOf))
        if not isinstance(formula, Atom):
            return Kinds(None, _ALL, depends=True)
        if depth == len(self._path):
            kinds = frozenset(self._leaf(formula))
            return Kinds(None if kinds == _ALL else kinds, kinds)
        step = self._path[depth]
        shape = formula.shapes[Kind.OBJECT if isinstance(step, str) else Kind.ARRAY]
        if isinstance(shape, ObjectShape) and isinstance(step, str):
            return _both([self.at(each, depth + 1) for each in algebra.value_of(shape, step)])
        if isinstance(shape, ArrayShape) and isinstance(step, int):
            found = _both([self.at(each, depth + 1) for each in shape.item(step)])
            return found._replace(depends=found.depends or bool(shape.contains))
        return Kinds(frozenset(), frozenset())


def _both(parts: list[Kinds]) -> Kinds:
    stated = [part.stated for part in parts if part.stated is not None]
    return Kinds(
        _ALL.intersection(*stated) if stated else None,
        _ALL.intersection(*(part.allowed for part in parts)),
        any(part.depends for part in parts),
    )


def _either(parts: list[Kinds], depends: bool) -> Kinds:
    parts = [part for part in parts if part.allowed]
    stated = [part.stated for part in parts if part.stated is not None]
    return Kinds(
        frozenset().union(*stated) if stated or not parts else None,
        frozenset().union(*(part.allowed for part in parts)),
        (depends and len(parts) > 1) or any(part.depends for part in parts),
    )
