"""The order of keys, and keys and values that are written with escapes."""

import itertools
import json
import random
import re

import pytest

from benchmarks.judge import judge_of
from structgen import GuidedDecodingParams, Vocabulary, compile_grammar
from tests import toy
from tests.grammar.examples import BOOLEAN, STRING, array, record
from tests.walks import draw_token

NULL = {"type": "null"}
ODD = ["Malm", "Malmö", "a/b", "🦉", 'q"\\\n', "<é>", "é", "\x7f\x01"]


def optional(names, value=NULL, **keywords):
    return {"type": "object", "properties": dict.fromkeys(names, value), **keywords}


def spellings(document):
    """As `json.dumps`, PHP, Go and .NET write it."""
    plain, escaped = json.dumps(document, ensure_ascii=False), json.dumps(document)
    html_safe = escaped.replace("<", "\\u003c").replace(">", "\\u003e")
    upper = re.sub(r"(?<=\\u)[0-9a-f]{4}", lambda digits: digits[0].upper(), html_safe)
    long = upper.replace("\\n", "\\u000A").replace('q\\"', "q\\u0022")
    return [text.encode() for text in (plain, escaped.replace("/", "\\/"), html_safe, long)]


def escape_vocabulary():
    words = [
        *(r"\/", r'\/"', r"\u00e9", r'\u00E9"', r'e9"', r'9":', r'9","', r"00", r"\uD83E", r"a\u"),
        *(r',"\u', ',"\\', r'","\u00e', '","é"', '","/"', ',"é', '"k1', ',"k1', 'k2":', "null,"),
        *(r',"k3":null,"k', r'null,"k2', r'4":null,"k4', r'4":null}', "true}", "false},{"),
    ]
    tokens = dict.fromkeys([*toy.vocabulary().tokens[:-1], *map(str.encode, words)])
    return Vocabulary([*tokens, None], [len(tokens)])


VOCABULARY = escape_vocabulary()


def check_walks(schema, count, steps, **options):
    """Outputs of one grammar, so that a mask which is wrongly shared shows."""
    grammar = compile_grammar(GuidedDecodingParams(json=schema, **options), VOCABULARY)
    rng, judge = random.Random(0), judge_of(schema)
    long_ids = [i for i, token in enumerate(VOCABULARY.tokens) if not token or len(token) > 1]
    tried = [*long_ids, *b'"\\/u,]}09aeEfk12\xc3\xa9\xf0 ']
    for _ in range(count):
        matcher, token_ids = grammar.matcher(), []
        while len(token_ids) < steps and not matcher.is_terminated():
            mask, text = matcher.mask(), VOCABULARY.decode(token_ids)
            wrong = [i for i in tried if (i in mask) != bool(matcher.validate_tokens([i]))]
            assert not wrong, (text, [VOCABULARY.tokens[i] for i in wrong])
            assert not mask.is_empty(), text
            favoured = [i for i in tried if i in mask and (VOCABULARY.tokens[i] or b"x").strip()]
            token_id = draw_token(mask.words, VOCABULARY, rng, 0.1)
            token_ids.append(rng.choice(favoured) if favoured and rng.random() < 0.6 else token_id)
            assert matcher.accept_token(token_ids[-1]), text
        if matcher.is_terminated():
            assert judge(VOCABULARY.decode(token_ids)) == ("valid", "")


@pytest.mark.parametrize("required", ["", "b", "ac", "bd", "abcd"])
def test_a_key_follows_the_required_keys_declared_before_it(required):
    grammar = toy.compiled(optional("abcd", required=list(required)))
    for size in range(5):
        for keys in itertools.permutations("abcd", size):
            waits = (r < key and r not in keys[:i] for i, key in enumerate(keys) for r in required)
            expected = set(required) <= set(keys) and not any(waits)
            assert toy.under_masks(grammar, toy.data_of(dict.fromkeys(keys))) == expected, keys


@pytest.mark.parametrize(
    "schema",
    [
        optional(["k1", "k12", "k2", "k3", "k4", "k44", "é", "éa", "z", "y"]),
        optional(["k1", "k2", "k3", "b", "k4", "é", "z"], required=["b", "k4"]),
        optional(["k1", "k2", "k3", "k4", "y", "z"], minProperties=2, maxProperties=4),
        optional([f"{start}{n}" for n in range(40) for start in ("k", "é")], required=["é38"]),
        optional(["k1", "k2", "é", "/"], additionalProperties=NULL),
    ],
)
def test_masks_are_exact_whichever_keys_were_written(schema):
    check_walks(schema, 5, 40, disable_any_whitespace=True)


