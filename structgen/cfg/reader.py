"""A grammar's text to the rules that the cursor and the backends are given."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Literal

from structgen.cfg import gbnf, lark, loops, regular, rules, seams
from structgen.cfg.rules import ROOT, Rules
from structgen.cfg.syntax import Cfg, GrammarSyntaxError
from structgen.errors import ConstraintError
from structgen.regex.patterns import PatternError
from structgen.regex.terms import NOTHING, Term

Syntax = Literal["gbnf", "lark"]

_HAS_BNF_RULE = re.compile(r"^[ \t]*+<?[\w-]++>?[ \t]*+::=", re.MULTILINE).search
_NOT_GBNF = "GBNF opens with a rule such as root ::=, has no <> around names, and comments with #"


def syntax_of(text: str) -> Syntax:
    return "gbnf" if gbnf.is_gbnf(text) else "lark"


@lru_cache(maxsize=8)  # The route is chosen by it, and then the compile needs it.
def read_grammar(text: str, syntax: Syntax | None = None) -> Cfg:
    """All that is regular is one term, and the rules that are left nest or are large.

    Raises `GrammarSyntaxError` for what only a backend might read.
    """
    with within_depth():
        try:
            cfg = gbnf.read(text) if (syntax or syntax_of(text)) == "gbnf" else lark.read(text)
        except PatternError as error:
            raise GrammarSyntaxError(f"a terminal is refused: {error}") from None
        except GrammarSyntaxError as error:
            if syntax or gbnf.is_gbnf(text) or not _HAS_BNF_RULE(text):
                raise
            raise type(error)(error.reason, hint=_NOT_GBNF) from None
        cfg.rules = seams.nest_at_brackets(loops.simplify(cfg.rules))
        if cfg.rules[ROOT] is NOTHING:
            raise ConstraintError("no text matches the grammar: its first rule can never finish")
    return cfg


def looks_outside(grammar: Rules) -> bool:
    """Whether some look-around sees past its term, where the cursor cannot follow it."""
    return not isinstance(grammar[ROOT], Term) and any(
        isinstance(leaf, Term) and regular.looks_outside(leaf) for leaf in rules.all_leaves(grammar)
    )


@contextmanager
def within_depth() -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise ConstraintError("the grammar nests too deeply") from None
