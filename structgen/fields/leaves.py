"""Where the values of a JSON text stand: its strings, numbers, literals and empty containers."""

import json
import re
from typing import NamedTuple

from structgen.schema.document import escape

STRING = rb'"(?:[^"\\]++|\\.)*+"'
BARE = rb"[-+.0-9A-Za-z]++"
_TOKEN = re.compile(rb"\s*+(%s|%s|\[\s*+\]|\{\s*+\}|[,:\[\]{}])" % (STRING, BARE), re.DOTALL)


class Leaf(NamedTuple):
    """Offsets in bytes. Between `gap` and `start` there is only whitespace."""

    pointer: str
    gap: int
    start: int
    end: int


def document_at(data: bytes, offset: int, is_whole: bool) -> tuple[list[Leaf], int]:
    """The leaves of the JSON value that begins at the offset, and its end.

    The text may stop short. A value that may be unfinished is then left out.
    """
    leaves = []
    path: list[int | str | None] = []  # None where a key comes next
    while match := _TOKEN.match(data, offset):
        token, offset = match[1], match.end()
        if token in (b"[", b"{"):
            path.append(0 if token == b"[" else None)
        elif token in (b"]", b"}"):
            path.pop()
        elif token == b",":
            path[-1] = path[-1] + 1 if isinstance(path[-1], int) else None
        elif path and path[-1] is None:
            path[-1] = escape(json.loads(token))
        elif token != b":" and (is_whole or offset < len(data) or token[:1] in b'"[{'):
            pointer = "".join(f"/{part}" for part in path)
            leaves.append(Leaf(pointer, match.start(), *match.span(1)))
        if not path:
            return leaves, offset
    return leaves, len(data)
