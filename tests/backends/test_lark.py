"""A Lark grammar means what the `lark` package's Earley parser means, wherever it runs."""

import json
import random

import jsonschema
import lark
import pytest

from structgen import ConstraintError, ConstraintWarning, GuidedDecodingParams
from structgen.grammar import check_constraint
from tests.backends.support import (
    accepted,
    grammar_of,
    mask_ids,
    random_output,
    small_vocabulary,
)
from tests.cfg.support import parses

END, CALL, STOP, TOOL = range(4)
A = small_vocabulary().tokens.index(b"a")
UNIQUE = {"type": "array", "items": {"enum": ["a", "b"]}, "uniqueItems": True}

JUDGED = {
    "a longer terminal starts alike": (
        'start: SPAN | NUM "-ish"\nSPAN: /[0-9]+-[0-9]+d/\nNUM: /[0-9]+/',
        ["3-5d", "3-ish", "3-"],
    ),
    "range": ('start: NUM ".." NUM\nNUM: /[0-9]+(\\.[0-9]+)?/', ["1..2", "1.5..2", "1...2"]),
    "markers": ('start: "<p>" CHAR+ "</p>"\nCHAR: /./', ["<p>a <b></b></p>", "<p>a", "<p></p>"]),
    "priority": (
        'start.2: NAME (REM NAME)*\nREM.-2: "%rem"\nNAME: /[a-z]+/\n%ignore " "',
        ["a %rem b", "a %rem"],
    ),
    "template": (
        'start: "(" _list{bit, ";"} ")" twice{_list, "x"}\nbit: "on" | "off" -> no\n'
        '_list{item, gap}: item | item gap _list{item, gap}\ntwice{of, it}: of{it, ","}~2',
        ["(on;off)xx,x", "(on;)xx", "(on)x"],
    ),
    "ignored at both ends": (
        'start: "let" CNAME "=" INT ";"\n%import common (CNAME, INT, WS)\n%ignore WS',
        [" let a = 1;\n", "leta=1;", "let = 1;", "let a b=1;"],
    ),
    "a name takes in the word after it": (
        'start: "if" e "then" e\ne: NAME | "(" e ")"\nNAME: /[a-z]+/\n%ignore " "',
        ["if a then b", "if(a)thenb", "ifa then(b)", "if athen b"],
    ),
    "a comment runs to the end of its line": (
        'start: "(" start* ")"\n%import common (WS, SH_COMMENT, C_COMMENT)\n'
        "%ignore WS\n%ignore SH_COMMENT\n%ignore C_COMMENT",
        ["(# a)\n)#", "(# a)", "(/* ) */())", "(/* */ */)"],
    ),
    "the usual string": (
        'start: S | "[" start "]"\n%import common.ESCAPED_STRING -> S',
        ['"a\\"b"', '["\\\\"]', '"a"b"', '"a\\"', '"\n"'],
    ),
    "a lazy repeat ends at its first match": (
        "start: TEXT\nTEXT: /'.*?(?<!\\\\)'[0-9]*/ | /[a-z]+/",
        ["'it\\'s'12", "abc", "'a'b'", "'open"],
    ),
    "Python's classes": (
        'start: /\\w+/ /\\s/ /\\d/ /./ "ß"i? /a.c/is?',
        ["é春\u3000٣\r", "a 1xA\nC", "a 1\n", "-"],
    ),
    "look-around": (
        'start: NAME "=" /\\b[0-9]+(?!;)/ /[;.]/\nNAME: /(?!if\\b)[a-z]+/',
        ["iffy=1.", "if=1.", "a=1;"],
    ),
    "a keyword's boundary": (
        'start: /not\\b/ start | /no(?![a-z])/ start | "(" start ")" | /[a-z1]/\n%ignore " "',
        ["not a", "not(no1)", "nota", "noa", "not1"],
    ),
    "layout": (
        '\r\n?start: a // one\r\n\r\n  // two\r\n  | ["b".."d"] "\\x41\\d" \\\n "\\""\r\n'
        '!a: "a"~2..3\n%extend a: "z"\nB: "q"\n%override B: "r"',
        ["aa", "z", 'cA\\d"', "a"],
    ),
}


