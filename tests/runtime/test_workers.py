"""No request waits for another's mask or compile, and none inherits another's failure."""

import os
import signal
import sys
import time

import pytest

from structgen.limits import once, tick
from structgen.runtime.workers import messages, pool, tasks
from structgen.runtime.workers.tasks import Task, Tasks
from tests import toy
from tests.bad_requests import endless_schema
from tests.runtime.support import Request, constraint, eventually, kill, moody, running

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture
def hung_pid(tmp_path, monkeypatch):
    path = tmp_path / "pid"
    monkeypatch.setenv("MOODY_PID_FILE", str(path))
    return lambda wait: int(eventually(lambda: path.exists() and path.read_text(), wait))


def begun(manager, wanted):
    request = Request(manager, wanted)
    assert not request.attempt(request.guide.open)
    return request


@pytest.mark.parametrize("mood", ["HANG", "STUMBLE"])
def test_a_backend_that_hangs_holds_up_no_one_who_shares_it(manager_with, hung_pid, mood):
    manager = manager_with(mask_seconds=600)
    bad, sound = (Request(manager, moody(each)).open() for each in (mood, "CALM"))
    assert bad.guide.track.worker is sound.guide.track.worker
    assert sound.write(b"so") and bad.write(b"abc" + b"d" * (mood != "HANG"))
    pid = hung_pid(manager.wait)
    assert sound.write([*b"und", toy.END]) and sound.guide.ending
    assert manager.is_waiting(bad.guide) and os.getpriority(os.PRIO_PROCESS, pid) > os.nice(0)
    manager.release(bad.guide)
    assert eventually(lambda: not running(pid))


@pytest.mark.parametrize(
    ("mood", "cause"), [("ABORT", "signal 6"), ("HANG", "limit of 0.1"), ("SLEEP", "limit of 0.1")]
)
def test_a_worker_that_is_lost_ends_only_the_request_at_fault(manager_with, mood, cause):
    manager = manager_with(mask_seconds=0.1)
    bad, sound = (Request(manager, moody(each)).open() for each in (mood, "CALM"))
    assert sound.write(b"(CALMso")
    assert not bad.write(b"abcd") and cause in bad.guide.error
    assert sound.write([*b"und)", toy.END])


@pytest.mark.parametrize("victim", ["worker", "template"])
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_a_process_that_is_killed_or_stopped_fails_nobody(manager_with, victim, how):
    manager = manager_with()
    request = Request(manager, constraint(regex="[a-z]{5}")).open()
    assert request.write(b"ab") and request.masks()
    worker = request.guide.track.worker
    if victim == "template":
        os.kill(worker.template.process.pid, how)
    kill(worker, how)
    assert request.write(b"c")
    eventually(lambda: worker not in manager.pool.workers, manager.wait)
    request.attempt(lambda: request.guide.masks([]))
    if victim == "template" and how == signal.SIGSTOP:
        request.guide.track.worker.started -= pool._START_SECONDS
        eventually(lambda: worker.template.process.status() is not None, manager.wait)
    assert request.write([*b"de", toy.END])


def test_a_request_whose_worker_is_killed_in_its_turn_gets_another_try(manager_with):
    request = Request(manager := manager_with(), moody("NAP")).open()
    assert request.write(b"abc")
    worker = request.guide.track.worker
    eventually(lambda: worker.page[messages.NUMBER], manager.wait)
    kill(worker)
    assert request.write([toy.END])


def test_a_grammar_that_one_request_spoils_serves_the_next(manager_with):
    manager = manager_with()
    bad, beside = (Request(manager, moody("SPOIL")).open() for _ in range(2))
    assert bad.write(b"a") and beside.write(b"a")
    assert not bad.write(b"bcde") and "spoilt for good" in bad.guide.error
    assert beside.write([*b"b", toy.END])
    assert Request(manager, moody("SPOIL")).open().write([*b"ab", toy.END])


