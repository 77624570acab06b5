"""Look-around beside nesting means what it means to the `lark` package."""

import itertools
import random

import lark
import pytest

from tests.backends.support import accepted, grammar_of, small_vocabulary
from tests.cfg.support import parses
from tests.cfg.test_parser import walk

NESTED = 'start: item+\nitem: "(" start ")" | {}\n%ignore " "'


@pytest.mark.parametrize(
    ("text", "pieces"),
    [
        (NESTED.format(r'/(?!if\b)\w+/ | /\bif\b/ "!"'), ["i", "f", "!", " ", "é"]),
        (NESTED.format(r"/(?!\b(if|fi)\b)[a-z]\w*/"), ["i", "f", "1", " "]),
        (r'start: "(" start ")" | /(?!if\b)[a-z]+/', ["i", "f", "1", "(", ")"]),
        (NESTED.format(r'/\bif\b/i | /\bin\b/ | "1" | "+"'), ["iF", "in", "1", "+", " "]),
        (NESTED.format(r'/[a-c]+(?=\()/ "(" start ")" | /(?<!1)x/ | "1"'), [*"ax1()"]),
        (NESTED.format(r'/(?a:\bx\b)/ | /a\B/ /[1é+]/ | "é" | "1"'), [*"xaé1"]),
        (NESTED.format("STRING") + "\n%import python.STRING", ['"', "\\", "r", " "]),
    ],
)
def test_the_texts_are_those_that_lark_parses(text, pieces):
    texts = ["".join(each) for size in range(5) for each in itertools.product(pieces, repeat=size)]
    judge, grammar = lark.Lark(text), grammar_of(grammar=text)
    assert accepted(grammar, texts) == [each for each in texts if parses(judge, each)]
    closing, rng = grammar_of(grammar=text, close_on_limit=True), random.Random(0)
    walk(grammar, small_vocabulary(), rng, 3)
    budget = closing.min_tokens() + 6
    assert parses(judge, walk(closing, small_vocabulary(), rng, budget, budget))
