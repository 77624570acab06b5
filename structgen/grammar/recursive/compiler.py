"""Grammars that run wholly on a backend, and the choice of that backend."""

from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from typing import NamedTuple, TypeVar

from structgen.backend import registry
from structgen.backend.pool import BackendPool
from structgen.cfg import lark, rules, seams
from structgen.cfg.lexemes import Lexemes
from structgen.cfg.reader import read_grammar, syntax_of, within_depth
from structgen.cfg.rules import Json, Leaf, Rules, Tokens
from structgen.cfg.syntax import Cfg, ExtensionError, GrammarSyntaxError
from structgen.cfg.writers import as_gbnf, as_lark
from structgen.constraint import Constraint
from structgen.errors import ConstraintError
from structgen.grammar.recursive import tags
from structgen.grammar.recursive.named_tokens import TokenNames, stand_in_vocabulary
from structgen.grammar.recursive.recognizer import RecursiveGrammar
from structgen.grammar.recursive.tags import Source
from structgen.limits import Deadline, Limits
from structgen.regex.terms import Term

T = TypeVar("T")


class _Offer(NamedTuple):
    backend: str
    kind: str
    source: Source


def runs_on_backend(constraint: Constraint) -> bool:
    """For a grammar. If not, it is the cursor's."""
    try:
        grammar = read_grammar(constraint.text).rules
    except GrammarSyntaxError:
        return True
    must_close = constraint.close_on_limit and not constraint.close_if_possible
    if must_close or not all(map(_is_portable, rules.all_leaves(grammar))):
        return False
    if constraint.backend != "auto":
        return not {"gbnf", "lark"}.isdisjoint(registry.load(constraint.backend).kinds)
    if len(rules.regular_rules(grammar)) == len(grammar):
        return False
    # Where a lexer would be slow the cursor is not, unless readings multiply inside words.
    with within_depth():
        return bool(_for_lexer(constraint.text)) or seams.has_wide_seam(seams.for_cursor(grammar))


@lru_cache(maxsize=8)
def _for_lexer(text: str) -> tuple[Rules, Lexemes] | None:
    return seams.for_lexer(read_grammar(text).rules)


def _is_portable(leaf: Leaf) -> bool:
    """Whether every backend enforces it exactly."""
    if isinstance(leaf, Tokens):
        return not leaf.negated
    return leaf.plain if isinstance(leaf, Term) else not isinstance(leaf, Json)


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
    """Lark comes first if it is quick under a greedy lexer, and GBNF, which has none, if not."""
    quick = _for_lexer(constraint.text)
    kinds = ("lark", "gbnf") if quick else ("gbnf", "lark")
    if constraint.backend == "auto":
        pairs: Iterator[tuple[str, str]] = (
            (name, kind) for kind in kinds for name in registry.candidates(kind)
        )
    else:
        taken = registry.load(constraint.backend).kinds
        pairs = ((constraint.backend, kind) for kind in ("gbnf", "lark") if kind in taken)
    name = ""
    for name, kind in pairs:
        if kind == "gbnf":
            text = as_gbnf(cfg.rules, names.ids)
        else:
            text = as_lark(*(quick or (cfg.rules, Lexemes(cfg.rules))), names.ids)
        yield _Offer(name, kind, Source(text, cfg.literals))
    if not name:
        raise ConstraintError("no installed backend takes recursive grammars")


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
