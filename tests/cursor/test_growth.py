"""`uniqueItems` with `contains`, and how work and memory grow with the output."""

import json
import random
import tracemalloc

import pytest

from benchmarks.judge import judge_of
from structgen.cursor.containers import Members
from structgen.cursor.guard import Guarded
from tests import toy
from tests.grammar.examples import INTEGER, STRING, array, record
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


def calls_of(monkeypatch, owner, name):
    calls, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(None) or method(*args))
    return calls


@pytest.mark.parametrize(
    ("schema", "template"),
    [
        (unique(STRING), '["TEXT","TEXT!"]'),
        (unique({**STRING, "pattern": "^[a-z!]+$"}), '["TEXT","TEXT!"]'),
        (unique(array(STRING)), '[["TEXT"],["TEXT!"]]'),
        ({"type": "object"}, '{"TEXT":1,"TEXT!":1}'),
    ],
)
def test_memory_is_linear_in_a_long_text_that_must_not_repeat(schema, template):
    grammar = toy.compiled(schema)

    def memory(size):
        matcher, text = grammar.matcher(), template.replace("TEXT", "abcdefgh" * size).encode()
        tracemalloc.start()
        try:
            assert all(matcher.accept_bytes(text[i : i + 40]) for i in range(0, len(text), 40))
            return tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()

    assert memory(1200) < 5 * memory(300)
    assert not grammar.accepts(template.replace("!", "").replace("TEXT", "a" * 2000).encode())


def test_a_long_string_under_a_pattern_keeps_one_mask():
    matcher = toy.after(toy.compiled(unique({**STRING, "pattern": "^[a-z]+$"})), '["b","xyz')
    mask = matcher.mask()
    assert matcher.accept_bytes(b"z") and matcher._ready_mask() is mask


@pytest.mark.parametrize("name", [None, STRING])
def test_a_unique_object_takes_no_more_work_after_many(monkeypatch, name):
    grammar = toy.compiled(unique(record(id=INTEGER, name=name or {"type": "null"})))
    calls = calls_of(monkeypatch, Guarded, "step_unchecked")

    def work(count):
        items = [json.dumps({"id": number, "name": name and "x"}) for number in range(count + 3)]
        matcher = toy.after(grammar, "[" + ",".join(items[:count]))
        for item in items[count:]:  # the last one counts, since the others fill caches
            calls.clear()
            for token_id in toy.tokenize(b"," + item.encode()):
                assert token_id in matcher.mask() and matcher.accept_token(token_id)
        return len(calls)

    assert work(400) < 2 * work(40)


def test_a_wide_union_is_stepped_for_the_first_item_alone(monkeypatch):
    options = [record(text=STRING, kind={"const": f"k{number}"}) for number in range(100)]
    item = '{"text":"a","kind":"k7"},'
    matcher = toy.after(toy.compiled(array({"anyOf": options})), "[" + 2 * item)
    calls = calls_of(monkeypatch, Members, "take")
    assert all(map(matcher.accept_token, item.encode())) and not calls
