"""The masks inside lexemes that no backend is given, against stepping each token on its own."""

import json
import random
import re
from functools import cache
from math import inf

import pytest

from structgen import GuidedDecodingParams, Vocabulary, compile_grammar
from structgen.grammar.positions.lexemes import is_scanned
from structgen.grammar.positions.nearly_free import nearly_free_scan
from structgen.regex.automaton import Automaton
from structgen.regex.lengths import without_length
from structgen.regex.lexeme import Lex
from structgen.regex.patterns import pattern_of
from structgen.regex.spellings import Spelling
from structgen.regex.strings import text_of
from structgen.regex.terms import ANYTHING
from structgen.vocabulary.mask import token_ids_of
from tests import tokenizers, toy
from tests.walks import draw_token

PASSWORD = r"^(?=.*[a-z])(?=.*[A-Z])(?=.*\d)(?!.*(password|admin)).{8,200}$"
HARD = [
    {"pattern": PASSWORD},
    {"pattern": r"(?=.*a)(?=.*\d).{6,9}"},
    {"pattern": r"(?=^.{5,9}$)(?!.*\bab\b).*$"},
    {"pattern": "[a-z].{6}1"},
    {"pattern": "[a-z].{6}1", "minLength": 10, "maxLength": 14},
    {"pattern": "^.*[aé].{5}b$"},
    {"pattern": r"^(\w+\s?){2,14}$"},
    {"pattern": r'^[^é🦉]{0,20}(?:€|"\\\n)[\x00-a]{3,20}$'},
    {"pattern": r"^\p{L}{1,20}\d$", "not": {"pattern": "ab"}},
    {"format": "email", "pattern": "a.{5}@"},
    {"pattern": "^[a-z-]{1,44}1-{43,50}$"},
    {"minLength": 3, "maxLength": 6},
    {"not": {"pattern": "^[a-z]+$"}},
    {"not": {"anyOf": [{"pattern": r"^\d+$"}, {"pattern": "^a[^b]*$"}]}, "minLength": 2},
    {"not": {"pattern": r"^a[\s\S]*$"}},
]


@cache
def real_words():
    """The toy's awkward tokens, and enough real ones for the scan to work with arrays."""
    real = Vocabulary.from_tokenizer(tokenizers.gpt2()).tokens
    odd = [text for text in real if text and (b"\\" in text or not text.isascii())]
    texts = [*toy.vocabulary().tokens, *odd[::2], *real[256::60], b"\xf4\x8f\xbf\xbf", b"-" * 40]
    return Vocabulary([*dict.fromkeys(filter(None, texts)), None], [len(set(filter(None, texts)))])


def check_masks(params, rng):
    vocabulary = real_words()
    matcher, checked = compile_grammar(params, vocabulary).matcher(), 0
    partial = [vocabulary.tokens.index(text) for text in (b"\\", b"\xe2", b"\xf0\x9f", b"\\u")]
    while checked < 8 and not matcher.is_terminated():
        mask = matcher.mask()
        taken = [i for i in range(vocabulary.logits_width) if matcher.validate_tokens([i])]
        assert token_ids_of(mask.words).tolist() == taken
        checked += 1
        wanted = [i for i in partial if i in mask and rng.random() < 0.15]
        token_id = wanted[0] if wanted else draw_token(mask.words, vocabulary, rng, 0)
        assert matcher.accept_token(token_id)
    return checked


@pytest.mark.parametrize("keywords", HARD, ids=lambda keywords: json.dumps(keywords)[:40])
def test_a_mask_holds_just_the_tokens_that_are_accepted(keywords):
    rng = random.Random(json.dumps(keywords))
    items = {"type": "string", **keywords}
    schema = {"type": "array", "items": items, "minItems": 2, "uniqueItems": rng.random() < 0.5}
    assert check_masks(GuidedDecodingParams(json=schema, disable_any_whitespace=True), rng) > 3
    if keywords.keys() == {"pattern"}:
        assert check_masks(GuidedDecodingParams(regex=keywords["pattern"]), rng) > 1


