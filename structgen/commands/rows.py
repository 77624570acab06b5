"""The rows of a batch file: JSON Lines, or any table through a template."""

import itertools
import json
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from queue import Empty, Queue
from typing import Any

from structgen.commands.files import InputError, checked, name_of, open_text, parse_json
from structgen.commands.identity import digest_of
from structgen.commands.tables import read_table
from structgen.commands.templates import Template, missing_column, places_of, text_of
from structgen.engine.chat import is_conversation
from structgen.engine.media.sources import Modality

ID_KEYS = ("id", "custom_id")
MEDIA_KEYS = {key: each for each in Modality for key in (each.value, f"{each}s")}
_TABLE_SUFFIXES = (".csv", ".tsv", ".tab")


@dataclass(frozen=True)
class Row:
    """`digest` is of the row's content, however it was spelled. `error` says it is unreadable.

    `attachments` are `fields` that count only for a model that takes media. `in_body` are the keys
    that stood under "body", where nothing is the user's own data. `media` is a digest of the files
    that the row names.
    """

    id: Any
    line: int
    digest: str
    fields: dict[str, Any] = field(default_factory=dict)
    error: str | None = None
    attachments: dict[str, Any] = field(default_factory=dict)
    warning: str | None = None
    in_body: frozenset[str] = frozenset()
    media: str | None = None


def read_rows(
    path: str, template: Template | None, encoding: str = "utf-8", header_line: int | None = None
) -> Iterator[Row]:
    """Raises `InputError` only in place of the first row, if the file cannot be used at all."""
    place = name_of(path)
    with open_text(path, encoding) as file:
        head: list[str] = []
        for line in file:
            head.append(line)
            if _holds_a_row(line):
                break
        lines = itertools.chain(head, file)
        is_json = "".join(head[-1:]).lstrip("\ufeff \t").startswith(("{", "["))
        if header_line or (not is_json and (template or path.lower().endswith(_TABLE_SUFFIXES))):
            rows = _table_rows(lines, template or Template("{prompt}"), place, header_line)
        else:
            rows = _json_rows(lines, template, place)
        if (first := next(rows, None)) is None:
            raise InputError(f"{place} has no rows")
        yield first
        yield from rows


def without_waiting(rows: Iterable[Row]) -> Iterator[Row | None]:
    """The rows of a pipe, whose writer may be slow: None says that no row has come yet."""
    queue: Queue[Row | Exception] = Queue(maxsize=256)

    def read() -> None:
        try:
            for row in rows:
                queue.put(row)
            queue.put(EOFError())
        except Exception as error:
            queue.put(error)

    threading.Thread(target=read, name="structgen-input", daemon=True).start()
    while True:
        try:
            item = queue.get(timeout=0.01)
        except Empty:
            yield None
            continue
        if isinstance(item, EOFError):
            return
        if isinstance(item, Exception):
            raise item
        yield item


def _table_rows(
    lines: Iterable[str], template: Template, place: str, header_line: int | None
) -> Iterator[Row]:
    header, records = read_table(lines, template.columns, place, header_line)
    try:
        places = _places(header, template)
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
    for line, cells, problem, warning in records:
        named = {name: cells[index] for name, index in places.items() if index < len(cells)}
        ids = {key: named[key].strip() or None for key in ID_KEYS if key in named}
        if problem:
            yield Row(_id_of(ids, line), line, digest_of(cells), error=problem)
        else:
            row = _filled(template, named, _id_of(ids, line), line)
            yield replace(row, warning=warning) if warning else row


def _places(header: Sequence[str], template: Template) -> dict[str, int]:
    """Of the columns that mean something. All others are the user's own."""
    places = {}
    for name in (*template.columns, *ID_KEYS, *MEDIA_KEYS):
        if len(found := places_of(name, header)) > 1:
            raise InputError(f"columns {found[0] + 1} and {found[1] + 1} are both named {name!r}")
        if found:
            places[name] = found[0]
        elif name in template.columns:
            raise InputError(missing_column(name, header))
    return places


