import json

import numpy as np
import pytest

from structgen import GuidedDecodingParams, Vocabulary, compile_grammar
from structgen.vocabulary import encoder_of
from structgen.vocabulary.mask import num_words, token_ids_of
from tests import tokenizers, toy
from tests.grammar.examples import BOOLEAN, INTEGER, STRING, record

WIDTH = toy.vocabulary().logits_width


@pytest.mark.parametrize("closing", [False, True])
@pytest.mark.parametrize(
    "token_id", [ord("\n"), toy.END, -1, -WIDTH + 97, WIDTH, 1 << 29 | 1, 2**70]
)
def test_a_rejected_token_changes_nothing(token_id, closing):
    grammar = toy.compiled(STRING, close_on_limit=closing)
    toy.after(grammar, '"aaaa', 50)
    matcher = toy.after(grammar, '"a', 50)
    before = toy.allowed(matcher)
    assert not matcher.accept_token(token_id)
    assert toy.allowed(matcher) == before
    assert matcher.validate_tokens([ord('"'), toy.END]) == 2


def test_termination_and_rollback():
    matcher = toy.after(toy.compiled(regex="ab?"), "a")
    assert matcher.is_complete() and not matcher.is_terminated()
    assert matcher.accept_token(np.int64(toy.END)) and matcher.is_terminated()
    assert toy.allowed(matcher) == {toy.END}
    assert not matcher.accept_token(ord("b")) and not matcher.accept_bytes(b"b")
    assert matcher.accept_token(toy.END)
    matcher.rollback(2)
    assert toy.allowed(matcher) == {ord("b"), toy.END}
    for count in (2, -1):
        with pytest.raises(ValueError, match="1 were accepted"):
            matcher.rollback(count)
    matcher.rollback(1)
    assert not matcher.is_complete()


def test_bytes_are_one_step():
    matcher = toy.compiled(choice=["abé"]).matcher()
    assert not matcher.accept_bytes(b"abc")
    assert matcher.accept_bytes(b"ab\xc3")
    assert toy.allowed(matcher) == {0xA9}
    matcher.rollback(1)
    assert matcher.validate_tokens("abéx".encode()) == 4


def test_stop_ids_end_the_output_and_are_never_text():
    grammar = toy.compiled(STRING)
    matcher = grammar.matcher(stop_token_ids=[ord("."), WIDTH + 5])
    assert matcher.accept_bytes(b'"a')
    assert ord(".") not in matcher.mask() and not matcher.accept_token(ord("."))
    assert ord(".") in toy.after(grammar, '"a').mask()
    assert matcher.accept_token(ord('"'))
    assert {ord("."), toy.END} <= toy.allowed(matcher)
    assert matcher.accept_token(ord(".")) and matcher.is_terminated()


def test_fill_bitmask_overwrites_its_row_alone():
    matcher = toy.compiled(choice=["x", "y"]).matcher()
    bitmask = np.full((3, num_words(WIDTH)), -1, dtype=np.int32)
    matcher.fill_bitmask(bitmask, 1)
    assert token_ids_of(bitmask[1]).tolist() == list(b"xy")
    assert (bitmask[[0, 2]] == -1).all()
    for wrong in (bitmask[:, 1:], bitmask[0], bitmask.astype(np.int64)):
        with pytest.raises(ValueError, match="int32 of shape"):
            matcher.fill_bitmask(wrong, 0)


@pytest.fixture(scope="module")
def real():
    tokenizer = tokenizers.smollm2()
    return Vocabulary.from_tokenizer(tokenizer), encoder_of(tokenizer)


def forced_along(real, text, **options):
    """How many of the text's own tokens are forced. Whatever is forced must be those tokens."""
    vocabulary, encode = real
    matcher = compile_grammar(GuidedDecodingParams(**options), vocabulary).matcher()
    token_ids, count = encode(text), 0
    for index, token_id in enumerate(token_ids):
        forced = matcher.forced_tokens(encode)
        assert forced == token_ids[index : index + len(forced)]
        assert matcher.forced_tokens(encode, limit=1) == forced[:1]
        assert token_id in matcher.mask() and matcher.accept_token(token_id)
        count += bool(forced)
    assert matcher.forced_tokens(encode) == []
    return count / len(token_ids)


def test_forced_tokens_are_those_that_the_tokenizer_gives(real):
    document = {"customer_full_name": "Ann", "number_of_orders": 12, "größe_bekannt": True}
    schema = record(**dict(zip(document, (STRING, INTEGER, BOOLEAN), strict=True)))
    compact = json.dumps(document, ensure_ascii=False, separators=(",", ":"))
    assert forced_along(real, compact, json=schema, whitespace_pattern="") > 0.5
    assert forced_along(real, json.dumps(document, ensure_ascii=False), json=schema) > 0.3


def test_forced_text_stops_short_of_a_token_that_could_grow(real):
    choices = ["The weather is interesting", "The weather is international"]
    assert forced_along(real, choices[0], choice=choices) == 3 / 4
    assert forced_along(real, "The level is 87.", regex=r"The level is [0-9]{1,3}\.") > 0.4


def test_nothing_is_forced_where_the_output_may_end(real):
    vocabulary, encode = real
    matcher = compile_grammar(GuidedDecodingParams(regex="yes( indeed)?"), vocabulary).matcher()
    assert matcher.accept_bytes(b"yes")
    assert matcher.forced_tokens(encode) == []


def test_an_argument_of_the_wrong_type_is_named():
    params = GuidedDecodingParams(regex="a")
    with pytest.raises(TypeError, match="must be a GuidedDecodingParams"):
        compile_grammar({"type": "string"}, toy.vocabulary())
    with pytest.raises(TypeError, match="from_tokenizer"):
        compile_grammar(params, "a model's name")
    with pytest.raises(TypeError, match="takes bytes, not str"):
        compile_grammar(params, toy.vocabulary()).accepts("a")
