"""What the example backend of release 0.1 imports from `structgen.grammar.native`."""

from types import SimpleNamespace

from structgen.backend.syntax import parse_regex
from structgen.cfg.reader import read_grammar
from structgen.cfg.rules import Ref, regular_rules, substitute

gbnf = SimpleNamespace(parse=lambda text: read_grammar(text, "gbnf").rules)
greedy = SimpleNamespace(regular_rules=regular_rules)
rules = SimpleNamespace(Ref=Ref, parse_regex=parse_regex, substitute=substitute)
