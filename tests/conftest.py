import pytest

from structgen.backend import registry


@pytest.fixture(autouse=True, scope="module")
def forget_faulty_backends():
    """Or else `auto` would try them in whichever file runs next."""
    yield
    registry._entry_points.cache_clear()