@pytest.mark.parametrize(("text", "samples"), JUDGED.values(), ids=JUDGED)
def test_lark_is_the_judge(route, text, samples):
    judge, grammar = lark.Lark(text), grammar_of(grammar=text, **route)
    good = [sample for sample in samples if parses(judge, sample)]
    assert good and good != samples
    assert accepted(grammar, samples) == good
    rng = random.Random(0)
    walks = [random_output(grammar, small_vocabulary(), rng, likes=b"\"');>]\n") for _ in range(6)]
    outputs = [walk.decode() for walk in walks if walk is not None]
    assert outputs or "CHAR" in text
    assert [output for output in outputs if not parses(judge, output)] == []


@pytest.mark.parametrize(
    ("text", "good", "bad"),
    [
        ('start: "#" word\nword: "o\'er" | "ne\'er"', ["#o'er", "#ne'er"], ["o'er", "#"]),
        ("// it's <x> ::= y\nstart: \"a ::= <b>\" /<c>'/", ["a ::= <b><c>'"], ["a"]),
        ("answer: 'say \"' word\nword: 'it\\'s'", ["say \"it's"], ["it's"]),
        ('start: "x" %json {"type": "boolean", "title": "<it\'s>"}', ["xtrue"], ["x1"]),
        ('start: /.*/ "end" | "(" start ")"', ["the end", "(end)"], ["end."]),
        ('start: "<a>" /.+?/ "</a>"', ["<a>text</a>"], ["<a></a>"]),
        ('start: /^[0-9]|10$/ my-rule{2,}\nmy-rule: "" "!"', ["10!!"], ["1!"]),
        ('start: A "."\nA: /[a-z]+/ & ~/.*aa.*/', ["aba."], ["baab."]),
        ('start: a "!"\na[suffix="."]: /.*/\n%llguidance {}', ["ab.!"], ["a.b.!"]),
    ],
)
def test_what_other_dialects_add(route, text, good, bad):
    assert accepted(grammar_of(grammar=text, **route), good + bad) == good


def test_free_text_stops_at_a_lazy_trigger(route):
    text = f"""
        start: call* TEXT
        TEXT: /(.|\\n)*/
        head[lazy]: TEXT "<f"
        call: head "=a>" %json {json.dumps(UNIQUE)} "</f>"
    """
    good, bad = ["", 'hi <f=a>["a"]</f> <b'], ["hi <f", '<f=a>["a","a"]</f>', "<f=b>[]</f>"]
    assert accepted(grammar_of(grammar=text, **route), good + bad) == good


@pytest.mark.parametrize(
    "schema", [UNIQUE, {"oneOf": [{"enum": ["a", "b"]}, {"enum": ["b", "1"]}]}]
)
def test_json_is_exact_beside_recursion(route, schema):
    text = f'start: start "+" start | "(" start ")" | %json {json.dumps(schema)}'
    grammar, rng = grammar_of(grammar=text, **route), random.Random(0)
    assert not accepted(grammar, ['(["a","a"])', '("b")'])
    walks = [random_output(grammar, small_vocabulary(), rng, likes=b'"])') for _ in range(8)]
    values = [part.strip(b"() \t\r\n") for walk in walks if walk for part in walk.split(b"+")]
    assert values
    for value in values:
        jsonschema.validate(json.loads(value), schema)


def test_json_that_only_a_backend_could_run_is_refused_unless_it_is_plain():
    text = 'start: t "." %json {}\nt[max_tokens=3]: /[a-z]*/'
    plain = {"type": "array", "items": {"enum": ["a", "b"]}}
    grammar = grammar_of(grammar=text.format(json.dumps(plain)))
    assert accepted(grammar, ['a.["a"]', 'a.["c"]']) == ['a.["a"]']
    for each in (
        text.format(json.dumps(UNIQUE)),
        json.dumps({"grammars": [{"json_schema": UNIQUE}]}),
    ):
        with pytest.raises(ConstraintError, match="uniqueItems"):
            grammar_of(grammar=each)


