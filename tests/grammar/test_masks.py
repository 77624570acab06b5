"""A mask is what `accept_token` takes, whether it is computed now or comes from the cache."""

import gc
import random
import re
import weakref
from functools import cache

import numpy as np
import pytest

from benchmarks.judge import judge_of
from structgen import ConstraintError, GuidedDecodingParams, Vocabulary, compile_grammar
from structgen.grammar.compiler import Compiler
from structgen.limits import Limits
from structgen.schema.rewrite import Rewriter
from structgen.schema.shapes import Formula
from structgen.schema.tree import build_tree
from tests import random_schemas, toy
from tests.grammar.examples import SCHEMAS, record
from tests.walks import draw_token, walk


def random_case(seed):
    rng = random.Random(seed)
    schema = random_schemas.schema(rng, 2, keywords=["type"])
    schema["type"] = rng.choice(["array", "object"])
    options = {
        "extra_keys": rng.random() < 0.5,
        "key_order": rng.choice(["any", "flexible", "declared"]),
    }
    return schema, options


def satisfiable_cases(seeds):
    for seed in seeds:
        schema, options = random_case(seed)
        try:
            toy.compiled(schema, **options)
        except ConstraintError:
            continue
        yield schema, options


def steps(matcher, rng, count):
    """Moves the matcher at random, now and then backwards, and yields its tokens at each stop."""
    token_ids = []
    for _ in range(count):
        yield token_ids
        token_id = draw_token(matcher.mask().words, toy.vocabulary(), rng, 0.15)
        if token_ids and (token_id is None or matcher.is_terminated() or rng.random() < 0.1):
            back = rng.randint(1, min(len(token_ids), 4))
            matcher.rollback(back)
            del token_ids[-back:]
        else:
            assert matcher.accept_token(token_id)
            token_ids.append(token_id)


def check_token_by_token(schema, options, count, seed=0):
    matcher = toy.compiled(schema, **options).matcher()
    for token_ids in steps(matcher, random.Random(seed), count):
        differing = [
            toy.vocabulary().tokens[i] for i in toy.allowed(matcher) ^ toy.accepted(matcher)
        ]
        assert not differing, (schema, options, toy.vocabulary().decode(token_ids))


@pytest.mark.parametrize("name", SCHEMAS)
def test_the_mask_is_what_is_accepted(name):
    check_token_by_token(SCHEMAS[name], {}, 45)


def test_the_mask_is_what_is_accepted_on_generated_schemas():
    for schema, options in satisfiable_cases(range(15)):
        check_token_by_token(schema, options, 15)


@cache
def tokens_with_no_whole_key():
    """As in real vocabularies, so that most positions look alike in many schemas."""
    whole = re.compile(rb'[,{]\s*".*"\s*:|[ab]"').search
    tokens = [token for token in toy.vocabulary().tokens if token and not whole(token)]
    tokens += [b'_"', b'_":"', b'"":', b'"":[', b',""', b'{"_', b'","c', b'"c', None]
    return Vocabulary(tokens, [len(tokens) - 1])


def test_masks_that_schemas_share_are_what_each_accepts():
    vocabulary = tokens_with_no_whole_key()
    compiler, rng = Compiler(vocabulary, Limits()), random.Random(0)

    def draw(depth):
        kind = rng.choice(["object", "object", "array", "leaf"]) if depth else "leaf"
        if kind == "leaf":
            types = [{"type": name} for name in ("string", "integer", "null", "object")]
            return rng.choice([*types, {"enum": ["a", "c"]}, {"type": "string", "maxLength": 1}])
        if kind == "array":
            counts = rng.choice([{}, {"minItems": 2}, {"maxItems": 1}, {"maxItems": 3}])
            return {"type": "array", "items": draw(depth - 1), **counts}
        names = rng.sample(["a", "ab", "a_", "b", "c", "cb", "é", "_", ""], rng.randint(0, 4))
        more = [{"maxProperties": len(names)}, {"additionalProperties": draw(0)}, {}, {}]
        return {
            "type": "object",
            "properties": {name: draw(depth - 1) for name in names},
            "required": [name for name in names if rng.random() < 0.4],
            **rng.choice(more),
        }

    marks = list(b'{}[]",:abc_1')
    for seed in range(60):
        schema, options = draw(2), random_case(seed)[1]
        params = GuidedDecodingParams(json=schema, **options)
        matcher, text = compiler.compile(params.constraint()).matcher(), b""
        while not matcher.is_complete() and len(text) < 25:
            accepted = {i for i in range(vocabulary.logits_width) if matcher.validate_tokens([i])}
            assert toy.allowed(matcher) == accepted, (schema, options, text)
            byte = rng.choice([i for i in marks if i in accepted] or sorted(accepted)[:1])
            assert matcher.accept_token(byte)
            text += vocabulary.tokens[byte]


