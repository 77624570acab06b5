"""A JSON Schema document as one formula."""

import difflib
import json
import re
from typing import Any

from structgen.errors import ConstraintError
from structgen.limits import Limits, tick
from structgen.memo import memoized
from structgen.regex.quotes import Source
from structgen.schema import lenient, unevaluated
from structgen.schema.document import VALIDATOR, Document, Draft, Place, escape
from structgen.schema.keywords import BY_KIND, TYPES, Keywords, lacks, requires
from structgen.schema.notes import Notes
from structgen.schema.shapes import (
    ALWAYS,
    NEVER,
    UNENFORCED,
    AllOf,
    AnyOf,
    ArrayShape,
    Atom,
    BesideRef,
    Formula,
    Junction,
    Not,
    OneOf,
    Subschema,
)
from structgen.schema.unevaluated import Applicators
from structgen.schema.values import one_of_values

_ATOMIC = {"type"}.union(*BY_KIND.values())
_SINCE = {
    **dict.fromkeys(_ATOMIC, Draft.DRAFT_4),
    **dict.fromkeys(("enum", "$ref", "allOf", "anyOf", "oneOf", "not"), Draft.DRAFT_4),
    "dependencies": Draft.DRAFT_4,
    **dict.fromkeys(("const", "contains", "propertyNames"), Draft.DRAFT_6),
    **dict.fromkeys(("if", "then", "else"), Draft.DRAFT_7),
    **dict.fromkeys(("dependentRequired", "dependentSchemas"), Draft.DRAFT_2019),
    **dict.fromkeys(("unevaluatedItems", "unevaluatedProperties"), Draft.DRAFT_2019),
    **dict.fromkeys(("minContains", "maxContains", "$recursiveRef"), Draft.DRAFT_2019),
    **dict.fromkeys(("prefixItems", "$dynamicRef"), Draft.DRAFT_2020),
}
_BY_LOWER_CASE = {keyword.lower(): keyword for keyword in _SINCE}
_PLAIN_TYPES = {name: Atom.only("", *shapes) for name, shapes in TYPES.items()}
_ANNOTATIONS = {
    *(
        "$schema",
        "$id",
        "id",
        "$anchor",
        "$comment",
        "$defs",
        "definitions",
        "title",
        "description",
    ),
    *("default", "examples", "deprecated", "readOnly", "writeOnly"),
    *("contentEncoding", "contentMediaType", "contentSchema"),
}
_PLAIN = _ANNOTATIONS - {"$schema"} | {"type"}  # half of all subschemas have no other keys
_KNOWN = _ANNOTATIONS.union(_SINCE)
_OTHER_NAMES = {"min": "minimum", "max": "maximum", "x-nullable": "nullable"}
_WRAPPED = ("schema", "parameters", "input_schema", "inputSchema")
_DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")

# By name, the outermost dynamic anchor on the way to a place.
Scope = tuple[tuple[str, str], ...]


def read(
    schema: Any, notes: Notes, limits: Limits, *, text: str, source: Source | None = None
) -> Subschema:
    """`text` is the schema as JSON; it tells cheaply which rare keywords are absent."""
    reader = _Reader(schema, notes, limits, text, source, beside_ref=True)
    try:
        return reader.read()
    except ConstraintError:
        if not reader.went_beyond_draft:
            raise
    # What the draft ignores must not get the schema refused.
    return _Reader(schema, notes, limits, text, source, beside_ref=False).read()


@memoized(4096)
def _misspelt(key: str) -> str | None:
    """The keyword that an unknown one is close to. A leading mark switches one off on purpose."""
    if key in _OTHER_NAMES or not key[:1].isalpha():
        return _OTHER_NAMES.get(key)
    spelling = key.replace("_", "").lower()
    # Only a quick sieve for what `difflib` takes, which is slow.
    near = [name for name in _BY_LOWER_CASE if 4 * abs(len(name) - len(spelling)) <= len(name)]
    near = [name for name in near if len(set(name).symmetric_difference(spelling)) <= 4]
    close = difflib.get_close_matches(spelling, near, 1, 0.9) if near else []
    return _BY_LOWER_CASE[close[0]] if close else None


