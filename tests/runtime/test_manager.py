"""Where a request runs, and what a step spends on it."""

import pickle
import time
from types import SimpleNamespace

import pytest

from structgen import ConstraintError
from structgen.grammar.compiler import Compiler
from structgen.grammar.matcher import Matcher
from structgen.grammar.warm_up import SAMPLES, warm_up
from structgen.limits import Deadline, Limits, tick
from structgen.runtime import manager as manager_module
from structgen.runtime.remote_track import Context
from structgen.runtime.workers.cores import usable_cores
from structgen.runtime.workers.tasks import Task, Tasks
from tests import toy
from tests.grammar.examples import SCHEMAS
from tests.runtime.cases import NOTE
from tests.runtime.support import Request, allowed, at_home, constraint, eventually, moody


class Clock:
    """Stands for the step's clock, and moves only when it is told to."""

    def __init__(self, monkeypatch):
        self.now = 0.0
        stopped = SimpleNamespace(monotonic=lambda: self.now, thread_time=time.thread_time)
        monkeypatch.setattr(manager_module, "time", stopped)
        monkeypatch.setattr("structgen.limits.time", stopped)

    def work(self, seconds):
        for _ in range(round(seconds / 1e-4)):
            self.now += 1e-4
            tick()


def test_a_constraint_that_recurs_comes_to_run_in_the_host(manager_with, no_budget):
    manager, wanted = manager_with(), constraint(SCHEMAS["person"])
    first = [Request(manager, wanted).open() for _ in range(2)]
    for _ in range(20):
        manager.begin_step(busy=False)
    assert all(each.is_remote for each in first) and wanted not in manager.compiler.cache
    assert first[0].write(b"{")
    Request(manager, wanted).open()
    eventually(lambda: manager.begin_step(busy=False) or not manager._background)
    later = Request(manager, wanted).open()
    assert not later.is_remote and allowed(later.masks()[0]) == allowed(first[1].masks()[0])
    assert first[0].is_remote and not first[1].is_remote  # Only the second had not begun.
    assert manager.stats().compiles == 1


def test_a_backend_that_is_not_bounded_never_runs_in_the_host(manager_with):
    manager = manager_with()
    manager.preload(moody())
    requests = [Request(manager, moody()).open() for _ in range(5)]
    assert {each.guide.track.worker.group for each in requests} == {"moody"}
    assert not manager.compiler.cache.size_bytes


def test_known_steps_are_lookups_with_the_masks_of_a_matcher(manager_with, no_budget, monkeypatch):
    manager, wanted = manager_with(), constraint(NOTE, close_on_limit=True)
    token_ids = toy.tokenize(b'{"note": "a b"')
    assert at_home(manager, wanted, max_tokens=900).open().write([*token_ids, ord("}")])
    matcher = toy.compiled(NOTE).matcher()
    expected = [toy.allowed(matcher) for i in token_ids if matcher.accept_token(i)]
    guide = at_home(manager, wanted, max_tokens=900).open().guide
    monkeypatch.setattr(Matcher, "accept_token", None)
    assert [guide.follow(i) and allowed(guide.lookups.mask) for i in token_ids] == expected


def test_all_requests_share_one_budget_and_the_rest_move(manager_with, monkeypatch):
    manager = manager_with()
    requests = [at_home(manager, constraint(regex="[a-z]+")) for _ in range(20)]
    clock = Clock(monkeypatch)
    manager.begin_step()
    late = manager.run(
        requests, lambda each: each.guide.open() if each.is_remote else clock.work(0.001)
    )
    assert clock.now < 0.007 and late == requests[3:]
    assert [each.is_remote for each in requests] == [False] * 3 + [True] * 17
    monkeypatch.undo()
    assert all(each.open().write([*b"ab", toy.END]) for each in requests)


