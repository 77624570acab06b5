"""Which line of a table is its header, where titles may stand above it."""

import csv
import io
import itertools
import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from structgen.commands.files import InputError, checked
from structgen.commands.templates import missing_column, places_of

Line = tuple[int, str]

NO_DELIMITER = "\x1f"
MAX_CELL_LENGTH = 1 << 24
_DELIMITERS = ",\t;|"
_OPEN_CELL = re.compile(r'(^|[,\t;|])"[^"]*\Z')
_NUMBER = re.compile(r"\s*[-+]?[0-9][0-9.]*\s*").fullmatch
_MAX_TITLE_LINES = 20
_MAX_LINES_OF_A_NAME = 100
_REMEDY = "name the header's line with --header-line"


@dataclass(frozen=True)
class Header:
    """A line, read as if it were the header. `end` is the last line that its cells take up."""

    line: int
    end: int
    text: str
    names: list[str]
    delimiter: str
    spaced: bool

    @property
    def width(self) -> int:
        """The number of columns, up to the last that has a name."""
        return next((i for i in range(len(self.names), 0, -1) if self.names[i - 1].strip()), 0)

    @property
    def num_named(self) -> int:
        return sum(bool(name.strip()) for name in self.names)

    def has(self, columns: Sequence[str]) -> bool:
        return all(places_of(column, self.names) for column in columns)

    def spells(self, columns: Sequence[str]) -> bool:
        return all(column in self.names for column in columns)

    def split(self, other: "Header") -> "Header":
        """The other line, under this one's delimiter."""
        return _as_header(other.line, other.end, other.text, self.delimiter)


def find_header(
    lines: Iterator[Line], columns: Sequence[str], place: str, header_line: int | None
) -> tuple[Header, Iterator[Line]]:
    """The header, and the lines below it."""
    if header_line is not None:
        lines = itertools.islice(lines, header_line - 1, None)
    ahead, lines = itertools.tee(lines)
    readings = _readings(ahead, columns)
    header = _choose(readings, columns, place) if header_line is None else next(readings, None)
    if header is None:
        raise InputError(f"{place} ends before line {header_line}")
    if not header.has(columns):
        raise _not_found([header], columns, place)
    return header, itertools.dropwhile(lambda line: line[0] <= header.end, lines)


def _readings(lines: Iterator[Line], columns: Sequence[str]) -> Iterator[Header]:
    """Each line under the delimiter that finds the columns in it, or else the most cells."""
    for number, text in lines:
        end = number
        while _OPEN_CELL.search(text) and text.count('"') % 2:
            if end - number >= _MAX_LINES_OF_A_NAME or (more := next(lines, None)) is None:
                break
            end, text = more[0], text + more[1]
        readings = map(partial(_as_header, number, end, text), (NO_DELIMITER, *_DELIMITERS))
        yield max(readings, key=lambda each: (each.has(columns), len(each.names)))


def _as_header(number: int, end: int, text: str, delimiter: str) -> Header:
    spaced = f"{delimiter} " in text and text.count(f"{delimiter} ") == text.count(delimiter)
    file = io.StringIO(text[:MAX_CELL_LENGTH])
    names = next(csv.reader(file, delimiter=delimiter, skipinitialspace=spaced), [])
    return Header(number, end, text, names, delimiter, spaced)


