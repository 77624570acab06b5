import pytest

from structgen import ConstraintWarning
from tests import toy
from tests.schema import keyword_table
from tests.schema.keyword_cases import CASES, DRAFTS

each_case = pytest.mark.parametrize(
    "index", range(len(CASES)), ids=lambda index: f"{CASES[index].keywords.split()[0]}-{index}"
)


@each_case
def test_the_validators_agree_and_the_case_has_both_verdicts(index):
    for draft in CASES[index].drafts:
        assert set(keyword_table.verdicts(index, draft)[1].values()) == {"valid", "invalid"}


@pytest.mark.parametrize("backend", toy.BACKENDS)
@each_case
def test_masks_let_through_exactly_the_valid_documents(index, backend):
    assert keyword_table.result(index, backend)[1] == []


def test_the_table_in_the_docs_is_current():
    page = keyword_table.PAGE.read_text(encoding="utf-8")
    assert page == keyword_table.fresh_page(), "run: python -m tests.schema.keyword_table"


@pytest.mark.parametrize(
    ("draft", "keywords", "document"),
    [
        (4, {"const": 1}, 2),
        (4, {"contains": {"type": "null"}}, [1]),
        (6, {"if": {"type": "integer"}, "then": {"minimum": 5}}, 2),
        (7, {"dependentRequired": {"a": ["b"]}}, {"a": 1}),
        (7, {"unevaluatedItems": False}, [1]),
        (7, {"maximum": 1, "$ref": "#/definitions/a", "definitions": {"a": {}}}, 2),
        (2019, {"prefixItems": [{"type": "null"}]}, [1]),
    ],
)
def test_a_keyword_that_the_draft_ignores_is_named_in_a_warning(draft, keywords, document):
    with pytest.warns(ConstraintWarning) as caught:
        grammar = toy.compiled({"$schema": DRAFTS[draft], **keywords}, extra_keys=True)
    assert str(caught[0].message).startswith(f"/{next(iter(keywords))}: not enforced")
    assert toy.generable(grammar, document)
    assert not toy.generable(toy.compiled(keywords, extra_keys=True), document)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"items": [{"type": "null"}], "additionalItems": False}, [None], [None, None]),
        ({"minimum": 1, "exclusiveMinimum": True}, 2, 1),
        ({"dependencies": {"a": ["b"]}}, {"a": 1, "b": 1}, {"a": 1}),
        ({"$schema": "https://example.com/meta", "prefixItems": [{"const": 1}]}, [1], [2]),
    ],
)
def test_older_spellings_hold_where_no_draft_is_named(schema, good, bad):
    grammar = toy.compiled(schema)
    assert toy.generable(grammar, good)
    assert not toy.generable(grammar, bad)


def test_property_names_and_data_are_never_read_as_keywords():
    names = ["$ref", "type", "properties", "$id", 'a"\\\n', ".*", ""]
    schema = {
        "properties": {name: {"const": {"$ref": "nowhere"}} for name in names},
        "required": names,
        "default": {"$ref": "nowhere"},
    }
    grammar = toy.compiled(schema)
    assert toy.under_masks(grammar, toy.data_of({name: {"$ref": "nowhere"} for name in names}))
    assert not toy.generable(grammar, dict.fromkeys(names, 1))


def test_a_keyword_may_be_spelled_with_escapes():
    assert not toy.generable(toy.compiled(r'{"\u0075nevaluatedItems": false}'), [1])


def test_contains_evaluates_items_only_from_2020():
    schema = {"contains": {"const": 1}, "unevaluatedItems": False}
    assert toy.generable(toy.compiled(schema), [1])
    assert not toy.generable(toy.compiled({"$schema": DRAFTS[2019], **schema}), [1])


@pytest.mark.parametrize(
    ("name", "meant"),
    [("datetime", "date-time"), ("date_time", "date-time"), ("url", "uri"), ("UUID", "uuid")],
)
def test_a_misspelt_format_is_an_annotation_with_a_warning(name, meant):
    with pytest.warns(ConstraintWarning, match=f"^/format: not enforced.* {meant} meant"):
        assert toy.generable(toy.compiled({"type": "string", "format": name}), "any text")


def test_a_format_of_ones_own_gets_no_warning():
    assert not toy.compiled({"type": "string", "format": "phone"}).warnings