def test_a_request_that_is_costly_at_every_step_moves(manager_with, monkeypatch):
    manager = manager_with()
    costly, cheap = (at_home(manager, constraint(regex="[a-z]+")) for _ in range(2))
    clock = Clock(monkeypatch)
    for _ in range(35):
        costly.attempt(lambda: clock.work(0.001))
        cheap.attempt(lambda: clock.work(0.0001))
    assert costly.is_remote and not cheap.is_remote


def test_the_host_finishes_a_mask_that_was_late_for_the_next_request(
    manager_with, no_budget, monkeypatch
):
    manager, wanted = manager_with(), constraint(regex="x[a-z]{2,9}1")
    first, second = (at_home(manager, wanted).open() for _ in range(2))
    assert first.guide.accept(ord("x")) and first.guide.lookups.mask is None
    with monkeypatch.context() as patch:
        patch.setattr(manager_module, "_STEP_SECONDS", -1.0)
        mask = first.masks()[0]
    assert first.is_remote
    eventually(lambda: manager.begin_step(busy=False) or not manager._background)
    assert second.guide.accept(ord("x")) and allowed(second.guide.lookups.mask) == allowed(mask)


def test_a_step_waits_for_a_worker_only_until_it_has_been_late(manager_with, monkeypatch):
    manager = manager_with(mask_seconds=600)
    request, polls = Request(manager, moody("SLEEP")).open(), []
    assert request.write(b"abc") and manager.is_prompt(request.guide)
    poll = manager.pool.poll
    monkeypatch.setattr(manager.pool, "poll", lambda wait=0: (polls.append(wait), poll(wait)))
    assert not request.attempt(lambda: request.guide.masks([]), batch=4)
    assert 0 < max(polls) <= 0.0056 and not manager.is_prompt(request.guide)
    polls.clear()
    assert not request.attempt(lambda: request.guide.masks([]), batch=4) and not any(polls)


def test_a_request_that_keeps_steps_waiting_counts_as_late_though_it_is_not(manager_with):
    manager = manager_with()
    request = Request(manager, moody("DOZE")).open()
    assert request.write(b"abc") and manager.is_prompt(request.guide)
    assert not manager.run([request], lambda each: each.guide.masks([]), batch=32, grace=60)
    assert not manager.is_prompt(request.guide)


def test_a_request_that_gives_drafts_is_waited_for_as_if_alone(manager_with, monkeypatch):
    monkeypatch.setattr(manager_module, "_BATCH_WAIT_SECONDS", 60)
    monkeypatch.setattr(manager_module, "_DRAFTING_TOKEN_SECONDS", 60)
    manager = manager_with()
    request = Request(manager, moody("DOZE"), gives_drafts=True).open()
    assert request.write(b"abc")
    assert not manager.run([request], lambda each: each.guide.masks([]), batch=10**6)
    assert manager.is_prompt(request.guide)


def test_a_compile_that_cannot_be_paused_for_long_stays_out_of_the_host(monkeypatch):
    context, tasks, found = Context(toy.vocabulary(), Limits(), None, "guidance"), Tasks(), []
    context.group, compile_it = "", context.compiler.compile

    def slowly(wanted, task):
        task.used += 0.2 * (wanted.text == "slow")
        task._turn_ends = 0
        return compile_it(wanted, task)

    monkeypatch.setattr(context.compiler, "compile", slowly)
    for text in ("slow", "slow", "quick", "quick"):
        wanted = constraint(regex=text)
        tasks.add(
            Task(lambda t, w=wanted: found.append(context.compile(w, t)[1]), 9, compiling=True)
        )
        while tasks:
            tasks.run_turn()
    assert found == [(True, False), (False, False), (True, True), (False, True)]


def test_a_patient_host_has_no_late_request(manager_with):
    request = Request(manager_with(patient=True), moody("DOZE"))
    assert request.attempt(request.guide.open)
    for letter in b"abcde":
        assert request.attempt(lambda: request.guide.masks([])) and request.guide.accept(letter)


class Panic(BaseException):
    """What a panic in Rust code raises is no `Exception` either."""


