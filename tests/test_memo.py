import gc
import random
from weakref import WeakSet

import pytest

from benchmarks.cache_memory import random_regex
from structgen import GuidedDecodingParams, memo
from structgen.grammar.compiler import Compiler
from structgen.limits import Limits
from structgen.memo import Allocations, memoized
from tests import toy
from tests.walks import walk


def test_entries_are_dropped_by_their_bytes_and_not_their_number(monkeypatch):
    monkeypatch.setattr(memo, "_limit", lambda: 100_000)
    monkeypatch.setattr(Allocations, "_memoized_until", 0)
    by_argument, by_result = memoized(1000)(len), memoized(1000)(lambda n: ((n, n),) * 100)
    for number in range(200):
        assert by_argument("x" * (10_000 + number)) == 10_000 + number
        assert by_argument.cache_info().currsize <= 11
    for number in range(200):
        assert by_result(number) is by_result(number)
        assert by_result.cache_info().currsize <= 11
    assert by_argument.cache_info().currsize == 0


def test_an_entry_is_dropped_when_what_it_holds_may_have_grown():
    function = memoized(8)(lambda key: object())
    first = function(1)
    Allocations.add(memo._limit() + 1)
    Allocations.add(0)
    assert function(1) is not first


@pytest.mark.parametrize("kind", ["regex", "json"])
def test_the_patterns_of_evicted_grammars_are_freed(kind, monkeypatch):
    monkeypatch.setattr(memo, "_limit", lambda: 1 << 17)
    monkeypatch.setattr(Allocations, "_memoized_until", 0)
    limits = Limits(grammar_cache_bytes=1 << 19, mask_cache_bytes=1 << 20)
    compiler, rng, alive = Compiler(toy.vocabulary(), limits), random.Random(0), WeakSet()
    for _ in range(40):
        source = f"^{random_regex(rng, 1000)}$"
        options = {kind: source if kind == "regex" else {"type": "string", "pattern": source}}
        grammar = compiler.compile(GuidedDecodingParams(**options).constraint())
        walk(grammar.matcher(), toy.vocabulary(), rng, 4)
        alive.update(text.term for text in grammar.compiled.parsed.texts)
    gc.collect()
    assert 0 < len(alive) < 15
