"""A schema and some documents for each keyword. The validator says which of them are valid."""

from typing import Any, NamedTuple

DRAFTS = {
    4: "http://json-schema.org/draft-04/schema#",
    6: "http://json-schema.org/draft-06/schema#",
    7: "http://json-schema.org/draft-07/schema#",
    2019: "https://json-schema.org/draft/2019-09/schema",
    2020: "https://json-schema.org/draft/2020-12/schema",
}


class Case(NamedTuple):
    keywords: str  # the row of the table in docs/json-schema.md
    schema: dict[str, Any]
    documents: list[Any]
    first: int = 4
    last: int = 2020

    @property
    def drafts(self):
        return [draft for draft in DRAFTS if self.first <= draft <= self.last]


INTEGER, STRING, NULL = {"type": "integer"}, {"type": "string"}, {"type": "null"}
ARRAYS = [[], [1], ["a"], [1, "a"], ["a", 1], [1, 1], [1, "a", None], [1, "a", 2], [1, 2, 3], "x"]
OBJECTS = [
    *({}, {"a": 1}, {"a": "x"}, {"b": 1}, {"b": "x"}, {"a": 1, "b": "x"}, {"b": 2, "a": 1}),
    *({"a": 1, "c": None}, {"ab": 1}, {"ab": 10}, {"a": 1, "b": "x", "c": 1}, "x"),
]
NUMBERS = [-2, -1.5, 0, 0.07, 0.075, 1, 1.5, 2, 2.5, 3, 6, 10, 10.01, 12, "x"]
STRINGS = ["", "a", "ab", "abc", "ba", "b", "a1", "a b", "é", "🦉🦉", 'a\n"', "abab", 1]
SCALARS = [None, True, False, 0, 1, 1.5, "", "a", "1", [], [1], {}, {"a": 1}]
TREES = [{}, {"a": {}}, {"a": {"a": {}}}, {"b": 1}, {"a": {"b": 1}}, {"a": {"a": 1}}, 1]


def _resources(identifier):
    """The same relative reference leads to two places."""
    return {
        identifier: "https://example.com/root.json",
        "properties": {
            "a": {"$ref": "item.json"},
            "b": {identifier: "other/", "allOf": [{"$ref": "item.json"}]},
        },
        "definitions": {
            "one": {identifier: "item.json", **INTEGER},
            "two": {identifier: "other/item.json", **STRING},
        },
    }


def _anchored(anchor):
    return {"items": {"$ref": "#it"}, "definitions": {"x": {**anchor, **INTEGER}}}


def _extended(anchor, reference):
    """The outer schema's limit on keys reaches the inner levels only by the dynamic scope."""
    tree = {"$id": "tree", **anchor, "type": "object", "properties": {"a": reference}}
    outer = {"$id": "https://example.com/strict", **anchor, "$ref": "tree"}
    return {**outer, "propertyNames": {"const": "a"}, "$defs": {"tree": tree}}


_SIBLINGS = {"items": {"$ref": "#/definitions/n", "maximum": 1}, "definitions": {"n": INTEGER}}