def test_quick_work_passes_compiles_that_never_end_in_one_worker(manager_with):
    manager = manager_with(compile_seconds=600)
    endless = [begun(manager, constraint(endless_schema(number))) for number in range(8)]
    assert Request(manager, constraint(regex="quick")).open().write([*b"quick", toy.END])
    (worker,) = manager.pool.workers
    assert all(manager.is_waiting(each.guide) for each in endless)
    for each in endless:
        manager.release(each.guide)

    def is_idle():
        turns = worker.page[messages.TURNS]
        time.sleep(0.1)
        return worker not in manager.pool.workers or worker.page[messages.TURNS] == turns

    assert eventually(is_idle)


def test_requests_that_arrive_together_share_one_compile_and_its_limit(manager_with):
    manager = manager_with(compile_seconds=0.1)
    first, *others = [begun(manager, constraint(endless_schema())) for _ in range(6)]
    manager.release(first.guide)
    assert "limit of 0.1 s" in str(others[0].open().guide.refusal)
    for _ in range(2):  # They may come in a reply of their own.
        Request(manager, constraint(regex="a")).open()
    assert not any(manager.is_waiting(each.guide) for each in others)


def test_a_quick_compile_gets_a_worker_when_hung_ones_have_them_all(manager_with, monkeypatch):
    monkeypatch.setattr(pool, "_MAX_STALLED", 1)
    manager = manager_with(compile_seconds=600)
    hung = [Request(manager, moody("DAWDLE" + "!" * number)) for number in range(3)]

    def all_wait_in_one():
        assert not any(each.attempt(each.guide.open) for each in hung)
        return all(each.guide.track.worker and each.guide.track.worker.stalled for each in hung)

    eventually(all_wait_in_one, manager.wait)
    assert Request(manager, moody()).open().write(b"ab")
    assert sum(worker.group == "moody" for worker in manager.pool.workers) == 2


def test_slow_work_rests_beside_a_host_that_has_no_core_to_spare(manager_with):
    manager = manager_with(compile_seconds=600)
    for number in range(4):
        begun(manager, constraint(endless_schema(number)))
    (worker,) = manager.pool.workers
    eventually(lambda: worker.page[messages.TURNS] > 300, manager.wait)

    def times_asleep():
        status = pool.Path(f"/proc/{worker.pid}/status").read_text()
        return int(status.split("\nvoluntary_ctxt_switches:")[1].split()[0])

    before = times_asleep()
    assert before < 50
    assert eventually(lambda: manager.begin_step(busy=True) or times_asleep() > before + 50)


def spin(log, name, turns):
    def work(task):
        for _ in range(turns):
            log.append(name)
            task.used += 0.001
            task._turn_ends = 0
            tick()

    return Task(work, 600, compiling=True)


def run_all(queue):
    while queue:
        queue.run_turn()


def test_the_task_that_has_worked_least_goes_first_and_long_ones_finish_in_order(monkeypatch):
    monkeypatch.setattr(tasks, "_LONG_SECONDS", 0.0195)
    queue, log = Tasks(), []
    queue.add(spin(log, "a", 60))
    queue.add(spin(log, "b", 60))
    for _ in range(50):
        queue.run_turn()
    queue.add(spin(log, "c", 3))
    run_all(queue)
    assert log[50:53] == ["c"] * 3 and set(log[:4]) == {"a", "b"} and log[-35:] == ["b"] * 35


def test_tasks_that_need_one_entry_compute_it_once_even_if_the_first_is_cancelled():
    queue, table, began, found = Tasks(), {}, [], []

    def need(task):
        def compute():
            began.append(task)
            for _ in range(3):
                task._turn_ends = 0
                tick()
            return table.setdefault("key", "value")

        try:
            found.append(once(table, "key", compute))
        except ValueError:
            assert task.cancelled

    for _ in range(5):
        queue.add(Task(need, 600, compiling=True))
    for _ in range(5):
        queue.run_turn()
    began[0].cancel()
    run_all(queue)
    assert len(began) == 2 and found == ["value"] * 4