def test_masks_inside_values_do_not_depend_on_the_optional_keys_so_far():
    names, rng = [f"key{number}" for number in range(200)], random.Random(0)
    grammar = toy.compiled(optional(names, STRING))
    keys = set()
    for _ in range(20):
        text = json.dumps(dict.fromkeys([*rng.sample(names[1:], 9), "key0"], "x"))
        keys.add(toy.after(grammar, text[:-2])._recognizer.state.key)
    assert len(keys) == 1


def test_each_of_many_optional_keys_comes_once_in_any_order():
    names = [f"{word}{number}" for number in range(60) for word in ("a", "ab", "é")]
    grammar = toy.compiled(optional(names))
    random.Random(0).shuffle(names)
    text = json.dumps(dict.fromkeys(names))
    assert toy.under_masks(grammar, text.encode())
    assert ord(",") not in toy.after(grammar, text[:-1]).mask()
    assert not toy.under_masks(grammar, text.replace(json.dumps(names[99]), '"a1"').encode())


@pytest.mark.parametrize(
    ("schema", "document"),
    [
        (array({"enum": ODD}), ODD),
        (array({"enum": ODD}, uniqueItems=True), ODD),
        (array(STRING, uniqueItems=True), ODD),
        (array({**STRING, "maxLength": 5}, uniqueItems=True), ODD),
        (record(**dict.fromkeys(ODD, NULL)), dict.fromkeys(ODD)),
        ({"additionalProperties": NULL}, dict.fromkeys(ODD)),
        ({"propertyNames": {"enum": ODD}}, dict.fromkeys(ODD)),
        ({"const": {"é": [ODD, {"🦉": "/"}]}}, {"é": [ODD, {"🦉": "/"}]}),
        (array(record(é=STRING), uniqueItems=True), [{"é": word} for word in ODD]),
    ],
)
def test_text_can_be_written_with_escapes(schema, document):
    grammar = toy.compiled(schema)
    for text in spellings(document):
        assert toy.under_masks(grammar, text), text


@pytest.mark.parametrize(
    ("schema", "template"),
    [
        (array({"enum": ODD}, uniqueItems=True), b"[%s,%s]"),
        (array(STRING, uniqueItems=True), b"[%s,%s]"),
        (array({**STRING, "maxLength": 5}, uniqueItems=True), b"[%s,%s]"),
        ({"type": "array", "uniqueItems": True}, b"[[%s],[%s]]"),
        ({"type": "object"}, b"{%s:1,%s:1}"),
        (optional(ODD, True, additionalProperties=True), b"{%s:1,%s:1}"),
    ],
)
def test_another_spelling_is_still_a_repeat(schema, template):
    grammar = toy.compiled(schema)
    for word in ODD:
        for pair in itertools.product(set(spellings(word)), repeat=2):
            assert not toy.under_masks(grammar, template % pair), pair


@pytest.mark.parametrize(
    "schema",
    [
        array({"enum": ODD}, uniqueItems=True, minItems=7),
        array(STRING, uniqueItems=True),
        array({**STRING, "maxLength": 1}, uniqueItems=True, minItems=9),
        array({**STRING, "pattern": "^[é/]{1,2}$"}, uniqueItems=True, minItems=6),
        {"patternProperties": {"^[é/]$": NULL}, "properties": {"é": NULL}, "minProperties": 2},
        array(record(é={"enum": ["é", "/"]}), uniqueItems=True, minItems=2),
    ],
)
def test_masks_are_exact_among_escapes(schema):
    check_walks(schema, 3, 40, disable_any_whitespace=True)


@pytest.mark.parametrize("whitespace", ["", " ?", "\n "])
@pytest.mark.parametrize(
    "item",
    [
        optional("ab", BOOLEAN),
        {"enum": [{"a": 1, "b": [2, 10]}, {"a": 1, "b": [2, 1]}, {"a": 1}]},
        record(a={"enum": [1, 10, 11]}),
        array({"enum": [1, 2]}, uniqueItems=True),
    ],
)
def test_a_repeat_with_its_keys_in_another_order_is_no_dead_end(item, whitespace):
    check_walks(array(item, uniqueItems=True, minItems=3), 1, 70, whitespace_pattern=whitespace)


def test_a_choice_of_spellings_does_not_stop_forced_text():
    schema = record(**{"größe/é\n": {"const": "<🦉>"}})
    matcher = toy.compiled(schema, disable_any_whitespace=True).matcher()
    forced = matcher._recognizer.forced_bytes()
    assert forced == toy.data_of({"größe/é\n": "<🦉>"}, separators=(",", ":"))
