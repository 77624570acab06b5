"""How each model family writes tool calls. One row makes both the constraint and the reader.

A host finds its model's row with `family_for`, and describes a request as a `ToolUse`. That gives
the structural tag to enforce, and a `ReplyReader` for each reply. Nothing here knows a host.
"""

from structgen.tool_formats.families import FAMILIES, family_for, family_of
from structgen.tool_formats.reader import Call, Reply, ReplyReader
from structgen.tool_formats.request import Grammar, Tool, ToolUse

__all__ = [
    "FAMILIES",
    "Call",
    "Grammar",
    "Reply",
    "ReplyReader",
    "Tool",
    "ToolUse",
    "family_for",
    "family_of",
]
