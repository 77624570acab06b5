"""Random trees of formats: XGrammar judges their language, and the cursor's steps their masks."""

import json
import random
from functools import cache

import pytest
import xgrammar

from tests.backends.support import grammar_of
from tests.cursor.support import (
    TEXT,
    checked_walk,
    closed_outputs,
    const,
    of_schema,
    tag,
    triggered,
    whole,
)

PIECES = ["<a", "<b", "<", "a", "b", "1", ">", "1>", "ab", '"', "é"]
SCHEMAS = [{"enum": [1, "a"]}, {"type": "string", "maxLength": 2}, {"const": [1]}]


def random_format(rng, depth, by_id):
    def inner():
        return random_format(rng, depth - 1, by_id)

    def call(begin):
        return tag(begin, inner(), rng.choice([">", [">", "1"], "1>", [">", ""]]))

    def flags():
        return {"at_least_one": rng.random() < 0.3, "stop_after_first": rng.random() < 0.3}

    leaves = [
        lambda: const(rng.choice(PIECES)),
        lambda: {"type": "regex", "pattern": rng.choice(["a+", "[ab]*1", "(ab)?", "[^>]{1,2}"])},
        lambda: TEXT | {"excludes": rng.sample(PIECES, rng.randrange(3))},
        lambda: of_schema(rng.choice(SCHEMAS), max_whitespace_cnt=1),
    ]
    if by_id:
        leaves += [
            lambda: const(rng.choice(["<|call|>", "a[TOOL]"])),
            lambda: {"type": "token", "token": rng.choice(["<|pad|>", "ab", "<think>"])},
            lambda: {"type": "exclude_token", "exclude_tokens": ["a"]},
            lambda: {"type": "any_tokens", "max_tokens": 3},
            lambda: TEXT | {"max_tokens": rng.randint(1, 7), "max_chars": rng.choice([3, None])},
            lambda: {"type": "token_dispatch", "rules": [["<|pad|>", const("a")]]},
            lambda: triggered(tag("aab", const("1"), "b"), triggers=["aa"], excludes=["ba"]),
        ]
    trees = [
        lambda: {"type": "sequence", "elements": [inner(), inner()]},
        lambda: {"type": "or", "elements": [inner(), inner()]},
        lambda: {"type": rng.choice(["optional", "star", "plus"]), "content": inner()},
        lambda: {"type": "repeat", "min": rng.randrange(3), "max": 2, "content": inner()},
        lambda: call(rng.choice(["", "<", "<a"])),
        lambda: triggered(call("<a"), call("<ab"), call("<b"), **flags()),
        lambda: {"type": "tags_with_separator", "tags": [call("<a")], "separator": "b", **flags()},
        lambda: {"type": "dispatch", "rules": [["<a", inner()]], "loop": rng.random() < 0.5},
    ]
    return rng.choice(trees if depth and rng.random() < 0.85 else leaves)()


@cache
def compiler():
    info = xgrammar.TokenizerInfo([bytes([byte]) for byte in range(256)], stop_token_ids=[0])
    return xgrammar.GrammarCompiler(info, max_threads=1)


@pytest.mark.parametrize("seed", range(60))
def test_a_format_means_what_it_does_to_xgrammar(seed):
    rng = random.Random(seed)
    document = whole(random_format(rng, 2, by_id=False))
    ours, theirs = (
        grammar_of(structural_tag=document),
        compiler().compile_structural_tag(json.dumps(document)),
    )
    texts = {"".join(rng.choices(PIECES, k=rng.randint(0, 5))) for _ in range(300)}
    for text in sorted(texts):
        matcher = xgrammar.GrammarMatcher(theirs)
        expected = matcher.accept_string(text) and matcher.is_completed()
        assert ours.accepts(text.encode()) == expected, (document, text)


@pytest.mark.parametrize("seed", range(60))
def test_masks_are_exact_and_every_budget_closes(seed):
    rng = random.Random(seed)
    document = whole(random_format(rng, 2, by_id=seed % 2))
    grammar = grammar_of(structural_tag=document, close_on_limit=True)
    checked_walk(grammar, grammar.matcher(), rng, 10)
    for output in closed_outputs(grammar, 2, spare=seed % 6):
        assert seed % 2 or grammar.accepts(output.encode())


def test_a_grammar_in_a_tag_may_be_lark():
    content = {"type": "grammar", "grammar": 'start: "open " /[a-z]+/'}
    grammar = grammar_of(structural_tag=whole(tag("<run>", content, "</run>")))
    assert grammar.accepts(b"<run>open door</run>") and not grammar.accepts(b"<run>shut</run>")
