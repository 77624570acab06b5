"""A grammar's text to the rules that the parser and the backends are given."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from structgen.cfg import gbnf, lark
from structgen.cfg.simplify import simplify
from structgen.cfg.syntax import Cfg, GrammarSyntaxError
from structgen.errors import ConstraintError
from structgen.regex.patterns import PatternError

Syntax = Literal["gbnf", "lark"]

NO_TEXT = "no text matches the grammar: its first rule can never finish"

_HAS_BNF_RULE = re.compile(r"^[ \t]*+<?[\w-]++>?[ \t]*+::=", re.MULTILINE).search
_NOT_GBNF = "GBNF opens with a rule such as root ::=, has no <> around names, and comments with #"


def syntax_of(text: str) -> Syntax:
    return "gbnf" if gbnf.is_gbnf(text) else "lark"


def read_grammar(text: str, syntax: Syntax | None = None) -> Cfg:
    """Raises `GrammarSyntaxError` for what only a backend might read."""
    with within_depth():
        try:
            cfg = gbnf.read(text) if (syntax or syntax_of(text)) == "gbnf" else lark.read(text)
        except PatternError as error:
            raise GrammarSyntaxError(f"a terminal is refused: {error}") from None
        except GrammarSyntaxError as error:
            if syntax or gbnf.is_gbnf(text) or not _HAS_BNF_RULE(text):
                raise
            raise type(error)(error.reason, hint=_NOT_GBNF) from None
        cfg.rules = simplify(cfg)
    return cfg


@contextmanager
def within_depth() -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise ConstraintError("the grammar nests too deeply") from None
