import threading
from concurrent.futures import Future, wait

import pytest

from structgen.grammar import background
from structgen.grammar.background import Lane, Task, Turns
from tests.grammar.test_isolation import burn
from tests.grammar.test_manager import constraint

WAIT = 30


class LockingTask(Task):
    def __init__(self, lane, lock):
        super().__init__(lane, WAIT)
        self.lock, self.done = lock, Future()

    def work(self):
        burn(0.02)
        with self.lock:
            burn(0.02)

    def deliver(self):
        self.done.set_result(None)


def test_slow_tasks_that_share_a_lock_all_end(monkeypatch):
    """One waits for the baton with the lock, and another for the lock with the baton."""
    monkeypatch.setattr(background, "_STALL_SECONDS", 0.05)
    lane, lock = Lane("test", 1, Turns()), threading.Lock()
    jobs = [LockingTask(lane, lock) for _ in range(6)]
    for job in jobs:
        lane.submit(job)
    assert not wait([job.done for job in jobs], WAIT).not_done
    lane.close()


def negated_pattern(number):
    words = "|".join(rf"k{number}_{other}[\w.-]+" for other in range(40))
    return {"type": "string", "not": {"pattern": f"^({words})$"}}


def anchored(number):
    unused = {f"d{other}": {"title": str(number)} for other in range(8000)}
    return {"$ref": "#it", "$defs": unused | {"it": {"$anchor": "it", "type": "null"}}}


@pytest.mark.parametrize("schema", [negated_pattern, anchored])
def test_a_burst_of_slow_compiles_never_stalls(manager_with, monkeypatch, schema):
    monkeypatch.setattr(background, "_STALL_SECONDS", 2 * WAIT)
    manager = manager_with()
    constraints = [constraint(schema(n)) for n in range(12)]
    futures = [manager.compile(constraint) for constraint in constraints]
    assert not wait(futures, WAIT).not_done
    assert all(future.result() for future in futures)