def test_a_matcher_that_raises_fails_alone(manager_with, no_budget):
    manager = manager_with()
    broken, healthy = (at_home(manager, constraint(regex="[a-z]+")).open() for _ in range(2))

    def panic(*_):
        raise Panic("on purpose \ud800")

    broken.guide.track._matcher.accept_token = panic
    assert not broken.write(b"q") and rb"Panic: on purpose \ud800" in broken.guide.error.encode()
    assert allowed(broken.masks()[0]) == {toy.END} and healthy.write([*b"q", toy.END])


@pytest.mark.parametrize(
    ("options", "place"),
    [
        ({"schema": {"type": 1}}, "at /type"),
        ({"schema": '{"properties":{"\\ud800":{"minLength":-1}}}'}, r"/properties/\ud800/minL"),
        ({"regex": "ab\ud800"}, "character 2"),
        ({"choice": ["a", "\udfff"]}, "/1"),
        ({"regex": "a", "backend": "\ud800"}, r"'\ud800'"),
    ],
)
def test_a_refusal_names_its_place_and_can_be_sent(manager_with, options, place):
    request = Request(manager_with(), constraint(**options)).open()
    assert place.encode() in str(pickle.loads(pickle.dumps(request.guide.refusal))).encode()


def test_after_a_warm_up_a_first_string_needs_no_backend_work(monkeypatch):
    warm_up(compiler := Compiler(toy.vocabulary(), Limits()))
    assert all(compiler.compile(each).accepts(output) for each, output in SAMPLES.items())
    monkeypatch.setattr(compiler.pool, "compile", None)
    monkeypatch.setattr(compiler.pool, "words", None)
    matcher = compiler.compile(constraint({"type": "string"})).matcher()
    assert matcher.accept_bytes(b'"') and not matcher.mask().empty


def test_a_warm_up_that_fails_stops_no_host(caplog):
    warm_up(SimpleNamespace(compile=lambda _: 1 / 0))
    assert "ZeroDivisionError" in caplog.text


def test_a_deadline_counts_work_and_not_waiting():
    with Deadline(0.02):
        for _ in range(5):
            time.sleep(0.01)
            tick()
        with pytest.raises(ConstraintError, match=r"limit of 0\.02 s"):
            while True:
                tick()


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu.max": "250000 100000"}, 2.5),
        ({"pod/cpu.max": "400000 100000", "pod/own/cpu.max": "max 100000"}, 4),
        ({"cpu/cpu.cfs_quota_us": "300000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
    ],
)
def test_a_container_has_the_cores_of_its_quota(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    named = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (named | {"proc/self/cgroup": "0::/pod/own\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == cores


@pytest.mark.parametrize(("spare", "variable", "count"), [(-1, "", 1), (2.5, "", 2), (0, "3", 3)])
def test_workers_start_as_needed_up_to_the_spare_cores(
    manager_with, monkeypatch, spare, variable, count
):
    monkeypatch.setenv("STRUCTGEN_WORKERS", variable)
    manager = manager_with(spare_cores=spare)
    assert not manager.pool.workers
    for number in range(20):
        Request(manager, constraint(regex=f"a{number}")).open()
    assert len(manager.pool.workers) == count
    monkeypatch.setenv("STRUCTGEN_WORKERS", "0")
    with pytest.raises(ValueError, match="STRUCTGEN_WORKERS"):
        manager_with()


def test_a_mask_that_requests_keep_leaving_is_finished_beside_a_busy_step(
    manager_with, no_budget, monkeypatch
):
    manager = manager_with()
    request = at_home(manager, constraint(regex="x[a-z]{2,9}2")).open()
    assert request.guide.accept(ord("x"))
    with monkeypatch.context() as patch:
        patch.setattr(manager_module, "_STEP_SECONDS", -1.0)
        manager.run([request], lambda each: each.guide.masks([]))
    assert request.is_remote and manager._background
    manager._rested_at, manager._owed = float("inf"), abs(manager._owed) * 1e6
    manager.begin_step(busy=True)
    assert not manager._background
