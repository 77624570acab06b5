"""Our automata against interegular's, which are built another way: equal on all texts."""

import random

import interegular
from hypothesis import given
from hypothesis import strategies as st
from interegular.fsm import anything_else

from structgen.regex import charsets, terms
from structgen.regex.automaton import Automaton
from structgen.regex.lengths import without_length
from structgen.regex.patterns import pattern_of
from tests.laws import law

ALPHABET = "abcz"  # no regex names z, so it stands for all else
ATOMS = st.sampled_from(["a", "b", "c", "[ab]", "[^a]", "[a-c]", "[^bc]"])
COUNTS = st.sampled_from(["*", "+", "?", "{2}", "{0,2}", "{1,3}", "{2,}"])
SHORT = st.recursive(
    ATOMS,
    lambda inner: (
        st.builds("{}{}".format, inner, inner)
        | st.builds("({}|{})".format, inner, inner)
        | st.builds("({}){}".format, inner, COUNTS)
    ),
    max_leaves=5,
)
LONG_COUNTS = st.sampled_from(["{5}", "{2,6}", "{5,}"])
REGEXES = SHORT | st.builds("{}{}{}{}".format, SHORT, ATOMS, LONG_COUNTS, ATOMS | st.just(""))


def ours(source, search=False):
    return pattern_of(source, search=search).narrow


def theirs(source):
    return interegular.parse_pattern(source).to_fsm()


def pairs(term, fsm):
    """Every two states that one text leads to. None stands for a dead one."""
    found = [(Automaton(term).start, fsm.initial)]
    seen = set(found)
    for char, state in found:
        for letter in ALPHABET:
            symbol = fsm.alphabet[letter if letter in fsm.alphabet else anything_else]
            pair = char and char.after(ord(letter)), fsm.map.get(state, {}).get(symbol)
            if pair not in seen:
                seen.add(pair)
                found.append(pair)
    return found


def assert_equal(term, fsm):
    for char, state in pairs(term, fsm):
        assert bool(char and char.accepting) == (state in fsm.finals)


def lengths(fsm, state, limit):
    """Those of the texts that end from the state."""
    frontier, found = {state}, []
    for length in range(limit):
        found += [length] * bool(frontier & fsm.finals)
        frontier = {target for each in frontier for target in fsm.map.get(each, {}).values()}
    return found


@law(60)
@given(REGEXES)
def test_a_regex_has_the_same_texts(source):
    assert_equal(ours(source), theirs(source))


@law(30)
@given(REGEXES)
def test_so_has_a_search(source):
    assert_equal(ours(source, search=True), theirs(f"(.|\n)*({source})(.|\n)*"))


@law(30)
@given(SHORT, SHORT)
def test_so_have_intersection_and_difference(first, second):
    assert_equal(terms.both((ours(first), ours(second))), theirs(first) & theirs(second))
    less = terms.both((ours(first), terms.negate(ours(second))))
    assert_equal(less, theirs(first) - theirs(second))


@law(30)
@given(SHORT, REGEXES)
def test_so_has_a_look_ahead_with_its_count_taken_out(first, second):
    source = f"(?=(?:{first})$)(?:{second})"
    expected = theirs(first) & theirs(second)
    assert_equal(ours(source), expected)
    term, low, high = without_length(ours(source))
    assert_equal(terms.both((term, terms.repeat(terms.ANY, low, high))), expected)


@law(40)
@given(REGEXES, st.integers(0, 8))
def test_each_state_knows_its_shortest_ending_and_its_branches(source, at_least):
    fsm = theirs(source)
    for char, state in pairs(ours(source), fsm)[:12]:
        possible = [length for length in lengths(fsm, state, 40) if length >= at_least]
        if char and possible:
            assert char.least(at_least) == len(char.ending(at_least)) == possible[0]
        if char and char.branches:
            assert terms.alt([each.term for each in char.branches]) is char.term


def test_sets_of_characters_intersect_as_sets_do():
    rng = random.Random(0)

    def draw():
        lows = rng.sample(range(60), rng.randrange(8))
        return charsets.union((low, low + rng.randrange(6)) for low in lows)

    def codes(ranges):
        return {code for low, high in ranges for code in range(low, high + 1)}

    for first, second in ((draw(), draw()) for _ in range(500)):
        common = charsets.intersection(first, second)
        assert codes(common) == codes(first) & codes(second) and common == charsets.union(common)
    assert charsets.union([(0xD000, 0xE100)]) == ((0xD000, 0xD7FF), (0xE000, 0xE100))