def _choose(readings: Iterator[Header], columns: Sequence[str], place: str) -> Header:
    seen: list[Header] = []
    candidates: list[Header] = []
    named_above = 0
    for each in itertools.islice(readings, _MAX_TITLE_LINES):
        if (
            len(candidates) == 1
            and seen[-1] is candidates[0]
            and _is_clear(seen[-1], each, columns)
        ):
            return seen[-1]
        # Below a line that is wider, this would be a row that happens to hold the names.
        if each.has(columns) and each.num_named >= named_above + (not candidates):
            candidates.append(each)
        is_break = not each.num_named or each.text.startswith("sep=")
        named_above = 0 if is_break else max(each.num_named, named_above)
        seen.append(each)
    if not candidates:
        raise _not_found(seen, columns, place)

    def below(header: Header) -> list[Header]:
        return [each for each in seen if each.line > header.line and each.num_named]

    header = candidates[0]
    for later in candidates[1:]:
        is_header = _supersedes(later, header, below(header), below(later), columns)
        if is_header is None:
            raise InputError(
                f"{place}: line {header.line} and line {later.line} could each be the header; "
                f"{_REMEDY}"
            )
        header = later if is_header else header
    if _is_title(header, below(header)):
        names = ", ".join(repr(name[:60]) for name in below(header)[0].names)
        raise InputError(
            f"{place}, line {header.line}: this looks like a title, since the lines below it have "
            f"more cells, and the next has no column {columns[0]!r}, only {names}; {_REMEDY}"
        )
    return header


def _is_clear(header: Header, following: Header, columns: Sequence[str]) -> bool:
    """Whether no further line need be read to be sure of the header, as a pipe may be slow."""
    is_full = 1 < header.num_named == len(header.names) == len(header.split(following).names)
    is_row = following.num_named > 0 and not following.has(columns)
    return is_full and is_row and header.spells(columns)


def _supersedes(
    later: Header,
    first: Header,
    below_first: list[Header],
    below_later: list[Header],
    columns: Sequence[str],
) -> bool | None:
    """Whether the later line is the header and the first a title. None if that cannot be told."""
    rows = [later.split(each) for each in below_later]
    num_fitting = sum(later.width <= len(row.names) for row in rows)
    if later.names == first.names or 2 * num_fitting < len(rows):
        return False
    between = below_first[: len(below_first) - len(below_later) - 1]
    is_wider = all(later.num_named > each.num_named for each in (first, *between))
    has_numbers = any(map(_NUMBER, later.names))
    if later.has(["id"]) and not first.has(["id"]):
        return True
    if is_wider and first.num_named == 1 and first.width == 1:
        return bool(rows) or len(first.names) > 1
    if has_numbers or first.has(["id"]):
        return False
    if is_wider and first.num_named == 1 and len(first.names) > first.width:
        return True
    follows_a_gap = later.line - 1 > (between[-1] if between else first).end
    is_better_spelled = not between and later.spells(columns) and not first.spells(columns)
    return None if is_wider or follows_a_gap or is_better_spelled else False


def _is_title(header: Header, below: list[Header]) -> bool:
    """Whether a line with one name stands above a table that has more columns."""
    if header.num_named > 1 or len(below) < 2:
        return False
    if header.delimiter != NO_DELIMITER:
        return all(header.split(each).num_named > header.width for each in below[-2:])
    shapes = {(each.delimiter, len(each.names), each.spaced) for each in below[-5:]}
    return len(shapes) == 1 and len(below[-1].names) > 1 and not below[-1].spaced


def _not_found(seen: list[Header], columns: Sequence[str], place: str) -> InputError:
    if not (seen := [each for each in seen if each.num_named]):
        return InputError(f"{place} has no rows")
    # Titles are narrower than most lines, and a row with a stray delimiter is wider.
    usual = max(statistics.multimode(each.num_named for each in seen))
    likeliest = next(each for each in seen if each.num_named >= usual)
    place = f"{place}, line {likeliest.line}"
    try:
        checked(likeliest.text)
    except InputError as error:
        return InputError(f"{place}: {error}")
    if likeliest.has(columns):
        return InputError(f"{place}: this could be the header, or a row; {_REMEDY}")
    column = next(each for each in columns if not places_of(each, likeliest.names))
    other = next((each.line for each in seen if each.has(columns)), None)
    hint = f"; if line {other} is the header, pass --header-line {other}" if other else ""
    return InputError(f"{place}: {missing_column(column, likeliest.names)}{hint}")