CASES = [
    Case("type", INTEGER, SCALARS),
    Case("type", {"type": ["null", "boolean", "array"]}, SCALARS),
    Case("type", {"type": ["number", "string", "object"]}, SCALARS),
    Case("enum", {"enum": [None, False, 1, "a", [1], {"a": 1}]}, SCALARS),
    Case("enum", {"enum": ["é", 'a\n"', "ab", 1], **STRING}, STRINGS),
    Case("const", {"const": {"a": 1, "b": 2}}, OBJECTS, 6),
    Case("const", {"const": 0}, SCALARS, 6),
    Case("minimum maximum", {"minimum": -1.5, "maximum": 10}, NUMBERS),
    Case(
        "exclusiveMinimum exclusiveMaximum",
        {"minimum": 0, "exclusiveMinimum": True, "maximum": 10, "exclusiveMaximum": False},
        NUMBERS,
        last=4,
    ),
    Case(
        "exclusiveMinimum exclusiveMaximum",
        {"exclusiveMinimum": 0, "exclusiveMaximum": 10},
        NUMBERS,
        6,
    ),
    Case("multipleOf", {"multipleOf": 3}, NUMBERS),
    Case("multipleOf", {"multipleOf": 0.01, "maximum": 10}, NUMBERS),
    Case("minLength maxLength", {"minLength": 2, "maxLength": 3}, STRINGS),
    Case("pattern", {"pattern": "b"}, STRINGS),
    Case("pattern", {"pattern": "^(ab)*$", "minLength": 1, "maxLength": 3}, STRINGS),
    Case("pattern", {"pattern": "^(?=.*a)(?!ab).+(?<!1)$"}, STRINGS),
    Case("format", {"format": "ipv4"}, ["1.2.3.4", "1.2.3", "1.2.3.256", 1]),
    Case("format", {"format": "date"}, ["2024-02-29", "2023-02-29", "2024-2-9"], 7),
    Case("format", {"format": "shoe-size", **STRING}, STRINGS),
    Case("items", {"items": INTEGER}, ARRAYS),
    Case("items", {"items": False}, ARRAYS, 6),
    Case("additionalItems", {"items": [INTEGER, STRING]}, ARRAYS, last=2019),
    Case("additionalItems", {"items": [INTEGER], "additionalItems": STRING}, ARRAYS, last=2019),
    Case("additionalItems", {"items": INTEGER, "additionalItems": False}, ARRAYS, last=2019),
    Case("prefixItems", {"prefixItems": [INTEGER, STRING], "items": NULL}, ARRAYS, 2020),
    Case("minItems maxItems", {"minItems": 1, "maxItems": 2}, ARRAYS),
    Case(
        "uniqueItems",
        {"uniqueItems": True},
        [
            *ARRAYS,
            *([1, 1.0], [1, True], [0, False], ["a", "ab", "a"], [[1], [1]], [[1], [1, 1]]),
            *([{"a": 1, "b": 2}, {"b": 2, "a": 1}], [{"a": 1}, {"a": 2}]),
        ],
    ),
    Case("uniqueItems", {"uniqueItems": True, "items": {"enum": [1, 2, "a"]}}, ARRAYS),
    Case("contains", {"contains": STRING}, ARRAYS, 6),
    Case("minContains maxContains", {"contains": INTEGER, "minContains": 2}, ARRAYS, 2019),
    Case(
        "minContains maxContains",
        {"contains": INTEGER, "minContains": 0, "maxContains": 1},
        ARRAYS,
        2019,
    ),
    Case(
        "unevaluatedItems",
        {"anyOf": [{"items": [INTEGER]}, {"items": [True, STRING]}], "unevaluatedItems": False},
        ARRAYS,
        2019,
        2019,
    ),
    Case(
        "unevaluatedItems",
        {"allOf": [{"prefixItems": [INTEGER]}], "contains": STRING, "unevaluatedItems": NULL},
        ARRAYS,
        2020,
    ),
    Case("properties required", {"properties": {"a": INTEGER, "b": STRING}}, OBJECTS),
    Case("properties required", {"properties": {"a": INTEGER}, "required": ["b"]}, OBJECTS),
    Case("additionalProperties", {"properties": {"a": {}}, "additionalProperties": False}, OBJECTS),
    Case("additionalProperties", {"properties": {"a": {}}, "additionalProperties": NULL}, OBJECTS),
    Case(
        "patternProperties",
        {
            "properties": {"a": INTEGER},
            "patternProperties": {"^a": {"maximum": 5}, "b$": INTEGER},
            "additionalProperties": False,
        },
        OBJECTS,
    ),
    Case("propertyNames", {"propertyNames": {"pattern": "^a", "maxLength": 1}}, OBJECTS, 6),
    Case("minProperties maxProperties", {"minProperties": 1, "maxProperties": 2}, OBJECTS),
    Case("dependencies", {"dependencies": {"a": ["b"], "b": {"required": ["a"]}}}, OBJECTS, last=7),
    Case("dependentRequired", {"dependentRequired": {"a": ["b"]}}, OBJECTS, 2019),
    Case(
        "dependentSchemas",
        {"dependentSchemas": {"a": {"properties": {"b": STRING}}}},
        OBJECTS,
        2019,
    ),
    Case(
        "unevaluatedProperties",
        {
            "anyOf": [{"properties": {"a": INTEGER}}, {"properties": {"b": STRING}}],
            "unevaluatedProperties": NULL,
        },
        OBJECTS,
        2019,
    ),
    Case("allOf", {"allOf": [{"multipleOf": 2}, {"multipleOf": 3}], "maximum": 10}, NUMBERS),
    Case(
        "allOf",
        {"allOf": [{"properties": {"a": {}}, "additionalProperties": STRING}, {"required": ["b"]}]},
        OBJECTS,
    ),
    Case("anyOf", {"type": "object", "anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, OBJECTS),
    Case("oneOf", {"oneOf": [INTEGER, {"minimum": 2}]}, NUMBERS),
    Case("oneOf", {"oneOf": [{"pattern": "^a"}, {"pattern": "b$"}]}, STRINGS),
    Case("oneOf", {"oneOf": [{"required": ["a"]}, {"properties": {"b": STRING}}]}, OBJECTS),
    Case("not", {"not": {"enum": ["a", "ab", 1]}}, STRINGS),
    Case("not", {"not": {"additionalProperties": INTEGER}}, OBJECTS),
    Case("not", {"not": {"uniqueItems": True}}, ARRAYS),
    Case(
        "if then else",
        {"if": {"required": ["a"]}, "then": {"required": ["b"]}, "else": {"maxProperties": 0}},
        OBJECTS,
        7,
    ),
    Case("$ref", {"type": "object", "additionalProperties": {"$ref": "#"}}, TREES),
    Case("$ref", _SIBLINGS, ARRAYS, last=7),
    Case("$ref", _SIBLINGS, ARRAYS, 2019),
    Case(
        "$ref",
        {"items": {"$ref": "#/definitions/a~1b~0%25"}, "definitions": {"a/b~%": INTEGER}},
        ARRAYS,
    ),
    Case("$ref", {"items": {"$ref": "#/$defs/n"}, "$defs": {"n": INTEGER}}, ARRAYS, 2019),
    Case("id", _resources("id"), OBJECTS, last=4),
    Case("id", _anchored({"id": "#it"}), ARRAYS, last=4),
    Case("$id", _resources("$id"), OBJECTS, 6),
    Case("$id", _anchored({"$id": "#it"}), ARRAYS, 6, 7),
    Case("$anchor", _anchored({"$anchor": "it"}), ARRAYS, 2019),
    Case(
        "$recursiveRef $recursiveAnchor",
        _extended({"$recursiveAnchor": True}, {"$recursiveRef": "#"}),
        TREES,
        2019,
        2019,
    ),
    Case(
        "$dynamicRef $dynamicAnchor",
        _extended({"$dynamicAnchor": "node"}, {"$dynamicRef": "#node"}),
        TREES,
        2020,
    ),
]

KEYWORDS = list(dict.fromkeys(word for case in CASES for word in case.keywords.split()))
