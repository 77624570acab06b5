"""What every backend promises, for every kind of constraint, through the public interface."""

import json
import random
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Literal

import jsonschema
import numpy as np
import pydantic
import pytest

from structgen import Vocabulary
from structgen.vocabulary import encoder_of
from structgen.vocabulary.mask import token_ids_of
from tests import tokenizers
from tests.backends.support import ALL, grammar_of, mask_ids, random_output, small_vocabulary

pytestmark = pytest.mark.usefixtures("outside_backends")


class Bird(pydantic.BaseModel):
    name: str
    season: Literal["春", "été"]
    count: int = pydantic.Field(ge=1, le=20)


SCHEMA = {
    "type": "object",
    "properties": {
        "a": {"type": "string", "maxLength": 12},
        "b": {"type": "array", "items": {"type": "string", "pattern": "^[a-cé]+$"}, "maxItems": 2},
    },
    "required": ["a"],
    "additionalProperties": False,
}
CHOICES = ["a", "ab", "春🦉", "a.b|(c", "<|call|>"]
WORDS = r"[^()]{1,12}(,[0-9]+)?"
CALL = {"begin": "<f=a>", "end": "</f>"}


def valid(schema, text):
    return jsonschema.Draft202012Validator(schema).is_valid(json.loads(text))


def nests(text):
    inner = text.strip("()")
    return text == "(" * text.count("(") + inner + ")" * text.count("(") and inner != ""


def is_call(text):
    return text.startswith("<f=a>") and text.endswith("</f>") and valid(SCHEMA, text[5:-4])


@dataclass
class Case:
    params: dict
    judge: Callable[[str], object]
    good: list[str]
    bad: list[str]


CASES = {
    "schema": Case(
        {"json": SCHEMA},
        lambda text: valid(SCHEMA, text),
        ['{"a":"<|call|>🦉","b":["éa"]}', '{\n  "a": "\\n"\n}'],
        ["{}", '{"a":"\t"}', '{"a":"","b":["d"]}', '{"a":"1234567890123"}'],
    ),
    "pydantic": Case(
        {"json": Bird},
        Bird.model_validate_json,
        ['{"name": "🦉", "season": "春", "count": 20}'],
        ['{"name":"","season":"春","count":21}'],
    ),
    "json_object": Case(
        {"json_object": True},
        lambda text: isinstance(json.loads(text), dict),
        ['{"春":[1.5,null,{"b":"🦉"}]}', "{}"],
        ["[]", '{"a":}'],
    ),
    "regex": Case(
        {"regex": WORDS},
        re.compile(WORDS).fullmatch,
        ["é🦉<|call|>,12"],
        ["", "(", "a" * 13],
    ),
    "choice": Case({"choice": CHOICES}, CHOICES.__contains__, CHOICES[::-1], ["a.b", "春"]),
    "gbnf": Case(
        {"grammar": 'root ::= [^()]{1,12} ("," [0-9]+)?'},
        re.compile(WORDS).fullmatch,
        ["é🦉<|call|>,12"],
        ["", "(", "a" * 13],
    ),
    "lark": Case(
        {"grammar": 'start: "(" start ")" | WORD\nWORD: /[^()]+/'},
        nests,
        ["((é🦉<|call|>))"],
        ["(a", "()"],
    ),
    "legacy_tag": Case(
        {"structural_tag": {"structures": [CALL | {"schema": SCHEMA}], "triggers": ["<f="]}},
        lambda text: "<f=" not in text or "<f=a>" in text,
        ['é <|call|><f=a>{"a":"🦉"}</f>.', ""],
        ["<f=b>", "<f=a>{}</f>", '<f=a>{"a":""}'],
    ),
    "tag": Case(
        {
            "structural_tag": {
                "type": "structural_tag",
                "format": CALL
                | {"type": "tag", "content": {"type": "json_schema", "json_schema": SCHEMA}},
            }
        },
        is_call,
        ['<f=a>{"a": "🦉\\n", "b": ["é"]}</f>'],
        ["", '<f=a>{"a":"\t"}</f>'],
    ),
}


def cases_for(backend):
    """The fifth backend asks for grammars, and then refuses those that nest."""
    return [(name, case) for name, case in CASES.items() if (backend, name) != ("fifth", "lark")]


@pytest.fixture(params=[*ALL, "auto"])
def backend(request):
    return request.param


def spelled(text, vocabulary):
    return [vocabulary.tokens.index(bytes([byte])) for byte in text.encode()]


