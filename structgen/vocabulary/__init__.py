"""Tokenizers as bytes, the indexes over their tokens, and sets of tokens as masks."""

from structgen.vocabulary.tokenizers import encoder_of
from structgen.vocabulary.vocabulary import Vocabulary

__all__ = ["Vocabulary", "encoder_of"]
