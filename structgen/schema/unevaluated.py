"""`unevaluatedProperties` and `unevaluatedItems` as unions of ordinary keywords.

Which members count as evaluated depends on which subschemas the value passes. Each such set of
subschemas is one case. Passing further ones only evaluates more, so a value is valid exactly
if it is valid in some case whose subschemas it passes.
"""

from typing import NamedTuple

from structgen.limits import tick
from structgen.regex.patterns import Pattern
from structgen.schema.document import Draft
from structgen.schema.keywords import Keywords
from structgen.schema.notes import Notes
from structgen.schema.shapes import (
    UNENFORCED,
    AllOf,
    AnyOf,
    ArrayShape,
    Atom,
    Conjunction,
    Formula,
    ObjectShape,
    Rule,
    Subschema,
)

MAX_CASES = 256
_PROPERTIES, _ITEMS = "unevaluatedProperties", "unevaluatedItems"


class _Case(NamedTuple):
    passes: Conjunction = ()
    everything: bool = False
    names: tuple[str, ...] = ()
    patterns: tuple[Pattern, ...] = ()
    prefix: int = 0
    contains: Conjunction = ()

    def join(self, other: "_Case") -> "_Case":
        return _Case(
            self.passes + other.passes,
            self.everything or other.everything,
            self.names + other.names,
            self.patterns + other.patterns,
            max(self.prefix, other.prefix),
            self.contains + other.contains,
        )


class _TooManyCasesError(Exception):
    pass


class Applicators:
    """The subschemas that one schema object applies to its own value."""

    def __init__(self, keywords: Keywords) -> None:
        self.keywords = keywords
        self.always: list[Formula] = []
        # Whether at most one option holds; each option is a test, and what applies if it passes.
        self.choices: list[tuple[bool, list[tuple[Formula, list[Formula]]]]] = []
        self.holes: dict[str, tuple[Subschema, Formula]] = {}
        self.own: dict[str, _Case] = {}

    def placeholders(self) -> list[Formula]:
        """Formulas for this object's `unevaluated*`, which `rewrite` fills in."""
        keywords, schema = self.keywords, self.keywords.schema
        items = schema.get("items")
        counts = keywords.place.draft is Draft.DRAFT_2020  # whether `contains` evaluates items
        self.own[_PROPERTIES] = _Case(
            everything="additionalProperties" in schema,
            names=tuple(keywords.get("properties", dict)),
            patterns=tuple(keywords.key_patterns().values()),
        )
        self.own[_ITEMS] = _Case(
            everything=("additionalItems" if isinstance(items, list) else "items") in schema,
            prefix=len(items if isinstance(items, list) else keywords.get("prefixItems", list)),
            contains=(keywords.one("contains"),) if "contains" in schema and counts else (),
        )
        for keyword in (_PROPERTIES, _ITEMS):
            if keyword in schema:
                hole = Subschema(keywords.pointer(keyword))
                hole.target = UNENFORCED
                self.holes[keyword] = hole, keywords.one(keyword)
        return [hole for hole, _ in self.holes.values()]


def rewrite(applicators: dict[Formula, Applicators], notes: Notes) -> None:
    for schema in applicators.values():
        for keyword, (hole, value) in schema.holes.items():
            try:
                cases = _cases(schema, keyword, applicators)
            except _TooManyCasesError:
                notes.refuse(hole.pointer, f"{keyword} depends on over {MAX_CASES} combinations")
                continue
            pointer = hole.pointer
            options = [
                AllOf(pointer, (*c.passes, _rest(pointer, keyword, c, value))) for c in cases
            ]
            hole.target = AnyOf(pointer, options)
            notes.rewrote(pointer, "a union by which subschemas pass")


def _cases(schema: Applicators, keyword: str, every: dict[Formula, Applicators]) -> list[_Case]:
    def inherited(cases: list[_Case], formulas: list[Formula]) -> list[_Case]:
        for formula in formulas:
            if inner := every.get(formula):
                closed = keyword in inner.holes
                more = [_Case(everything=True)] if closed else _cases(inner, keyword, every)
                cases = _product(cases, more)
        return cases

    cases = inherited([schema.own[keyword]], schema.always)
    for exclusive, options in schema.choices:
        ways = [
            [case for case in inherited([_Case((test,))], applied) if any(case[1:])]
            for test, applied in options
        ]
        for group in [[case for way in ways for case in way]] if exclusive else ways:
            cases = _product(cases, [_Case(), *group])
    return cases


def _product(first: list[_Case], second: list[_Case]) -> list[_Case]:
    tick()
    cases = [a if a.everything else a.join(b) for a in first for b in second]
    if len(cases := list(dict.fromkeys(cases))) > MAX_CASES:
        raise _TooManyCasesError
    return cases


def _rest(pointer: str, keyword: str, case: _Case, value: Formula) -> Formula:
    if case.everything:
        return AllOf(pointer, ())
    if keyword == _ITEMS:
        rest = AnyOf(pointer, (value, *case.contains))
        return Atom.where(pointer, ArrayShape(((),) * case.prefix, (rest,)))
    rules = (Rule(value, None, case.patterns),)
    shape = ObjectShape(dict.fromkeys(case.names, ()), rules=rules, speaks_of_others=True)
    return Atom.where(pointer, shape)
