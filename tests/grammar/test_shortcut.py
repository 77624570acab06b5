"""An output that takes shortcuts has the masks of one that asks its matcher at each step."""

import random

import pytest

from structgen import GuidedDecodingParams
from structgen.grammar import GrammarManager
from structgen.grammar.shortcut import Shortcut
from tests import toy
from tests.grammar.examples import SCHEMAS
from tests.walks import draw_token

NONE = -1


@pytest.fixture(scope="module")
def manager():
    manager = GrammarManager(toy.vocabulary())
    yield manager
    manager.close()


def known(manager, shortcut):
    return manager.known_masks([shortcut], lambda mask_id, _: mask_id, NONE)[0]


@pytest.mark.filterwarnings("ignore::structgen.ConstraintWarning")
def test_masks_and_verdicts_are_the_matchers(manager):
    vocabulary, rng, masks, num_known, num_jumps = toy.vocabulary(), random.Random(0), {}, 0, 0
    special = [i for i, text in enumerate(vocabulary.tokens) if not text]
    kinds = [{"json": schema} for schema in SCHEMAS.values()] + [{"regex": "a[ab]*"}]
    for kind in kinds:
        grammar = manager.compiler.compile(GuidedDecodingParams(**kind).constraint())
        for _ in range(12):
            stops = rng.choice([(), (), special, [ord("b")]])
            matcher, twin = (grammar.matcher(stop_token_ids=stops) for _ in range(2))
            shortcut = Shortcut()
            for step in range(40):
                if (mask_id := known(manager, shortcut)) == NONE:
                    mask = matcher.mask()
                    masks[mask.id] = mask
                    shortcut.note(matcher, mask)
                else:
                    mask, num_known = masks[mask_id], num_known + 1
                assert (mask.words == twin.mask().words).all()
                if mask.empty:
                    break
                token_id = draw_token(mask.words, vocabulary, rng, 0.3 if step > 8 else 0)
                if state := (shortcut.cursor.state.jumps or {}).get(token_id):
                    shortcut.cursor.state, num_jumps = state, num_jumps + 1
                else:
                    assert matcher.accept_token(token_id)
                assert twin.accept_token(token_id)
                assert matcher.is_terminated() == twin.is_terminated()
                if twin.is_terminated():
                    break
    assert num_known > 500 and num_jumps > 100


def test_none_for_a_matcher_that_is_late_has_failed_or_closes(manager):
    def is_known(params, prepare=lambda matcher: matcher.mask()):
        matcher, shortcut = manager.compiler.compile(params.constraint()).matcher(8), Shortcut()
        shortcut.note(matcher, matcher.mask())
        shortcut.note(matcher, prepare(matcher))
        return known(manager, shortcut) != NONE

    params = GuidedDecodingParams(regex="a+")
    assert is_known(params)
    assert not is_known(params, lambda matcher: None)
    assert not is_known(params, manager.fail)
    assert not is_known(GuidedDecodingParams(regex="a+", close_on_limit=True))
