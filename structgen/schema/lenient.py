"""What real tools write that is not JSON Schema, or does not say what they plainly mean.

Each schema object is put right just before it is read. The document itself stays as written,
and so do its references and the pointers in warnings and refusals.
"""

import json
import re
from collections.abc import Iterator
from math import inf
from typing import Any, NamedTuple

from structgen.constraint import QUOTE
from structgen.regex import terms
from structgen.regex.automaton import Automaton
from structgen.regex.patterns import Pattern, PatternError, pattern_of
from structgen.regex.terms import Term
from structgen.schema.document import Place, escape
from structgen.schema.formats import FORMATS, format_pattern
from structgen.schema.notes import Notes

# In Python, Java, Go, SQL and Protocol Buffers, in lower case.
_TYPE_NAMES = {
    "string": "string|str|n?(var)?char",
    "integer": "integer|(u|s|big|small|tiny)?int(8|16|32|64)?|long|short",
    "number": "number|float(32|64)?|double|real|decimal|numeric",
    "boolean": "boolean|bool",
    "array": "array|list|arraylist|tuple|sequence",
    "object": "object|dict|dictionary|map|hashmap|mapping",
    "null": "null|none|nonetype|nil",
}
_STANDARD = tuple(_TYPE_NAMES)
_ANY_TYPE = ("any", "Any", "ANY", "TYPE_UNSPECIFIED")
_OPTIONAL = re.compile(r"optional\[(.+)\]|(.+?) ?\| ?(?:none|null)").fullmatch
_UNION = re.compile(r"union\[([\w ,]+)\]|(\w+(?: ?\| ?\w+)+)").fullmatch
_LIST_OF = re.compile(r"(?:list|array|sequence)[\[<](.+)[\]>]|(.+)\[\]|\[\](.+)").fullmatch
_MAP_OF = re.compile(
    r"(?:dict|map|mapping)[\[<]str(?:ing)? ?,(.+)[\]>]|map\[string\](.+)"
).fullmatch
_VARCHAR = re.compile(r"n?(?:var)?char ?\(([0-9]{1,9})\)").fullmatch
_LIMITS = {
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *(end + what for end in ("min", "max") for what in ("Length", "Items", "Properties")),
    *("minContains", "maxContains"),
}
_FLAGS = {
    *("additionalProperties", "additionalItems", "uniqueItems", "required", QUOTE),
    *("exclusiveMinimum", "exclusiveMaximum"),
}
_MAPS = {
    *("properties", "patternProperties", "additionalProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,399})(\.[0-9]+)?([eE][+-]?[0-9]+)?").fullmatch
_SLASHED = re.compile(r"/(.+)/([gimsu]*)", re.DOTALL).fullmatch
_IS_PROPERTY = re.compile(r"/properties/[^/]*\Z").search
_IS_BRANCH = re.compile(r"/(any|one)Of/[0-9]+\Z").search
_ON_OTHER_KEYS = ("additionalProperties", "patternProperties", "unevaluatedProperties")


class Meaning(NamedTuple):
    """What the mended keywords cannot say."""

    nullable: bool
    enum_of_items: bool


def mend(keywords: dict[str, Any], place: Place, notes: Notes) -> Meaning:
    """Change `keywords`, the reader's own copy of those at the place, to what is meant."""

    def warn(keyword: str, what: str) -> None:
        notes.read_as(f"{place.pointer}/{keyword}", what)

    if keywords == {"type": None} and _IS_BRANCH(place.pointer):
        keywords["type"] = [None]  # YAML's reading of `type: null`
    for keyword, value in list(keywords.items()):
        if value is None and keyword != "const":
            del keywords[keyword]
            warn(keyword, "absent, since it is null")
        elif (not value or type(value) is str) and (meant := _value(keyword, value)) is not value:
            keywords[keyword] = meant
            warn(keyword, json.dumps(meant))
    if (written := keywords.get("type", "null")) in _ANY_TYPE:
        del keywords["type"]
        warn("type", "any type")
    elif written not in _STANDARD and (typed := _mended_type(written)):
        typed = dict(_beside(typed, keywords))
        keywords.update(typed)
        warn("type", json.dumps(typed if len(typed) > 1 else typed["type"]))
    if "required" in keywords or "properties" in keywords:
        _mend_required(keywords, place, notes)
    if keywords.get("properties") == {} and keywords.keys().isdisjoint(_ON_OTHER_KEYS):
        warn("properties", "a free object; for an empty one, set additionalProperties to false")
    if enum_of_items := "enum" in keywords and _is_for_items(keywords):
        warn("enum", "the values of the items, since none is an array")
    elif "enum" in keywords and _is_quoted(keywords):
        notes.warn(f"{place.pointer}/enum", "no value is possible: the type has none of these")
    return Meaning(
        "nullable" in place.value and _is_nullable(keywords, place, notes), enum_of_items
    )


def is_empty_schema(place: Place, notes: Notes) -> bool:
    """PHP writes `[]` for a property of any type."""
    if found := place.value == [] and bool(_IS_PROPERTY(place.pointer)):
        notes.read_as(place.pointer, "{}")
    return found


def _value(keyword: str, value: Any) -> Any:
    """Some languages have one empty container, and some encoders quote every scalar."""
    if type(value) is str:
        flag = keyword in _FLAGS and value in ("true", "false")
        return json.loads(value) if flag or (keyword in _LIMITS and _NUMBER(value)) else value
    if value == [] and keyword in _MAPS:
        return {}
    return [] if value == {} and keyword == "required" else value


def _mended_type(written: Any) -> dict[str, Any] | None:
    """None if the names are standard, or one is not known."""
    if not isinstance(written, list):
        return _schema_named(written)
    schemas = [_schema_named("null" if name is None else name) or {} for name in written]
    names = [schema.get("type") for schema in schemas]
    plain = all(
        schema.keys() - {"minimum"} == {"type"} and isinstance(schema["type"], str)
        for schema in schemas
    )
    return {"type": names} if plain and names != written else None


def _beside(typed: dict[str, Any], keywords: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """What a type's name says gives way to the keywords, but fills in their elements' type."""
    for key, value in typed.items():
        own = keywords.get(key)
        if key == "type" or own is None:
            yield key, value
        elif type(own) is type(value) is dict and own.keys().isdisjoint(("type", "$ref")):
            yield key, value | own


def _schema_named(name: Any) -> dict[str, Any] | None:
    if not isinstance(name, str) or len(name) > 80:
        return None
    if name in _TYPE_NAMES:
        return {"type": name}
    name = name.strip().lower()
    if found := _OPTIONAL(name):
        inner = _schema_named(found[1] or found[2])
        plain = inner and isinstance(inner["type"], str)
        return inner | {"type": [inner["type"], "null"]} if inner and plain else inner
    if found := _UNION(name):
        names = re.findall(r"\w+", found[1] or found[2])
        return _mended_type(names) or ({"type": names} if set(names) <= {*_STANDARD} else None)
    if found := _VARCHAR(name):
        return {"type": "string", "maxLength": int(found[1])}
    for is_of, kind, keyword in (
        (_LIST_OF, "array", "items"),
        (_MAP_OF, "object", "additionalProperties"),
    ):
        if found := is_of(name):
            element = next(filter(None, found.groups())).strip()
            values = element == "any" or _schema_named(element)
            return {"type": kind, keyword: values} if values else None
    unsigned = {"minimum": 0} if name.startswith("uint") else {}
    kinds = (kind for kind, names in _TYPE_NAMES.items() if re.fullmatch(names, name))
    return next(({"type": kind, **unsigned} for kind in kinds), None)


def _mend_required(keywords: dict[str, Any], place: Place, notes: Notes) -> None:
    """Up to draft 3, a property said of itself whether it is required."""
    flag, pointer = keywords.get("required"), f"{place.pointer}/required"
    if isinstance(flag, bool):
        if _IS_PROPERTY(place.pointer):
            notes.read_as(pointer, f"the property being {'required' if flag else 'optional'}")
        elif flag and "properties" in keywords:
            return  # It may mean all of them, or the object itself: the reader refuses it.
        else:
            notes.read_as(pointer, "absent, since this is no property")
        del keywords["required"]
    members, listed = keywords.get("properties"), keywords.get("required", [])
    if isinstance(members, dict) and isinstance(listed, list):
        flags = {
            n: m["required"] for n, m in members.items() if type(m) is dict and "required" in m
        }
        if names := [name for name, flag in flags.items() if flag is True or flag == "true"]:
            keywords["required"] = listed + names
        for name in flags:
            if flags[name] is False and name in listed:
                pointer = f"{place.pointer}/properties/{escape(name)}/required"
                notes.warn(pointer, "overruled: the object lists the property as required")


def _is_for_items(keywords: dict[str, Any]) -> bool:
    values = keywords["enum"]
    return (
        keywords.get("type") in ("array", ["array"], ["array", "null"], ["null", "array"])
        and isinstance(values, list)
        and any(value is not None for value in values)
        and not any(isinstance(value, list) for value in values)
    )


def _is_quoted(keywords: dict[str, Any]) -> bool:
    """Whether the type or the values are meant cannot be told."""
    values, kind = keywords["enum"], keywords.get("type")
    if not (isinstance(values, list) and values):
        return False
    if kind in ("integer", "number", "boolean"):
        return all(isinstance(value, str) for value in values)
    return kind == "string" and all(isinstance(value, int | float) for value in values)


def _is_nullable(keywords: dict[str, Any], place: Place, notes: Notes) -> bool:
    pointer, flag = f"{place.pointer}/nullable", place.value["nullable"]
    if not (flag is True or flag == "true") or not keywords:
        return False
    if place.names_draft:
        notes.warn(pointer, "not enforced: the draft in $schema has no nullable")
        return False
    notes.read_as(pointer, "allowing null, as in OpenAPI")
    if "type" not in keywords and ("properties" in keywords) != ("items" in keywords):
        # Left unsaid, the type is guessed from these two, and the guess would leave out null.
        keywords["type"] = "object" if "properties" in keywords else "array"
    return True


def without_slashes(source: str, pointer: str, notes: Notes) -> str:
    """The regex inside a JavaScript literal, if with its slashes it could match nothing."""
    found = _SLASHED(source)
    try:
        if not found or not _is_empty(pattern_of(source, search=True).wide):
            return source
    except PatternError:
        pass  # `/(?i)a/`, say
    assert found
    notes.read_as(pointer, "the regex between its slashes")
    flags = "".join(flag for flag in "ims" if flag in found[2])
    return f"(?{flags}){found[1]}" if flags else found[1]


def format_beside(pattern: Pattern, name: str, pointer: str, notes: Notes) -> list[Pattern]:
    """As much of a format as leaves the pattern some text."""
    narrow = format_pattern(name)
    if not _is_empty(terms.both((pattern.narrow, narrow.narrow))) or _is_empty(pattern.narrow):
        return [narrow]
    wide = pattern_of(FORMATS[name].wide, search=False)
    if _is_empty(terms.both((pattern.narrow, wide.narrow))):
        notes.read_as(pointer, "absent, since the pattern excludes it")
        return []
    notes.read_as(pointer, "loosely as any validator reads it, since the pattern asks for that")
    return [wide]


def _is_empty(term: Term) -> bool:
    return Automaton(term).start.distance == inf
