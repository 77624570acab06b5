import dataclasses
import itertools

import pytest

from structgen import ConstraintError
from structgen.grammar import cache
from structgen.grammar.compiler import Compiler
from structgen.limits import Limits
from tests import toy
from tests.grammar.examples import INTEGER, STRING, record
from tests.runtime.support import constraint


def nested(depth):
    return record(a=nested(depth - 1)) if depth else INTEGER


def compiler_with(**limits):
    """Without arguments, limits come from the environment."""
    return Compiler(toy.vocabulary(), Limits(**limits) if limits else Limits.from_environment())


def compile_on(compiler, schema=None, **options):
    return compiler.compile(constraint(schema, **options))


@pytest.mark.parametrize("name", [field.name for field in dataclasses.fields(Limits)])
def test_each_limit_has_a_variable(monkeypatch, name):
    variable = f"STRUCTGEN_{name.upper()}"
    monkeypatch.setenv(variable, "7")
    assert getattr(Limits.from_environment(), name) == 7
    for text in ("0", "-1", "lots", "nan"):
        monkeypatch.setenv(variable, text)
        with pytest.raises(ValueError, match=variable):
            Limits.from_environment()


def test_size(monkeypatch):
    monkeypatch.setenv("STRUCTGEN_CONSTRAINT_BYTES", "100")
    compiler = compiler_with()
    assert compile_on(compiler, regex="a" * 100).accepts(b"a" * 100)
    for options in ({"regex": "a" * 101}, {"choice": ["a" * 100]}, {"schema": nested(3)}):
        with pytest.raises(ConstraintError, match=r"limit is 100.*STRUCTGEN_CONSTRAINT_BYTES"):
            compile_on(compiler, **options)


def test_nesting():
    compiler = compiler_with(nesting=5)
    assert compile_on(compiler, nested(5)).accepts(b'{"a":' * 5 + b"1" + b"}" * 5)
    with pytest.raises(ConstraintError, match=r"limit of 5 levels.*STRUCTGEN_NESTING") as caught:
        compile_on(compiler, nested(7))
    assert caught.value.pointer == "/properties/a" * 6


def test_the_default_nesting_can_be_reached():
    depth = Limits().nesting
    data = b'{"a":' * depth + b"1" + b"}" * depth
    assert toy.under_masks(toy.compiled(nested(depth)), data)


def test_compile_time():
    compiler = compiler_with(compile_seconds=0.05)
    # Only an automaton of 2**40 states shows that no text matches both.
    ending = "[ab]*a[ab]{40}$"
    schema = {**STRING, "pattern": f"^{ending}", "not": {"pattern": f"^a*{ending}"}}
    with pytest.raises(ConstraintError, match=r"limit of 0\.05 s.*STRUCTGEN_COMPILE_SECONDS"):
        compile_on(compiler, schema)


def test_the_size_of_the_rewritten_schema():
    with pytest.raises(ConstraintError, match="STRUCTGEN_COMPILE_MEMORY_BYTES"):
        compile_on(compiler_with(compile_memory_bytes=40_000), nested(20))


def test_the_grammar_cache_drops_what_was_used_longest_ago():
    compiler = compiler_with(grammar_cache_bytes=50_000)
    kept, dropped = (
        compile_on(compiler, {"const": "kept"}),
        compile_on(compiler, {"const": "dropped"}),
    )
    for number in range(60):
        compile_on(compiler, {"const": f"word {number}"})
        assert compile_on(compiler, {"const": "kept"}) is kept
        assert compiler.cache.size_bytes <= 50_000
    assert compile_on(compiler, {"const": "dropped"}) is not dropped
    assert toy.under_masks(dropped, b'"dropped"')


def test_the_grammar_cache_keeps_only_what_comes_again(monkeypatch):
    monkeypatch.setattr(cache, "_MAX_ON_TRIAL", 3)
    monkeypatch.setattr(cache, "_COSTLY_SECONDS", 60)
    compiler, numbers = compiler_with(), itertools.count()

    def survives(word):
        grammar = compile_on(compiler, {"const": word})
        for _ in range(3):
            compile_on(compiler, {"const": next(numbers)})
        return compiler.cache.get(grammar.constraint) is grammar

    compile_on(compiler, {"const": "twice"})
    assert survives("twice")
    assert not survives("seldom")
    assert survives("seldom")


def test_a_grammar_larger_than_the_cache_still_serves():
    compiler = compiler_with(grammar_cache_bytes=10)
    assert toy.under_masks(compile_on(compiler, nested(1)), b'{"a":1}')
    assert compiler.cache.size_bytes == 0


def test_sizes_that_users_bring_are_within_the_defaults():
    names = [f"name {number}" for number in range(10_000)]
    assert toy.under_masks(toy.compiled(choice=names), b"name 9999")
    assert toy.under_masks(toy.compiled({"enum": names}), b'"name 5000"')
    wide = toy.compiled({"properties": dict.fromkeys(names[:1000], INTEGER)})
    assert toy.under_masks(wide, b'{"name 7":1,"name 999":2}')
    matcher = toy.compiled({**STRING, "maxLength": 50_000}).matcher()
    assert matcher.accept_bytes(b'"' + b"a" * 49_999)
    assert ord("a") in matcher.mask()
    assert toy.tokenize(b"aa")[0] not in matcher.mask()


def test_the_cache_tells_property_order_and_options_apart(compiles):
    schema = record(first=INTEGER, second=INTEGER)
    swapped = {**schema, "properties": dict(reversed(schema["properties"].items()))}
    assert swapped == schema
    assert toy.compiled(schema) is toy.compiled(dict(schema))
    assert len(compiles) == 1
    document = {"second": 1, "first": 2}
    assert not toy.generable(toy.compiled(schema), document)
    assert toy.generable(toy.compiled(swapped), document)
    assert toy.generable(toy.compiled(schema, key_order="any"), document)


def test_a_refusal_is_remembered(compiles):
    compiler = compiler_with()
    for _ in range(2):
        with pytest.raises(ConstraintError, match="at /type"):
            compile_on(compiler, {"type": 1})
    assert len(compiles) == 1
