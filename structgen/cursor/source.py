"""A constraint made ready for the cursor. Of a vocabulary, it needs only the tokens it names."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from math import inf

from structgen.constraint import Constraint
from structgen.cursor.containers import Value
from structgen.cursor.grammars import grammar_format
from structgen.cursor.scalars import Scalar
from structgen.cursor.spacing import spacing_of
from structgen.cursor.state import END, State
from structgen.cursor.tags.context import Context, Tokens
from structgen.cursor.tags.reader import read_tag
from structgen.cursor.tags.schemas import Body
from structgen.errors import ConstraintError
from structgen.limits import Limits
from structgen.regex import terms
from structgen.regex.patterns import Dialect, PatternError, pattern_of
from structgen.regex.spellings import Spelling
from structgen.regex.strings import Text
from structgen.regex.terms import Term
from structgen.schema.forms import text_form
from structgen.schema.notes import Notes
from structgen.schema.tree import build_tree


@dataclass(frozen=True)
class ParsedConstraint:
    start: Callable[[], State]
    texts: tuple[Text, ...]  # the lexemes whose masks a backend computes
    notes: Notes
    size_bytes: int
    least_bytes: float  # about the length of its shortest output
    fixed_text: str = ""  # in which special tokens may be named
    takes_ids: bool = False  # some token is asked for by its id
    counts_tokens: bool = False  # some text is limited in tokens
    bodies: tuple[Body, ...] = ()  # its schemas, which other tags share for as long as it lives


def parse_constraint(constraint: Constraint, limits: Limits, tokens: Tokens) -> ParsedConstraint:
    """Raises `ConstraintError` for all that cannot be enforced, and `NeedsBackendError`."""
    try:
        if constraint.kind == "json":
            return _json(constraint, limits)
        if constraint.kind in ("regex", "choice"):
            return _bare_text(constraint)
        return _formats(Context(constraint, limits, tokens))
    except RecursionError:
        raise ConstraintError(
            "the constraint nests too deeply", hint=f"the limit is {limits.nesting} levels"
        ) from None
    except PatternError as error:
        raise ConstraintError(f"the regex is refused: {error}") from None


def _json(constraint: Constraint, limits: Limits) -> ParsedConstraint:
    space = spacing_of(constraint)
    tree = build_tree(constraint, limits)
    return ParsedConstraint(
        lambda: Value(space.start, tree.root, END, root=True),
        tree.texts,
        tree.notes,
        tree.size_bytes,
        tree.root.cost,
    )


def _formats(context: Context) -> ParsedConstraint:
    constraint = context.constraint
    if constraint.kind == "grammar":
        root = grammar_format(context, constraint.text)
    else:
        root = read_tag(context)
    if root.cost == inf:
        raise ConstraintError(f"no text satisfies this {constraint.kind.replace('_', ' ')}")
    return ParsedConstraint(
        lambda: root.enter(END),
        tuple(context.texts),
        context.notes,
        context.size_bytes,
        root.cost,
        "\0".join(context.literals),
        context.takes_ids,
        context.counts_tokens,
        tuple(context.bodies),
    )


def _bare_text(constraint: Constraint) -> ParsedConstraint:
    form = text_form(_term(constraint), Spelling.BARE)
    if form.measure() == inf:
        raise ConstraintError(f"no text satisfies this {constraint.kind}")
    assert isinstance(form.lexeme, Text)
    return ParsedConstraint(
        lambda: Scalar(form, form.lexeme.start, 0, END),
        (form.lexeme,),
        Notes(),
        2000 + len(constraint.text) * (20 if constraint.kind == "choice" else 300),
        form.measure(),
    )


def _term(constraint: Constraint) -> Term:
    if constraint.kind == "regex":
        return pattern_of(constraint.text, search=False, dialect=Dialect.PYTHON).narrow
    choices = json.loads(constraint.text)
    for index, choice in enumerate(choices):
        if not choice.isascii() and choice.encode(errors="ignore").decode() != choice:
            raise ConstraintError("a choice holds a lone surrogate", pointer=f"/{index}")
    return terms.words(choices)