def test_look_around_past_a_terminal_is_a_warning_if_not_strict():
    text = 'start: "(" start ")" | /[a-z]+(?=\\))/'
    with pytest.warns(ConstraintWarning, match="look-around"):
        grammar = grammar_of(grammar=text, strict=False)
    assert accepted(grammar, ["(of)", "of", "(1)"]) == ["(of)", "of"]


def test_a_grammar_that_is_left_to_a_greedy_lexer_warns():
    with pytest.warns(ConstraintWarning, match="column 8: %regex .* 'guidance' and its lexer"):
        grammar = grammar_of(grammar='start: %regex {"substring_words": "a b"}')
    assert accepted(grammar, ["a b", "b a"]) == ["a b"]


@pytest.mark.parametrize(
    ("name", "token_id"), [("<|call|>", CALL), ("<[1]>", CALL), ("<[TOOL]>", TOOL)]
)
def test_a_special_token_is_allowed_where_it_is_named(route, name, token_id):
    params = {"grammar": f'start: /[^"]+/ {name} /[^"]/', **route}
    grammar = grammar_of(**params)
    assert check_constraint(GuidedDecodingParams(**params).constraint()).backend == grammar.backend
    assert list(grammar.special_tokens) == [token_id]
    matcher = grammar.matcher()
    for taken, special in [(A, set()), (token_id, {token_id}), (A, set()), (END, {END, STOP})]:
        assert mask_ids(matcher) & set(range(5)) == special
        assert {i for i in range(5) if matcher.validate_tokens([i])} == special
        assert matcher.accept_token(taken)
    matcher.rollback(3)
    assert matcher.accept_token(token_id)


def test_a_special_token_stands_for_its_name_in_quotes(route):
    matcher = grammar_of(grammar='start: "<|call|>" /[a-z]+/ "[TOOL]"', **route).matcher()
    for token_id in (CALL, A, TOOL, END):
        assert token_id in mask_ids(matcher)
        assert matcher.accept_token(token_id)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("start: <|nothing|>", r"no token '<\|nothing\|>'"),
        ("start: <[99999]>", "no token 99999"),
        ("start: <[0-999999999]>", "token 999999999"),
        ("start: NUMBER", "'NUMBER' is not defined; add %import common.NUMBER"),
        ("start: [a-z]+", "column 9: 'a-z' is not defined; a character class goes between"),
        ("start: [0-9]+", "column 9: a character class goes between slashes"),
        ('start: [^"]', "column 9: a character class goes between slashes"),
        ('Start: "a"', "begin with start: in lower case"),
        ("start: missing", "line 1, column 8: 'missing' is not defined"),
        ('start: "a" (', "line 1, column 13: expected"),
        ("start: start", "no text matches"),
        ("start: A\nA: A", "holds itself"),
        ("start: A\nA: /(a)\\1/", "line 2, column 4: in A, back-references"),
        ("start: A\n%declare A", "has no text.* indentation"),
        ("start: a\n%import .secrets.a", "no file is read"),
        ('start: a{"x"}\na{p}: p | a{a{p}}', "templates are filled in|nests too deeply"),
        ('start: "(" start ")" | /a(?!bc)/', r"look-around in /a\(.*line 1, column 24"),
        ('start: "(" start ")" | N\nN: /a(?=\\))/', r"look-around in N \(Lark line 2"),
        ('start: %json {"minLength": -1}', "column 8: in %json, at /minLength"),
    ],
)
def test_errors_name_the_cause(route, text, message):
    with pytest.raises(ConstraintError, match=message):
        grammar_of(grammar=text, **route)
