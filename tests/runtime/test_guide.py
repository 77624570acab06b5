"""A guide gives the same masks and the same ending wherever it runs, whatever befalls it."""

import random

import pytest

from structgen.limits import Late, StepBudget
from structgen.runtime.marker import Marker
from structgen.runtime.reasoning import Reasoning
from tests import toy
from tests.grammar.examples import SCHEMAS
from tests.runtime.support import Request, allowed, at_home, constraint, encode, kill

BY_TEXT = Reasoning.ended_by(Marker('/a"', toy.vocabulary(), encode), 6)
BY_ID = Reasoning((ord("#"),), last_ids=frozenset(b"#"), answer_ids=frozenset(b"{["), budget=6)
POLICIES = {
    "plain": {},
    "stops": {"stop": ["\n", '"}', "1,"], "min_tokens": 4},
    "marker": {"reasoning": BY_TEXT, "stop": ["}"], "include_stop": True},
    "ids": {"reasoning": BY_ID, "max_forced": 3, "holds_to_forced": True, "gives_drafts": True},
    "loop": {"reasoning": BY_ID},
}
LIKED = [*encode('/a"\n\n#'), *toy.tokenize(b'"}'), ord("}"), ord("]"), ord('"'), toy.END]


def walk(request, rng, steps=40):
    """Tokens, each with the mask that it came from."""
    guide, path = request.guide, []
    while len(path) < steps and not (guide.ending or guide.error):
        options = allowed(request.masks()[0]) - ({toy.END} if guide.is_thinking else set())
        liked = [each for each in LIKED if each in options]
        token_id = rng.choice(liked if liked and rng.random() < 0.5 else sorted(options))
        path.append((token_id, allowed(request.masks()[0])))
        assert request.write([token_id]), guide.error
    return path


@pytest.mark.parametrize("closing", [False, True])
@pytest.mark.parametrize("name", POLICIES)
def test_moves_kills_drafts_and_rewinds_change_nothing(manager_with, monkeypatch, name, closing):
    reference, manager, rng = manager_with(), manager_with(), random.Random(name)
    policy, moved, endings = POLICIES[name] | {"max_tokens": 45}, 0, 0
    late_share = 0.0

    def check(_):
        if rng.random() < late_share:
            raise Late

    monkeypatch.setattr(StepBudget, "check", check)
    monkeypatch.setattr("structgen.runtime.manager._STEP_SECONDS", 1e6)
    schemas = [{"type": "object"}, {"type": "array"}, SCHEMAS["person"]]
    for seed, schema in enumerate(schemas * 2):
        wanted, late_share = constraint(schema, close_on_limit=closing), 0.0
        plain = at_home(reference, wanted, **policy).open()
        if plain.guide.refusal:
            continue
        path = walk(plain, random.Random(seed))
        request, late_share = at_home(manager, wanted, **policy), 0.1
        request.open()
        while (done := len(request.guide.token_ids)) < len(path):
            drafts = [token_id for token_id, _ in path[done : done + rng.randrange(4)]]
            rows = request.masks([*drafts[:-1], rng.randrange(256)] if seed % 2 else drafts)
            known = len(drafts) or 1
            assert list(map(allowed, rows[:known])) == [m for _, m in path[done:][:known]]
            assert allowed(rows[0]) == path[done][1] and request.write([path[done][0]])
            if rng.random() < 0.1 and done + 1 < len(path):
                request.guide.rewind(rng.randint(max(done - 2, 0), done))
            if request.is_remote and request.guide.track.worker and rng.random() < 0.03:
                request.masks()
                kill(request.guide.track.worker)
                manager.wait(1)
        assert (request.guide.ending, request.guide.start) == (
            plain.guide.ending,
            plain.guide.start,
        )
        moved, endings = moved + request.is_remote, endings + bool(plain.guide.ending)
    assert moved and endings


def test_a_dead_end_after_a_draft_is_no_fault_until_the_draft_is_taken(manager_with):
    ends = frozenset([toy.END, ord("y")])
    request = Request(manager_with(), constraint(regex="xy|z"), end_ids=ends).open()
    assert len(request.masks(list(b"x"))) == 1 and request.guide.error is None
    assert request.write(b"x") and allowed(request.masks()[0]) == ends
    assert "no token leads to a valid end" in request.guide.error
    assert "stop_token_ids" in request.guide.error and not request.guide.accept(toy.END)


def test_a_token_that_was_taken_back_for_a_late_verdict_comes_again(manager_with):
    request = Request(manager_with(), constraint(regex="[a-z;]+"), stop=[";"]).open()
    guide = request.guide
    assert request.write(b"ab") and request.masks()
    assert not request.attempt(lambda: guide.accept(ord(";")))
    guide.insist_on(ord(";"))
    assert allowed(request.masks()[0]) == {ord(";")} and request.write(b";")
    assert (guide.ending.stop_string, guide.ending.cut) == (";", b";")


def test_a_late_token_that_crosses_the_marker_gives_the_answer_only_its_end(manager_with):
    wanted = constraint(regex=":[0-9]?")
    request = Request(manager_with(), wanted, reasoning=BY_TEXT, stop=[":"], include_stop=True)
    guide, (crossing,) = request.open().guide, encode('":')
    assert request.write(b"/a") and request.masks()
    assert not request.attempt(lambda: guide.accept(crossing))
    assert request.do(lambda: guide.accept(crossing))
    assert guide.ending.stop_string == ":" and guide.track.steps == [b":"]


def test_a_token_may_cross_the_marker_only_into_the_constraint(manager_with):
    request = Request(manager_with(), constraint(regex=":[0-9]"), reasoning=BY_TEXT).open()
    assert request.write(b"/a")
    texts = {toy.vocabulary().tokens[i] for i in allowed(request.masks()[0])}
    assert {b'":', b'"', b"a"} <= texts and not {b'",', b'":"', b'"}'} & texts
    assert request.write([*encode('":'), ord("7"), toy.END])
    assert request.guide.start[1:] == (3, (), b":")
