"""Grammars and structural tags, which run wholly on a backend."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import TypeVar

from structgen.constraint import Constraint
from structgen.errors import ConstraintError
from structgen.grammar import gbnf, lark, registry, tags
from structgen.grammar.named_tokens import TokenNames, stand_in_vocabulary
from structgen.grammar.native_track import NativeGrammar
from structgen.grammar.pool import BackendPool
from structgen.limits import Deadline, Limits

T = TypeVar("T")


@dataclass
class _Source:
    """A constraint as the backends take it."""

    kind: str
    text: str
    favourite: str = "guidance"
    literals: Sequence[str] = ()
    warnings: list[str] = field(default_factory=list)


def check_native(constraint: Constraint, limits: Limits) -> tuple[str, tuple[str, ...]]:
    """The backend that would run it and what stays unenforced, found without a vocabulary."""
    deadline = Deadline(limits.compile_seconds)
    source = _read(constraint, TokenNames(None), limits, deadline)
    pool = _stand_in_pool(limits)
    name, _ = _first_to_compile(
        constraint,
        source,
        deadline,
        lambda name: pool.rehearse(name, source.kind, source.text, deadline),
    )
    return name, tuple(source.warnings)


def compile_native(constraint: Constraint, pool: BackendPool, deadline: Deadline) -> NativeGrammar:
    names = TokenNames(pool)
    source = _read(constraint, names, pool.limits, deadline)
    name, grammar = _first_to_compile(
        constraint,
        source,
        deadline,
        lambda name: pool.compile(name, source.kind, source.text, deadline),
    )
    fixed_text = "\0".join(source.literals)
    spelled = [token for token in pool.vocabulary.special_tokens if token and token in fixed_text]
    return NativeGrammar(name, grammar, pool, source.warnings, names.named, spelled)


@cache
def _stand_in_pool(limits: Limits) -> BackendPool:
    return BackendPool(stand_in_vocabulary(), limits)


def _read(constraint: Constraint, names: TokenNames, limits: Limits, deadline: Deadline) -> _Source:
    text = constraint.text
    try:
        size = len(text.encode())
    except UnicodeEncodeError as error:
        raise ConstraintError(f"character {error.start} is a lone surrogate, not text") from None
    if size > limits.constraint_bytes:
        raise ConstraintError(
            f"the constraint has {size} bytes, over the limit of {limits.constraint_bytes}",
            hint="shorten it, or raise STRUCTGEN_CONSTRAINT_BYTES",
        )
    if constraint.kind == "structural_tag":
        # In free text llguidance walks the whole vocabulary for each mask. XGrammar does not.
        tag = tags.prepare(constraint, names, limits, deadline)
        return _Source("structural_tag", tag.text, "xgrammar", tag.literals, tag.warnings)
    if not gbnf.is_gbnf(text):
        return _Source("lark", lark.prepare(text, names.token, names.ranges))
    return _Source("gbnf", text)


def _first_to_compile(
    constraint: Constraint, source: _Source, deadline: Deadline, attempt: Callable[[str], T]
) -> tuple[str, T]:
    errors = []
    for name in _choices(constraint.backend, source):
        try:
            return name, attempt(name)
        except ConstraintError as error:
            errors.append(error)
        deadline.check()
    raise errors[0]


def _choices(name: str, source: _Source) -> Iterable[str]:
    best = registry.route(source.kind, name)
    if name != "auto":
        return [best]
    return registry.candidates(source.kind, first=source.favourite)
