"""Constraints to token masks: the compiler, its cache, and matchers."""

from structgen.grammar.check import Report, check_constraint
from structgen.grammar.compiler import Grammar, compile_grammar
from structgen.grammar.matcher import Matcher

__all__ = ["Grammar", "Matcher", "Report", "check_constraint", "compile_grammar"]
