"""Each rewrite keeps the language."""

import random

import pytest

from structgen.cfg import gbnf
from structgen.cfg.reader import read_grammar
from structgen.cfg.rules import ROOT
from structgen.cfg.simplify import as_term
from tests.cfg.support import language_of, random_gbnf


def test_gbnf_keeps_its_language():
    rng, regular = random.Random(1), 0
    for _ in range(30):
        text, language = random_gbnf(rng)
        cfg = read_grammar(text)
        assert language_of(cfg.rules, "abc") == language, text
        if term := as_term(cfg):
            regular += 1
            assert language_of({ROOT: term}, "abc") == language, text
    assert 5 < regular < 28


@pytest.mark.parametrize(
    "text",
    [
        'root ::= [^\\n] root | "\\n"',
        'root ::= root "+" root | [0-9]',
        'root ::= "a" b\nb ::= "b" c | ""\nc ::= "c" root | "d" b',
        'root ::= "a" ("," root)*',
        'root ::= "a" ("b" root [c]*)?',
        'root ::= "a" [c]* ("b" root [c]*)?',
        'root ::= ws root "b" | "a"\nws ::= "c" ws | ""',
    ],
)
def test_recursion_at_an_end_is_regular(text):
    term = as_term(read_grammar(text))
    assert language_of({ROOT: term}, "abc") == language_of(gbnf.read(text).rules, "abc")
