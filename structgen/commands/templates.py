"""A prompt with a table's columns in braces."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from unicodedata import normalize

from structgen.commands.files import InputError

_BRACES = re.compile(r"(\{\{|\}\}|\{[^{}]*\}|[{}])")
_DOUBLE = "write a brace that is text twice, as {{ or }}"


class Template:
    """Not `str.format`: a column's name may hold dots or colons, and means only itself.

    `columns` are all that a row needs, which includes the `source` of quotes if there is one.
    """

    def __init__(self, text: str, source: str | None = None) -> None:
        self.text = text
        self.source = source
        self._pieces: list[tuple[str, str | None]] = []
        parts = _BRACES.split(text)
        for literal, braces in zip(parts[::2], [*parts[1::2], ""], strict=True):
            if braces in ("{", "}", "{}"):
                raise InputError(f"the template has a {braces} that names no column; {_DOUBLE}")
            is_column = braces not in ("{{", "}}", "")
            self._pieces.append(
                (literal, braces[1:-1]) if is_column else (literal + braces[:1], None)
            )
        self.columns = list(dict.fromkeys(name for _, name in self._pieces if name is not None))
        if not self.columns:
            raise InputError('the template names no column, as in "Classify: {text}"')
        if source is not None and source not in self.columns:
            self.columns.append(source)

    def fill(self, cells: Mapping[str, Any]) -> str:
        """`cells` has each of `columns`. What is in a cell is never read as a template."""
        return "".join(
            literal + ("" if name is None else text_of(cells[name]))
            for literal, name in self._pieces
        )


def text_of(cell: Any) -> str:
    if isinstance(cell, str | None):
        return cell or ""
    return json.dumps(cell, ensure_ascii=False)


def places_of(column: str, header: Sequence[str]) -> list[int]:
    """Where the header has the column as it is spelled, or else in another case or with blanks."""
    exact = [index for index, name in enumerate(header) if name == column]
    return exact or [index for index, name in enumerate(header) if _plain(name) == _plain(column)]


def missing_column(column: str, header: Iterable[str]) -> str:
    there = ", ".join(repr(name.strip()[:60]) for name in header if name.strip()) or "none"
    hint = f"; {_DOUBLE}" if '"' in column else ""
    return f"there is no column {column!r}; the columns are {there}{hint}"


def _plain(name: str) -> str:
    return " ".join(normalize("NFKC", name).casefold().split())
