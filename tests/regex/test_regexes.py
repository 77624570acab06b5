"""Regexes against Python's `re`."""

import itertools
import random
import re
import unicodedata

import pytest

from structgen import ConstraintError
from tests import toy
from tests.walks import walk

TEXTS = ["".join(text) for size in range(4) for text in itertools.product("ab1 ", repeat=size)]
ATOMS = ["a", "b", "1", " ", ".", "[ab]", "[^a]", r"\d", r"\w", r"\W", r"\s", "(?i:A)"]
REPEATS = ["*", "+", "?", "*?", "{2}", "{1,2}", "{2,}"]


def random_regex(rng, depth=2):
    def part():
        kind = rng.random()
        if kind < 0.15:
            return rng.choice(["^", "$", r"\b", f"(?<={atom()})", f"(?<!{atom()}{atom()})"])
        if depth and kind < 0.3:
            return f"(?{rng.choice('=!')}{random_regex(rng, depth - 1)})"
        body = f"({random_regex(rng, depth - 1)})" if depth and kind < 0.5 else atom()
        return body + rng.choice(["", "", rng.choice(REPEATS)])

    def atom():
        return rng.choice(ATOMS)

    branches = ("".join(part() for _ in range(rng.randint(1, 3))) for _ in range(rng.randint(1, 2)))
    return "|".join(branches)


def taken(texts, schema=None, **options):
    try:
        grammar = toy.compiled(schema, **options)
    except ConstraintError as error:
        assert "satisfies" in str(error)
        return []
    spell = toy.data_of if schema else str.encode
    return [text for text in texts if grammar.accepts(spell(text))]


def check_random_regex(seed):
    source = random_regex(random.Random(seed))
    found = [text for text in TEXTS if re.search(source, text)]
    assert taken(TEXTS, regex=source) == [t for t in TEXTS if re.fullmatch(source, t)], source
    assert taken(TEXTS, {"type": "string", "pattern": source}) == found, source
    missed = taken(TEXTS, {"type": "string", "not": {"pattern": source}})
    assert missed == [text for text in TEXTS if text not in found], source


@pytest.mark.parametrize("seed", range(30))
def test_a_regex_matches_whole_and_a_pattern_anywhere(seed):
    check_random_regex(seed)


@pytest.mark.parametrize("backend", toy.BACKENDS)
@pytest.mark.parametrize(
    ("source", "texts"),
    [
        (r"(?=.*\d)(?=.*[a-z])\w{3,5}", ["ab1", "abc", "111", "a1", "1aaaaa"]),
        (r"[ab ]*\bab\b[ab ]*", ["ab", "a ab b", "aab", "abb a"]),
        (r"a\B.", ["ab", "a ", "a1"]),
        ("(?i)é[a-c]σ", ["ÉBΣ", "ébσ", "ebσ", "édσ"]),
        ("(?i)a(?-i:b)", ["Ab", "AB"]),
        ("(?s)a.b", ["a\nb", "a🦉b", "ab"]),
        ("a.b", ["a\nb", "a🦉b", "a\x00b"]),
        ("(?m)a$\n^b", ["a\nb", "ab"]),
        ("(?x) a b # c", ["ab", "a b"]),
        ("[а-я€-🦉]{2}", ["да", "€🦉", "dа", "дад"]),
        (r"[^\x00-\x7f]\"\\", ['é"\\', 'e"\\']),
        (r"(?:ab){0,300}", ["", "ab" * 300, "ab" * 301, "aba"]),
    ],
)
def test_masks_follow_the_regex(source, texts, backend):
    grammar = toy.compiled(regex=source, backend=backend)
    for text in texts:
        assert toy.under_masks(grammar, text.encode()) == bool(re.fullmatch(source, text)), text
    result = walk(grammar.matcher(), toy.vocabulary(), random.Random(0), 30, closing=0.9)
    assert result.outcome == "length" or re.fullmatch(source, result.text)


