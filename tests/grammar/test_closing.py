import random
import re

import pytest

from benchmarks.judge import judge_of
from structgen import ConstraintError, GuidedDecodingParams, Vocabulary, compile_grammar
from structgen.grammar.positions import shortest as search
from tests import toy
from tests.grammar.examples import BOOLEAN, SCHEMAS, STRING, array, record
from tests.grammar.test_masks import satisfiable_cases
from tests.walks import walk

STORY = record(a=STRING, b=BOOLEAN)
BYTES = Vocabulary([*(bytes([byte]) for byte in range(256)), None], [256])


def closed_outputs(grammar, slacks=(0, 1, 4, 15), seed=0):
    """Walks that never choose to close, on budgets from the least possible up."""
    for slack in slacks:
        budget = grammar.min_tokens() + slack
        rng = random.Random(seed + slack)
        result = walk(grammar.matcher(budget), toy.vocabulary(), rng, budget, closing=0)
        assert result.outcome == "stop", (grammar.constraint, budget, result.data)
        yield result


def check_json(schema, options, slacks=(0, 1, 4, 15), seed=0):
    judge = judge_of(schema)
    grammar = toy.compiled(schema, close_on_limit=True, **options)
    for result in closed_outputs(grammar, slacks, seed):
        assert judge(result.data) == ("valid", ""), (schema, options, result.data)


@pytest.mark.parametrize("name", SCHEMAS)
def test_json_ends_valid_within_the_budget(name):
    check_json(SCHEMAS[name], {})


@pytest.mark.parametrize("backend", toy.BACKENDS[1:])
def test_on_each_backend(backend):
    check_json(SCHEMAS["person"], {"backend": backend}, slacks=(3,))


@pytest.mark.parametrize(
    "options", [{"whitespace_pattern": "\n "}, {"extra_keys": True, "key_order": "any"}]
)
def test_with_other_options(options):
    check_json(STORY, options)


@pytest.mark.parametrize("keyword", ["items", "unevaluatedItems"])
def test_an_array_of_itself(keyword):
    check_json({"type": "array", keyword: {"$ref": "#"}}, {"extra_keys": True})


def test_an_array_that_must_repeat_an_item_may_dead_end_but_never_stops_invalid():
    schema = {"type": "array", "not": {"uniqueItems": True}}
    grammar = toy.compiled(schema, whitespace_pattern="", close_on_limit=True)
    results = [walk(grammar.matcher(10), toy.vocabulary(), random.Random(s), 10) for s in range(4)]
    assert {result.outcome for result in results} <= {"stop", "dead end"}
    verdicts = {judge_of(schema)(result.data) for result in results if result.outcome == "stop"}
    assert verdicts == {("valid", "")}


def test_generated_schemas():
    for schema, options in satisfiable_cases(range(200, 220)):
        check_json(schema, options, slacks=(0, 6))


@pytest.mark.parametrize("source", [r"[a-z]+@[a-z]+\.(com|org)", "(?=.*1).{6,}é", "(ab)*", "🦉+"])
def test_regex(source):
    for result in closed_outputs(toy.compiled(regex=source, close_on_limit=True)):
        assert re.fullmatch(source, result.text)


def test_a_choice_that_does_not_fit_is_not_begun():
    grammar = toy.compiled(choice=["no", "xyzzy", "never"], close_on_limit=True)
    assert toy.allowed(grammar.matcher(3)) == {ord("n")}
    assert toy.allowed(toy.after(grammar, "n", 5)) == {ord("o")}
    assert toy.allowed(toy.after(grammar, "n", 6)) == {ord("o"), ord("e")}


@pytest.mark.parametrize(
    ("options", "shortest"),
    [
        ({"json": STORY}, '{"a":"","b":true}'),
        ({"json": array({**STRING, "minLength": 3}, minItems=2)}, '["aaa","aaa"]'),
        ({"json": {"type": "integer", "minimum": 99, "multipleOf": 7}}, "105"),
        ({"json": {"anyOf": [STORY, {"type": "null"}]}}, "null"),
        ({"regex": "a{5}|é{2}"}, "éé"),
        ({"regex": "a*"}, ""),
        ({"choice": ["three", "one"]}, "one"),
    ],
)
def test_too_small_a_budget_is_refused_with_the_number_needed(options, shortest):
    grammar = compile_grammar(GuidedDecodingParams(**options, close_on_limit=True), BYTES)
    needed = len(shortest.encode()) + 1
    assert grammar.min_tokens() == needed
    with pytest.raises(ConstraintError, match=f"needs {needed} tokens"):
        grammar.matcher(needed - 1)
    assert walk(grammar.matcher(needed), BYTES, random.Random(0), needed).outcome == "stop"


