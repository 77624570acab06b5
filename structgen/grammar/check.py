"""What would become of a constraint, found without a model."""

from dataclasses import dataclass
from functools import cache

from structgen.constraint import Constraint
from structgen.errors import ConstraintError
from structgen.grammar.cache import ConstraintCache
from structgen.grammar.positions.closing import NO_PLAN
from structgen.grammar.positions.shortest import MAX_PLAN_BYTES
from structgen.grammar.recursive import compiler as native
from structgen.grammar.routing import on_cursor
from structgen.limits import Deadline, Limits


@dataclass(frozen=True)
class Report:
    """Each line starts with a JSON pointer."""

    backend: str
    rewrites: tuple[str, ...] = ()
    guards: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    @property
    def size_bytes(self) -> int:
        return 1000 + sum(100 + len(line) for line in self.rewrites + self.guards + self.warnings)


@cache
def _reports() -> tuple[ConstraintCache[Report], Limits]:
    limits = Limits.from_environment()
    return ConstraintCache(limits), limits


def check_constraint(constraint: Constraint) -> Report:
    """Cached. Raises `ConstraintError` for what a compile would refuse whatever the vocabulary."""
    reports, limits = _reports()
    return reports.get(constraint) or reports.build(
        constraint, lambda: _check(constraint, limits), Deadline(limits.compile_seconds)
    )


def _check(constraint: Constraint, limits: Limits) -> Report:
    routed = on_cursor(constraint, limits, None)
    if routed is None:
        backend, warnings = native.check_native(constraint, limits)
        return Report(backend, warnings=warnings)
    backend, parsed, notes = routed.backend, routed.parsed, routed.parsed.notes
    must_close = constraint.close_on_limit and not constraint.close_if_possible
    if must_close and (parsed.least_bytes > MAX_PLAN_BYTES or not parsed.start().completion()):
        raise ConstraintError(NO_PLAN)
    return Report(backend, tuple(notes.rewrites), tuple(notes.guards), tuple(notes.warnings))
