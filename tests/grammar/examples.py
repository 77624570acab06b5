"""Schemas like those that people write, each with parts that the masks treat differently."""


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def array(items, **keywords):
    return {"type": "array", "items": items, **keywords}


STRING, INTEGER, BOOLEAN = {"type": "string"}, {"type": "integer"}, {"type": "boolean"}

SCHEMAS = {
    "person": record(
        name={**STRING, "minLength": 2, "maxLength": 12},
        age={**INTEGER, "minimum": 0, "maximum": 130},
        born={**STRING, "format": "date"},
        role={"enum": ["admin", "author", "é", None]},
    ),
    "order": record(
        id={**STRING, "pattern": "^[A-Z]{2}-[0-9]{3}$"},
        lines=array(record(sku=STRING, price={"type": "number", "multipleOf": 0.01}), minItems=2),
    ),
    "tree": {
        **record(a=INTEGER),
        "properties": {"a": INTEGER, "b": array({"$ref": "#"}, maxItems=2)},
    },
    "tagged union": array(
        {"oneOf": [record(a={"const": "ab"}, b=BOOLEAN), record(a={"const": "abc"}, b=STRING)]},
        minItems=1,
    ),
    "map": {
        "type": "object",
        "propertyNames": {"pattern": "^[ab]+$", "maxLength": 2},
        "additionalProperties": BOOLEAN,
        "minProperties": 3,
    },
    "set of words": array({**STRING, "pattern": "^[ab]{1,2}$"}, uniqueItems=True, minItems=4),
    "set of numbers": array({**INTEGER, "minimum": 0, "maximum": 12}, uniqueItems=True, minItems=5),
    "set of records": array(record(a=BOOLEAN, b={"enum": [0, 1]}), uniqueItems=True, minItems=3),
    "contains": array({"type": ["integer", "null"]}, contains={"const": 11}, maxItems=3),
    "conditional": {
        **record(a={"enum": ["a", "b"]}),
        "if": {"properties": {"a": {"const": "a"}}},
        "then": record(ab={**STRING, "pattern": "^(?=.*1)(?!1)[a1]{3}$"}),
    },
    "anything": {},
}
