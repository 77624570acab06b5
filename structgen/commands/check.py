"""`structgen check`: how constraints would be enforced, with no model."""

import argparse
import json
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from structgen.commands import constraints
from structgen.commands.files import InputError, read_text
from structgen.commands.schemas import load_schemas
from structgen.commands.verdicts import Obstacle, find_obstacle, option_for
from structgen.constraint import Constraint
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
    obstacle: Obstacle | None = None
    objection: str | None = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    summary = f"{constraints.SCHEMA_HELP}; a file may hold a list of tools"
    parser.add_argument("sources", nargs="*", metavar="SCHEMA", help=summary)
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    parser.add_argument(
        "--fail-on-warnings", action="store_true", help="exit with 1 if there is a warning"
    )
    parser.add_argument("--source-file", metavar="FILE", help="a text for x-quote strings")
    parser.add_argument("--text", metavar="FILE", help="say whether this text can be generated")
    constraints.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    has_text = arguments.text is not None
    findings = list(_findings(arguments))
    if arguments.json:
        print(json.dumps([_as_data(finding, has_text) for finding in findings], indent=2))
    elif len(findings) == 1 and isinstance(findings[0].outcome, InputError):
        raise findings[0].outcome
    else:
        for finding in findings:
            _print(finding, has_text, titled=len(findings) > 1)
    return max(_status(finding, arguments.fail_on_warnings) for finding in findings)


def _findings(arguments: argparse.Namespace) -> Iterator[_Finding]:
    sources = arguments.sources
    text = None if arguments.text is None else read_text(arguments.text, verbatim=True)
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
        yield _Finding(None, None, *_checked(lambda: flagged, text))
    make = partial(GuidedDecodingParams, **constraints.options_of(arguments))
    for source in sources:
        try:
            schemas = load_schemas(source)
        except InputError as error:
            yield _Finding(source, None, error)
            continue
        for tool, schema in schemas:
            yield _Finding(source, tool, *_checked(partial(make, json=schema), text))


def _checked(
    params: "Callable[[], GuidedDecodingParams]", text: str | None
) -> "tuple[Report | ConstraintError, Obstacle | None, str | None]":
    from structgen.grammar import check_constraint

    try:
        guided = params()
        constraint = guided.constraint()
        report = check_constraint(constraint)
        if text is None:
            return report, None, None
        if obstacle := _obstacle_in(constraint, text):
            return report, replace(obstacle, hint=_hint(constraint, text, obstacle)), None
        return report, None, _objection(guided, text)
    except ConstraintError as error:
        return error, None, None


def _trimmed(constraint: Constraint, text: str) -> str:
    """The last line's break may be the editor's."""
    return text.rstrip() if constraint.kind == "json" else re.sub(r"(\r\n|[\r\n])\Z", "", text)


def _obstacle_in(constraint: Constraint, text: str) -> Obstacle | None:
    trimmed = find_obstacle(constraint, _trimmed(constraint, text))
    if trimmed is None or (whole := find_obstacle(constraint, text)) is None:
        return None
    return whole if whole.found.startswith("\r") and constraint.kind != "json" else trimmed


def _hint(constraint: Constraint, text: str, obstacle: Obstacle) -> str | None:
    if "\r" in text:
        cause = "the file's lines end in a carriage return, as on Windows"
        if _obstacle_in(constraint, re.sub(r"\r\n?", "\n", text)) is None:
            return f"{cause}; saved with LF line endings, it can be generated"
        if obstacle.found.startswith("\r"):
            return f"{cause}; save it with LF line endings"
    return option_for(constraint, _trimmed(constraint, text))


def _objection(guided: GuidedDecodingParams, text: str) -> str | None:
    """What the validators of a class, which no mask enforces, say against the text."""
    from pydantic import ValidationError

    from structgen.engine.retries import reasons_in

    try:
        guided.parse(text)
    except ValidationError as error:
        return "; ".join(reasons_in(error))
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def _status(finding: _Finding, fail_on_warnings: bool) -> int:
    match finding.outcome:
        case InputError():
            return 2
        case ConstraintError():
            return 1
        case report:
            warned = report.warnings or finding.objection
            return int(bool(finding.obstacle or (fail_on_warnings and warned)))


def _as_data(finding: _Finding, has_text: bool) -> dict[str, Any]:
    data: dict[str, Any] = {"source": finding.source, "tool": finding.tool}
    match finding.outcome:
        case InputError() as error:
            return data | {"status": "unreadable", "reason": str(error)}
        case ConstraintError() as error:
            parts = {"pointer": error.pointer, "reason": error.reason, "hint": error.hint}
            return data | {"status": "refused"} | parts
        case report:
            if has_text:
                obstacle = finding.obstacle and asdict(finding.obstacle)
                data |= {"generable": obstacle is None, "obstacle": obstacle}
                data["objection"] = finding.objection
            return (
                data
                | {"status": "warned" if report.warnings or finding.objection else "ok"}
                | asdict(report)
            )


def _explained(obstacle: Obstacle | None, objection: str | None) -> list[str]:
    if objection:
        return [f"the text can be generated, but a validator of the class refuses it: {objection}"]
    if obstacle is None:
        return ["the text can be generated"]
    before = obstacle.before.expandtabs(1).replace("\r", "\\r")
    found = obstacle.found.replace("\r", "\\r").rstrip()
    place = f"line {obstacle.line}, column {obstacle.column}"
    what = "leaves the constraint" if obstacle.found else "ends too early"
    return [
        f"the text cannot be generated: it {what} at {place}",
        f"  {before}{found}",
        f"  {' ' * len(before)}^",
        f"allowed there: {', '.join(obstacle.allowed)}",
        *([f"hint: {obstacle.hint}"] if obstacle.hint else []),
    ]


def _print(finding: _Finding, has_text: bool, *, titled: bool) -> None:
    match finding.outcome:
        case InputError() as error:
            lines = [f"error: {error}"]
        case ConstraintError() as error:
            lines = [f"refused: {error}"]
        case _ if has_text:
            lines = _explained(finding.obstacle, finding.objection)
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
