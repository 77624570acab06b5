"""Constraints that go wrong, for the tests and benchmarks of both hosts."""


def moody_grammar(mood):
    """For the "moody" backend. A short output is letters, and the same whatever the mood.

    It is recursive, so that it runs wholly on the backend.
    """
    return f'root ::= [a-z]{{200}} ("{mood}" root ")")?'


def endless_schema(number=0):
    """Only an automaton of 2**40 states shows that no text matches, so its compile never ends."""
    ending = f"[ab]*a[ab]{{{40 + number}}}$"
    return {"type": "string", "pattern": f"^{ending}", "not": {"pattern": f"^a*{ending}"}}
