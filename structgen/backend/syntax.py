"""The regexes that backends are handed, in other forms."""

from structgen.cfg.rules import ROOT
from structgen.cfg.writers import as_gbnf
from structgen.regex.patterns import Pattern
from structgen.regex.terms import Term


def parse_regex(text: str) -> Term:
    return Pattern(text, search=False).narrow


def regex_as_gbnf(text: str) -> str:
    """For a library that reads grammars better than regexes."""
    return as_gbnf({ROOT: parse_regex(text)})