def _filled(template: Template, cells: Mapping[str, Any], row_id: Any, line: int) -> Row:
    fields = {"prompt": template.fill(cells)}
    if template.source is not None:
        fields["source"] = text_of(cells[template.source])
    media = {
        key: cells[key] for key in MEDIA_KEYS if cells.get(key) and key not in template.columns
    }
    is_blank = not any(text_of(cells[name]).strip() for name in template.columns)
    warning = "the template's columns are empty in this row" if is_blank else None
    return Row(row_id, line, digest_of(fields | media), fields, attachments=media, warning=warning)


def _holds_a_row(line: str) -> bool:
    """Not if it is blank, a comment or a Markdown fence."""
    # Files that were joined bring their byte order marks along.
    content = line.strip().strip("\ufeff\x1a\0")
    return bool(content) and not content.startswith(("#", "//", "```"))


def _json_rows(lines: Iterable[str], template: Template | None, place: str) -> Iterator[Row]:
    numbered = ((number, line) for number, line in enumerate(lines, 1) if _holds_a_row(line))
    for index, (number, line) in enumerate(numbered):
        text = line.lstrip("\ufeff").strip()
        try:
            value = parse_json(checked(line.lstrip("\ufeff").rstrip()))
        except json.JSONDecodeError as error:
            if index == 0 and (text == "{" or text.startswith("[")):
                raise InputError(
                    f"{place}, line {number}: this is one JSON document, and --input "
                    "takes JSON Lines, one row a line; `jq -c '.[]'` converts a list"
                ) from None
            problem = f"not valid JSON at column {error.colno}: {error.msg}"
            yield Row(number, number, digest_of(line.lstrip("\ufeff").rstrip()), error=problem)
            continue
        except InputError as error:
            if index == 0 and not text.startswith(("{", "[", '"')):
                raise InputError(f"{place}, line {number}: {error}") from None
            # The id is most likely intact, and is what the reader of the results will look for.
            digest = digest_of(line.lstrip("\ufeff").rstrip())
            yield Row(_salvaged_id(text, number), number, digest, error=str(error))
            continue
        row = (
            _request_row(value, number) if template is None else _data_row(value, number, template)
        )
        if index == 0 and row.error and (template or isinstance(value, list)):
            raise InputError(f"{place}, line {number}: {row.error}")
        yield row


def _request_row(value: Any, number: int) -> Row:
    digest = digest_of(value)
    if isinstance(value, str):
        value = {"prompt": value}
    elif is_conversation(value):
        value = {"messages": value}
    elif not isinstance(value, dict):
        return _no_object(value, number)
    body = value.get("body")
    if isinstance(body, dict) and not value.keys() & {"prompt", "messages"}:
        # A row of OpenAI's Batch API.
        body = {"max_tokens": body.get("max_completion_tokens"), **body}
        body = {key: item for key, item in body.items() if item is not None}
        body.pop("max_completion_tokens", None)
        value = {**value, **body, **{key: value[key] for key in ID_KEYS if key in value}}
    else:
        body = {}
    # Tables that are exported as JSON write null for an empty cell.
    fields = {key: item for key, item in value.items() if item is not None}
    return Row(_id_of(fields, number), number, digest, fields, in_body=frozenset(body))


def _data_row(value: Any, number: int, template: Template) -> Row:
    if not isinstance(value, dict):
        return _no_object(value, number)
    cells = list(value.values())
    try:
        named = {name: cells[index] for name, index in _places(list(value), template).items()}
    except InputError as error:
        return Row(_id_of(value, number), number, digest_of(value), error=str(error))
    return _filled(template, named, _id_of(named, number), number)


def _no_object(value: Any, number: int) -> Row:
    problem = 'a row must be an object, as {"prompt": "..."}'
    if isinstance(value, list):
        problem += "; --input takes JSON Lines, and `jq -c '.[]'` converts a list"
    return Row(number, number, digest_of(value), error=problem)


def _id_of(fields: Mapping[str, Any], number: int) -> Any:
    return next((fields[key] for key in ID_KEYS if fields.get(key) is not None), number)


def _salvaged_id(text: str, number: int) -> Any:
    try:
        value = parse_json(text.encode(errors="replace").decode())
    except json.JSONDecodeError:
        return number
    return _id_of(value, number) if isinstance(value, dict) else number
