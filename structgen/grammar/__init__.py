"""Constraints to token masks: backends, the compile cache, matchers and the per-step manager."""

import sys

from structgen.backend import automaton, protocol, released
from structgen.grammar.check import Report, check_constraint
from structgen.grammar.compiler import Grammar, compile_grammar
from structgen.grammar.manager import GrammarManager
from structgen.grammar.matcher import Matcher
from structgen.vocabulary import mask

__all__ = ["Grammar", "GrammarManager", "Matcher", "Report", "check_constraint", "compile_grammar"]

# The example backend of release 0.1 imports these, and its docs offer it as a model.
sys.modules.update(
    {
        f"{__name__}.backend": protocol,
        f"{__name__}.mask": mask,
        f"{__name__}.native": released,
        f"{__name__}.native.automaton": automaton,
    }
)
