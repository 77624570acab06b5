"""The keywords of one schema object that speak of one type, as that type's shape."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from itertools import filterfalse, product
from math import inf
from typing import Any, TypeVar

from structgen.constraint import QUOTE
from structgen.errors import ConstraintError
from structgen.regex.patterns import Dialect, Pattern, PatternError, pattern_of, unenforced
from structgen.regex.quotes import Source
from structgen.schema import algebra, lenient
from structgen.schema.document import DIALECT, SUMMARY, Place, escape
from structgen.schema.formats import FORMATS, format_pattern, misspelt_format
from structgen.schema.notes import Notes
from structgen.schema.shapes import (
    ANY_VALUE,
    ArrayShape,
    Atom,
    Conjunction,
    Contains,
    Exact,
    Formula,
    Interval,
    Kind,
    NumberShape,
    ObjectShape,
    Rule,
    Shape,
    StringShape,
)
from structgen.schema.values import exact

T = TypeVar("T")

_INTEGER = NumberShape(multiple_of=1, integer=True)
TYPES: dict[str, tuple[Shape, ...]] = {
    "null": (ANY_VALUE[Kind.NULL],),
    "boolean": (ANY_VALUE[Kind.TRUE], ANY_VALUE[Kind.FALSE]),
    "integer": (_INTEGER,),
    "number": (ANY_VALUE[Kind.NUMBER],),
    "string": (ANY_VALUE[Kind.STRING],),
    "array": (ANY_VALUE[Kind.ARRAY],),
    "object": (ANY_VALUE[Kind.OBJECT],),
}
BY_KIND = {
    Kind.NUMBER: {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    Kind.STRING: {"minLength", "maxLength", "pattern", "format", QUOTE, DIALECT, SUMMARY},
    Kind.ARRAY: {
        *("items", "prefixItems", "additionalItems", "minItems", "maxItems", "uniqueItems"),
        *("contains", "minContains", "maxContains"),
    },
    Kind.OBJECT: {
        *("properties", "patternProperties", "additionalProperties", "propertyNames"),
        *("required", "minProperties", "maxProperties"),
    },
}
_KIND_OF = {keyword: kind for kind, keywords in BY_KIND.items() for keyword in keywords}
_MISTAKEN = {("array", "Length"): "Items", ("string", "Items"): "Length"}
_JSON_NAMES = {str: "a string", list: "an array", dict: "an object", bool: "true or false"}


@cache
def _shapes_named(names: frozenset[str]) -> tuple[Shape | None, ...]:
    # Sorted, so that "number" overrides "integer".
    return Atom.only("", *(shape for name in sorted(names) for shape in TYPES[name])).shapes


_SHAPES_OF_TYPE = {name: _shapes_named(frozenset((name,))) for name in TYPES}


class Keywords:
    """`schema` holds the keywords that the place's draft has. `child` reads a subschema later."""

    def __init__(
        self,
        place: Place,
        schema: dict[str, Any],
        child: Callable[[str, Any], Formula],
        notes: Notes,
        source: Source | None,
    ) -> None:
        self.place = place
        self.schema = schema
        self._child = child
        self._notes = notes
        self._source = source

    def malformed(self, keyword: str, expected: str) -> ConstraintError:
        found = repr(self.schema[keyword])
        return ConstraintError(
            f"{keyword} must be {expected}, not {found if len(found) < 60 else found[:57] + '...'}",
            pointer=self.pointer(keyword),
        )

    def pointer(self, keyword: str) -> str:
        return f"{self.place.pointer}/{keyword}"

    def get(self, keyword: str, expected: type[T]) -> T:
        """The keyword's value, or the type's empty one."""
        if keyword not in self.schema:
            return expected()
        value = self.schema[keyword]
        if not isinstance(value, expected):
            raise self.malformed(keyword, _JSON_NAMES[expected])
        return value

    def one(self, keyword: str) -> Formula:
        return self._child(self.pointer(keyword), self.schema[keyword])

    def optional(self, keyword: str) -> Conjunction:
        return (self.one(keyword),) if self.schema.get(keyword, True) is not True else ()

    def several(self, keyword: str) -> list[Formula]:
        pointer = self.pointer(keyword)
        return [self._child(f"{pointer}/{i}", v) for i, v in enumerate(self.get(keyword, list))]

    def member(self, keyword: str, name: str) -> Formula:
        return self._child(f"{self.pointer(keyword)}/{escape(name)}", self.schema[keyword][name])

    def _number(self, keyword: str) -> Exact | None:
        if keyword not in self.schema:
            return None
        value = self.schema[keyword]
        if type(value) not in (int, float) or not abs(value) < 10**400:
            raise self.malformed(keyword, "a finite number")
        return exact(value)

    def _count(self, keyword: str, default: T) -> int | T:
        if keyword not in self.schema:
            return default
        value = self.schema[keyword]
        if type(value) not in (int, float) or not 0 <= value < math.inf or value % 1:
            raise self.malformed(keyword, "a whole number, 0 or more")
        return min(int(value), 2**53)

    def atom(self) -> Atom:
        shapes = list(self._typed())
        for kind in sorted(set(map(_KIND_OF.__getitem__, _KIND_OF.keys() & self.schema))):
            if (allowed := shapes[kind]) is None:
                self._check_unused(BY_KIND[kind])
            else:
                found = _READERS[kind](self)
                shapes[kind] = found and algebra.intersect(allowed, found)
        if shapes.count(None) == len(shapes):
            self._notes.warn(self.place.pointer, "no value is possible: its keywords conflict")
        return Atom(self.place.pointer, shapes)

    def _typed(self) -> Sequence[Shape | None]:
        if "type" not in self.schema:
            return ANY_VALUE
        names = self.schema["type"]
        if type(names) is str and names in TYPES:
            return _SHAPES_OF_TYPE[names]
        if names in ("json_schema", "function"):
            raise ConstraintError(
                f"this is an OpenAI {names} wrapper, and no schema",
                pointer=self.pointer("type"),
                hint="pass the schema inside it",
            )
        names = names if isinstance(names, list) else [names]
        if not all(isinstance(name, str) and name in TYPES for name in names):
            raise self.malformed("type", f"one or more of {', '.join(TYPES)}")
        return _shapes_named(frozenset(names))

    def _check_unused(self, keywords: set[str]) -> None:
        """Keywords for another type change nothing, but a malformed one was meant to."""
        for keyword in keywords & self.schema.keys():
            if keyword == "required":
                self.get(keyword, list)
            elif keyword.startswith(("min", "max")):
                self._number(keyword)
                if meant := _MISTAKEN.get((str(self.schema["type"]), keyword[3:])):
                    reason = f"it is for another type; was {keyword[:3]}{meant} meant?"
                    self._notes.warn(self.pointer(keyword), f"not enforced: {reason}")
            elif keyword == QUOTE and self.schema[keyword]:
                self._notes.warn(self.pointer(QUOTE), "not enforced: only a string can be a quote")

    def _numbers(self) -> NumberShape | None:
        low = max(self._bounds("minimum", "exclusiveMinimum", 1), default=(-inf, 0))
        high = min(self._bounds("maximum", "exclusiveMaximum", -1), default=(inf, 0))
        step = self._number("multipleOf")
        if step is not None and step <= 0:
            raise self.malformed("multipleOf", "greater than 0")
        return NumberShape((Interval(low, high),), step) if low <= high else None

    def _bounds(self, keyword: str, exclusive: str, inwards: int) -> list[tuple[Exact, int]]:
        flag = self.schema.get(exclusive)
        ends = [(self._number(keyword), inwards if flag is True else 0)]
        if not isinstance(flag, bool):
            ends.append((self._number(exclusive), inwards))
        return [(value, nudge) for value, nudge in ends if value is not None]

    def pattern(
        self, source: str, pointer: str, dialect: Dialect = Dialect.ANY, is_format: bool = False
    ) -> Pattern:
        try:
            meant = lenient.without_slashes(source, pointer, self._notes)
            return pattern_of(meant, search=True, dialect=dialect, is_format=is_format)
        except PatternError as error:
            self._notes.refuse(pointer, f"the pattern {source[:80]!r} is refused: {error}")
            return unenforced()

    def _strings(self) -> Shape | None:
        low, high = self._count("minLength", 0), self._count("maxLength", inf)
        patterns = []
        if "pattern" in self.schema:
            text, pointer = self.get("pattern", str), self.pointer("pattern")
            patterns.append(self.pattern(text, pointer, self._dialect(), SUMMARY in self.schema))
        if (name := self.get("format", str)) in FORMATS and patterns:
            pointer = self.pointer("format")
            patterns += lenient.format_beside(patterns[0], name, pointer, self._notes)
        elif name in FORMATS:
            patterns.append(format_pattern(name))
        elif name:
            self._notes.rewrote(self.pointer("format"), "an unknown format is an annotation")
            if meant := misspelt_format(name[:40]):
                reason = f"not enforced: it is no format; was {meant} meant?"
                self._notes.warn(self.pointer("format"), reason)
        source = self._quoted_source()
        if not (patterns or low or source) and high == inf:
            return ANY_VALUE[Kind.STRING]
        matched = frozenset((pattern, True) for pattern in patterns)
        return StringShape(None, frozenset(), matched, low, high, source) if low <= high else None

    def _dialect(self) -> Dialect:
        try:
            return Dialect(self.schema.get(DIALECT, Dialect.ANY))
        except ValueError:
            raise self.malformed(DIALECT, '"python" or "rust"') from None

    def _quoted_source(self) -> Source | None:
        """What the string must be a stretch of, if it is a quote."""
        wanted = self.schema.get(QUOTE, False)
        if not isinstance(wanted, bool) and wanted != "anywhere":
            raise self.malformed(QUOTE, 'true or false, or "anywhere"')
        if not wanted:
            return None
        if self._source is None:
            hint = "pass the text as source"
            self._notes.refuse(self.pointer(QUOTE), "no source was given to quote from", hint)
            return None
        return self._source if wanted is True else self._source.anywhere

    def _arrays(self) -> ArrayShape | None:
        if isinstance(self.schema.get("items"), list):
            prefix, rest = self.several("items"), self.optional("additionalItems")
        else:
            prefix, rest = self.several("prefixItems"), self.optional("items")
        contains = []
        if "contains" in self.schema:
            counts = self._count("minContains", 1), self._count("maxContains", inf)
            if counts[0] > counts[1]:
                return None
            if counts != (0, inf):
                contains.append(Contains(self.one("contains"), 0, *counts))
        low, high = self._count("minItems", 0), self._count("maxItems", inf)
        unique = self.get("uniqueItems", bool) or None
        if unique:
            self._notes.guarded(
                self.pointer("uniqueItems"), "each item is compared with the earlier ones"
            )
        items = tuple((item,) for item in prefix)
        return ArrayShape(items, rest, low, high, unique, tuple(contains)) if low <= high else None

    def key_patterns(self) -> dict[str, Pattern]:
        pointer = self.pointer("patternProperties")
        sources = self.get("patternProperties", dict)
        return {source: self.pattern(source, f"{pointer}/{escape(source)}") for source in sources}

    def _objects(self) -> ObjectShape | None:
        required = self.get("required", list)
        if not {str}.issuperset(map(type, required)):
            raise self.malformed("required", "an array of strings")
        patterns = self.key_patterns()
        rules = [Rule(self.member("patternProperties", s), patterns[s]) for s in patterns]
        pointer = self.pointer("properties")
        properties: dict[str, Conjunction] = {
            name: (self._child(f"{pointer}/{escape(name)}", member),)
            for name, member in self.get("properties", dict).items()
        }
        for rule, name in product(rules, properties):
            if algebra.rule_applies(rule, name):
                properties[name] += (rule.value,)
        for other in self.optional("additionalProperties"):
            rules.append(Rule(other, None, tuple(patterns.values())))
        shape = ObjectShape(
            properties,
            frozenset(required),
            tuple(rules),
            self.optional("propertyNames"),
            min_properties=self._count("minProperties", 0),
            max_properties=self._count("maxProperties", inf),
            listings=(tuple(properties),) if "properties" in self.schema else (),
            speaks_of_others="additionalProperties" in self.schema,
        )
        for name in filterfalse(properties.__contains__, required):
            properties[name] = algebra.value_of(shape, name)
        return (
            shape
            if max(shape.min_properties, len(shape.required)) <= shape.max_properties
            else None
        )


_READERS: dict[Kind, Callable[[Keywords], Shape | None]] = {
    Kind.NUMBER: Keywords._numbers,
    Kind.STRING: Keywords._strings,
    Kind.ARRAY: Keywords._arrays,
    Kind.OBJECT: Keywords._objects,
}


def requires(pointer: str, *names: str) -> Atom:
    return Atom.where(pointer, ObjectShape(dict.fromkeys(names, ()), frozenset(names)))


def lacks(pointer: str, name: str) -> Atom:
    return Atom.where(pointer, algebra.without_key(name))
