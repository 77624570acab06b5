import pytest

from structgen.limits import Limits
from structgen.runtime import manager
from structgen.runtime.workers.template import Template
from tests import toy
from tests.backends.conftest import outside_backends  # noqa: F401
from tests.runtime.support import encode


@pytest.fixture(scope="package")
def _templates():
    """Keeps them from one test to the next."""
    return Template.of(""), Template.of("moody")


@pytest.fixture
def manager_with(_templates, outside_backends, monkeypatch):  # noqa: F811
    """Makes managers on the toy vocabulary, whose own caches start cold."""
    managers = []
    monkeypatch.setattr(manager, "warm_up", lambda compiler: compiler.pool.backend("guidance"))

    def make(spare_cores=0, patient=False, **limits):
        settings = {"encode": encode, "spare_cores": spare_cores, "patient": patient}
        managers.append(manager.Manager(toy.vocabulary(), Limits(**limits), **settings))
        return managers[-1]

    yield make
    for each in managers:
        each.close()


@pytest.fixture
def no_budget(monkeypatch):
    """However busy the machine is, no request has to leave the host."""
    monkeypatch.setattr(manager, "_STEP_SECONDS", 1e6)
