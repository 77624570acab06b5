"""Calls in JSON with their keys in any order, and with keys that no row knows."""

import json
from contextlib import suppress
from typing import Any

from structgen.tool_formats.arguments import decoder
from structgen.tool_formats.family import Group
from structgen.tool_formats.stream import one_of


def unmasked_calls(group: Group, text: str, at: int) -> tuple[list[tuple[str, Any]], int]:
    """The names and arguments in a group whose first call is `at` that place, and its end."""
    calls, end = [], 0
    another, closer = one_of(*group.separator).any, one_of(*group.end).any
    with suppress(ValueError, RecursionError, LookupError, TypeError):
        while True:
            call, at = decoder.raw_decode(text, at)
            arguments = call["arguments" if "arguments" in call else "parameters"]
            if not (isinstance(call["name"], str) and isinstance(arguments, dict)):
                break
            json.dumps(arguments, ensure_ascii=False).encode()  # A lone surrogate is no text.
            calls.append((call["name"], arguments))
            end = at
            if not (separator := another.match(text, at)):
                break
            at = separator.end()
    closed = closer.match(text, end)
    return (calls, closed.end()) if closed else ([], 0)
