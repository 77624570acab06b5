"""No matcher waits for another's mask or compile, and none inherits another's failure."""

import logging
import pickle
import random
import sys
import threading
import time
from types import SimpleNamespace

import pytest

from structgen import ConstraintError
from structgen.backend import sandbox
from structgen.grammar import background, routing
from structgen.limits import Deadline, Late, LoopBudget, tick
from structgen.vocabulary.mask import token_ids_of
from tests import toy
from tests.backends.conftest import outside_backends  # noqa: F401
from tests.backends.test_sandbox import eventually, running
from tests.grammar.examples import SCHEMAS
from tests.grammar.test_manager import WAIT, constraint

pytestmark = [
    pytest.mark.usefixtures("outside_backends"),
    pytest.mark.skipif(sys.platform != "linux", reason="reads /proc"),
]


def moody(mood="CALM", backend="moody"):
    """Letters, in a grammar that is recursive, and so runs wholly on the backend."""
    return constraint(grammar=f'root ::= [a-z]+ | "({mood}" root ")"', backend=backend)


def start(manager, wanted):
    return manager.compile(wanted).result(WAIT).matcher()


def write(manager, matcher, text):
    """As a host does: each token under its mask. False if the matcher fails on the way."""
    return all(
        token_id in manager.masks([matcher])[0] and manager.accept(matcher, [token_id])
        for token_id in text
    )


