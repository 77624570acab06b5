"""Small random grammars, and every short text of a grammar's rules."""

import itertools
import re

import lark

from structgen.cfg.rules import ROOT, Concat, Either, Ref, Repeat
from structgen.grammar.recursive.named_tokens import TokenNames
from structgen.regex.automaton import Automaton

LONGEST = 5


class NoTokens(TokenNames):
    ends = {}  # noqa: RUF012


def texts_over(alphabet):
    sizes = range(LONGEST + 1)
    return ["".join(text) for size in sizes for text in itertools.product(alphabet, repeat=size)]


def joined(first, second):
    return {a + b for a in first for b in second if len(a) + len(b) <= LONGEST}


def repeated(texts, low, high):
    powers = itertools.accumulate([texts] * int(min(high, LONGEST + 1)), joined, initial={""})
    return set().union(*list(powers)[low:])


def fixed_point(functions):
    known = {name: set() for name in functions}
    while known != (known := {name: texts(known) for name, texts in functions.items()}):
        pass
    return known


def language_of(rules, alphabet):
    """By brute force over the rules as they were read."""
    texts, matched = texts_over(alphabet), {}

    def of(expr, known):
        match expr:
            case Ref(name):
                return known[name]
            case Concat(parts):
                return [*itertools.accumulate((of(part, known) for part in parts), joined)][-1]
            case Either(parts):
                return set().union(*(of(part, known) for part in parts))
            case Repeat(part, low, high):
                return repeated(of(part, known), low, high)
        if expr not in matched:
            matched[expr] = set(filter(Automaton(expr).matches, texts))
        return matched[expr]

    return fixed_point({name: lambda known, b=body: of(b, known) for name, body in rules.items()})[
        ROOT
    ]


def _random_rule(rng, depth):
    """A rule's text, and the function from the rules' short texts to its own."""
    if depth == 0 or rng.random() < 0.15:
        if rng.random() < 0.35:
            name = rng.choice(["root", "x", "y"])
            return name, lambda known: known[name]
        text, members = rng.choice(
            [('"a"', ["a"]), ('"b"', ["b"]), ('"c"', ["c"]), ('"ab"', ["ab"]), ("[bc]", ["b", "c"])]
        )
        return text, lambda known: set(members)
    (left, first), (right, second) = _random_rule(rng, depth - 1), _random_rule(rng, depth - 1)
    choice = rng.random()
    if choice < 0.45:
        return f"{left} {right}", lambda known: joined(first(known), second(known))
    if choice < 0.7:
        return f"({left} | {right})", lambda known: first(known) | second(known)
    count, low, high = rng.choice([("*", 0, 6), ("+", 1, 6), ("?", 0, 1), ("{2,3}", 2, 3)])
    return f"({left}){count}", lambda known: repeated(first(known), low, high)


def random_gbnf(rng):
    """A grammar over a, b and c, and its short texts. It has at least one."""
    while True:
        rules = {name: _random_rule(rng, 3) for name in ("root", "x", "y")}
        if language := fixed_point({name: rule[1] for name, rule in rules.items()})["root"]:
            return "\n".join(f"{name} ::= {rule[0]}" for name, rule in rules.items()), language


_TERMINALS = [
    '"a"',
    '"b"',
    '"ab"',
    '"#"',
    "/a+/",
    "/[ab]+/",
    "/ab*/",
    "/b+a?/",
    "/#.*?b/",
    "/a{1,2}/",
]
_IGNORED = ["", "", '%ignore " "', "%ignore / +/", '%ignore " "\n%ignore /#[ab]*/']


def random_lark(rng):
    """A grammar over a, b, # and the space."""

    def body(depth):
        if depth == 0 or rng.random() < 0.2:
            return rng.choice(["start", "x"] if rng.random() < 0.3 else _TERMINALS)
        shape = rng.choice(["{} {}", "{} {}", "{} {}", "({} | {})", "({})*", "({})+", "[{}]"])
        return shape.format(body(depth - 1), body(depth - 1))

    return f"start: {body(2)} | {body(1)}\nx: {body(2)}\n{rng.choice(_IGNORED)}\n"


def parses(judge, text):
    try:
        judge.parse(text)
    except lark.UnexpectedInput:
        return False
    return True


def gbnf_as_lark(text):
    """For the GBNF in benchmarks/languages. Each terminal is a literal or one character, so that
    no lexer can change the language.
    """

    def piece(match):
        if match["set"]:
            return "/" + match[0].replace("/", "\\/") + "/"
        if match["name"]:
            return "start" if match[0] == "root" else match[0].replace("-", "_")
        return ":" if match[0] == "::=" else match[0]

    pieces = r'"(?:[^"\\]|\\.)*"|(?P<set>\[(?:[^\]\\]|\\.)*\])|(?P<name>[a-z][\w-]*)|::='
    return re.sub(pieces, piece, re.sub(r"(?m)^#.*", "", text))
