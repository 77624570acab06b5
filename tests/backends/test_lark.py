import pytest

from structgen import ConstraintError, GuidedDecodingParams
from structgen.grammar import check_constraint
from tests.backends.support import grammar_of, mask_ids, small_vocabulary

pytestmark = pytest.mark.parametrize("backend", ["guidance", "xgrammar"])

END, CALL, STOP, TOOL = range(4)
A = small_vocabulary().tokens.index(b"a")


@pytest.mark.parametrize(
    ("text", "good", "bad"),
    [
        ('start: "#" word\nword: "o\'er" | "ne\'er"', ["#o'er", "#ne'er"], ["o'er", "#"]),
        ("// it's <x> ::= y\nstart: \"a ::= <b>\" /<c>'/", ["a ::= <b><c>'"], ["a"]),
        ("answer: 'say \"' word\nword: 'it\\'s'", ["say \"it's"], ["it's"]),
        ('?start: INT ("+" INT)*\n%import common.INT\n%ignore " "', ["1 + 23"], ["1 +"]),
        ('start: "x" %json {"type": "boolean", "title": "<it\'s>"}', ["xtrue"], ["x1"]),
    ],
)
def test_language(backend, text, good, bad):
    grammar = grammar_of(grammar=text, backend=backend)
    assert [each for each in good + bad if grammar.accepts(each.encode())] == good


@pytest.mark.parametrize(
    ("name", "token_id"), [("<|call|>", CALL), ("<[1]>", CALL), ("<[TOOL]>", TOOL)]
)
def test_a_special_token_is_allowed_where_it_is_named(backend, name, token_id):
    params = {"grammar": f'start: /[^"]+/ {name} /[^"]/', "backend": backend}
    assert check_constraint(GuidedDecodingParams(**params).constraint()).backend == backend
    grammar = grammar_of(**params)
    assert list(grammar.special_tokens) == [token_id]
    matcher = grammar.matcher()
    for taken, special in [(A, set()), (token_id, {token_id}), (A, set()), (END, {END, STOP})]:
        assert mask_ids(matcher) & set(range(5)) == special
        assert {i for i in range(5) if matcher.validate_tokens([i])} == special
        assert matcher.accept_token(taken)
    matcher.rollback(3)
    assert matcher.accept_token(token_id)


def test_an_end_token_that_is_named_last_ends_the_output(backend):
    matcher = grammar_of(grammar='start: "a" <|stop|>', backend=backend).matcher()
    assert mask_ids(matcher) == {A}
    assert matcher.accept_token(A)
    assert matcher.accept_token(STOP)
    assert matcher.is_terminated()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("start: <|nothing|>", r"no token '<\|nothing\|>'"),
        ("start: <[99999]>", "no token 99999"),
        ("start: missing", "missing"),
        ('start: "a" (', r"(?i)expected"),
        ("start: start", "no text matches"),
    ],
)
def test_errors_name_the_cause(backend, text, message):
    with pytest.raises(ConstraintError, match=message):
        grammar_of(grammar=text, backend=backend)
