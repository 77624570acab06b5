"""Laws that the rewrites and the cursor obey for every schema, with python-jsonschema as judge."""

import json

import jsonschema
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from structgen import ConstraintError
from structgen.limits import Limits
from structgen.schema import algebra, reader
from structgen.schema.evaluate import satisfies
from structgen.schema.notes import Notes
from structgen.schema.rewrite import Rewriter
from structgen.schema.shapes import AnyOf, Atom
from structgen.vocabulary.mask import token_ids_of
from tests import random_schemas, toy
from tests.laws import law

pytestmark = pytest.mark.filterwarnings("ignore::structgen.ConstraintWarning")

RANDOMS = st.randoms(use_true_random=True)
SCHEMAS = RANDOMS.map(lambda rng: random_schemas.schema(rng, 2))
# These stand inside others, where `#` would be another schema.
PARTS = SCHEMAS.filter(lambda schema: "$ref" not in json.dumps(schema))
DOCUMENTS = RANDOMS.map(lambda rng: [random_schemas.document(rng) for _ in range(20)])
CHOICES = st.lists(st.integers(0, 10**6), min_size=6, max_size=16)


def verdicts(schema, documents):
    return list(map(jsonschema.Draft202012Validator(schema).is_valid, documents))


def formula_of(schema):
    return reader.read(schema, Notes(), Limits(), text=json.dumps(schema))


def shapes_of(*formulas):
    return Rewriter(Notes(), extra_keys=True).shapes(formulas)


def members(shapes, documents):
    union = AnyOf("", [Atom.only("", shape) for shape in shapes])
    checked = [(Atom.only("", shape), *getattr(shape, "checks", ())) for shape in shapes]
    return [satisfies((union,), d) and any(satisfies(c, d) for c in checked) for d in documents]


def compiled(schema, **options):
    try:
        return toy.compiled(schema, **options)
    except ConstraintError:
        return None


def taken(schema, documents, **options):
    grammar = compiled(schema, **options)
    return [bool(grammar) and toy.generable(grammar, each) for each in documents]


@law(100)
@given(SCHEMAS, DOCUMENTS)
def test_reading_and_rewriting_keep_the_verdict(schema, documents):
    formula, expected = formula_of(schema), verdicts(schema, documents)
    assert [satisfies((formula,), each) for each in documents] == expected
    assert members(shapes_of(formula), documents) == expected
    assert members(shapes_of(formula.negated), documents) == [not each for each in expected]


@law(60)
@given(PARTS, PARTS, DOCUMENTS)
def test_intersecting_shapes_is_exact_in_either_order(first, second, documents):
    expected = verdicts({"allOf": [first, second]}, documents)
    sides = shapes_of(formula_of(first)), shapes_of(formula_of(second))
    for left, right in (sides, sides[::-1]):
        common = (algebra.intersect(a, b) for a in left for b in right if a.kind is b.kind)
        assert members([shape for shape in common if shape is not None], documents) == expected


@law(25)
@given(PARTS, PARTS, DOCUMENTS)
def test_schemas_that_logic_makes_equal_take_the_same_documents(a, b, documents):
    one_of = {"oneOf": [a, b]}
    by_cases = {"if": a, "then": {"not": b}, "else": b}
    by_de_morgan = {"not": {"anyOf": [{"allOf": [a, b]}, {"not": {"anyOf": [a, b]}}]}}
    for schema in (one_of, by_cases, by_de_morgan):
        found = taken(schema, documents, extra_keys=True, key_order="any")
        assert found == verdicts(one_of, documents)


@law(50)
@given(SCHEMAS, DOCUMENTS)
def test_the_defaults_only_narrow_and_leave_some_document(schema, documents):
    valid = verdicts(schema, documents)
    assert all(v for v, t in zip(valid, taken(schema, documents), strict=True) if t)
    assert compiled(schema) or not any(valid)


@law(40)
@given(SCHEMAS, st.sampled_from(["array", "object"]), CHOICES)
def test_a_position_depends_on_its_bytes_alone(schema, kind, choices):
    """However they were split into tokens, and whatever was rolled back on the way."""
    grammar = compiled({"type": kind, "$ref": "#/$defs/a", "$defs": {"a": schema}})
    assume(grammar)
    matcher, data = grammar.matcher(), b""
    for choice in choices:
        mask = matcher.mask()
        options = [i for i in token_ids_of(mask.words).tolist() if i != toy.END]
        if not options:
            break
        assert matcher.accept_token(options[-choice % len(options)])
        matcher.rollback(1)
        assert toy.allowed(matcher) == set(token_ids_of(mask.words).tolist())
        token_id = options[choice % len(options)]
        assert matcher.accept_token(token_id)
        data += toy.vocabulary().tokens[token_id]
    by_bytes = grammar.matcher()
    assert all(by_bytes.accept_token(byte) for byte in data)
    assert toy.allowed(by_bytes) == toy.allowed(matcher) == toy.accepted(matcher)


@law(40)
@given(PARTS, st.sampled_from(["array", "object"]), CHOICES)
def test_the_completion_of_any_position_makes_a_valid_document(schema, kind, choices):
    schema = {"type": kind, "allOf": [schema]}
    grammar = compiled(schema, extra_keys=True)
    assume(grammar)
    state, data = grammar.compiled.parsed.start(), b""
    for choice in choices:
        steps = [(byte, after) for byte in state.first if (after := state.step(byte))]
        if steps:
            byte, state = steps[choice % len(steps)]
            data += bytes((byte,))
    completion = state.completion()
    assume(completion)  # the guard has rare dead ends
    assert grammar.accepts(data + completion.text())
    assert verdicts(schema, [json.loads(data + completion.text())]) == [True]
