"""The values of an output, by JSON pointer: how likely each was, and where a quote is from.

A host supplies the output's text and, for probabilities, the tokens that the mask allowed at each
step. Nothing here runs in a step loop.
"""

from structgen.fields.reading import FieldInfo, fields_of
from structgen.fields.weighing import Token

__all__ = ["FieldInfo", "Token", "fields_of"]
