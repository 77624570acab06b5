import pytest

from structgen.backend import registry
from tests.backends.support import FAULT_BACKENDS, ROUTES


@pytest.fixture
def outside_backends(monkeypatch):
    """Installs tests/fault_backends, as putting it on PYTHONPATH would."""
    monkeypatch.syspath_prepend(FAULT_BACKENDS)
    registry._entry_points.cache_clear()
    yield
    registry._entry_points.cache_clear()


@pytest.fixture(params=ROUTES.values(), ids=ROUTES)
def route(request):
    return request.param
