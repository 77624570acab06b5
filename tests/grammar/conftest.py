import pytest

from structgen.grammar import GrammarManager, compiler
from structgen.limits import Limits
from tests import toy


@pytest.fixture
def manager_with():
    """Makes managers on the toy vocabulary. Without arguments, limits come from the environment."""
    managers = []

    def make(**limits):
        managers.append(GrammarManager(toy.vocabulary(), Limits(**limits) if limits else None))
        return managers[-1]

    yield make
    for manager in managers:
        manager.close()


@pytest.fixture
def compiles(monkeypatch):
    """The constraints that were really compiled, as opposed to found in a cache."""
    seen, parse_constraint = [], compiler.parse_constraint

    def counting(constraint, limits):
        seen.append(constraint)
        return parse_constraint(constraint, limits)

    monkeypatch.setattr(compiler, "parse_constraint", counting)
    return seen
