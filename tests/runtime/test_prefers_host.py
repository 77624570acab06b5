"""A host that would wait for a worker anyway compiles a plain schema once, by itself."""

import pytest

from structgen.runtime import manager as manager_module
from tests.runtime.cases import NOTE
from tests.runtime.support import Request, constraint


@pytest.fixture
def manager(manager_with):
    manager = manager_with()
    manager._prefers_host = True
    return manager


def admitted(manager, schema):
    request = Request(manager, constraint(schema))
    while manager.is_moving_to_host(request.guide):
        manager.begin_step(busy=False)
    return request


def test_only_a_schema_with_a_pattern_goes_to_a_worker_first(manager, monkeypatch):
    monkeypatch.setattr(manager_module, "_UNTRIED_SECONDS", 60)
    assert not admitted(manager, NOTE).is_remote
    assert admitted(manager, {"type": "string", "pattern": "^a+$"}).is_remote


def test_a_try_that_runs_out_of_time_refuses_nothing(manager, monkeypatch):
    monkeypatch.setattr(manager_module, "_UNTRIED_SECONDS", -1)
    monkeypatch.setattr("structgen.runtime.workers.tasks.TURN_SECONDS", -1)
    request = admitted(manager, NOTE)
    assert request.is_remote and request.open().guide.error is None
