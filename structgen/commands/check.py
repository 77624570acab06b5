"""`structgen check`: how a constraint would be enforced, with no model."""

import argparse

from structgen.commands import constraints
from structgen.commands.files import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", nargs="?", metavar="SCHEMA", help=constraints.SCHEMA_HELP)
    constraints.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    from structgen.errors import ConstraintError
    from structgen.grammar import check_constraint

    try:
        params = constraints.params_of(arguments)
        if (params is None) == (arguments.source is None):
            raise InputError("give one constraint: SCHEMA, or a flag such as --regex")
        if params is None:
            arguments.schema = arguments.source
            params = constraints.params_of(arguments)
        assert params is not None
        report = check_constraint(params.constraint())
    except ConstraintError as error:
        print(f"refused: {error}")
        return 1

    print(f"backend: {report.backend}")
    for title, lines in (
        ("rewritten", report.rewrites),
        ("guarded", report.guards),
        ("not enforced", report.warnings),
    ):
        print(f"{title}:" if lines else f"{title}: nothing")
        for line in lines:
            print(f"  {line}")
    return 0
