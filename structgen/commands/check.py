"""`structgen check`: how constraints would be enforced, with no model."""

import argparse
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from structgen.commands import constraints
from structgen.commands.files import InputError, read_text
from structgen.commands.schemas import load_schemas
from structgen.errors import ConstraintError
from structgen.params import GuidedDecodingParams

if TYPE_CHECKING:
    from collections.abc import Callable

    from structgen.grammar import Report


@dataclass(frozen=True)
class _Finding:
    source: str | None
    tool: str | None
    outcome: "Report | ConstraintError | InputError"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    summary = f"{constraints.SCHEMA_HELP}; a file may hold a list of tools"
    parser.add_argument("sources", nargs="*", metavar="SCHEMA", help=summary)
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    parser.add_argument(
        "--fail-on-warnings", action="store_true", help="exit with 1 if there is a warning"
    )
    parser.add_argument("--source-file", metavar="FILE", help="a text for x-quote strings")
    constraints.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    findings = list(_findings(arguments))
    if arguments.json:
        print(json.dumps([_as_data(finding) for finding in findings], indent=2))
    elif len(findings) == 1 and isinstance(findings[0].outcome, InputError):
        raise findings[0].outcome
    else:
        for finding in findings:
            _print(finding, titled=len(findings) > 1)
    return max(_status(finding, arguments.fail_on_warnings) for finding in findings)


def _findings(arguments: argparse.Namespace) -> Iterator[_Finding]:
    sources = arguments.sources
    if arguments.source_file is not None:
        arguments.source = read_text(arguments.source_file)
    if arguments.schema is not None and not sources:
        sources, arguments.schema = [arguments.schema], None
    try:
        flagged = constraints.params_of(arguments)
    except ConstraintError as error:
        yield _Finding(None, None, error)
        return
    if (flagged is None) == (not sources):
        raise InputError("give one constraint: SCHEMA, or a flag such as --regex")
    if flagged is not None:
        yield _Finding(None, None, _checked(lambda: flagged))
    make = partial(GuidedDecodingParams, **constraints.options_of(arguments))
    for source in sources:
        try:
            schemas = load_schemas(source)
        except InputError as error:
            yield _Finding(source, None, error)
            continue
        for tool, schema in schemas:
            yield _Finding(source, tool, _checked(partial(make, json=schema)))


def _checked(params: "Callable[[], GuidedDecodingParams]") -> "Report | ConstraintError":
    from structgen.grammar import check_constraint

    try:
        return check_constraint(params().constraint())
    except ConstraintError as error:
        return error


def _status(finding: _Finding, fail_on_warnings: bool) -> int:
    match finding.outcome:
        case InputError():
            return 2
        case ConstraintError():
            return 1
        case report:
            return int(fail_on_warnings and bool(report.warnings))


def _as_data(finding: _Finding) -> dict[str, Any]:
    data: dict[str, Any] = {"source": finding.source, "tool": finding.tool}
    match finding.outcome:
        case InputError() as error:
            return data | {"status": "unreadable", "reason": str(error)}
        case ConstraintError() as error:
            parts = {"pointer": error.pointer, "reason": error.reason, "hint": error.hint}
            return data | {"status": "refused"} | parts
        case report:
            return data | {"status": "warned" if report.warnings else "ok"} | asdict(report)


def _print(finding: _Finding, *, titled: bool) -> None:
    match finding.outcome:
        case InputError() as error:
            lines = [f"error: {error}"]
        case ConstraintError() as error:
            lines = [f"refused: {error}"]
        case report:
            lines = [f"backend: {report.backend}"]
            readings = [line for line in report.warnings if ": read as " in line]
            for title, notes in (
                ("rewritten", report.rewrites),
                ("guarded", report.guards),
                *([("read leniently", readings)] if readings else []),
                ("not enforced", [line for line in report.warnings if ": read as " not in line]),
            ):
                lines += [f"{title}:" if notes else f"{title}: nothing"]
                lines += [f"  {note}" for note in notes]
    if titled:
        print(f"{finding.source}, tool {finding.tool}" if finding.tool else finding.source)
    for line in lines:
        print(f"  {line}" if titled else line)
