"""A JSON Schema, a regex or a choice, made ready for the cursor. It needs no vocabulary."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from math import inf

from structgen.constraint import Constraint
from structgen.cursor.containers import Value
from structgen.cursor.scalars import Scalar
from structgen.cursor.spacing import whitespace_of
from structgen.cursor.state import END, State
from structgen.errors import ConstraintError
from structgen.limits import Limits
from structgen.regex import terms
from structgen.regex.patterns import PatternError, pattern_of
from structgen.regex.strings import Spelling, Text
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


def parse_constraint(constraint: Constraint, limits: Limits) -> ParsedConstraint:
    """Raises `ConstraintError` for all that cannot be enforced."""
    try:
        return _json(constraint, limits) if constraint.kind == "json" else _bare_text(constraint)
    except RecursionError:
        raise ConstraintError(
            "the constraint nests too deeply", hint=f"the limit is {limits.nesting} levels"
        ) from None
    except PatternError as error:
        raise ConstraintError(f"the regex is refused: {error}") from None


def _json(constraint: Constraint, limits: Limits) -> ParsedConstraint:
    space = whitespace_of(constraint)
    tree = build_tree(constraint, limits)
    return ParsedConstraint(
        lambda: Value(space.start, tree.root, END, root=True),
        tree.texts,
        tree.notes,
        tree.size_bytes,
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
    )


def _term(constraint: Constraint) -> Term:
    if constraint.kind == "regex":
        return pattern_of(constraint.text, search=False).narrow
    choices = json.loads(constraint.text)
    for index, choice in enumerate(choices):
        if not choice.isascii() and choice.encode(errors="ignore").decode() != choice:
            raise ConstraintError("a choice holds a lone surrogate", pointer=f"/{index}")
    return terms.words(choices)