def _asks_of_one_member(schema: Any) -> bool:
    if not isinstance(schema, dict) or schema.keys() & _SINCE.keys() != {"properties"}:
        return False
    members = schema["properties"]
    return (
        isinstance(members, dict)
        and len(members) == 1
        and all(isinstance(s, dict) and s.keys() & {"enum", "const"} for s in members.values())
    )


class _Reader:
    def __init__(
        self,
        schema: Any,
        notes: Notes,
        limits: Limits,
        text: str,
        source: Source | None,
        *,
        beside_ref: bool,
    ) -> None:
        """With `beside_ref`, keywords beside a `$ref` are read under drafts that ignore them."""
        self._beside_ref = beside_ref
        self.went_beyond_draft = False
        self._source = source
        self._document = Document(schema)
        self._notes = notes
        self._limits = limits
        if re.search(r"\\u00[2-7]", text):
            text = json.dumps(schema)  # a keyword may be spelled with escapes
        self._dynamic = "$dynamicRef" in text or "$recursiveRef" in text
        self._annotated = "unevaluated" in text
        self._places: dict[tuple[str, Scope], Subschema] = {}
        self._pending: list[tuple[Subschema, Place, Scope]] = []
        self._applicators: dict[Formula, Applicators] = {}
        self._referring: list[Subschema] = []
        self._targets: dict[tuple[str, str], Place | None] = {}

    def read(self) -> Subschema:
        self._warn_if_no_schema(self._document.root.value)
        root = self._later(self._document.root, ())
        for subschema, place, scope in self._pending:
            tick()
            subschema.target = self._read(subschema, place, scope)
        finished: set[Formula] = set()
        for subschema in self._referring:
            self._check_for_loops(subschema, finished, {})
        unevaluated.rewrite(self._applicators, self._notes)
        return root

    def _warn_if_no_schema(self, root: Any) -> None:
        """An example document, or a wrapper around a schema, is a schema that allows anything."""
        if not isinstance(root, dict) or not _SINCE.keys().isdisjoint(root):
            return
        if unknown := [key for key in root if key not in _ANNOTATIONS]:
            inner = next((key for key in _WRAPPED if isinstance(root.get(key), dict)), None)
            self._notes.warn(
                "",
                f"any JSON is allowed, since {unknown[0]!r} is no JSON Schema keyword"
                + (f"; pass what is under {inner!r}" if inner else ""),
            )

    def _later(self, place: Place, scope: Scope) -> Subschema:
        if self._dynamic:
            scope = tuple((self._document.dynamic_anchors(place.base) | dict(scope)).items())
        subschema = self._places.get((place.pointer, scope))
        if subschema is None:
            subschema = self._places[place.pointer, scope] = Subschema(place.pointer)
            self._pending.append((subschema, place, scope))
        return subschema

    def _read(self, subschema: Subschema, place: Place, scope: Scope) -> Formula:
        if isinstance(place.value, bool):
            return ALWAYS if place.value else NEVER
        if not isinstance(place.value, dict):
            if lenient.is_empty_schema(place, self._notes):
                return ALWAYS
            raise ConstraintError(
                f"a schema must be an object or a boolean, not {repr(place.value)[:60]}",
                pointer=place.pointer,
            )
        if place.pointer.count("/") > 2 * self._limits.nesting:
            raise self._too_deep(place.pointer)
        schema = self._known_keywords(place)
        name = schema.get("type") if len(schema) == 1 and "nullable" not in place.value else None
        if isinstance(name, str) and name in TYPES:
            return _PLAIN_TYPES[name]
        beside = self._take_beside_ref(schema, place) if place.draft <= Draft.DRAFT_7 else {}
        meaning = lenient.mend(schema, place, self._notes)
        if place.draft is not Draft.DRAFT_2020:
            self._keep_to_draft(schema, place)

        def child(pointer: str, value: Any) -> Formula:
            if type(value) is dict and _PLAIN.issuperset(value):
                name = value.get("type")
                if type(name) is str and name in TYPES:
                    leaf = Subschema(pointer)
                    leaf.target = _PLAIN_TYPES[name]
                    return leaf
            return self._later(self._document.enter(place, pointer, value), scope)

        keywords = Keywords(place, schema, child, self._notes, self._source)
        parts: list[Formula] = [] if _ATOMIC.isdisjoint(schema) else [keywords.atom()]
        if parts and _ATOMIC.issuperset(schema) and not (self._annotated or meaning.nullable):
            return parts[0]
        applicators = Applicators(keywords)
        if not _ATOMIC.issuperset(schema):
            parts += self._values(keywords, meaning.enum_of_items)
            parts += self._always(subschema, keywords, applicators, scope)
            parts += self._choices(keywords, applicators)
        if self._annotated:
            self._applicators[subschema] = applicators
            parts += applicators.placeholders()
        formula = AllOf(place.pointer, parts) if len(parts) > 1 else parts[0] if parts else ALWAYS
        if beside:
            others = Subschema(place.pointer)
            self._pending.append((others, place._replace(value=beside), scope))
            formula = BesideRef(formula, others, beside)
        return (
            AnyOf(place.pointer, (formula, _PLAIN_TYPES["null"])) if meaning.nullable else formula
        )

    def _known_keywords(self, place: Place) -> dict[str, Any]:
        schema = {keyword: value for keyword, value in place.value.items() if keyword in _SINCE}
        if not _KNOWN.issuperset(place.value):
            for key in sorted(place.value.keys() - _KNOWN):
                if key == VALIDATOR:
                    reason = f"{place.value[key]!s:.200} may refuse the output when it is parsed"
                    self._notes.warn(place.pointer, f"not enforced: {reason}")
                elif (meant := _misspelt(key[:40])) and meant not in place.value:
                    pointer = f"{place.pointer}/{escape(key)}"
                    self._notes.warn(pointer, f"not enforced: it is no keyword; was {meant} meant?")
        return schema

    def _take_beside_ref(self, schema: dict[str, Any], place: Place) -> dict[str, Any]:
        """Remove the keywords beside a `$ref`, and return those to enforce all the same."""
        if schema.get("$ref") is None:
            return {}
        beside = {keyword: schema.pop(keyword) for keyword in list(schema) if keyword != "$ref"}
        for keyword, value in list(beside.items()):
            # Here `additionalProperties: false` would ban the properties of the reference too.
            if not self._beside_ref or (keyword == "additionalProperties" and value is False):
                del beside[keyword]
                self._not_in_draft(place, keyword, "ignores keywords beside $ref")
        self.went_beyond_draft |= bool(beside)
        return beside

    def _keep_to_draft(self, schema: dict[str, Any], place: Place) -> None:
        for keyword in [keyword for keyword in schema if _SINCE[keyword] > place.draft]:
            del schema[keyword]
            self._not_in_draft(place, keyword, f"has no {keyword}")

    def _not_in_draft(self, place: Place, keyword: str, why: str) -> None:
        self._notes.warn(f"{place.pointer}/{keyword}", f"not enforced: the draft in $schema {why}")

    def _values(self, keywords: Keywords, enum_of_items: bool) -> list[Formula]:
        schema, parts = keywords.schema, list[Formula]()
        for keyword in filter(schema.__contains__, ("enum", "const")):
            listed = keywords.get(keyword, list) if keyword == "enum" else [schema[keyword]]
            try:
                values = one_of_values(keywords.pointer(keyword), listed)
            except (ValueError, OverflowError):
                raise keywords.malformed(keyword, "JSON, with finite numbers") from None
            if enum_of_items and keyword == "enum":
                values = Atom.where(values.pointer, ArrayShape(rest=(values,)))
            parts.append(values)
        return parts

    def _always(
        self, subschema: Subschema, keywords: Keywords, applicators: Applicators, scope: Scope
    ) -> list[Formula]:
        """The subschemas that the value must satisfy whatever it is."""
        for keyword in ("$ref", "$dynamicRef", "$recursiveRef"):
            if keyword in keywords.schema:
                applicators.always.append(self._reference(keywords, keyword, scope))
                self._referring.append(subschema)
        if "allOf" in keywords.schema:
            applicators.always += keywords.several("allOf")
            self._notes.rewrote(keywords.pointer("allOf"), "intersected into one schema")
        return applicators.always

    def _reference(self, keywords: Keywords, keyword: str, scope: Scope) -> Formula:
        reference, pointer = keywords.get(keyword, str), keywords.pointer(keyword)
        key = (keywords.place.base, reference)
        try:
            target = self._targets.get(key) or self._document.resolve(keywords.place, reference)
        except LookupError:
            raise ConstraintError(
                f"{reference!r} leads to nothing in this schema", pointer=pointer
            ) from None
        self._targets[key] = target
        if target is None:
            self._notes.refuse(
                pointer,
                f"{reference!r} is outside this schema, and nothing is ever fetched",
                "copy the definition into $defs",
            )
            return UNENFORCED
        if keyword != "$ref" and isinstance(target.value, dict):
            name = reference.partition("#")[2]
            recursive = keyword == "$recursiveRef" and target.value.get("$recursiveAnchor") is True
            if (recursive or target.value.get("$dynamicAnchor") == name) and name in dict(scope):
                target = self._document.resolve(target, dict(scope)[name]) or target
        self._notes.rewrote(pointer, f"resolved to {target.pointer or 'the root'}")
        return self._later(target, scope)

    def _choices(self, keywords: Keywords, applicators: Applicators) -> list[Formula]:
        schema, parts = keywords.schema, list[Formula]()
        for keyword, junction in (("anyOf", AnyOf), ("oneOf", OneOf)):
            if keyword in schema:
                branches = keywords.several(keyword)
                parts.append(junction(keywords.pointer(keyword), branches))
                applicators.choices.append((junction is OneOf, [(b, [b]) for b in branches]))
        if "oneOf" in schema:
            self._notes.rewrote(keywords.pointer("oneOf"), "a union of each branch less the others")
        if "if" in schema:
            pointer, test = keywords.pointer("if"), keywords.one("if")
            then, otherwise = keywords.optional("then"), keywords.optional("else")
            cases = [(test, [test, *then]), (test.negated, [*otherwise])]
            applicators.choices.append((True, cases))
            if then or otherwise:
                ways = AllOf(pointer, (test, *then)), AllOf(pointer, (test.negated, *otherwise))
                parts.append(AnyOf(pointer, ways))
                self._notes.rewrote(pointer, "a union of the two outcomes")
        for keyword in filter(schema.__contains__, _DEPENDENCIES):
            for name in keywords.get(keyword, dict):
                parts.append(self._dependency(keywords, keyword, name, applicators))
        if "not" in schema:
            parts.append(keywords.one("not").negated)
            self._notes.rewrote(keywords.pointer("not"), "pushed inwards")
        return parts

    def _dependency(
        self, keywords: Keywords, keyword: str, name: str, applicators: Applicators
    ) -> Formula:
        pointer, value = (
            f"{keywords.pointer(keyword)}/{escape(name)}",
            keywords.schema[keyword][name],
        )
        self._notes.rewrote(pointer, "a union of the key's absence and its presence")
        absent = lacks(pointer, name)
        if keyword == "dependentRequired" or (keyword == "dependencies" and type(value) is list):
            if not isinstance(value, list) or not all(isinstance(other, str) for other in value):
                raise keywords.malformed(keyword, "an object of arrays of strings")
            return AnyOf(pointer, (absent, requires(pointer, name, *value)))
        present, dependent = requires(pointer, name), keywords.member(keyword, name)
        applicators.choices.append((False, [(absent.negated, [dependent])]))
        if _asks_of_one_member(value):
            # Many keys often depend on one tag. A split on the tag is then made once for all.
            return AnyOf(pointer, (dependent, AllOf(pointer, (absent, dependent.negated))))
        return AnyOf(pointer, (absent, AllOf(pointer, (present, dependent))))

    def _check_for_loops(
        self, formula: Formula, finished: set[Formula], path: dict[Formula, None]
    ) -> None:
        """Refuse references that come back to a schema without entering the value."""
        if formula in finished:
            return
        if formula in path:
            raise ConstraintError(
                "references lead back here in a loop that never reaches a value",
                pointer=f"{formula.pointer}/$ref",
            )
        if len(path) > 4 * self._limits.nesting:
            raise self._too_deep(formula.pointer)
        path[formula] = None
        if isinstance(formula, Junction):
            for part in formula.parts:
                self._check_for_loops(part, finished, path)
        elif isinstance(formula, Not | Subschema):
            inner = formula.part if isinstance(formula, Not) else formula.target
            self._check_for_loops(inner, finished, path)
        del path[formula]
        finished.add(formula)

    def _too_deep(self, pointer: str) -> ConstraintError:
        return ConstraintError(
            f"the schema nests deeper than the limit of {self._limits.nesting} levels",
            pointer=pointer,
            hint="flatten it, or raise STRUCTGEN_NESTING",
        )
