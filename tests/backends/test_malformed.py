"""Whatever the text, the result is a grammar that runs, or a `ConstraintError`."""

import copy
import random

import pytest

from structgen import ConstraintError
from tests.backends.support import grammar_of, mask_ids

pytestmark = pytest.mark.filterwarnings("ignore::structgen.ConstraintWarning")

GRAMMARS = [
    'root ::= item ("," item){0,3}\nitem ::= [a-z\\u00e9]+ | "(" root ")" | [^\\x00-\\x7f] # end',
    'root ::= "a" root? | ws "\\n" .\nws ::= [ \\t]*',
    'start: pair ("," pair)*\npair: KEY ":" /[0-9]{1,3}/ | <|call|>\nKEY: "a".."z"\n%ignore " "',
    'start: text? %json {"type": "array"} <[3]>\ntext[lazy]: /.*x/\n%import common.INT',
]
SCRAPS = [
    *"()[]{}|*+?\"'/\\:<>#%^-.,~&@\n\0é\ud800",
    *[
        "::=",
        "root",
        "start",
        '""',
        "{99999}",
        "{2,1}",
        "\\U99999999",
        "[^]",
        "<[0-999]>",
        "(" * 40,
    ],
    *['[stop="a"]', "[max_tokens=2]", "%llguidance {}", "%lark {", "Token(1)", "(=", "\\ud800"],
]
CALL = {
    "type": "tag",
    "begin": "<f=a>",
    "content": {"type": "json_schema", "json_schema": {"type": "array", "maxItems": 2}},
    "end": ["</f>", "<|call|>"],
}
FORMATS = [
    {"type": "triggered_tags", "triggers": ["<f"], "tags": [CALL], "excludes": ["x"]},
    {"type": "tags_with_separator", "tags": [CALL], "separator": ",", "at_least_one": True},
    {"type": "repeat", "min": 1, "max": 2, "content": {"type": "regex", "pattern": "a+"}},
    {
        "type": "or",
        "elements": [{"type": "token", "token": 1}, {"type": "any_text", "max_chars": 3}],
    },
    {"type": "dispatch", "rules": [["a", {"type": "grammar", "grammar": 'root ::= "b"'}]]},
    {"type": "json_schema", "style": "qwen_xml", "json_schema": {"properties": {"a": {}}}},
]
TAGS = [
    {"structures": [{"begin": "<f>", "schema": {"enum": [1]}, "end": "</f>"}], "triggers": ["<f"]},
    *({"type": "structural_tag", "format": root} for root in FORMATS),
]
VALUES = [
    None,
    True,
    -1,
    0,
    3,
    2**70,
    1.5,
    "",
    "a",
    "\0",
    "\ud800",
    "tag",
    "star",
    [],
    [""],
    [[]],
    {},
]


def spoilt_text(rng):
    text = rng.choice(GRAMMARS)
    for _ in range(rng.randint(1, 2)):
        start = rng.randrange(len(text))
        text = text[:start] + rng.choice(["", *SCRAPS]) + text[start + rng.choice([0, 0, 1, 5]) :]
    return {"grammar": text}


def spoilt_tag(rng):
    document = copy.deepcopy(rng.choice(TAGS))
    owners, places = [document], []
    for owner in owners:
        for key in owner if isinstance(owner, dict) else range(len(owner)):
            places.append((owner, key))
            if isinstance(owner[key], dict | list):
                owners.append(owner[key])
    owner, key = rng.choice(places)
    if rng.random() < 0.15:
        del owner[key]
    else:
        owner[key] = rng.choice(rng.choice([VALUES, VALUES, FORMATS]))
    return {"structural_tag": document}


@pytest.mark.parametrize("spoil", [spoilt_text, spoilt_tag])
def test_a_grammar_or_a_constraint_error(spoil, cases=400, seed=0):
    rng, compiled = random.Random(seed), 0
    for _ in range(cases):
        params = spoil(rng) | {"backend": rng.choice(["auto", "guidance", "xgrammar"])}
        try:
            matcher = grammar_of(**params).matcher()
        except ConstraintError:
            continue
        compiled += 1
        assert mask_ids(matcher), params
        steps = 0
        while steps < 5 and (allowed := sorted(mask_ids(matcher))):
            assert matcher.accept_token(rng.choice(allowed)), params
            steps += 1
        matcher.rollback(steps)
    assert cases // 20 < compiled < cases * 9 // 10


def test_bnf_is_told_how_it_differs_from_gbnf():
    with pytest.raises(ConstraintError, match=r"line 1, column 1: .* no <> around names"):
        grammar_of(grammar='<root> ::= "a"')
