"""CSV and TSV, as spreadsheets save them.

The columns that are wanted are known, so nothing is guessed: the header is the line that has
them, and the delimiter is the one that makes it so.
"""

import csv
import io
import itertools
import re
import statistics
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from structgen.commands.files import InputError, checked
from structgen.commands.templates import missing_column, places_of

_DELIMITERS = ",\t;|"
_NO_DELIMITER = "\x1f"
_OPEN_CELL = re.compile(r'(^|[,\t;|])"[^"]*\Z')
_MAX_TITLE_LINES = 20
_MAX_CELL_LENGTH = 1 << 24


class Record(NamedTuple):
    """The cells of the row that starts at `line`, or an `error` with what is known of them."""

    line: int
    cells: list[str]
    error: str | None = None


class _Header(NamedTuple):
    line: int
    names: list[str]
    delimiter: str
    spaced: bool


def read_table(
    lines: Iterable[str], columns: Sequence[str], place: str
) -> tuple[list[str], Iterator[Record]]:
    """The header, and the rows below it that are not blank."""
    csv.field_size_limit(_MAX_CELL_LENGTH)
    # Files that were joined bring their byte order marks along, and DOS ends one with Ctrl-Z.
    numbered = enumerate((line.removeprefix("\ufeff").rstrip("\x1a\0") for line in lines), 1)
    header = _find_header(numbered, columns, place)
    return header.names, _records(numbered, header)


def _find_header(lines: Iterator[tuple[int, str]], columns: Sequence[str], place: str) -> _Header:
    passed: list[tuple[int, _Header]] = []
    width_above = 0
    for number, line in itertools.islice(lines, _MAX_TITLE_LINES):
        while _OPEN_CELL.search(line) and line.count('"') % 2 and (more := next(lines, None)):
            line += more[1]
        readings = [_as_header(number, line, each) for each in (_NO_DELIMITER, *_DELIMITERS)]
        header = max(readings, key=lambda each: (_has(each, columns), len(each.names)))
        width = sum(bool(name.strip()) for name in header.names)
        # Below a line that is as wide, this would be a row that happens to hold the names.
        if _has(header, columns) and width > width_above:
            return header
        width_above = max(width, width_above) if width and not line.startswith("sep=") else 0
        passed += [(width, header)] if width else []
    if not passed:
        raise InputError(f"{place} has no rows")
    # Titles are narrower than most lines, and a row with a stray delimiter is wider.
    usual = max(statistics.multimode(width for width, _ in passed))
    likeliest = next(header for width, header in passed if width >= usual)
    place = f"{place}, line {likeliest.line}"
    try:
        checked(likeliest.delimiter.join(likeliest.names))
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
    column = next((each for each in columns if not places_of(each, likeliest.names)), columns[0])
    raise InputError(f"{place}: {missing_column(column, likeliest.names)}")


def _as_header(number: int, line: str, delimiter: str) -> _Header:
    spaced = f"{delimiter} " in line and line.count(f"{delimiter} ") == line.count(delimiter)
    text = io.StringIO(line[:_MAX_CELL_LENGTH])
    names = next(csv.reader(text, delimiter=delimiter, skipinitialspace=spaced), [])
    return _Header(number, names, delimiter, spaced)


def _has(header: _Header, columns: Sequence[str]) -> bool:
    return all(places_of(column, header.names) for column in columns)


def _records(lines: Iterator[tuple[int, str]], header: _Header) -> Iterator[Record]:
    again: deque[tuple[int, str]] = deque()
    taken: list[tuple[int, str]] = []

    def take() -> Iterator[str]:
        while entry := again.popleft() if again else next(lines, None):
            taken.append(entry)
            yield entry[1]

    while True:
        taken.clear()
        error = None
        reader = csv.reader(
            take(), delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True
        )
        try:
            if (cells := next(reader, None)) is None:
                return
        except csv.Error as fault:
            # A stray quote must not swallow the rows below it.
            again.extendleft(reversed(taken[1:]))
            del taken[1:]
            cells = taken[0][1].rstrip("\n").split(header.delimiter)
            if header.delimiter not in ("\t", _NO_DELIMITER):  # Those often have no quoting.
                error = f'a quote is out of place ({fault}); inside quotes, write " as ""'
        is_header = len(cells) > 1 and cells == header.names
        if any(cell.strip() for cell in cells) and not (is_header or taken[0][1].strip() == "```"):
            yield Record(taken[0][0], cells, error or _fault(taken, cells, header))


def _fault(lines: list[tuple[int, str]], cells: list[str], header: _Header) -> str | None:
    try:
        for _, line in lines:
            checked(line)
    except InputError as error:
        return str(error)
    width = max(index for index, name in enumerate(header.names, 1) if name.strip())
    if len(cells) > len(header.names) and any(cell.strip() for cell in cells[width:]):
        return (
            f"the row has {len(cells)} cells and the header {len(header.names)}; "
            f"put a cell that holds a {header.delimiter!r} in double quotes"
        )
    return None
