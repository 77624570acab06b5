"""Grammars of real languages, with the `lark` package as the judge."""

import random
from functools import cache

import lark
import pytest

from benchmarks import languages
from structgen.vocabulary import Vocabulary
from tests.backends.support import grammar_of, mask_ids
from tests.cfg.support import gbnf_as_lark, parses

EVERY = [(name, syntax) for name in languages.NAMES for syntax in ("lark", "gbnf")]


@cache
def vocabulary():
    """Pieces of the samples, cut with no regard for words, so that they cross terminals."""
    text = "".join(text for name in languages.NAMES for text in languages.samples(name)).encode()
    rng = random.Random(0)
    starts = rng.sample(range(len(text)), 700)
    pieces = sorted({text[start : start + rng.randint(2, 6)] for start in starts})
    tokens = [b"<end>", *(bytes([byte]) for byte in range(256)), *pieces]
    return Vocabulary(tokens, [0], {"<end>": 0})


@cache
def judge_of(name, syntax, lexer):
    text = languages.grammar(name, syntax)
    return lark.Lark(
        text if syntax == "lark" else gbnf_as_lark(text), lexer=lexer, ambiguity="forest"
    )


def is_generable(grammar, text, rng):
    """Under a random tokenisation."""
    ids = {token: token_id for token_id, token in enumerate(vocabulary().tokens) if token}
    matcher, data = grammar.matcher(), text.encode()
    while data:
        piece = rng.choice([data[:n] for n in range(1, 7) if data[:n] in ids])
        if ids[piece] not in matcher.mask() or not matcher.accept_token(ids[piece]):
            return False
        data = data[len(piece) :]
    return 0 in matcher.mask()


def random_text(grammar, rng, budget):
    matcher, taken = grammar.matcher(budget), []
    while not matcher.is_terminated():
        ids = sorted(mask_ids(matcher))
        longer = [i for i in ids if i > 256] or ids
        taken.append(rng.choice(rng.choice([ids, longer, longer])))
        assert matcher.accept_token(taken[-1])
    assert len(taken) <= budget
    return vocabulary().decode(taken[:-1]).decode()


@pytest.mark.parametrize(("name", "syntax"), EVERY)
def test_the_samples_are_generable(name, syntax):
    grammar, rng = (
        grammar_of(vocabulary(), grammar=languages.grammar(name, syntax)),
        random.Random(0),
    )
    for text in languages.samples(name):
        assert is_generable(grammar, text, rng)


@pytest.mark.parametrize(("name", "syntax"), EVERY)
def test_random_walks_parse_and_what_parses_is_generable(name, syntax, walks=4, seed=0):
    """Texts with a blank or a few characters taken out try where one terminal meets the next."""
    source, rng = languages.grammar(name, syntax), random.Random(seed)
    closing = grammar_of(vocabulary(), grammar=source, close_on_limit=True)
    grammar = grammar_of(vocabulary(), grammar=source)
    usual, complete = (judge_of(name, syntax, lexer) for lexer in ("dynamic", "dynamic_complete"))
    verdicts = set()
    for _ in range(walks):
        text = random_text(closing, rng, closing.min_tokens() + rng.randint(4, 14))
        assert parses(complete, text), text
        start = rng.choice([i for i, c in enumerate(text) if c == " "] or [0])
        for spoilt in (
            text[:start] + text[start + 1 :],
            text[:start] + text[start + 4 :],
            "?" + text,
        ):
            verdicts.add(verdict := is_generable(grammar, spoilt, rng))
            assert parses(complete, spoilt) if verdict else not parses(usual, spoilt), spoilt
    assert False in verdicts


@pytest.mark.parametrize(
    ("name", "text", "is_valid"),
    [
        ("sql", "selecta from t wherex=1", True),
        ("sql", "SELECT selection, fromage FROM t -- note", True),
        ("sql", "DELETE FROM tWHERE a=1", False),
        ("sql", "SELECT (a -- )", False),
        ("graph", "MATCH (a)-[*1..2]-(b) RETURN a[1..2]", True),
        ("java", "class A { Map<A, List<B>> x = a >> 1; /* } */ }", True),
        ("java", "class Aextends B {}", False),
    ],
)
def test_where_a_lexer_would_decide(name, text, is_valid):
    assert parses(judge_of(name, "lark", "dynamic"), text) == is_valid
    grammar = grammar_of(vocabulary(), grammar=languages.grammar(name, "lark"))
    assert is_generable(grammar, text, random.Random(0)) == is_valid
