"""JSON that is still being written, as plain data that holds nothing false."""

import re
from typing import Any

from pydantic_core import from_json

from structgen.constraint import Constraint
from structgen.cursor.state import State
from structgen.fields import positions
from structgen.fields.leaves import STRING

_UP_TO_AN_OPEN_STRING = re.compile(rb'(?:[^"]++|%s)*+' % STRING, re.DOTALL).match
_NUMBER_BYTES = b"0123456789+-.eE"


class GrowingText:
    """An output's pieces so far. All its deltas share one."""

    def __init__(self, constraint: Constraint | None) -> None:
        self.pieces: list[str] = []
        self._constraint = constraint if constraint and constraint.kind == "json" else None
        self._known: tuple[int, State | None] | None = None

    def parse(self, num_pieces: int, is_whole: bool) -> Any:
        """A value is left out until it is whole, except for free text.

        Without a JSON constraint, only text that opens an object or an array counts.
        """
        data = "".join(self.pieces[:num_pieces]).encode()
        if not (self._constraint or data.lstrip().startswith((b"{", b"["))):
            return None
        closed = _UP_TO_AN_OPEN_STRING(data)
        assert closed is not None
        if closed.end() < len(data):
            data = data if self._is_free_text(data) else data[: closed.end()]
        elif not (is_whole or data.endswith((b"true", b"false"))):
            data = data.rstrip(_NUMBER_BYTES)
        try:
            return from_json(data, allow_partial="trailing-strings")
        except ValueError:
            return None

    def _is_free_text(self, data: bytes) -> bool:
        """Of the string that is open at the end. The cursor goes on from the delta before."""
        if self._constraint is None:
            return True
        if (known := self._known) is None or known[0] > len(data):
            known = 0, positions.start_of(self._constraint)
        state = known[1] and known[1].feed(data[known[0] :])
        self._known = len(data), state
        return state is not None and positions.is_free_text(state)
