"""Each rewrite keeps the language, and together they leave no grammar slow by its wording."""

import random

import lark
import pytest

from benchmarks.grammars import CASES
from structgen import ConstraintError
from structgen.cfg import gbnf, loops, seams
from structgen.cfg.reader import read_grammar
from structgen.cfg.rules import ROOT
from structgen.regex.terms import Term
from tests.cfg.support import language_of, parses, random_gbnf, random_lark, texts_over


def test_gbnf_keeps_its_language():
    rng = random.Random(1)
    for _ in range(30):
        text, language = random_gbnf(rng)
        rules = read_grammar(text).rules
        for_cursor = loops.without_left_recursion(rules)
        assert not loops.left_recursive(for_cursor), text
        for each in (rules, for_cursor, seams.join_between_calls(rules)):
            assert language_of(each, "abc") == language, text


@pytest.mark.parametrize(
    "text",
    [
        'root ::= x root "a" | "b"\nx ::= ("c" x "c")?',
        'root ::= x? y "a" | "b"\nx ::= "c" x y\ny ::= x* root y "b" | x x | ""',
        'root ::= x\nx ::= y "a" x "a" | "c"\ny ::= x "b" y "b" | "c"? y "a" x "c" | "b"',
    ],
)
def test_the_cursor_gets_no_left_recursion(text):
    rules = gbnf.read(text).rules
    assert loops.left_recursive(rules)
    for_cursor = loops.without_left_recursion(read_grammar(text).rules)
    assert not loops.left_recursive(for_cursor)
    assert language_of(for_cursor, "abc") == language_of(rules, "abc")


def test_lark_has_all_that_earley_parses_and_nothing_that_it_cannot():
    rng, texts = random.Random(1), [text for text in texts_over("ab# ") if len(text) < 5]
    exact = 0
    for _ in range(30):
        text = random_lark(rng)
        try:
            usual, complete = (
                lark.Lark(text, lexer=name, ambiguity="forest")
                for name in ("dynamic", "dynamic_complete")
            )
            language = language_of(read_grammar(text).rules, "ab# ")
        except (lark.GrammarError, ConstraintError):
            continue
        differing = [each for each in texts if parses(usual, each) != (each in language)]
        assert all(each in language and parses(complete, each) for each in differing), text
        exact += not differing
    assert exact > 15


@pytest.mark.parametrize(
    "text",
    [
        'root ::= [^\\n] root | "\\n"',
        'root ::= root "+" root | [0-9]',
        'root ::= "a" b\nb ::= "b" c | ""\nc ::= "c" root | "d" b',
        'root ::= "a" ("," root)*',
        'root ::= "a" ("b" root ws)?\nws ::= "c"*',
        'root ::= "a" ws ("b" root ws)?\nws ::= "c"*',
        'root ::= ws root "b" | "a"\nws ::= "c" ws | ""',
        'start: start "," x | x\nx: "a" x?',
    ],
)
def test_recursion_at_an_end_is_regular(text):
    rules, as_read = read_grammar(text).rules, gbnf.read(text).rules if "::=" in text else None
    assert isinstance(rules[ROOT], Term)
    assert not as_read or language_of(rules, "abc") == language_of(as_read, "abc")


@pytest.mark.parametrize("name", CASES)
def test_words_are_whole_lexemes(name):
    assert seams.for_lexer(read_grammar(CASES[name][0]).rules)


def test_rules_that_double_at_each_level_stay_rules():
    text = "root ::= r0\n" + "".join(f"r{i} ::= r{i + 1} r{i + 1}?\n" for i in range(60))
    assert len(read_grammar(text + 'r60 ::= "a" | "bc"').rules) > 1
