"""Grammars that run wholly on a backend, and the choice of that backend."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple, TypeVar

from structgen.backend import registry
from structgen.backend.pool import BackendPool
from structgen.cfg import lark, rules
from structgen.cfg.reader import NO_TEXT, read_grammar, syntax_of, within_depth
from structgen.cfg.rules import ROOT, Leaf, Ref, Tokens
from structgen.cfg.syntax import Cfg, ExtensionError, GrammarSyntaxError
from structgen.cfg.writers import as_gbnf, as_lark
from structgen.constraint import Constraint
from structgen.errors import ConstraintError
from structgen.grammar.recursive import tags
from structgen.grammar.recursive.named_tokens import TokenNames, stand_in_vocabulary
from structgen.grammar.recursive.recognizer import RecursiveGrammar
from structgen.grammar.recursive.tags import Source
from structgen.limits import Deadline, Limits
from structgen.regex.terms import NOTHING, Term

T = TypeVar("T")

_WRITERS = {"gbnf": as_gbnf, "lark": as_lark}


class _Offer(NamedTuple):
    backend: str
    kind: str
    source: Source


def runs_on_backend(constraint: Constraint) -> bool:
    """Whether a grammar goes to the backend that the request names, as plain rules.

    One that structgen cannot read goes to a backend too, which is found out by reading it.
    """
    name = constraint.backend
    must_close = constraint.close_on_limit and not constraint.close_if_possible
    # llguidance's lexer would have to take one character at a time, which is far slower than ours.
    if (
        name in ("auto", "guidance")
        or must_close
        or _WRITERS.keys().isdisjoint(registry.load(name).kinds)
    ):
        return False
    try:
        cfg = read_grammar(constraint.text)
    except GrammarSyntaxError:
        return True
    return not cfg.ignored and all(map(_is_portable, rules.all_leaves(cfg.rules)))


def _is_portable(leaf: Leaf) -> bool:
    """Whether plain rules can say it, and every backend enforces it exactly."""
    if isinstance(leaf, Tokens):
        return not leaf.negated
    return leaf.plain if isinstance(leaf, Term) else isinstance(leaf, Ref)


def check_native(constraint: Constraint, limits: Limits) -> tuple[str, tuple[str, ...]]:
    """The backend that would run it and what stays unenforced, found without a vocabulary."""
    with Deadline(limits.compile_seconds) as deadline:
        offer, _ = _first_to_compile(
            constraint, TokenNames(None), deadline, _stand_in_pool(limits).rehearse
        )
    return offer.backend, tuple(offer.source.warnings)


def compile_native(
    constraint: Constraint, pool: BackendPool, deadline: Deadline
) -> RecursiveGrammar:
    """Call it inside `with deadline:`, so that the work in this process is stopped too."""
    names = TokenNames(pool)
    (name, _, source), grammar = _first_to_compile(constraint, names, deadline, pool.compile)
    fixed_text = "\0".join(source.literals)
    spelled = [token for token in pool.vocabulary.special_tokens if token and token in fixed_text]
    return RecursiveGrammar(name, grammar, pool, source.warnings, names.named, spelled)


@cache
def _stand_in_pool(limits: Limits) -> BackendPool:
    return BackendPool(stand_in_vocabulary(), limits)


def _first_to_compile(
    constraint: Constraint,
    names: TokenNames,
    deadline: Deadline,
    attempt: Callable[[str, str, str, Deadline], T],
) -> tuple[_Offer, T]:
    errors: list[ConstraintError] = []
    if constraint.kind == "structural_tag":
        offers = _tag_offers(constraint, names)
    else:
        try:
            offers = _plain_offers(read_grammar(constraint.text), constraint, names)
        except GrammarSyntaxError as error:
            # If no backend reads it either, it is a slip, and our message has its place.
            errors += [] if isinstance(error, ExtensionError) else [error]
            offers = _foreign_offers(constraint, names, error)
    with within_depth():
        for offer in offers:
            try:
                return offer, attempt(offer.backend, offer.kind, offer.source.text, deadline)
            except ConstraintError as error:
                errors.append(error)
            deadline.check()
    raise errors[0]


def _backends(kind: str, constraint: Constraint) -> Iterator[str]:
    best = registry.route(kind, constraint.backend)
    return registry.candidates(kind) if constraint.backend == "auto" else iter([best])


def _tag_offers(constraint: Constraint, names: TokenNames) -> Iterator[_Offer]:
    for name in _backends("structural_tag", constraint):
        yield _Offer(name, "structural_tag", tags.prepare(constraint, names))


def _plain_offers(cfg: Cfg, constraint: Constraint, names: TokenNames) -> Iterator[_Offer]:
    grammar = rules.trim(cfg.rules)
    if grammar[ROOT] is NOTHING:
        raise ConstraintError(NO_TEXT)
    for kind, write in _WRITERS.items():
        if kind in registry.load(constraint.backend).kinds:
            yield _Offer(constraint.backend, kind, Source(write(grammar, names.ids), cfg.literals))


def _foreign_offers(
    constraint: Constraint, names: TokenNames, unread: GrammarSyntaxError
) -> Iterator[_Offer]:
    """The text as it is. A backend that takes only Lark may have a greedy lexer, and comes last."""
    kind, text = syntax_of(constraint.text), constraint.text
    if kind == "lark":
        try:
            text = lark.prepare(text, names.token, names.ranges)
        except ConstraintError:
            if unread.hint:  # It is nearly GBNF, and its names in <> are no tokens.
                raise unread from None
            raise
    try:
        backends = sorted(_backends(kind, constraint), key=_may_have_lexer)
    except ConstraintError as error:
        raise ConstraintError(f"{unread.reason}, and {error.reason}", hint=error.hint) from None
    for name in backends:
        warning = f"/: {unread.reason}, so the grammar means what {name!r} and its lexer make of it"
        yield _Offer(name, kind, Source(text, [text], [warning] * _may_have_lexer(name)))


def _may_have_lexer(backend: str) -> bool:
    return "gbnf" not in registry.load(backend).kinds