def burn(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        tick()


@pytest.fixture
def hung_pid(tmp_path, monkeypatch):
    path = tmp_path / "pid"
    monkeypatch.setenv("MOODY_PID_FILE", str(path))
    sandbox.stop_idle()  # They have the old environment.
    return lambda: int(eventually(lambda: path.exists() and path.read_text()))


@pytest.fixture
def held(monkeypatch):
    """Makes a matcher's next mask take until the event is set."""
    opened = threading.Event()

    def hold(matcher):
        mask = matcher.mask

        def slow():
            while not opened.wait(0.001):
                tick()
            return mask()

        monkeypatch.setattr(matcher, "_ready_mask", lambda: None)
        monkeypatch.setattr(matcher, "mask", slow)
        return opened

    yield hold
    opened.set()


def test_a_late_mask_arrives_while_others_step(manager_with, held):
    told = threading.Event()
    manager = manager_with(on_ready=told.set)
    slow, quick = (start(manager, constraint(regex=r)) for r in ("x+", "[a-z]+"))
    opened = held(slow)
    for letter in b"abc":
        assert manager.step_masks([quick, slow])[1] is None
        assert write(manager, quick, [letter])
    assert manager.is_late(slow) and manager.stats().waiting_for_masks == 1
    assert manager.try_mask(slow) is None and manager.validate(slow, b"x") == 0
    assert not manager.wait(0.01)
    told.clear()
    opened.set()
    assert manager.wait(WAIT) and told.wait(WAIT) and not manager.is_late(slow)
    assert token_ids_of(manager.step_masks([slow])[0].words).tolist() == [ord("x")]
    assert slow.error is None and manager.stats().waiting_for_masks == 0


def test_a_slow_mask_after_a_draft_leaves_the_matcher_free(manager_with, held):
    manager = manager_with()
    matcher = start(manager, constraint(regex="xy"))
    assert manager.accept(matcher, b"x")
    held(matcher)
    assert manager.try_mask(matcher) is None and not manager.is_late(matcher)
    manager.rollback(matcher, 1)
    assert manager.accept(matcher, [*b"xy", toy.END])


@pytest.mark.parametrize("backend", ["guidance", "moody"])
def test_forced_tokens_are_the_same_however_late_they_come(manager_with, monkeypatch, backend):
    manager = manager_with()
    monkeypatch.setattr(manager._credits, "allowance", lambda _: 0.0)
    matcher = start(manager, moody(backend=backend))
    assert manager.accept(matcher, b"(")

    assert manager.forced_tokens(matcher, encode) == []
    while (forced := manager.step_forced(matcher, encode)) is None:
        assert manager.wait(WAIT)
    assert forced == matcher.forced_tokens(encode) == list(b"CALM")


def test_a_mask_past_its_limit_ends_its_request(manager_with, monkeypatch):
    manager = manager_with(mask_seconds=0.05)
    matcher = start(manager, constraint(regex="q+"))
    monkeypatch.setattr(matcher, "_ready_mask", lambda: None)
    monkeypatch.setattr(matcher, "mask", lambda: burn(WAIT))
    assert token_ids_of(manager.masks([matcher])[0].words).tolist() == [toy.END]
    assert "STRUCTGEN_MASK_SECONDS" in matcher.error
    assert manager.stats().failed_matchers == 1


def encode(text):
    return toy.tokenize(text.encode())


@pytest.mark.parametrize("closing", [False, True])
def test_work_that_was_interrupted_anywhere_leaves_no_trace(manager_with, monkeypatch, closing):
    plain, interrupted = manager_with(), manager_with()
    rng, interruptions = random.Random(0), []

    def check(_):
        if rng.random() < 0.3:
            interruptions.append(1)
            raise Late

    monkeypatch.setattr(LoopBudget, "check", check)
    monkeypatch.setattr(interrupted._credits, "allowance", lambda _: 1.0)
    for schema in SCHEMAS.values():
        wanted = constraint(schema, close_on_limit=closing)
        one, other = (m.compile(wanted).result(WAIT).matcher(90) for m in (plain, interrupted))
        for _ in range(25):
            allowed = token_ids_of(one.mask().words).tolist()
            token_id = rng.choice([i for i in allowed if i > 32] or allowed)
            for _ in range(3):
                interrupted.try_mask(other)
                interrupted.validate(other, [token_id])
                interrupted.forced_tokens(other, encode)
            assert token_ids_of(other.mask().words).tolist() == allowed and other.error is None
            assert one.accept_token(token_id) and other.accept_token(token_id)
    assert len(interruptions) > 50


@pytest.mark.parametrize("mood", ["HANG", "STUMBLE"])
def test_a_backend_that_hangs_holds_up_no_one_who_shares_it(manager_with, hung_pid, mood):
    manager = manager_with(mask_seconds=600)
    bad, sound = start(manager, moody(mood)), start(manager, moody())
    assert write(manager, sound, b"so") and write(manager, bad, b"abc" + b"d" * (mood != "HANG"))
    assert manager.step_masks([bad]) == [None]
    pid = hung_pid()
    assert write(manager, sound, [*b"und", toy.END]) and sound.is_terminated()
    assert manager.is_late(bad) and running(pid)
    manager.release(bad)
    assert eventually(lambda: not running(pid))


@pytest.mark.parametrize(
    ("mood", "cause"), [("ABORT", "signal 6"), ("HANG", "limit of 0.2"), ("SLEEP", "limit of 0.2")]
)
def test_a_helper_that_is_lost_ends_only_the_matcher_that_was_in_it(manager_with, mood, cause):
    manager = manager_with(mask_seconds=0.2)
    bad, sound = start(manager, moody(mood)), start(manager, moody())
    assert write(manager, sound, b"(CALMso")
    assert not write(manager, bad, b"abcd") and cause in bad.error
    assert write(manager, sound, [*b"und)", toy.END])


@pytest.mark.parametrize("backend", ["moody", "moody-in-host"])
def test_a_grammar_that_one_matcher_spoils_serves_the_next(manager_with, backend):
    manager = manager_with()
    bad, beside = (start(manager, moody("SPOIL", backend)) for _ in range(2))
    assert write(manager, bad, b"a") and write(manager, beside, b"a")
    assert not write(manager, bad, b"bcde") and "spoilt for good" in bad.error
    assert write(manager, beside, [*b"b", toy.END])
    assert write(manager, start(manager, moody("SPOIL", backend)), [*b"ab", toy.END])


def test_quick_compiles_pass_any_number_of_slow_ones(manager_with, monkeypatch):
    parse = routing.parse_constraint

    def slowly(given, *rest):
        burn({"endless": WAIT, "large": 0.04}.get(given.text.rstrip("0123456789"), 0))
        return parse(given, *rest)

    monkeypatch.setattr(routing, "parse_constraint", slowly)
    manager = manager_with(compile_seconds=600)
    endless = [manager.compile(constraint(regex=f"endless{n}")) for n in range(20)]
    large, quick = (manager.compile(constraint(regex=text)) for text in ("large", "quick"))
    assert quick.result(WAIT).accepts(b"quick")
    assert large.result(WAIT).accepts(b"large")
    assert all(future.cancel() for future in endless)
    assert eventually(lambda: manager.stats().refused_compiles == 20)


def test_long_compiles_finish_in_order_and_any_can_be_cancelled(manager_with, monkeypatch):
    progress = {}

    def endlessly(given, *_):
        while True:
            burn(0.001)
            progress[given.text] = progress.get(given.text, 0) + 1

    monkeypatch.setattr(routing, "parse_constraint", endlessly)
    monkeypatch.setattr(background, "_LONG_SECONDS", 0.02)
    manager = manager_with(compile_seconds=600)
    first, second = (manager.compile(constraint(regex=text)) for text in ("first", "second"))
    assert eventually(lambda: "second" in progress and progress["first"] > 200)
    assert progress["second"] < 60
    assert second.cancel() and eventually(lambda: manager.stats().refused_compiles == 1)
    assert not first.done()


def test_a_quick_compile_gets_a_helper_when_slow_ones_have_them_all(manager_with, monkeypatch):
    monkeypatch.setattr(sandbox, "_MAX_HELPERS", 2)
    manager = manager_with(compile_seconds=600)
    endless = [manager.compile(moody("DAWDLE" + "!" * n)) for n in range(3)]
    assert eventually(lambda: sum(helper.is_slow() for helper in sandbox._helpers) == 2)
    assert manager.compile(moody()).result(WAIT)
    assert all(future.cancel() for future in endless)


@pytest.mark.parametrize("idle", [False, True])
def test_slow_work_rests_for_a_loop_that_moves_unless_it_is_idle(manager_with, monkeypatch, idle):
    manager, rests, clock = manager_with(), [], iter([0, 1e-5])
    manager.set_idle(idle)
    monkeypatch.setattr(manager._turns, "loop_clock", clock.__next__)
    monkeypatch.setattr(background, "time", SimpleNamespace(sleep=rests.append))
    manager._turns.rest(SimpleNamespace(used=2), 0.001, 0, slow=True)
    assert (sum(rests) == 0) == idle


def test_a_deadline_counts_work_and_not_waiting():
    with Deadline(0.02):
        for _ in range(5):
            time.sleep(0.01)
            tick()
        with pytest.raises(ConstraintError, match=r"limit of 0\.02 s"):
            burn(WAIT)


@pytest.mark.parametrize(
    ("options", "place"),
    [
        (
            {"schema": '{"properties":{"\\ud800":{"minLength":-1}}}'},
            r"/properties/\ud800/minLength",
        ),
        ({"regex": "ab\ud800"}, "character 2"),
        ({"choice": ["a", "\udfff"]}, "/1"),
        ({"grammar": 'root ::= "\ud800"'}, "character 10"),
        ({"regex": "a", "backend": "\ud800"}, r"'\ud800'"),
    ],
)
def test_a_refusal_of_bad_text_names_its_place_and_can_be_sent(manager_with, options, place):
    error = pickle.loads(pickle.dumps(manager_with().compile(constraint(**options)).exception()))
    assert place.encode() in str(error).encode()
    assert (error.reason + error.pointer + error.hint).encode()


def test_a_failure_with_bad_text_can_be_sent_and_logged(manager_with, caplog):
    manager = manager_with()
    matcher = start(manager, constraint(regex="a"))
    with caplog.at_level(logging.WARNING, "structgen"):
        manager.fail(matcher, ValueError("\ud800"))
    assert rb"\ud800" in matcher.error.encode() and rb"\ud800" in caplog.text.encode()
