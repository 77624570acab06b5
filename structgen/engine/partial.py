"""JSON that is still being written, as plain data."""

from typing import Any, NamedTuple

from pydantic_core import from_json


class TextSoFar(NamedTuple):
    """The first `length` of an output's pieces. All its deltas share the one list."""

    pieces: list[str]
    length: int
    is_json: bool

    def parse(self) -> Any:
        """Without a JSON constraint, only text that opens an object or an array counts."""
        text = "".join(self.pieces[: self.length])
        if not (self.is_json or text.lstrip().startswith(("{", "["))):
            return None
        try:
            return from_json(text, allow_partial="trailing-strings")
        except ValueError:
            return None
