"""`uniqueItems` together with `contains`, and its cost as an output grows."""

import random

import pytest

from benchmarks.judge import judge_of
from tests import toy
from tests.grammar.examples import STRING, array
from tests.walks import walk


def unique(items, **keywords):
    return array(items, uniqueItems=True, **keywords)


@pytest.mark.parametrize(
    "schema",
    [
        unique(STRING, contains={"const": "admin"}),
        unique(STRING, contains={"enum": ["a", "b"]}, minContains=2, minItems=3),
        unique({"type": "array"}, contains={"const": [1]}),
        unique(unique({"type": "integer"}, contains={"const": 1}), minItems=2),
        unique({"$ref": "#"}, contains={"type": "array"}, minContains=0),
        unique({"anyOf": [{"$ref": "#"}, {"const": []}]}, contains={"maxItems": 0}),
    ],
)
def test_a_unique_array_with_contains_closes_in_time(schema):
    grammar, judge = toy.compiled(schema, close_on_limit=True), judge_of(schema)
    for seed in range(2):
        budget = grammar.min_tokens() + 8
        result = walk(grammar.matcher(budget), toy.vocabulary(), random.Random(seed), budget, 0.1)
        assert result.outcome == "stop" and judge(result.data) == ("valid", ""), result.data
