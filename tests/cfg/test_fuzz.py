"""Whatever the text, the readers give rules that every route can take, or a `ConstraintError`."""

import random
import re
from contextlib import suppress

import pytest

from benchmarks.grammars import JSON_BY_RECURSION, JSON_IN_LARK
from structgen import ConstraintError, GuidedDecodingParams
from structgen.cfg import lark, rules
from structgen.cfg.reader import read_grammar
from structgen.cfg.writers import as_gbnf
from structgen.cursor.source import parse_constraint
from structgen.grammar.recursive.named_tokens import TokenNames
from structgen.limits import Limits
from structgen.regex.terms import Term
from tests.cfg.support import NoTokens

SEEDS = {
    "gbnf": [
        JSON_BY_RECURSION,
        'root ::= x{0, -1} (=("a")) | !<|a|> <[1-3,7]> root . # end\nx ::= [^\\x00-\\u00e9] root?',
        'root ::= Regex("(a|b)+\\\\d", json_string=true) Token(1, 2) | root root | "(" root ")"',
    ],
    "lark": [
        JSON_IN_LARK,
        'start: _l{a, "x"} | B~1..3 <[^4]>\n_l{p, q}: p | p q _l{p, q} -> n\na.2: "a".."c" "k"i\n'
        "B: /'.*?(?<!\\\\)'/ | C+\nC: /[a-z]\\d/i\n%extend a: start\n%ignore /#.*/\n%ignore \" \"",
        'start: t* T %json {"type": "null"}\nt[lazy]: T "<f"\nT: /[a-z<]*/ & ~("a" "b")',
    ],
}
SCRAPS = [
    *"()[]{}|*+?\"'/\\:<>#%^$-.,~&@!=\n\r\0é",
    *[
        "::=",
        "root",
        "start",
        "T",
        '""',
        "//",
        "{9999}",
        "{0}",
        "{2,1}",
        "\\U99999999",
        "[^]",
        "..",
    ],
    *["<[9-0]>", "<[*]>", "(" * 40, "(=", "\\ud800", "(?=a)", "(?<!b)", "\\b", "*?", "(?i)", "~-1"],
    *["%import common.WS", "%import python.NAME", "%override", "%json", "[suffix=T]", "Regex("],
]


def spoilt(text, rng):
    pieces = re.findall(r"\w+|.", text, re.DOTALL)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(pieces))
        pieces[at : at + rng.choice([0, 0, 1, 3])] = [
            rng.choice(rng.choice([SCRAPS, pieces, [""]]))
        ]
    return "".join(pieces)


def take_every_route(text):
    grammar = read_grammar(text).rules
    constraint = GuidedDecodingParams(grammar=text).constraint()
    parse_constraint(constraint, Limits(), NoTokens(None)).start().completion()
    if all(
        isinstance(x, rules.Ref) or (isinstance(x, Term) and x.plain)
        for x in rules.all_leaves(grammar)
    ):
        assert read_grammar(as_gbnf(rules.trim(grammar))).rules


@pytest.mark.parametrize("syntax", SEEDS)
def test_rules_or_a_constraint_error(syntax, cases=150, seed=0):
    rng, read = random.Random(seed), 0
    for text in SEEDS[syntax]:
        take_every_route(text)
    for _ in range(cases):
        text = spoilt(rng.choice(SEEDS[syntax]), rng)
        names = TokenNames(None)
        with suppress(ConstraintError):
            lark.prepare(text, names.token, names.ranges)
        with suppress(ConstraintError):
            take_every_route(text)
            read += 1
    assert cases // 20 < read < cases * 9 // 10
