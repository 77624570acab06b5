"""A GBNF grammar means the same on the cursor and on a backend."""

import random

import pytest

from structgen import ConstraintError
from structgen.cfg.reader import read_grammar
from structgen.cfg.rules import regular_rules, trim
from structgen.cfg.writers import as_gbnf, as_lark
from tests.backends.support import (
    accepted,
    allowed,
    compile_on,
    grammar_of,
    mask_ids,
    pool_of,
    small_vocabulary,
)
from tests.cfg.support import random_gbnf, texts_over

END, CALL, STOP, TOOL = range(4)
A, AB = (small_vocabulary().tokens.index(token) for token in (b"a", b"ab"))


def takes(grammar, text):
    matcher, tokens = grammar.matcher(), pool_of(small_vocabulary()).byte_tokens
    return all(matcher.accept_token(tokens[b]) for b in text.encode()) and matcher.is_complete()


def test_random_grammars_keep_their_language_and_agree_on_masks():
    """With the backends' own matchers, in this process."""
    rng, texts = random.Random(0), [text for text in texts_over("abc") if len(text) < 5]
    pool, recursive = pool_of(small_vocabulary()), 0
    for _ in range(60):
        text, language = random_gbnf(rng)
        rules, language = trim(read_grammar(text).rules), language.intersection(texts)
        recursive += len(regular_rules(rules)) < len(rules)
        ours, theirs = (
            grammar_of(grammar=text),
            compile_on(pool, "xgrammar", "gbnf", as_gbnf(rules)),
        )
        assert set(accepted(ours, texts)) == language, text
        assert {each for each in texts if takes(theirs, each)} == language, text
        as_written = compile_on(pool, "guidance", "lark", as_lark(rules))
        assert {each for each in texts if takes(as_written, each)} == language, text
        matchers = ours.matcher(), theirs.matcher()
        for _ in range(6):
            ids = allowed(pool, matchers[1])
            assert mask_ids(matchers[0]) - {END, STOP} == ids, text
            if ids:
                token_id = rng.choice(sorted(ids))
                assert all(matcher.accept_token(token_id) for matcher in matchers)
    assert 5 < recursive < 55


@pytest.mark.parametrize(
    ("text", "good", "bad"),
    [
        ('root ::= word "s" | "(" root ")"\nword ::= [a-z]+', ["cats", "(ss)"], ["s", "cat"]),
        ('root ::= n n | "(" root ")"\nn ::= [0-9]+', ["12", "(123)"], ["1"]),
        ('root ::= "a" "bd" | "abc" | "(" root ")"', ["abd", "abc"], ["ab"]),
        ('root ::= "#" # a comment\n  "\\x00\\u00e9" .', ["#\0é\n", "#\0é🦉"], ["#é\n", "#\0é"]),
        ('root ::= | "a"\r\n  | my-rule\r\nmy-rule ::= [-\\]^/]{2}', ["", "a", "]/"], ["-", "b"]),
        ("\ufeffroot ::= [^a]", ["b", "\ud7ff"], ["a", b"\xed\xa0\x80", b"\xff"]),
        ('root ::= start Start\nstart ::= "a"\nStart ::= "b"', ["ab"], ["aa"]),
        ('root ::= [^\\-<]+ "-" [a\\-c]', ["xy-c", "xy--"], ["xy-b"]),
        ('root ::= sum\nsum ::= [0-9]+ | two\ntwo ::= sum "*" sum', ["2*30*4"], ["2*"]),
        ('root ::= .* "]" | "[" root "]]"', ["a]b]", "[]]]"], ["]a"]),
        ('root ::= "a"{2, -1} x\nx ::= "b" (=([ ]* [,]))', ["aaab"], ["ab", "aab,"]),
        ('root ::= Regex("^(\\?=.*1)[a-z1]{2}$") "."', ["a1."], ["ab."]),
        ('root ::= Regex("a.", json_string=true)', ["ab", 'a\\"'], ['a"', "a\\"]),
    ],
)
def test_language(route, text, good, bad):
    assert accepted(grammar_of(grammar=text, **route), good + bad) == good


