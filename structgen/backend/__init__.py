"""All that a backend may import. docs/backends.md describes each name.

The registry and the code that runs backends are in this package too, and are not public.
"""

from structgen.backend.automaton import DEAD, Automaton, AutomatonMatcher
from structgen.backend.protocol import Backend, BackendGrammar, BackendMatcher, try_out
from structgen.backend.syntax import regex_as_gbnf
from structgen.errors import ConstraintError
from structgen.vocabulary import Vocabulary
from structgen.vocabulary.mask import Words, num_words, pack, words_of

__all__ = [
    "DEAD",
    "Automaton",
    "AutomatonMatcher",
    "Backend",
    "BackendGrammar",
    "BackendMatcher",
    "ConstraintError",
    "Vocabulary",
    "Words",
    "num_words",
    "pack",
    "regex_as_gbnf",
    "try_out",
    "words_of",
]
