import copy
import pickle
import random
import subprocess
import sys
from functools import cache

import pytest

from structgen.vocabulary import Vocabulary, encoder_of
from tests import tokenizers

TEXTS = [
    "hello world",
    " two  spaces\n\tand\r\n",
    "𩸽 été 春 🦉",
    '{"a": [1, 2]}',
    "<s></s><|im_end|>",
]


@cache
def converted_sentencepiece():
    """SentencePiece with byte fallback as transformers has it for Llama 2."""
    from transformers import LlamaTokenizer
    from transformers.tokenization_utils_base import generate_merges

    model = tokenizers.sentencepiece().tokenizer.instruct_tokenizer.tokenizer._model
    vocab = {model.id_to_piece(i): i for i in range(model.get_piece_size())}
    return LlamaTokenizer(vocab=vocab, merges=generate_merges(vocab))


FAMILIES = [
    tokenizers.smollm2,
    tokenizers.gpt2,
    tokenizers.tekken,
    tokenizers.sentencepiece,
    converted_sentencepiece,
]


@cache
def vocabulary_of(load):
    return Vocabulary.from_tokenizer(load())


@pytest.mark.parametrize("load", FAMILIES)
def test_each_token_has_the_bytes_that_the_tokenizer_decodes(load):
    tokenizer, vocabulary = load(), vocabulary_of(load)
    anchor = vocabulary.tokens.index(b"the")
    text_ids = [i for i, token in enumerate(vocabulary.tokens) if token is not None]
    for token_id in text_ids[:1200] + random.Random(0).sample(text_ids, 2000):
        decoded = tokenizer.decode(
            [anchor, token_id], skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        ours = vocabulary.decode([anchor, token_id]).decode(errors="replace")
        assert ours.replace("\ufffd", "") == decoded.replace("\ufffd", ""), token_id


@pytest.mark.parametrize("load", FAMILIES)
def test_the_encoder_adds_nothing_and_writes_no_special_token(load):
    encode, vocabulary = encoder_of(load()), vocabulary_of(load)
    for text in TEXTS:
        assert vocabulary.decode(encode(text)) == text.encode()
    assert len(encode("hello world")) <= 3


@pytest.mark.parametrize("load", FAMILIES)
def test_special_tokens_are_never_text(load):
    tokenizer, vocabulary = load(), vocabulary_of(load)
    assert vocabulary.eos_token_ids == (tokenizer.eos_token_id,)
    assert vocabulary.special_tokens[tokenizer.eos_token] == tokenizer.eos_token_id
    assert {vocabulary.tokens[i] for i in tokenizer.all_special_ids if i >= 0} == {None}


@pytest.mark.parametrize("load", [tokenizers.tekken, tokenizers.sentencepiece])
def test_the_mistral_wrapper_of_vllm_gives_the_same(load):
    mistral = pytest.importorskip("vllm.tokenizers.mistral")
    wrapped = mistral.MistralTokenizer(load())
    assert Vocabulary.from_tokenizer(wrapped) == vocabulary_of(load)
    assert encoder_of(wrapped)(TEXTS[2]) == encoder_of(load())(TEXTS[2])


def test_added_tokens_are_text_unless_special_and_the_tokenizer_is_unchanged():
    tokenizer = copy.deepcopy(tokenizers.gpt2())
    plain = ["<think>", "two words", "cafés!", "春夏"]
    tokenizer.add_tokens(plain)
    tokenizer.add_tokens(["<|tool|>"], special_tokens=True)
    before = tokenizer.backend_tokenizer.to_str(), set(vars(tokenizer))
    vocabulary, encode = Vocabulary.from_tokenizer(tokenizer), encoder_of(tokenizer)
    assert vocabulary.tokens[50257:] == (*(text.encode() for text in plain), None)
    assert vocabulary.special_tokens["<|tool|>"] == 50261
    assert encode("a<think>b") == tokenizer.encode("a<think>b")
    assert (tokenizer.backend_tokenizer.to_str(), set(vars(tokenizer))) == before


@pytest.mark.parametrize("width", [40_001, 49_152, 49_163, 151_936])
def test_it_has_the_width_of_the_logits(width):
    whole = vocabulary_of(tokenizers.smollm2).tokens
    vocabulary = Vocabulary.from_tokenizer(tokenizers.smollm2(), logits_width=width)
    assert vocabulary.logits_width == width
    assert vocabulary.tokens == (whole + (None,) * width)[:width]


def test_further_end_ids_are_added_and_are_no_longer_text():
    vocabulary = Vocabulary.from_tokenizer(tokenizers.smollm2(), eos_token_ids=[1000, 0, 10**6])
    assert vocabulary.eos_token_ids == (0, 2, 1000)
    assert vocabulary.tokens[1000] is None
    assert Vocabulary.from_tokenizer(tokenizers.smollm2(), eos_token_ids=0).eos_token_ids == (0, 2)


def test_it_reaches_another_process_without_its_tokenizer():
    vocabulary = vocabulary_of(tokenizers.tekken)
    code = (
        "import pickle, sys; v = pickle.load(sys.stdin.buffer)\n"
        "assert 'transformers' not in sys.modules\n"
        "pickle.dump(type(v)(v.tokens, v.eos_token_ids, v.special_tokens), sys.stdout.buffer)"
    )
    sent = pickle.dumps(vocabulary)
    back = pickle.loads(subprocess.check_output([sys.executable, "-c", code], input=sent))
    assert back == vocabulary
    assert hash(back) == hash(vocabulary)


def test_equality_goes_by_content():
    one = Vocabulary([b"a", b"bc", b""], [2])
    assert one == Vocabulary((b"a", b"bc", None), 2)
    assert one != Vocabulary([b"ab", b"c", None], [2])
    assert one != Vocabulary([b"a", b"bc", None], [])
    assert one != Vocabulary([b"a", b"bc", None], [2], {"</s>": 2})


def test_bad_input_is_named():
    from transformers import BertTokenizer

    with pytest.raises(ValueError, match="WordPiece"):
        Vocabulary.from_tokenizer(BertTokenizer(vocab={"[UNK]": 0, "a": 1, "##b": 2}))
    with pytest.raises(TypeError, match="tokenizer, not str"):
        Vocabulary.from_tokenizer("gpt2")
    with pytest.raises(TypeError, match="bytes or None, not str"):
        Vocabulary(["a"], [])
    with pytest.raises(ValueError, match="logits_width"):
        Vocabulary.from_tokenizer(tokenizers.gpt2(), logits_width=0)