def test_a_rule_that_cannot_finish_is_never_entered(route):
    grammar = grammar_of(grammar='root ::= "a" | "y" loop\nloop ::= "y" loop', **route)
    assert mask_ids(grammar.matcher()) == {A}


@pytest.mark.parametrize("nested", ["", ' | "(" root ")"'])
@pytest.mark.parametrize("token", ["<[1]>", "<|call|>", "Token(1)", '"<|call|>"'])
def test_a_special_token_is_allowed_where_it_is_named(route, token, nested):
    grammar = grammar_of(grammar=f'root ::= "a" {token} [a-z]+{nested}', **route)
    assert grammar.special_tokens == {CALL: b"<|call|>"}
    matcher = grammar.matcher()
    for taken, special in [(A, set()), (CALL, {CALL}), (A, set()), (END, {END, STOP})]:
        assert mask_ids(matcher) & set(range(5)) == special
        assert matcher.accept_token(taken)


@pytest.mark.parametrize("nested", ["", ' | "(" root ")"'])
@pytest.mark.parametrize("token", ["<|stop|>", '"<|stop|>"', '("x" | "<|stop|>")'])
def test_an_end_token_that_is_named_last_ends_the_output(route, token, nested):
    matcher = grammar_of(grammar=f"root ::= [a-z]+ {token}{nested}", **route).matcher()
    assert STOP not in mask_ids(matcher)
    assert matcher.accept_token(A)
    assert STOP in mask_ids(matcher)
    assert matcher.accept_token(STOP)
    assert matcher.is_terminated()


def test_any_token_but_one(route):
    matcher = grammar_of(grammar='root ::= !<|call|>* <|call|> "a"', **route).matcher()
    text = {i for i, token in enumerate(small_vocabulary().tokens) if token}
    for token_id in (AB, max(text), CALL):
        assert mask_ids(matcher) == text | {CALL}
        assert matcher.accept_token(token_id)
    assert mask_ids(matcher) == {A}


def test_a_text_token_by_id_is_that_token_and_not_its_text(route):
    matcher = grammar_of(grammar=f'root ::= <[{AB}]> "a" | "(" root ")"', **route).matcher()
    assert not matcher.accept_token(A)
    assert matcher.accept_token(AB)
    assert mask_ids(matcher) == {A}


def test_a_rule_with_options_goes_to_xgrammar():
    grammar = grammar_of(grammar="root[max_tokens=2] ::= [a-z]*")
    matcher = grammar.matcher()
    assert grammar.backend == "xgrammar"
    for _ in range(2):
        assert AB in mask_ids(matcher)
        assert matcher.accept_token(AB)
    assert mask_ids(matcher) == {END, STOP}
    with pytest.raises(ConstraintError, match=r"line 1, column 1: a rule has options.*'xgrammar'"):
        grammar_of(grammar="root[max_tokens=2] ::= [a-z]*", backend="guidance")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('root ::= "a"\nother ::= missing', "line 2, column 11: rule 'missing' is not defined"),
        ('root ::= "a', "line 1, column 10: '\"' is not closed"),
        ('root ::= ("a"', "not closed"),
        ('root ::= "a")', "line 1, column 13"),
        ("root ::= [z-a]", "runs backwards"),
        ('root ::= "a"{3,2}', "wrong way round"),
        ('root ::= "\\q"', "not an escape"),
        ('root ::= "a"\nroot ::= "b"', "defined twice"),
        ('main ::= "a"', "no rule named 'root'"),
        ('root ::= "a" root', "can never finish"),
        ("root ::= <|nothing|>", r"no token '<\|nothing\|>'"),
        ("root ::= " + "(" * 5000, "nests too deeply"),
    ],
    ids=lambda value: value[:30],
)
def test_errors_name_the_cause(route, text, message):
    with pytest.raises(ConstraintError, match=message):
        grammar_of(grammar=text, **route)
