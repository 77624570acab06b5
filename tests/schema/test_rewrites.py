"""Each rewrite keeps an independent validator's verdict, on generated schemas and documents."""

import random

import jsonschema
import pytest

from structgen import ConstraintError
from structgen.grammar import check_constraint
from tests import random_schemas, toy

REWRITES = [
    *("allOf", "anyOf", "not", "oneOf", "if", "dependentRequired", "dependentSchemas"),
    *("unevaluatedProperties", "unevaluatedItems", "$ref", "contains", "propertyNames"),
]
IN_PLACE = ["allOf", "anyOf", "oneOf", "if", "dependentSchemas"]


def schema_with(keyword, rng):
    if keyword == "$ref":
        reference = {"$ref": "#/$defs/shared"}
        use = rng.choice([reference, {"not": reference}, {"items": reference, **reference}])
        shared = random_schemas.schema(rng, 2)
        return {
            **random_schemas.schema(rng, 1, keywords=["items"]),
            **use,
            "$defs": {"shared": shared},
        }
    beside = [rng.choice(IN_PLACE)] if keyword.startswith("unevaluated") else []
    return random_schemas.schema(rng, 2, keywords=[keyword, *beside])


def compare(schema, documents):
    """The validator's verdicts, once ours are seen to be the same and the defaults no wider."""
    verdicts = list(map(jsonschema.Draft202012Validator(schema).is_valid, documents))
    try:
        whole = toy.compiled(schema, extra_keys=True, key_order="any")
    except ConstraintError:
        assert not any(verdicts), schema
        return verdicts
    default = toy.compiled(schema)
    for document, valid in zip(documents, verdicts, strict=True):
        assert toy.generable(whole, document) == valid, (schema, document)
        assert valid or not toy.generable(default, document), (schema, document)
    return verdicts


@pytest.mark.parametrize("keyword", REWRITES)
def test_the_verdict_is_kept(keyword):
    verdicts = []
    for seed in range(16):
        rng = random.Random(f"{keyword} {seed}")
        schema = schema_with(keyword, rng)
        verdicts += compare(schema, [random_schemas.document(rng) for _ in range(25)])
    assert 0.05 < sum(verdicts) / len(verdicts) < 0.95


def test_a_schema_too_large_to_rewrite_goes_to_the_guard():
    rng = random.Random(0)
    names = "abcdefghijkl"
    schema = {
        "type": "object",
        "oneOf": [{"required": [a, b]} for a, b in zip(names[::2], names[1::2], strict=True)],
        "not": {"anyOf": [{"required": rng.sample(names, 4)} for _ in range(8)]},
    }
    documents = [dict.fromkeys(rng.sample(names, rng.randrange(8)), 0) for _ in range(40)]
    assert set(compare(schema, documents)) == {True, False}
    assert check_constraint(toy.compiled(schema, extra_keys=True).constraint).guards