def test_it_enforces_every_kind(backend):
    for name, case in cases_for(backend):
        grammar = grammar_of(**case.params, backend=backend)
        assert grammar.backend == ("guidance" if backend == "auto" else backend)
        texts = case.good + case.bad
        assert [text for text in texts if grammar.accepts(text.encode())] == case.good, name


def test_masks_agree_with_accept_token_and_a_rejection_changes_nothing(backend):
    """The text goes in byte by byte, so each character outside ASCII is split over tokens."""
    vocabulary = small_vocabulary()
    ends = set(vocabulary.eos_token_ids)
    for name, case in cases_for(backend):
        matcher = grammar_of(**case.params, backend=backend).matcher()
        for token_id in [*spelled(case.good[0], vocabulary), min(ends)]:
            mask = mask_ids(matcher)
            assert {i for i in mask if vocabulary.tokens[i] is None} == (
                ends if matcher.is_complete() else set()
            ), name
            for other in range(-1, vocabulary.logits_width + 40):
                assert matcher.accept_token(other) == (other in mask), (name, other)
                matcher.rollback(other in mask)
            assert mask_ids(matcher) == mask, name
            assert matcher.accept_token(token_id), name


def test_termination_and_rollback(backend):
    vocabulary, rng = small_vocabulary(), random.Random(0)
    for name, case in cases_for(backend):
        matcher = grammar_of(**case.params, backend=backend).matcher()
        token_ids, masks = [*spelled(case.good[0], vocabulary), vocabulary.eos_token_ids[1]], []
        for token_id in token_ids:
            assert not matcher.is_terminated()
            masks.append(mask_ids(matcher))
            assert matcher.accept_token(token_id), name
        assert matcher.is_terminated()
        assert mask_ids(matcher) == set(vocabulary.eos_token_ids)
        assert not matcher.accept_token(token_ids[0])
        for count in (1, rng.randint(2, len(token_ids)), len(token_ids)):
            matcher.rollback(count)
            assert not matcher.is_terminated()
            assert mask_ids(matcher) == masks[-count], name
            assert all(map(matcher.accept_token, token_ids[-count:])), name


def test_random_outputs_are_valid(backend):
    rng = random.Random(0)
    for name, case in cases_for(backend):
        grammar = grammar_of(**case.params, backend=backend)
        walks = (random_output(grammar, small_vocabulary(), rng, likes=b'"]})>') for _ in range(12))
        outputs = [output for output in walks if output is not None]
        assert outputs, name
        errors = "replace" if name == "legacy_tag" else "strict"  # Free text may be any bytes.
        for output in outputs:
            assert case.judge(output.decode(errors=errors)), (name, output)


@cache
def of_width(width):
    return Vocabulary.from_tokenizer(tokenizers.smollm2(), logits_width=width)


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize("width", [151_936, 3_001], ids=["wider", "narrower"])
def test_masks_have_the_width_of_the_logits(backend, width):
    vocabulary = of_width(width)
    for name, case in cases_for(backend):
        if name not in ("pydantic", "gbnf", "lark", "legacy_tag"):
            continue
        matcher = grammar_of(vocabulary, **case.params, backend=backend).matcher()
        bitmask = np.full((2, -(-width // 32)), -1, dtype=np.int32)
        for token_id in spelled(case.good[0], vocabulary)[:12]:
            matcher.fill_bitmask(bitmask, 1)
            allowed = token_ids_of(bitmask[1])
            assert allowed.max() < min(width, 49_152), name
            assert set(allowed[allowed < 17]) <= set(vocabulary.eos_token_ids), name
            assert token_id in allowed
            assert not matcher.accept_token(151_850)
            assert matcher.accept_token(token_id)
        assert (bitmask[0] == -1).all()


@pytest.mark.parametrize("backend", ALL)
def test_a_character_outside_the_vocabulary_is_written_by_byte_fallback(backend):
    vocabulary, encode = sentencepiece()
    matcher = grammar_of(vocabulary, choice=["𩸽 a", "鰆"], backend=backend).matcher()
    assert len(encode("𩸽 a")) == 5
    for token_id in [*encode("𩸽 a"), *vocabulary.eos_token_ids]:
        assert token_id in mask_ids(matcher)
        assert matcher.accept_token(token_id)


@cache
def sentencepiece():
    tokenizer = tokenizers.sentencepiece()
    return Vocabulary.from_tokenizer(tokenizer), encoder_of(tokenizer)
