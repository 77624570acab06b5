"""A small vocabulary with awkward tokens, so that a mask can be checked token by token."""

import json
from functools import cache

from structgen import GuidedDecodingParams, Vocabulary, compile_grammar
from structgen.vocabulary.mask import token_ids_of

BACKENDS = ("guidance", "xgrammar", "outlines", "lm-format-enforcer")

_WORDS = r"""
{" {"a {"a": ": ":" ":{" ":[ ":[" ":"" "," ",", "","" ","," "} "}, "},{" "] "], "]} "}] }, }} }]
},{ ], ]] ]} ],[ [] {} [{ [[ [" [1 [1, 1, 1] 1} 2, 2] ,1 ,1, ,2] ," ,"a" ,"b": a" a", a": a":1
b" b": ab ab" ba aa aaa abc a"," a","a" b"} ."} ." .", "" "a "a" "b" "ab" 10 11 12 20 00 100 123
.0 .5 0. -1 e1 e-1 1.5 true false null tr ue nu ll true, null} \" \\ \n \u \u00 \ud83d \"" \\" é
é" €a 🦉 x- x-a -a
"""


@cache
def vocabulary():
    spaced = [
        "  ",
        "    ",
        "\n  ",
        ' "',
        ' "a',
        '": "',
        ", ",
        ', "',
        ",\n",
        '",\n',
        "\n}",
        " 1",
        " {",
    ]
    words = [word.encode() for word in (*_WORDS.split(), *spaced)]
    split = [b"\xf0\x9f", b"\xa6\x89", b'\xa9"', b"\xe2\x82"]
    tokens = [*(bytes([byte]) for byte in range(256)), *words, *split, None]
    return Vocabulary(tokens, [len(tokens) - 1])


def compiled(schema=None, **options):
    return compile_grammar(GuidedDecodingParams(json=schema, **options), vocabulary())


def generable(grammar, document, **dump_options):
    return grammar.accepts(data_of(document, **dump_options))


def allowed(matcher):
    return set(token_ids_of(matcher.mask().words).tolist())


def accepted(matcher):
    """What `accept_token` takes, which for the cursor's grammars never looks at a mask."""
    return {i for i in range(vocabulary().logits_width) if matcher.validate_tokens([i])}


def after(grammar, text, max_tokens=None):
    """A matcher that has taken the text, a byte a token."""
    matcher = grammar.matcher(max_tokens)
    for byte in text.encode():
        assert matcher.accept_token(byte), text
    return matcher


def data_of(document, **dump_options):
    return json.dumps(document, ensure_ascii=False, **dump_options).encode()


def tokenize(data):
    """Longest token first, so that many tokens cross from one part of a document to the next."""
    ids, token_ids = _ids(), []
    while data:
        token = next(data[:size] for size in range(8, 0, -1) if data[:size] in ids)
        token_ids.append(ids[token])
        data = data[len(token) :]
    return token_ids


def under_masks(grammar, data):
    """Whether each token, and then the end token, is in the mask. Only masks need the backend."""
    matcher = grammar.matcher()
    for token_id in (*tokenize(data), END):
        in_mask = token_id in matcher.mask()
        assert matcher.accept_token(token_id) == in_mask, (data, vocabulary().tokens[token_id])
        if not in_mask:
            return False
    return True


@cache
def _ids():
    return {token: token_id for token_id, token in enumerate(vocabulary().tokens)}


END = vocabulary().eos_token_ids[0]
