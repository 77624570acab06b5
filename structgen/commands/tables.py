"""CSV and TSV, as spreadsheets save them.

The header is the line that has the wanted columns, and the delimiter is the one that makes it so.
A row that could be split into cells in two ways gets an error or a warning.
"""

import csv
import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from structgen.commands.files import InputError, checked
from structgen.commands.headers import MAX_CELL_LENGTH, NO_DELIMITER, Header, Line, find_header
from structgen.commands.templates import places_of

_SAMPLE_ROWS = 20


class Record(NamedTuple):
    """The cells of the row that starts at `line`, or an `error` with what is known of them."""

    line: int
    cells: list[str]
    error: str | None = None
    warning: str | None = None


def read_table(
    lines: Iterable[str], columns: Sequence[str], place: str, header_line: int | None = None
) -> tuple[list[str], Iterator[Record]]:
    """The header, and the rows below it that are not blank."""
    csv.field_size_limit(MAX_CELL_LENGTH)
    # Files that were joined bring their byte order marks along, and DOS ends one with Ctrl-Z.
    numbered = enumerate((line.removeprefix("\ufeff").rstrip("\x1a\0") for line in lines), 1)
    header, below = find_header(numbered, columns, place, header_line)
    wanted = [index for column in columns for index in places_of(column, header.names)]
    return header.names, _aligned(_records(below, header), header, wanted)


def _records(lines: Iterator[Line], header: Header) -> Iterator[Record]:
    again: deque[Line] = deque()
    taken: list[Line] = []
    delimiter = header.delimiter
    names = _folded(header.names)
    order: list[int] = []  # where a joined file has each column, if not where the first had it

    def take() -> Iterator[str]:
        while entry := again.popleft() if again else next(lines, None):
            taken.append(entry)
            yield entry[1]

    while True:
        taken.clear()
        error = warning = None
        reader = csv.reader(
            take(), delimiter=delimiter, skipinitialspace=header.spaced, strict=True
        )
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as fault:
            unquoted = True
            if delimiter not in ("\t", NO_DELIMITER):  # Those often have no quoting.
                error = f'a quote is out of place ({fault}); inside quotes, write " as ""'
        else:
            swallows = len(taken) > 1 and _is_row(taken[0][1], header)
            swallows = swallows and any(_is_row(line, header) for _, line in taken[1:])
            is_short = len(cells) < header.width and _is_row(taken[0][1], header)
            unquoted = delimiter == "\t" and (swallows or is_short)
            if swallows and unquoted:
                warning = 'a cell opens with ", which is read as text: the lines below it are rows'
            elif swallows:
                warning = 'a cell opens with ", so the lines up to the next " are read as one row'
        if unquoted:
            # A stray quote must not swallow the rows below it.
            again.extendleft(reversed(taken[1:]))
            del taken[1:]
            cells = taken[0][1].rstrip("\n").split(delimiter)
        if len(cells) > 1 and sorted(found := _folded(cells)) == sorted(names):
            order = [] if found == names else [found.index(name) for name in names]
        elif any(cell.strip() for cell in cells) and taken[0][1].strip() != "```":
            if order and len(cells) == len(order):
                cells = [cells[index] for index in order]
            yield Record(taken[0][0], cells, error or _undecodable(taken), warning)


def _folded(cells: Sequence[str]) -> list[str]:
    return [cell.strip().casefold() for cell in cells]


def _is_row(line: str, header: Header) -> bool:
    """Whether the line has a whole row's cells if its quotes are taken for text."""
    is_prose = header.delimiter != "\t" and not header.spaced and f"{header.delimiter} " in line
    return not is_prose and line.count(header.delimiter) + 1 == len(header.names)


def _undecodable(lines: list[Line]) -> str | None:
    try:
        for _, line in lines:
            checked(line)
    except InputError as error:
        return str(error)
    return None


def _aligned(records: Iterator[Record], header: Header, wanted: list[int]) -> Iterator[Record]:
    """The records, with an error for each whose cells may not stand under their names."""
    head = list(itertools.islice(records, 1))
    counts = {*range(header.width, len(header.names) + 1)}
    if head and len(head[0].cells) > len(header.names):
        # Some programs end every row with a delimiter, but not the header.
        head += itertools.islice(records, _SAMPLE_ROWS)
        padded = [each for each in head if len(each.cells) == len(head[0].cells)]
        padded = [each for each in padded if not "".join(each.cells[header.width :]).strip()]
        if len(padded) > max(1, len(head) // 2):
            counts = {len(head[0].cells)}
    delimiter = "tab" if header.delimiter == "\t" else repr(header.delimiter)
    remedy = f"put a cell that holds a {delimiter} in double quotes"
    for record in itertools.chain(head, records):
        cells = record.cells
        splits = [] if header.spaced else _sentence_breaks(cells)
        fits = len(cells) in counts or (len(cells) == header.width and cells[-1].strip())
        # A column with no name may hold notes, but not the end of a sentence that was split.
        beyond = cells[header.width if splits else len(header.names) :]
        if not fits or "".join(beyond).strip():
            record = record._replace(error=record.error or _miscounted(cells, header, remedy))
        elif any(index - 1 in wanted for index in splits):
            warning = f"a cell begins with a space, so a sentence may have been split; {remedy}"
            record = record._replace(warning=record.warning or warning)
        yield record


def _sentence_breaks(cells: list[str]) -> list[int]:
    """The cells that begin as the rest of a sentence does after its comma."""
    found = [i for i, cell in enumerate(cells[1:], 1) if cell[:1] == " " and cell[-1] != " "]
    return found if len(found) < len(cells) - 1 else []


def _miscounted(cells: list[str], header: Header, remedy: str) -> str:
    if len(cells) <= header.width:
        remedy = "which one is missing cannot be told, so keep the delimiters of empty cells"
    count = f"{len(cells)} cell{'s' * (len(cells) != 1)}"
    return f"the row has {count} and the header {header.width}; {remedy}"
