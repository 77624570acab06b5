"""Grammars and structural tags, which run wholly on a backend."""

from collections.abc import Callable
from functools import cache
from typing import TypeVar

from structgen.backend import registry
from structgen.backend.pool import BackendPool
from structgen.cfg import gbnf, lark
from structgen.constraint import Constraint
from structgen.errors import ConstraintError
from structgen.grammar.recursive import tags
from structgen.grammar.recursive.named_tokens import TokenNames, stand_in_vocabulary
from structgen.grammar.recursive.recognizer import RecursiveGrammar
from structgen.grammar.recursive.tags import Source
from structgen.limits import Deadline, Limits

T = TypeVar("T")


def check_native(constraint: Constraint, limits: Limits) -> tuple[str, tuple[str, ...]]:
    """The backend that would run it and what stays unenforced, found without a vocabulary."""
    with Deadline(limits.compile_seconds) as deadline:
        name, source, _ = _first_to_compile(
            constraint, TokenNames(None), limits, deadline, _stand_in_pool(limits).rehearse
        )
    return name, tuple(source.warnings)


def compile_native(
    constraint: Constraint, pool: BackendPool, deadline: Deadline
) -> RecursiveGrammar:
    """Call it inside `with deadline:`, so that the work in this process is stopped too."""
    names = TokenNames(pool)
    name, source, grammar = _first_to_compile(
        constraint, names, pool.limits, deadline, pool.compile
    )
    fixed_text = "\0".join(source.literals)
    spelled = [token for token in pool.vocabulary.special_tokens if token and token in fixed_text]
    return RecursiveGrammar(name, grammar, pool, source.warnings, names.named, spelled)


@cache
def _stand_in_pool(limits: Limits) -> BackendPool:
    return BackendPool(stand_in_vocabulary(), limits)


def _first_to_compile(
    constraint: Constraint,
    names: TokenNames,
    limits: Limits,
    deadline: Deadline,
    attempt: Callable[[str, str, str, Deadline], T],
) -> tuple[str, Source, T]:
    _check_text(constraint.text, limits)
    kind: str = constraint.kind
    if kind == "grammar":
        kind = "gbnf" if gbnf.is_gbnf(constraint.text) else "lark"
    best = registry.route(kind, constraint.backend)
    errors = []
    for name in registry.candidates(kind) if constraint.backend == "auto" else [best]:
        if kind == "structural_tag":
            source = tags.prepare(constraint, names)
        elif kind == "lark":
            source = Source(lark.prepare(constraint.text, names.token, names.ranges))
        else:
            source = Source(constraint.text)
        try:
            return name, source, attempt(name, kind, source.text, deadline)
        except ConstraintError as error:
            errors.append(error)
        deadline.check()
    # A backend that only points to another has less to tell than that one's own refusal.
    raise next((error for error in errors if "backend=" not in error.hint), errors[0])


def _check_text(text: str, limits: Limits) -> None:
    try:
        size = len(text.encode())
    except UnicodeEncodeError as error:
        raise ConstraintError(f"character {error.start} is a lone surrogate, not text") from None
    if size > limits.constraint_bytes:
        raise ConstraintError(
            f"the constraint has {size} bytes, over the limit of {limits.constraint_bytes}",
            hint="shorten it, or raise STRUCTGEN_CONSTRAINT_BYTES",
        )
