"""Real deputies. The same constraint, compiled at home, says what each mask must be."""

import itertools
import os
import random
import signal
import time

import pytest

from structgen import ConstraintError, GuidedDecodingParams, compile_grammar
from structgen.grammar import GrammarManager
from structgen.grammar.deputies import deputy, pool
from structgen.grammar.deputies.output import Delegated
from structgen.grammar.shortcut import Shortcut
from tests import toy
from tests.cursor.support import of_schema, tag, triggered, whole
from tests.grammar.examples import SCHEMAS, STRING, record
from tests.walks import draw_token

WAIT = 60
_unique = itertools.count()


def until(condition):
    ends = time.monotonic() + WAIT
    while not condition():
        assert time.monotonic() < ends
        time.sleep(0.01)


def started(spare_cores=2):
    manager = GrammarManager(toy.vocabulary(), spare_cores=spare_cores)
    assert not manager._deputies.running
    for _ in range(pool._BURST):
        manager.compile(unseen(), plain=True).result(WAIT)
    until(lambda: sum(d.is_listening() for d in manager._deputies.running) == spare_cores // 2)
    return manager


def unseen(schema=STRING, **options):
    return GuidedDecodingParams(json=schema | {"title": str(next(_unique))}, **options).constraint()


@pytest.fixture(scope="module")
def manager():
    manager = started(spare_cores=4)
    yield manager
    manager.close()
    until(lambda: all(each.ended for each in manager._deputies.running))


def is_away(matcher):
    return type(matcher._recognizer) is Delegated and matcher._recognizer.home is None


def foresee(manager, matcher, mask, token_id):
    shortcut = Shortcut()
    shortcut.note(matcher, mask)
    manager.foresee([(shortcut, token_id)])


def run(manager, constraints, at_step=lambda step: None):
    """Step all together, and return how many ended in a deputy."""
    rng, vocabulary, away = random.Random(0), toy.vocabulary(), 0
    futures = [manager.compile(constraint, plain=True) for constraint in constraints]
    twins = {
        future.result(WAIT).matcher(): compile_grammar(constraint, vocabulary).matcher()
        for future, constraint in zip(futures, constraints, strict=True)
    }
    assert all(map(is_away, twins))
    for step in itertools.takewhile(lambda _: twins, itertools.count()):
        at_step(step)
        for matcher, mask in zip(list(twins), manager.step_masks(list(twins)), strict=True):
            if mask is None:
                manager.wait(0.01)
                continue
            assert matcher.error is None
            assert (mask.words == twins[matcher].mask().words).all()
            token_id = draw_token(mask.words, vocabulary, rng, 0.3 if step > 8 else 0)
            if rng.random() < 0.5:
                foresee(manager, matcher, mask, token_id)
            assert manager.accept(matcher, [token_id]) and twins[matcher].accept_token(token_id)
            if matcher.is_terminated() or len(matcher._steps) > 60:
                away += is_away(matcher)
                manager.release(matcher)
                del twins[matcher]
    return away


@pytest.mark.filterwarnings("ignore::structgen.ConstraintWarning")
def test_masks_are_those_of_home(manager):
    constraints = [unseen(schema) for schema in SCHEMAS.values() if isinstance(schema, dict)] * 2
    root = triggered(tag("<a", of_schema(record(a=STRING)), ">"))
    for kind in ({"structural_tag": whole(root)}, {"regex": "[ab]{3,}"}, {"choice": ["a", "ab"]}):
        constraints.append(GuidedDecodingParams(**kind).constraint())
    assert run(manager, constraints) == len(constraints)
    assert not any(each.outputs for each in manager._deputies.running)


def test_what_comes_often_or_is_not_plain_stays_at_home(manager):
    def goes(constraint, plain=True):
        matcher = manager.compile(constraint, plain=plain).result(WAIT).matcher()
        manager.release(matcher)
        return is_away(matcher)

    again = unseen()
    assert [goes(again) for _ in range(4)] == [True, True, False, False]
    assert not goes(unseen(), plain=False)
    assert not goes(unseen(close_on_limit=True))


def test_refusals_warnings_and_aborts(manager):
    with pytest.raises(ConstraintError) as refused:
        manager.compile(unseen({"items": {"minLength": -1}}), plain=True).result(WAIT)
    assert refused.value.pointer == "/items/minLength"
    grammar = manager.compile(unseen(STRING | {"maxlength": 1}), plain=True).result(WAIT)
    assert "maxLength" in grammar.warnings[0]
    manager.release(grammar.matcher())
    assert grammar.accepts(b'"ab"')
    aborted = manager.compile(unseen(), plain=True)
    if not aborted.cancel():
        manager.release(aborted.result().matcher())
    assert not any(each.outputs for each in manager._deputies.running)


def test_a_rollback_brings_the_output_home(manager):
    matcher = manager.compile(unseen({"enum": ["ab"]}), plain=True).result(WAIT).matcher()
    assert not matcher.accept_token(ord("x"))
    assert all(map(matcher.accept_token, b'"ab"')) and matcher.is_complete() and is_away(matcher)
    matcher.rollback(2)
    assert not is_away(matcher)
    assert matcher.validate_tokens(b'b"') == 2


@pytest.mark.parametrize("foreseen", b"abx")
def test_a_foreseen_token_counts_only_once_it_is_accepted(manager, foreseen):
    constraint = unseen({"enum": ["ac", "bd"]})
    matcher = manager.compile(constraint, plain=True).result(WAIT).matcher()
    twin = compile_grammar(constraint, toy.vocabulary()).matcher()
    for byte in b'"ac"':
        [mask] = manager.masks([matcher])
        if byte == ord("a"):
            foresee(manager, matcher, mask, foreseen)
            assert manager.masks([matcher]) == [mask]
        assert (mask.words == twin.mask().words).all()
        assert manager.accept(matcher, [byte]) and twin.accept_token(byte)
    assert matcher.is_complete()
    assert is_away(matcher) == (foreseen == ord("a"))
    manager.release(matcher)


def test_more_masks_than_a_line_remembers(manager):
    schema = {"enum": ["".join(random.Random(n).choices("abcdefghijklm", k=9)) for n in range(900)]}
    constraints = [unseen({"enum": schema["enum"][n % 300 :: 7 + n % 90]}) for n in range(1200)]
    assert run(manager, constraints) == len(constraints)


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["crash", "hang"])
def test_no_output_fails_with_its_deputy(monkeypatch, caplog, fault):
    manager, pending = started(), []
    [only] = manager._deputies.running

    def strike(step):
        if step == 2:
            monkeypatch.setattr(deputy, "_SILENT_SECONDS", 1.5)
            heard = only._heard
            until(lambda: only._heard > heard or only.ended)
            if not only.ended:
                os.kill(only.process.pid, fault)
            pending.append(manager.compile(unseen(), plain=True))

    try:
        constraints = [unseen(STRING | {"minLength": 20}) for _ in range(5)]
        assert run(manager, constraints, strike) == 0
        assert pending[0].result(WAIT).accepts(b'""')
        assert only.process.status() is not None
        assert f"deputy (process {only.process.pid}) crashed or fell silent" in caplog.text
    finally:
        manager.close()