@pytest.mark.parametrize(
    ("source", "good", "bad"),
    [
        (r"\p{Lu}\p{Ll}+", "Éte", "éte"),
        (r"[\P{L}a]", "1", "é"),
        (r"\u{1F989}\ud83e\udd89", "🦉🦉", "🦉"),
        (r"[\ud83d\ude00-\ud83d\ude4f]", "😉", "🚀"),
        (r"(?:a|[\ud800-\udbff][\udc00-\udfff])+", "a🦉\U0010ffff", "é"),
        (r"\ud83d[\ude00-\ude4f]|\ud83d\ude80", "😉", "🦉"),
        (r"\ud83d(?:[\ude00-\ude4f]!|\ude80)", "🚀", "😉"),
        (r"[\u{1F600}-\u{1F64F}\U0001F680-\U0001F6FF]{2}", "😉🚀", "😉🦉"),
        (r"(?<name>a)\cJ[^]", "a\n\n", "a\n"),
        (r"[[:upper:][:digit:]]+\z", "A1", "a"),
    ],
)
def test_syntax_of_ecma_262_and_rust(source, good, bad):
    assert taken([good, bad], regex=source) == [good]


@pytest.mark.parametrize(
    ("source", "disputed"),
    [(r"^\d$", "٣"), (r"^\w$", "é"), (r"^\s$", "\x85"), ("^.$", "\r"), ("^a$", "a\n")],
)
def test_text_that_dialects_dispute_is_neither_a_match_nor_a_miss(source, disputed):
    assert taken([disputed], {"pattern": source}) == []
    assert taken([disputed], {"not": {"pattern": source}}) == []


def test_a_space_is_what_python_and_ecma_262_agree_on():
    every = [*map(chr, range(0x3100)), "\ufeff"]
    ecma = "\t\n\v\f\r\u2028\u2029\ufeff"
    votes = {c: c.isspace() + (c in ecma or unicodedata.category(c) == "Zs") for c in every}
    assert taken(every, regex=r"\s") == [c for c in every if votes[c] == 2]
    assert taken(every, regex=r"\S") == [c for c in every if votes[c] == 0]
    assert taken(every, regex=r"(?a)\s") == list("\t\n\v\f\r ")


@pytest.mark.parametrize(
    "source",
    [r"(?u)\w+", r"(?i)(?u)\w+", r"(?u:\w+)", r"(?u)\d", r"(?u)\b.+\b", r"(?u)\W", r"(?a)\W+"],
)
def test_a_flag_settles_which_scripts_a_class_takes(source):
    texts = ["天气", "café", "Ωμέγα", "a b", "٣", "_", "-", "€"]
    assert taken(texts, regex=source) == [text for text in texts if re.fullmatch(source, text)]


@pytest.mark.parametrize("backend", toy.BACKENDS)
def test_choices_are_text(backend):
    choices = ["a.b", "a", "", "(", "\\d", 'x"\n', "é|🦉", "a"]
    grammar = toy.compiled(choice=choices, backend=backend)
    others = ["axb", "a.", "1", "é", "🦉"]
    assert [t for t in choices + others if toy.under_masks(grammar, t.encode())] == choices


@pytest.mark.parametrize(
    "source", ["(?i)[^a-z]", "(?i)[^σµ]", "(?i)(?!s).", "(?i)[a-z]", "(?ai)é", "(?ai)[^é]"]
)
def test_ignoring_case_lets_in_nothing_that_re_refuses(source):
    texts = list("aS1éÉ\u212aſıİςΣμ")
    matches = taken(texts, regex=source)
    assert matches
    assert all(re.fullmatch(source, text) for text in matches), matches
    misses = taken(texts, {"not": {"pattern": source}})
    assert not any(re.search(source, text) for text in misses), misses


@pytest.mark.parametrize(
    ("source", "allowed"),
    [
        (r"[\w-.]", "-.1aA"),
        (r"[+-\d]", "+-1"),
        (r"[+-\p{Lu}]", "+-A"),
        (r"[\d-\s-.]", " -.1"),
        (r"[\d-+-]", "+-1"),
        (r"[^\w-.]", " +,:"),
        (r"[+-.\d]", "+,-.1"),
        (r"[+--\d]", "+,-1"),
        (r"[\d-]-?", "-1"),
    ],
)
def test_a_hyphen_beside_a_set_stands_for_itself(source, allowed):
    assert "".join(taken(" +,-.1:aA", regex=source)) == allowed


@pytest.mark.parametrize("source", [r"[\w--_]", r"[\d-a-z]", r"[\d-\x41-z]"])
def test_a_hyphen_that_reads_in_two_ways_is_refused(source):
    with pytest.raises(ConstraintError, match="bad character range"):
        toy.compiled(regex=source)
