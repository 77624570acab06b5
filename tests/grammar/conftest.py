import pytest

from structgen.grammar import routing


@pytest.fixture
def compiles(monkeypatch):
    """The constraints that were really compiled, as opposed to found in a cache."""
    seen, parse_constraint = [], routing.parse_constraint

    def counting(constraint, *rest):
        seen.append(constraint)
        return parse_constraint(constraint, *rest)

    monkeypatch.setattr(routing, "parse_constraint", counting)
    return seen