def test_the_number_needed_counts_tokens_and_not_bytes():
    grammar = toy.compiled(STORY, close_on_limit=True)
    assert grammar.min_tokens() <= len(toy.tokenize(b'{"a":"","b":true}')) + 1


def test_without_the_option_the_budget_changes_nothing():
    assert toy.after(toy.compiled(STORY), '{"a":"long story', 2).steered is False


@pytest.mark.parametrize("name", ["person", "order", "map", "set of words"])
def test_the_mask_is_unchanged_under_a_large_budget(name):
    free = toy.compiled(SCHEMAS[name])
    token_ids = walk(free.matcher(), toy.vocabulary(), random.Random(3), 30).token_ids
    plain, closing = free.matcher(), toy.compiled(SCHEMAS[name], close_on_limit=True).matcher(500)
    for token_id in token_ids:
        assert toy.allowed(closing) == toy.allowed(plain)
        assert plain.accept_token(token_id) and closing.accept_token(token_id)
    assert not closing.steered


def test_rollback_gives_back_the_budget_and_undoes_steered():
    matcher = toy.after(toy.compiled(STORY, close_on_limit=True), '{"a":"', 40)
    history = []
    while not matcher.is_terminated():
        allowed = toy.allowed(matcher)
        history.append((allowed, matcher.steered))
        assert toy.accepted(matcher) == allowed
        assert matcher.accept_token(ord("x") if ord("x") in allowed else max(allowed))
    assert len(history) == 40 - len('{"a":"')
    assert matcher.steered and not history[0][1]
    for expected in reversed(history):
        matcher.rollback(1)
        assert (toy.allowed(matcher), matcher.steered) == expected


def test_an_output_that_had_to_end_is_steered_and_one_that_chose_to_is_not():
    grammar = toy.compiled(regex="x+", close_on_limit=True)
    for budget, steered in ((4, True), (5, False)):
        matcher = toy.after(grammar, "xxx", budget)
        assert matcher.accept_token(toy.END)
        assert matcher.steered is steered


def test_the_way_to_the_end_avoids_the_stop_ids():
    grammar = toy.compiled(regex="abc", close_on_limit=True)
    stop_ids = toy.tokenize(b"abc")
    assert grammar.min_tokens() == 2
    with pytest.raises(ConstraintError, match="needs 3 tokens"):
        grammar.matcher(2, stop_token_ids=stop_ids)
    matcher = grammar.matcher(3, stop_token_ids=stop_ids)
    assert toy.allowed(matcher) == set(toy.tokenize(b"ab"))
    with pytest.raises(ConstraintError, match="no valid output"):
        grammar.matcher(50, stop_token_ids=[*stop_ids, ord("c")])


def test_a_wide_union_allows_each_item_that_fits():
    kinds = [record(kind={"const": f"k{i}"}, **{f"v{i}": STRING}) for i in range(300)]
    grammar = compile_grammar(
        GuidedDecodingParams(json=array({"anyOf": kinds}), close_on_limit=True), BYTES
    )
    for index in (0, 150, 299):
        text = b'[{"kind":"k%d","v%d":""}]' % (index, index)
        assert grammar.matcher(len(text) + 1).validate_tokens([*text, 256]) == len(text) + 1
        assert grammar.matcher(len(text)).validate_tokens(list(text)) < len(text)


def test_the_search_for_the_shortest_output_is_bounded_in_a_wide_union(monkeypatch):
    kinds = [record(kind={"const": f"k{i}"}, **{f"v{i}": STRING}) for i in range(300)]
    monkeypatch.setattr(search, "_SEARCH_READINGS", 300)
    check_json(array({"anyOf": kinds}, minItems=1), {}, slacks=(0,))


def test_a_pattern_that_is_split_into_branches_keeps_its_nearest_end():
    schema = {"type": "string", "pattern": "[a-z].{40}!"}
    grammar = compile_grammar(GuidedDecodingParams(json=schema, close_on_limit=True), BYTES)
    text = b'"A b' + b"c " * 20 + b'!"'
    assert grammar.matcher(len(text) + 1).validate_tokens([*text, 256]) == len(text) + 1
    assert grammar.matcher(len(text)).validate_tokens(list(text)) < len(text)


@pytest.mark.parametrize(
    "schema",
    [{"type": "object", "minProperties": 1e308}, {"type": "array", "minItems": 10**9}],
)
def test_a_shortest_output_beyond_all_budgets_is_refused(schema):
    with pytest.raises(ConstraintError, match="no valid output of a size"):
        toy.compiled(schema, close_on_limit=True)
