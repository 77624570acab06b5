"""A schema document's drafts, resources and anchors: where a reference leads."""

import re
from enum import IntEnum
from typing import Any, NamedTuple
from urllib.parse import unquote, urljoin

from structgen.errors import ConstraintError
from structgen.lazy import lazy
from structgen.limits import tick


class Draft(IntEnum):
    DRAFT_4 = 4
    DRAFT_6 = 6
    DRAFT_7 = 7
    DRAFT_2019 = 2019
    DRAFT_2020 = 2020


_DRAFTS = {
    "draft-04": Draft.DRAFT_4,
    "draft-06": Draft.DRAFT_6,
    "draft-07": Draft.DRAFT_7,
    "draft/2019-09": Draft.DRAFT_2019,
    "draft/2020-12": Draft.DRAFT_2020,
}
# An annotation of ours: it names the Python code that checks a value beyond what its schema says.
VALIDATOR = "x-validator"
# Another: the regex engine that judges the `pattern` beside it.
DIALECT = "x-regex-dialect"
# Another: what `describe` says in place of the `format` and the `pattern` beside it.
SUMMARY = "x-summary"
_MAPS = {
    "properties",
    "patternProperties",
    "definitions",
    "$defs",
    "dependencies",
    "dependentSchemas",
}
_DATA = {"enum", "const", "default", "examples"}
# urljoin resolves only under schemes that it knows.
_ROOT = "file:///"


class Place(NamedTuple):
    pointer: str
    value: Any
    base: str  # the URI that references here are relative to
    draft: Draft
    names_draft: bool = False  # in `$schema`


def escape(name: str) -> str:
    return name.replace("~", "~0").replace("/", "~1")


def _join(base: str, reference: str) -> str:
    if not reference or reference.startswith("#"):
        return base + reference
    try:
        return urljoin(base, reference)
    except ValueError:
        return reference


class Document:
    def __init__(self, schema: Any) -> None:
        self._schema = schema
        self.root = self.enter(Place("", None, _ROOT, Draft.DRAFT_2020), "", schema)

    def enter(self, parent: Place, pointer: str, value: Any) -> Place:
        """The place of a subschema, which may start a resource of its own."""
        _, _, base, draft, names_draft = parent
        if isinstance(value, dict):
            if value.get("$schema") is not None and (not pointer or "$id" in value):
                draft = _draft(value["$schema"], f"{pointer}/$schema") or draft
                names_draft = names_draft or "json-schema.org" in value["$schema"]
            if identifier := self._identifier(value, draft):
                base = _join(base, identifier).partition("#")[0]
        return Place(pointer, value, base, draft, names_draft)

    def _identifier(self, schema: dict[str, Any], draft: Draft) -> str | None:
        if draft <= Draft.DRAFT_7 and "$ref" in schema and schema is not self._schema:
            return None
        identifier = schema.get("id" if draft is Draft.DRAFT_4 else "$id")
        return identifier if isinstance(identifier, str) else None

    @lazy
    def _index(self) -> dict[str, Place]:
        """Resources by URI, and anchors by URI and fragment."""
        index: dict[str, Place] = {self.root.base: self.root}
        pending = [self.root]
        while pending:
            tick()
            place = pending.pop()
            schema = place.value
            identifier = self._identifier(schema, place.draft)
            if identifier and not identifier.startswith("#"):
                index.setdefault(place.base, place)
            old_anchor = (identifier or "").partition("#")[2]
            for anchor in (old_anchor, schema.get("$anchor"), schema.get("$dynamicAnchor")):
                if anchor and isinstance(anchor, str):
                    index.setdefault(f"{place.base}#{anchor}", place)
            for keyword, value in reversed(schema.items()):
                if keyword not in _DATA:
                    pointer = f"{place.pointer}/{escape(keyword)}"
                    children = {pointer: value}
                    if isinstance(value, list):
                        children = {f"{pointer}/{i}": child for i, child in enumerate(value)}
                    elif keyword in _MAPS and isinstance(value, dict):
                        children = {f"{pointer}/{escape(k)}": child for k, child in value.items()}
                    pending += (
                        self.enter(place, *child)
                        for child in children.items()
                        if type(child[1]) is dict
                    )
        return index

    def resolve(self, place: Place, reference: str) -> Place | None:
        """None if the reference leaves the document. LookupError if it leads nowhere in it."""
        uri, _, fragment = _join(place.base, reference).partition("#")
        target = self.root if uri == self.root.base else self._index.get(uri)
        if target is None:
            return None
        fragment = unquote(fragment)
        if fragment and not fragment.startswith("/"):
            return self._index[f"{uri}#{fragment}"]
        try:
            return self._follow(target, fragment)
        except LookupError:
            # Many schemas give a subschema an id, yet still point from the document's root.
            if target is self.root or not reference.startswith("#"):
                raise
            return self._follow(self.root, fragment)

    def _follow(self, place: Place, pointer: str) -> Place:
        in_map = False
        for step in pointer.split("/")[1:]:
            name, parent = step.replace("~1", "/").replace("~0", "~"), place.value
            if isinstance(parent, list) and name.isascii() and name.isdigit():
                value = parent[int(name)]
            elif isinstance(parent, dict):
                value = parent[name]
            else:
                raise LookupError(name)
            in_map = name in _MAPS and not in_map
            inner = f"{place.pointer}/{step}"
            place = Place(inner, value, *place[2:]) if in_map else self.enter(place, inner, value)
        return place

    def dynamic_anchors(self, base: str) -> dict[str, str]:
        """The resource's dynamic anchors, each as a reference. A recursive anchor has no name."""
        found = {
            uri.partition("#")[2]: uri
            for uri, place in self._index.items()
            if uri == f"{base}#{place.value.get('$dynamicAnchor')}"
        }
        if base in self._index and self._index[base].value.get("$recursiveAnchor") is True:
            found[""] = base
        return found


def _draft(uri: Any, pointer: str) -> Draft | None:
    """None for a meta-schema of the user's own, which is read as the latest draft."""
    if not isinstance(uri, str):
        raise ConstraintError("$schema must be a string", pointer=pointer)
    if re.search(r"json-schema\.org/draft-0[0-3]", uri):
        raise ConstraintError(
            "drafts before 4 are not supported", pointer=pointer, hint="use draft 4 or later"
        )
    return next((draft for name, draft in _DRAFTS.items() if name in uri), None)
