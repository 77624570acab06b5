"""A host that follows nodes by itself sees the masks of a matcher, and the same ending."""

import random

import pytest

from structgen.runtime.guide import Ending
from tests import toy
from tests.grammar.examples import SCHEMAS
from tests.runtime.support import Request, allowed, at_home, constraint

TEXT = {"type": "string", "maxLength": 12}
CALL = {"begin": "<f>", "content": {"type": "json_schema", "json_schema": TEXT}, "end": "</f>"}
TAG = {"type": "triggered_tags", "triggers": ["<f"], "tags": [CALL]}
CONSTRAINTS = {
    **{name: {"json": SCHEMAS[name]} for name in ("person", "tree", "map", "set of words")},
    "counted": {"json": {"type": "array", "items": TEXT}},
    "digits": {"regex": "[0-9]+a"},
    "tag": {"structural_tag": {"type": "structural_tag", "format": TAG}},
}
LIKED = [*b'"{}[],:<f>/a1', toy.END]


def draw(rng, options):
    liked = [each for each in LIKED if each in options]
    return rng.choice(liked if liked and rng.random() < 0.4 else sorted(options))


@pytest.mark.parametrize("budget", [None, 150])
@pytest.mark.parametrize("name", CONSTRAINTS)
def test_nodes_have_the_masks_of_a_matcher(manager_with, no_budget, name, budget):
    manager, rng, looked_up = manager_with(), random.Random(name), 0
    wanted = constraint(**_named(name), close_on_limit=bool(budget))
    for _ in range(8):
        request = at_home(manager, wanted, max_tokens=budget).open()
        guide, unseen = request.guide, []
        matcher = toy.compiled(**_named(name), close_on_limit=bool(budget)).matcher(budget)
        node, room = guide.lookups.node, guide.room
        while guide.ending is None and len(guide.token_ids) + len(unseen) < 150:
            options = allowed(node.mask if node else request.masks()[0])
            assert options == toy.allowed(matcher)
            token_id = draw(rng, options)
            assert matcher.accept_token(token_id)
            if following := node and len(unseen) < room and node.following(token_id):
                node, looked_up = following, looked_up + 1
                unseen.append(token_id)
                continue
            if node:
                guide.skip(unseen, node)
            assert request.write([token_id])
            if guide.ending is None and rng.random() < 0.05:
                back = rng.randint(1, len(guide.token_ids))
                guide.rewind(len(guide.token_ids) - back)
                matcher.rollback(back)
                request.masks()
            node, room, unseen = guide.lookups.node, guide.room, []
        if guide.ending:
            assert guide.ending == Ending(steered=matcher.steered, pointers=matcher.steered_values)
    assert looked_up or (budget and name not in ("counted", "digits", "tag"))  # never far enough


def _named(name):
    return {{"json": "schema"}.get(key, key): value for key, value in CONSTRAINTS[name].items()}


def test_a_word_that_is_new_in_a_string_is_a_lookup(manager_with, no_budget):
    manager, wanted = manager_with(), constraint(TEXT)
    assert at_home(manager, wanted).open().write(b'"abcdefg')
    assert at_home(manager, constraint({"type": "string"})).open().write(b'"uvwxyz')
    request = at_home(manager, wanted).open()
    assert all(map(request.guide.follow, b'"zyxwvu'))


def test_running_text_asks_no_worker(manager_with):
    request = Request(manager_with(), constraint({"type": "string"})).open()
    guide = request.guide
    assert request.is_remote and request.write(b'"a') and request.masks()
    assert all(map(guide.follow, b"ny words")) and not guide.track.pending
    assert request.write(b'"') and allowed(request.masks()[0]) == {toy.END}


def test_masks_from_workers_evict_nothing_in_the_host(manager_with):
    manager = manager_with()
    request = Request(manager, constraint(regex="[a-c][d-f]+1")).open()
    before = manager.compiler.store._young_bytes
    assert request.is_remote and request.write([*b"ade1", toy.END])
    assert manager.compiler.store._young_bytes == before
