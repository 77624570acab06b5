"""A regex's mask is exactly the tokens that keep the text a viable prefix, on every backend."""

import random
from functools import cache

import pytest

from structgen.vocabulary import Vocabulary
from tests import tokenizers
from tests.backends.support import ALL, Judge, allowed, compile_on, pool_of, small_vocabulary

pytestmark = pytest.mark.usefixtures("outside_backends")

IN_STRING = r"[\x20-\x21\x23-\x5b\x5d-\ud7ff\ue000-\U0010ffff]"
ANY = r"[\x00-\ud7ff\ue000-\U0010ffff]"
PATTERNS = [
    "",
    r"hello\x20world",
    "a|ab|abc",
    "(?:a|ab)(?:c|bcd)?",
    "(?:a*)*b",
    "(?:a?){3,5}",
    "a{12}b{2,}",
    r"a\x00b\x7f",
    r"\u6625|\u00e9+|\U0001f989a",
    rf"{ANY}*",
    rf"{ANY}{{2,4}}",
    rf"{IN_STRING}*",
    rf"{IN_STRING}{{0,12}}\x22",
    rf"(?:{IN_STRING}|\x5c[n\x22]){{3,33}}",
    r"[\u00e0-\u0905\u6624-\u6626\ufff0-\U00010400]+",
    r"\x3c\x7ccall\x7c\x3e",
]
ATOMS = [
    "a",
    "b",
    "c",
    "[a-c]",
    "[0-9]",
    r"\x22",
    r"\u00e9",
    r"[a\u6625]",
    r"\U0001f989",
    IN_STRING,
]


def random_pattern(rng, depth=3):
    if depth == 0 or rng.random() < 0.2:
        return rng.choice(ATOMS)
    parts = [random_pattern(rng, depth - 1) for _ in range(rng.randint(1, 3))]
    count = rng.choice(["", "", "", "*", "+", "?", "{2}", "{0,2}", "{1,3}", "{2,}"])
    return f"(?:{rng.choice(['', '|']).join(parts)}){count}"


def judged_walk(pattern, vocabulary, rng, steps):
    """At each step: the allowed tokens, whether the text is complete, and the token taken."""
    judge, data, walk = Judge(pattern), b"", []
    for _ in range(steps):
        expected = judge.allowed(vocabulary, data)
        token_id = rng.choice(sorted(expected)) if expected else None
        walk.append((data, expected, judge.complete(data), token_id))
        if token_id is None:
            break
        data += vocabulary.tokens[token_id]
    return walk


@cache
def small_cases():
    rng = random.Random(0)
    patterns = PATTERNS + [random_pattern(rng, 2) for _ in range(60)]
    return [(p, [judged_walk(p, small_vocabulary(), rng, 6) for _ in range(3)]) for p in patterns]


@pytest.mark.parametrize("backend", ALL)
def test_masks_equal_brute_force(backend):
    pool = pool_of(small_vocabulary())
    for pattern, walks in small_cases():
        grammar, judge = compile_on(pool, backend, "regex", pattern), Judge(pattern)
        for walk in walks:
            matcher = grammar.matcher()
            for data, expected, complete, token_id in walk:
                forced = matcher.forced_bytes()
                assert not forced or (not complete and judge.viable(data + forced))
                assert allowed(pool, matcher) == expected, (pattern, data)
                for other in set(range(pool.vocabulary.logits_width)) - expected:
                    assert not matcher.accept_token(other), (pattern, data, other)
                assert matcher.is_complete() == complete, (pattern, data)
                assert token_id is None or matcher.accept_token(token_id)
            for data, expected, complete, token_id in reversed(walk):
                if token_id is not None:
                    matcher.rollback(1)
                assert allowed(pool, matcher) == expected, (pattern, data)
                assert matcher.is_complete() == complete, (pattern, data)


@cache
def real_cases():
    vocabulary = Vocabulary.from_tokenizer(tokenizers.smollm2())
    cases = [
        (rf"{IN_STRING}*", b""),
        (rf"{IN_STRING}{{0,11}}\x22", b"a"),
        (rf"(?:{IN_STRING}|\x5c[n\x22])*\x22", b"\xe6"),
        (r"The\x20water\x20level\x20is\x20[0-9]{1,3}", b"Th"),
    ]
    return vocabulary, [(p, data, Judge(p).allowed(vocabulary, data)) for p, data in cases]


@pytest.mark.parametrize("backend", ALL)
def test_masks_equal_brute_force_on_a_real_vocabulary(backend):
    vocabulary, cases = real_cases()
    pool = pool_of(vocabulary)
    for pattern, data, expected in cases:
        matcher = compile_on(pool, backend, "regex", pattern).matcher()
        assert all(matcher.accept_token(pool.byte_tokens[byte]) for byte in data)
        assert allowed(pool, matcher) == expected, pattern


@pytest.mark.parametrize("backend", ALL)
def test_a_byte_that_the_vocabulary_lacks_can_be_fed_but_is_never_offered(backend):
    pool = pool_of(Vocabulary([b"ab", b"b", None, b"bc"], [2]))
    matcher = compile_on(pool, backend, "regex", "abc").matcher()
    assert allowed(pool, matcher) == {0}
    assert pool.byte_tokens[ord("a")] >= 4
    assert matcher.accept_token(pool.byte_tokens[ord("a")])
    assert allowed(pool, matcher) == {1, 3}