@pytest.mark.parametrize(
    ("source", "low", "high"),
    [
        (PASSWORD, 8, 200),
        (r"^[a-z][a-z0-9]{2,63}$", 3, 64),
        (r"^(?:(?!ab).){5,40}$", 5, 40),
        (r"^(?:(?=.*a).{5,9}|(?=.*b).{5,9})$", 5, 9),
        (r"(?=^.{5,9}$)[ab]+$", 5, 9),
        (r"^(?!.{9})(?=.{5})[ab]+$", 5, 8),
        (r"^(?!.{9})[ab\n]+$", 0, inf),
        (r"^a{1,40}b{1,40}$", 0, inf),
        (r"^(?=a)(?:ab){5,40}$", 0, inf),
    ],
)
def test_a_count_that_only_bounds_the_length_becomes_a_counter(source, low, high):
    term, *bounds = without_length(pattern_of(source, search=True).narrow)
    assert bounds == [low, high]
    automaton, rng = Automaton(term), random.Random(0)
    lengths = [*range(12), 40, 41, 64, 65, 200, 201] * 12
    texts = ["".join(rng.choices(rng.choice(["a", "ab", "aA1", "ab\n"]), k=n)) for n in lengths]
    texts = [text for text in (*texts, "ab" * 5) if not text.endswith("\n")]
    found = [text for text in texts if automaton.matches(text) and low <= len(text) <= high]
    assert found
    assert found == [text for text in texts if re.search(source, text)]


@pytest.mark.parametrize(
    ("source", "scanned"),
    [
        *((source, False) for source in (r"^[a-z]+-\d{6}$", r"^\d{4}-\d\d$", "^(a|b)*c$")),
        *((source, True) for source in ("[a-z].{40}!", r"^(\w+\s?){1,50}$", "^(a|b)*a(a|b){9}$")),
    ],
)
def test_a_backend_gets_no_regex_with_very_many_states(source, scanned):
    text = text_of(pattern_of(source, search=True).narrow, Spelling.CANONICAL)
    assert [is_scanned(backend, text) for backend in toy.BACKENDS] == [scanned] * len(toy.BACKENDS)


@pytest.mark.parametrize("source", [PASSWORD, "[a-z].{40}!", r"^(\w+\s?){1,50}$"])
def test_a_later_output_makes_hardly_more_states_than_it_has_characters(source):
    grammar, rng = toy.compiled({"type": "string", "pattern": source}), random.Random(0)
    made = []
    for _ in range(3):
        words = " ".join(rng.choices(["ab", "aaa", "b", "A1"], k=45))
        text = words if "!" not in source else f"{words} a{words[:40]}!"
        before = Lex.created
        assert toy.under_masks(grammar, toy.data_of(text))
        made.append((Lex.created - before) / len(text))
    assert max(made[1:]) < 2


@pytest.mark.parametrize("spelling", Spelling)
@pytest.mark.parametrize("avoided", [r"(?s).*(?:</ab|€a\n).*", r"\d+|a?null|(?s:.*<a.*)"])
def test_text_that_only_avoids_some_is_scanned_as_each_token_steps(avoided, spelling):
    grammar = compile_grammar(GuidedDecodingParams(regex="a"), real_words()).compiled
    start = text_of(ANYTHING, spelling, pattern_of(avoided, search=False).narrow).start

    def after(lex, data):
        chars = 0
        for byte in data:
            lex, chars = lex and lex.step(byte), chars + (lex.counts if lex else 0)
        return lex and (lex, chars)

    for data in (b"", b"x", b"<", b"x</a", b"1", b"nu", b"\xe2", b"\xe2\x82\xaca", b"x\\", b"\\u0"):
        if found := after(start, data):
            scan = nearly_free_scan(grammar.store, found[0], grammar.lexemes.scan)
            assert scan or b"\\" in data
            scan = scan or grammar.lexemes.scan(found[0])
            expected = [text and after(found[0], text) for text in real_words().tokens]
            groups = [None, *scan.groups]
            assert [groups[number] for number in scan.numbers.tolist()] == expected, data
            assert len(set(expected)) == len(groups)
