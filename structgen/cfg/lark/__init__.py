"""Lark, as the `lark` package's Earley parser means it, with llguidance's usual additions."""

from structgen.cfg.lark.foreign import prepare
from structgen.cfg.lark.reader import read

__all__ = ["prepare", "read"]
