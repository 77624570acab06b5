import pytest

from structgen.grammar import GrammarManager, routing
from structgen.limits import Limits
from tests import toy


@pytest.fixture
def manager_with():
    """Makes managers on the toy vocabulary. Without arguments, limits come from the environment."""
    managers = []

    def make(on_ready=lambda: None, **limits):
        chosen = Limits(**limits) if limits else None
        managers.append(GrammarManager(toy.vocabulary(), chosen, on_ready))
        return managers[-1]

    yield make
    for manager in managers:
        manager.close()


@pytest.fixture
def compiles(monkeypatch):
    """The constraints that were really compiled, as opposed to found in a cache."""
    seen, parse_constraint = [], routing.parse_constraint

    def counting(constraint, *rest):
        seen.append(constraint)
        return parse_constraint(constraint, *rest)

    monkeypatch.setattr(routing, "parse_constraint", counting)
    return seen
