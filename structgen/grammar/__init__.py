"""Constraints to token masks: backends, the compile cache, matchers and the per-step manager."""

from structgen.grammar.check import Report, check_constraint
from structgen.grammar.compiler import Grammar, compile_grammar
from structgen.grammar.manager import GrammarManager
from structgen.grammar.matcher import Matcher

__all__ = ["Grammar", "GrammarManager", "Matcher", "Report", "check_constraint", "compile_grammar"]
