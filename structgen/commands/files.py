"""Text files as people save them: any Unicode encoding, any line ending."""

import codecs
import io
import json
import math
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

# Stands in for bytes that do not decode. Being half a surrogate pair, it is in no real text.
_UNDECODABLE = "\udfff"
codecs.register_error("structgen.mark", lambda error: (_UNDECODABLE, error.end))


class InputError(ValueError):
    """A file or an argument cannot be used. The message names the cause and the place."""


def name_of(path: str) -> str:
    return "standard input" if path == "-" else path


@contextmanager
def open_text(path: str, encoding: str = "utf-8", newline: str | None = None) -> Iterator[TextIO]:
    """The file, or standard input for "-". Pass each line through `checked`.

    A byte order mark overrules `encoding`.
    """
    try:
        binary = open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-")  # noqa: SIM115
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    with binary:
        marked = json.detect_encoding(binary.peek(4))
        encoding = encoding if marked == "utf-8" else marked
        try:
            yield io.TextIOWrapper(binary, encoding, errors="structgen.mark", newline=newline)
        except UnicodeError as error:
            raise InputError(f"{name_of(path)} is not {encoding} text: {error}") from None


def checked(line: str) -> str:
    if (column := line.find(_UNDECODABLE)) >= 0:
        raise InputError(
            f"character {column + 1} is not valid UTF-8 or UTF-16; save the file as UTF-8 text, "
            "or give the --input's --encoding, such as cp1252 for Excel's CSV on Windows "
            "(.xlsx, zip and gzip files are not read)"
        )
    return line


def read_text(path: str, verbatim: bool = False) -> str:
    """A `verbatim` text keeps its line endings, and may be empty."""
    lines = []
    with open_text(path, newline="" if verbatim else None) as file:
        for number, line in enumerate(file, 1):
            try:
                lines.append(checked(line))
            except InputError as error:
                raise InputError(f"{name_of(path)}, line {number}: {error}") from None
    # DOS tools end a file with Ctrl-Z.
    text = "".join(lines).removeprefix("\ufeff").removesuffix("\x1a")
    if not (text.strip() or verbatim):
        raise InputError(f"{name_of(path)} is empty")
    return text


def parse_json(text: str) -> Any:
    """Strict JSON. Every fault is a `json.JSONDecodeError`, with a position where there is one."""

    def fail(message: str, pattern: str, nth: int = 0) -> json.JSONDecodeError:
        places = [match.start() for match in re.finditer(pattern, text)] or [0]
        return json.JSONDecodeError(message, text, places[min(nth, len(places) - 1)])

    def as_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(members := dict(pairs)) < len(pairs):
            # Equal repeats lose nothing. With others, which one was meant is a guess.
            for key, value in pairs:
                if members[key] != value:
                    raise fail(f"the key {key!r} appears twice", re.escape(json.dumps(key)), 1)
        return members

    def as_float(literal: str) -> float:
        if not math.isfinite(number := float(literal)):
            raise fail(f"{literal} is not a finite JSON number", re.escape(literal))
        return number

    try:
        return json.loads(
            text, object_pairs_hook=as_object, parse_float=as_float, parse_constant=as_float
        )
    except json.JSONDecodeError as error:
        raise json.JSONDecodeError(error.msg + _hint(error), text, error.pos) from None
    except RecursionError:
        raise json.JSONDecodeError("it is nested too deeply", text, 0) from None
    except ValueError as error:
        raise fail(str(error).partition(":")[0], r"\d{1000}") from None


def _hint(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if after.startswith(("//", "/*", "#")):
        return " (JSON has no comments)"
    if before.endswith(",") and after.startswith(("}", "]")):
        return " (JSON has no comma after the last item)"
    if after.startswith(("'", "“", "”")):
        return ' (JSON has only straight double quotes, ")'
    if after.startswith(("True", "False", "None")):
        return " (JSON spells these true, false and null)"
    return "" if after.strip() else " (the text ends too early)"