@pytest.mark.parametrize("standing", [False, True])
def test_only_those_that_the_variable_asks_for_outlast_idleness(monkeypatch, standing):
    monkeypatch.setenv(pool.VARIABLE, "1" if standing else "")
    manager = GrammarManager(toy.vocabulary(), spare_cores=0) if standing else started()
    try:
        [only] = manager._deputies.running
        monkeypatch.setattr(deputy, "_IDLE_SECONDS", 0)
        for _ in range(2):
            until(lambda heard=only._heard: only._heard > heard or only.ended)
        assert only.ended != standing
    finally:
        manager.close()


def test_one_new_constraint_replaces_a_deputy_that_the_variable_asks_for(monkeypatch):
    monkeypatch.setenv(pool.VARIABLE, "1")
    manager = GrammarManager(toy.vocabulary(), spare_cores=0)
    try:
        [first] = manager._deputies.running
        until(first.is_listening)
        assert run(manager, [unseen()]) == 1
        os.kill(first.process.pid, signal.SIGKILL)
        until(lambda: first.ended)
        manager.compile(unseen(), plain=True).result(WAIT)
        until(lambda: any(each.is_listening() for each in manager._deputies.running))
        assert run(manager, [unseen()]) == 1
    finally:
        manager.close()


def test_the_variable_sets_their_number(monkeypatch):
    monkeypatch.setenv(pool.VARIABLE, "0")
    manager = GrammarManager(toy.vocabulary(), spare_cores=16)
    for _ in range(2 * pool._BURST):
        manager.compile(unseen(), plain=True).result(WAIT)
    assert not manager._deputies.running
    manager.close()
    monkeypatch.setenv(pool.VARIABLE, "some")
    with pytest.raises(ValueError, match="STRUCTGEN_DEPUTIES must be a whole number"):
        GrammarManager(toy.vocabulary(), spare_cores=16)
