import json

import pytest

from structgen import GuidedDecodingParams, Vocabulary, compile_grammar
from structgen.vocabulary import encoder_of
from tests import tokenizers

FIELDS = {"ship": {"type": "string"}, "contact_email": {"type": ["string", "null"]}}
CROSSING = {"type": "object", "properties": FIELDS, "required": list(FIELDS)}


@pytest.fixture(scope="module")
def real():
    tokenizer = tokenizers.smollm2()
    return Vocabulary.from_tokenizer(tokenizer), encoder_of(tokenizer)


def forced_after(real, pieces, **constraint):
    vocabulary, encode = real
    matcher = compile_grammar(GuidedDecodingParams(**constraint), vocabulary).matcher()
    for piece in pieces:
        assert all(map(matcher.accept_token, encode(piece)))
    return vocabulary.decode(matcher.forced_tokens(encode)).decode()


@pytest.mark.parametrize(
    ("pieces", "forced"),
    [
        ([], ""),
        (["{"], '"ship'),
        (['{"'], "ship"),
        (["{", '"', "ship", '":', '"', "Tern", '",'], '"contact_email'),
    ],
    ids=str,
)
def test_the_model_spells_compact_punctuation_itself(real, pieces, forced):
    assert forced_after(real, pieces, json=CROSSING, disable_any_whitespace=True) == forced


def test_json_with_its_usual_spaces_is_forced_whole(real):
    text = json.dumps({"name": "book", "arguments": {"seats": [1]}})
    assert forced_after(real, [], choice=[text]) == text