def test_a_new_schema_takes_the_masks_of_an_earlier_one():
    compiler = Compiler(tokens_with_no_whole_key(), Limits())

    def known_masks(name):
        schema = record(**{name: {"type": "array", "items": {"type": "integer"}}})
        params = GuidedDecodingParams(json=schema, extra_keys=True)
        matcher = compiler.compile(params.constraint()).matcher()
        for byte in f'{{"{name}": [1, 2]}}'.encode():
            matcher.mask()
            assert matcher.accept_token(byte)
        return len(compiler.store.common_masks)

    assert 0 < known_masks("one") == known_masks("two")


@cache
def tokens_with_two_keys():
    keys = ("", "a", "b", "ab")
    pairs = [f'{first}":1,"{second}":' for first in keys for second in keys]
    words = [
        start + pair + end for start in ("", '"', ',"') for pair in pairs for end in ("", "1}")
    ]
    tokens = [*(bytes([byte]) for byte in range(256)), *map(str.encode, words), None]
    return Vocabulary(tokens, [len(tokens) - 1])


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object"},
        {"properties": {"a": {"type": "integer"}, "ab": {"type": "null"}}, "required": ["a"]},
        {"properties": {"b": True}, "minProperties": 2, "maxProperties": 3},
    ],
)
@pytest.mark.parametrize("before", ["{", '{"b":1,', '{"":1,"a":1,'])
def test_a_token_that_ends_one_key_and_holds_another_repeats_none(schema, before):
    vocabulary = tokens_with_two_keys()
    grammar = compile_grammar(GuidedDecodingParams(json=schema, extra_keys=True), vocabulary)
    for key in ("", '"', '"a', '"b', '"ab', '"c'):
        matcher = grammar.matcher()
        assert matcher.accept_bytes((before + key).encode())
        accepted = {i for i in range(vocabulary.logits_width) if matcher.validate_tokens([i])}
        assert toy.allowed(matcher) == accepted, key


@pytest.mark.parametrize("extra_keys", [False, True])
def test_a_schema_with_no_recursion_leaves_the_collector_nothing(extra_keys):
    schema = record(a={"type": "array", "items": {"type": "null"}}, b={"const": "b"})
    schema["additionalProperties"] = False
    constraint = GuidedDecodingParams(json=schema, extra_keys=extra_keys).constraint()
    gc.collect()
    gc.disable()
    try:
        build_tree(constraint, Limits())
        assert not [each for each in gc.get_objects(0) if isinstance(each, Rewriter | Formula)]
    finally:
        gc.enable()


def test_what_the_collector_does_not_see_is_freed_with_its_store():
    compiler, masks = Compiler(toy.vocabulary(), Limits()), weakref.WeakSet()
    for schema in SCHEMAS.values():
        matcher = compiler.compile(GuidedDecodingParams(json=schema).constraint()).matcher()
        rng = random.Random(0)
        for _ in range(40):
            if not matcher.is_terminated():
                masks.add(matcher.mask())
                assert matcher.accept_token(rng.choice(sorted(toy.allowed(matcher))))
    store = weakref.ref(compiler.store)
    assert len(masks) > 20 and not any(map(gc.is_tracked, masks))
    del compiler, matcher
    for _ in range(3):
        gc.collect()
    assert store() is None and not masks


@pytest.mark.parametrize("backend", toy.BACKENDS[1:])
def test_every_backend_gives_the_same_masks(backend):
    for name in ("person", "conditional", "map"):
        first = toy.compiled(SCHEMAS[name]).matcher()
        grammar = toy.compiled(SCHEMAS[name], backend=backend)
        for token_ids in steps(first, random.Random(1), 40):
            other = grammar.matcher()
            assert all(map(other.accept_token, token_ids))
            assert toy.allowed(other) == toy.allowed(first), toy.vocabulary().decode(token_ids)


@pytest.fixture(scope="module")
def cold():
    return Compiler(toy.vocabulary(), Limits())


