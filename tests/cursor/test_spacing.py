"""The fixed spelling with `", "` and `": "`."""

import json
import random
import re

import pytest

from benchmarks.judge import judge_of
from structgen import GuidedDecodingParams, Vocabulary, compile_grammar
from structgen.tool_formats import FAMILIES, ToolUse
from tests import toy
from tests.grammar.examples import INTEGER, SCHEMAS, STRING, array, record
from tests.grammar.test_closing import closed_outputs
from tests.tool_formats.support import TOOLS, grammar_for, whole, written
from tests.tool_formats.test_families import CALLS, ROWS
from tests.walks import draw_token

SPACED = {"whitespace_pattern": "spaced"}
_STRINGS = re.compile(r'"(?:[^"\\]|\\.)*"')
NESTED = {
    **SCHEMAS,
    "anything": {},
    "rows": array(array(INTEGER)),
    "distinct": array(array({"enum": [1, 2]}, maxItems=2), uniqueItems=True, minItems=3),
    "constant": {"const": {"a": [1, {"b": []}], "c": {}}},
    "either": {"anyOf": [array(INTEGER, minItems=1), array(STRING), record(a=array(STRING))]},
}


def spanning_vocabulary():
    words = ['": "', '", "', '": [', '": {"', ", [", "], [", "[ ", " ]", "1, 2", '", ', '" :', ",1"]
    tokens = dict.fromkeys([*toy.vocabulary().tokens[:-1], *map(str.encode, words)])
    return Vocabulary([*tokens, None], [len(tokens)])


def is_spaced(text):
    outline = _STRINGS.sub('""', text)
    return outline == re.sub("([,:])", r"\1 ", "".join(outline.split()))


def test_it_allows_the_one_spelling():
    text = json.dumps({"a": [1, [], [True, {}], {"b": "x, y:z", "c": None}], "d": -1.5})
    grammar = toy.compiled({}, **SPACED)
    assert toy.under_masks(grammar, text.encode())
    for index in range(len(text) + 1):
        for other in (f"{text[:index]} {text[index:]}", text[:index] + text[index:].lstrip(" ")):
            assert is_spaced(other) or not grammar.accepts(other.encode()), other


@pytest.mark.parametrize("name", NESTED)
def test_masks_hold_the_tokens_that_fit_and_lead_to_spaced_documents(name):
    schema, vocabulary, rng = NESTED[name], spanning_vocabulary(), random.Random(0)
    grammar = compile_grammar(GuidedDecodingParams(json=schema, **SPACED), vocabulary)
    tried = [i for i, text in enumerate(vocabulary.tokens) if not text or set(text) & set(b" ,:[")]
    for _ in range(3):
        matcher, token_ids = grammar.matcher(), []
        while len(token_ids) < 50 and not matcher.is_terminated():
            mask = matcher.mask()
            wrong = [i for i in tried if (i in mask) != bool(matcher.validate_tokens([i]))]
            assert not wrong, (vocabulary.decode(token_ids), [vocabulary.tokens[i] for i in wrong])
            token_ids.append(draw_token(mask.words, vocabulary, rng, 0.3))
            assert matcher.accept_token(token_ids[-1])
        if matcher.is_terminated():
            data = vocabulary.decode(token_ids)
            assert judge_of(schema)(data) == ("valid", "") and is_spaced(data.decode())


@pytest.mark.parametrize("name", NESTED)
def test_closing_leaves_room_for_the_spaces(name):
    grammar = toy.compiled(NESTED[name], close_on_limit=True, **SPACED)
    for result in closed_outputs(grammar, (0, 3, 12)):
        assert judge_of(NESTED[name])(result.data) == ("valid", "") and is_spaced(result.text)


@pytest.mark.parametrize("name", ROWS)
def test_it_holds_for_the_json_of_each_familys_calls(name):
    use, family = ToolUse(name, TOOLS, required=True), FAMILIES[name]
    grammar, calls = grammar_for(use, **SPACED), CALLS[:1]
    text = written(name, calls)
    if family.style is None:
        text = re.sub('(?<=")([,:]) ?', r"\1 ", text)
        for gap in re.finditer('(?<=")[,:] ', text):
            for other in (gap[0][0], f"{gap[0]} ", f" {gap[0]}"):
                assert not grammar.accepts(
                    f"{text[: gap.start()]}{other}{text[gap.end() :]}".encode()
                )
    assert grammar.accepts(text.encode()) and whole(use, text)[2] == calls
