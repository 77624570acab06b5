"""A GBNF grammar means the same on each backend, whatever its lexer would prefer."""

import itertools
import random

import pytest

from structgen.cfg import gbnf, lark
from structgen.errors import ConstraintError
from tests.backends.support import allowed, compile_on, pool_of, small_vocabulary

BACKENDS = ["guidance", "xgrammar"]
LONGEST = 5
TEXTS = ["".join(t) for size in range(LONGEST + 1) for t in itertools.product("abc", repeat=size)]


def accepts(grammar, text):
    matcher, tokens = grammar.matcher(), pool_of(small_vocabulary()).byte_tokens
    data = text if isinstance(text, bytes) else text.encode()
    return all(matcher.accept_token(tokens[byte]) for byte in data) and matcher.is_complete()


def joined(first, second):
    return {a + b for a in first for b in second if len(a) + len(b) <= LONGEST}


def random_rule(rng, depth):
    """A rule's text, and the function from the rules' short texts to its own."""
    if depth == 0 or rng.random() < 0.15:
        if rng.random() < 0.3:
            name = rng.choice(["root", "x", "y"])
            return name, lambda known: known[name]
        text, members = rng.choice(
            [('"a"', ["a"]), ('"b"', ["b"]), ('"c"', ["c"]), ('"ab"', ["ab"]), ("[bc]", ["b", "c"])]
        )
        return text, lambda known: set(members)
    (left, first), (right, second) = random_rule(rng, depth - 1), random_rule(rng, depth - 1)
    choice = rng.random()
    if choice < 0.4:
        return f"{left} {right}", lambda known: joined(first(known), second(known))
    if choice < 0.65:
        return f"({left} | {right})", lambda known: first(known) | second(known)
    count, least, most = rng.choice([("*", 0, 6), ("+", 1, 6), ("?", 0, 1), ("{2,3}", 2, 3)])

    def repeated(known):
        powers = itertools.accumulate([first(known)] * most, joined, initial={""})
        return set().union(*list(powers)[least:])

    return f"({left}){count}", repeated


def random_grammar(rng):
    rules = {name: random_rule(rng, 3) for name in ("root", "x", "y")}
    known = {name: set() for name in rules}
    while known != (known := {name: texts(known) for name, (_, texts) in rules.items()}):
        pass
    return "\n".join(f"{name} ::= {text}" for name, (text, _) in rules.items()), known["root"]


def test_random_grammars_keep_their_language_and_agree_on_masks():
    rng, pool = random.Random(0), pool_of(small_vocabulary())
    with_loops = 0
    for _ in range(150):
        text, language = random_grammar(rng)
        if not language:
            continue
        with_loops += "LOOP" in lark.write(gbnf.parse(text))
        grammars = [compile_on(pool, backend, "gbnf", text) for backend in BACKENDS]
        for grammar in grammars:
            assert {each for each in TEXTS if accepts(grammar, each)} == language, text
        matchers = [grammar.matcher() for grammar in grammars]
        for _ in range(6):
            first, second = (allowed(pool, matcher) for matcher in matchers)
            assert first == second, text
            if first:
                token_id = rng.choice(sorted(first))
                assert all(matcher.accept_token(token_id) for matcher in matchers)
    assert with_loops > 5


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("text", "good", "bad"),
    [
        ('root ::= word "s" | "(" root ")"\nword ::= [a-z]+', ["cats", "(ss)"], ["s", "cat"]),
        ('root ::= n n | "(" root ")"\nn ::= [0-9]+', ["12", "(123)"], ["1"]),
        ('root ::= "a" "bd" | "abc" | "(" root ")"', ["abd", "abc"], ["ab"]),
        ('root ::= "#" # a comment\n  "\\x00\\u00e9" .', ["#\0é\n", "#\0é🦉"], ["#é\n", "#\0é"]),
        ('root ::= | "a"\r\n  | my-rule\r\nmy-rule ::= [-\\]^/]{2}', ["", "a", "]/"], ["-", "b"]),
        ("root ::= [^a]", ["b", "\ud7ff"], ["a", b"\xed\xa0\x80", b"\xff"]),
        ('root ::= start Start\nstart ::= "a"\nStart ::= "b"', ["ab"], ["aa"]),
    ],
)
def test_language(backend, text, good, bad):
    grammar = compile_on(pool_of(small_vocabulary()), backend, "gbnf", text)
    assert [each for each in good + bad if accepts(grammar, each)] == good


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_rule_that_cannot_finish_is_never_entered(backend):
    pool = pool_of(small_vocabulary())
    grammar = compile_on(pool, backend, "gbnf", 'root ::= "x" | "y" loop\nloop ::= "y" loop')
    assert allowed(pool, grammar.matcher()) == {pool.byte_tokens[ord("x")]}


def test_the_inside_of_a_json_string_is_one_lexeme():
    text = r"""
    root ::= string | "[" root ("," root)* "]" | "{" string ":" root "}"
    string ::= "\"" ([^"\\] | "\\" ["\\n])* "\""
    """
    assert "LOOP" in lark.write(gbnf.parse(text))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('root ::= "a"\nother ::= missing', "line 2, column 11: rule 'missing' is not defined"),
        ('root ::= "a', "line 1, column 10: '\"' is not closed"),
        ('root ::= ("a"', "not closed"),
        ("root ::= [z-a]", "runs backwards"),
        ('root ::= "a"{3,2}', "wrong way round"),
        ('root ::= "\\q"', "not an escape"),
        ('root ::= "a"\nroot ::= "b"', "defined twice"),
        ('main ::= "a"', "no rule named 'root'"),
        ('root ::= "a" root', "can never finish"),
    ],
)
@pytest.mark.parametrize("backend", BACKENDS)
def test_errors_name_the_cause(backend, text, message):
    with pytest.raises(ConstraintError, match=message):
        compile_on(pool_of(small_vocabulary()), backend, "gbnf", text)