def check_cached_masks(cold, schema, options, closing, seed=0, count=24):
    warm = toy.compiled(schema, close_on_limit=closing, **options)
    budget = warm.min_tokens() + 5 if closing else None
    rng = random.Random(seed)
    for _ in range(3):
        walk(warm.matcher(budget), toy.vocabulary(), rng, 40, 0.15)
    matcher = warm.matcher(budget)
    seen = [(list(token_ids), matcher.mask()) for token_ids in steps(matcher, rng, count)]
    fresh = cold.compile(warm.constraint)
    for token_ids, mask in seen[1::4]:
        cold.store.clear()
        other = fresh.matcher(budget)
        assert all(map(other.accept_token, token_ids))
        where = (schema, options, budget, toy.vocabulary().decode(token_ids))
        assert np.array_equal(other.mask().words, mask.words), where


@pytest.mark.parametrize("closing", [False, True])
@pytest.mark.parametrize("name", SCHEMAS)
def test_a_cached_mask_equals_one_from_an_emptied_store(cold, name, closing):
    check_cached_masks(cold, SCHEMAS[name], {}, closing)


def test_requests_at_one_position_share_a_mask():
    grammar = toy.compiled(SCHEMAS["order"])
    first = toy.after(grammar, '{"id":"AB-123","lines":[{"sku":"one')
    second = toy.after(grammar, '{ "id": "XY-999", "lines": [{"sku": "another')
    assert first.mask().id == second.mask().id


@pytest.mark.parametrize("names", [{}, {"propertyNames": {"pattern": "^[a-z]+$"}}])
def test_outputs_share_their_positions_after_free_keys_that_recur(names):
    grammar = toy.compiled({"type": "object", "title": "recurring", **names})
    texts = ['{"x":1,"y":[2],"', '{"y":1,"z":[2],"', '{"x":{"y":1},"z":2,"']
    for _ in range(4):
        matchers = [toy.after(grammar, text) for text in texts]
    for text, matcher, taken in zip(texts, matchers, ("xy", "yz", "xz"), strict=True):
        assert matcher._recognizer.state is toy.after(grammar, text)._recognizer.state
        for key in "xyz" * 3:
            assert matcher.validate_tokens(f'{key}"'.encode()) == (1 if key in taken else 2)


def check_walks(schema, options, count):
    grammar, judge = toy.compiled(schema, **options), judge_of(schema)
    results = [
        walk(grammar.matcher(), toy.vocabulary(), random.Random(s), 250) for s in range(count)
    ]
    for result in results:
        assert result.outcome in ("stop", "length"), (schema, options, result.data)
        if result.outcome == "stop":
            assert judge(result.data) == ("valid", ""), (schema, options, result.data)
    return sum(result.outcome == "stop" for result in results)


@pytest.mark.parametrize("name", SCHEMAS)
def test_walks_end_on_valid_documents(name):
    assert check_walks(SCHEMAS[name], {}, 4) >= 2


def test_walks_end_on_valid_documents_of_generated_schemas():
    assert sum(check_walks(*case, 2) for case in satisfiable_cases(range(100, 140))) > 40


def test_the_mask_cache_keeps_its_bound_and_running_requests_go_on():
    compiler = Compiler(toy.vocabulary(), Limits(mask_cache_bytes=200_000))
    grammar = compiler.compile(GuidedDecodingParams(json=SCHEMAS["person"]).constraint())
    data = '{"name": "Zoé", "age": 41, "born": "1984-02-29", "role": "author"}'.encode()
    reference, matcher = toy.compiled(SCHEMAS["person"]).matcher(), grammar.matcher()
    expected = []
    for token_id in (*toy.tokenize(data), toy.END):
        expected.append((token_id, toy.allowed(reference)))
        reference.accept_token(token_id)
    sizes = []
    for token_id, allowed in expected:
        assert toy.allowed(matcher) == allowed
        sizes.append(compiler.store.size_bytes)
        assert matcher.accept_token(token_id)
    assert max(sizes) <= 200_000
    assert sizes != sorted(sizes)


def test_positions_outlast_their_output_only_once_a_grammar_has_come_again():
    compiler = Compiler(toy.vocabulary(), Limits())

    def output(grammar):
        matcher = grammar.matcher()
        for token_id in toy.tokenize(b'["a", "b"]'):
            matcher.mask()
            assert matcher.accept_token(token_id)
        return weakref.ref(grammar.compiled.state_cache())

    schemas = [{"items": {"type": "string"}, "title": str(number)} for number in range(40)]
    grammars = [compiler.compile(GuidedDecodingParams(json=s).constraint()) for s in schemas]
    output(grammars[0])
    again, once = output(grammars[0]), output(grammars[1])
    sizes = []
    for grammar in grammars[2:]:
        output(grammar)
        sizes.append(compiler.store.size_bytes)
    assert again().masks and once() is None
    assert sizes[-1] == sizes[-10]
