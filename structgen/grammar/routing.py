"""Whether the cursor or a backend runs a constraint, and which backend helps or runs it."""

from collections.abc import Mapping
from typing import NamedTuple

from structgen.backend import registry
from structgen.backend.pool import BackendPool
from structgen.constraint import Constraint
from structgen.cursor.source import ParsedConstraint, parse_constraint
from structgen.cursor.tags.context import NeedsBackendError
from structgen.grammar.recursive.compiler import runs_on_backend
from structgen.grammar.recursive.named_tokens import TokenNames
from structgen.limits import Limits


class OnCursor(NamedTuple):
    parsed: ParsedConstraint
    named: set[int]  # the ids that it asks for
    backend: str  # for the masks inside its lexemes


class _Tokens(TokenNames):
    @property
    def ends(self) -> Mapping[int, str]:
        return self._pool.vocabulary.eos_names if self._pool else {}


def on_cursor(constraint: Constraint, limits: Limits, pool: BackendPool | None) -> OnCursor | None:
    """None if a backend must run it. Without a pool, every token's name is taken on trust."""
    name = constraint.backend
    kinds = () if name == "auto" else registry.load(name).kinds
    if constraint.kind == "grammar" and runs_on_backend(constraint):
        return None
    tags_only = (
        constraint.kind == "structural_tag" and constraint.kind in kinds and "regex" not in kinds
    )
    if not tags_only:
        # A backend that takes only grammars may be named for one that the cursor runs.
        name = "auto" if constraint.kind == "grammar" and "regex" not in kinds else name
        name = registry.route("regex", name)
    tokens = _Tokens(pool)
    try:
        parsed = parse_constraint(constraint, limits, tokens)
    except NeedsBackendError:
        return None
    if tags_only:
        # No backend enforces all of a schema, so a tag that has one stays with the cursor.
        return OnCursor(parsed, tokens.named, registry.route("regex")) if parsed.bodies else None
    return OnCursor(parsed, tokens.named, name)
