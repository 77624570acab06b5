"""The `structgen` command. docs/cli.md is its manual."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from typing import Any

from structgen.commands.files import InputError
from structgen.errors import ConstraintError, ConstraintWarning

FAILED = 1
UNUSABLE_INPUT = 2
INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    arguments = _parser(argv).parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # JSON is UTF-8, whatever the locale.
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            _show_constraint_warnings_plainly()
            status: int = arguments.run(arguments)
            return status
    except ConstraintError as error:
        print(f"structgen: refused: {error}", file=sys.stderr)
        return FAILED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return FAILED
    except (InputError, OSError) as error:
        print(f"structgen: error: {error}", file=sys.stderr)
        return UNUSABLE_INPUT
    except KeyboardInterrupt:
        print("\nstructgen: interrupted", file=sys.stderr)
        return INTERRUPTED


def _parser(argv: Sequence[str]) -> argparse.ArgumentParser:
    """Only the chosen command is imported, since imports are most of a short run."""
    parser = argparse.ArgumentParser(
        prog="structgen", description="Structured output for language models."
    )
    parser.add_argument("--version", action="version", version=version("structgen"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in (
        ("generate", "answer a prompt, or a file of them"),
        ("classify", "weigh labels for each prompt"),
        ("check", "say how a constraint would be enforced"),
        ("doctor", "print versions, backends and the state of the plugins"),
    ):
        command = commands.add_parser(name, help=summary, description=summary)
        if name == "doctor":
            command.set_defaults(run=_doctor)
        elif name in argv[:2]:
            module = import_module(f"structgen.commands.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser


def _doctor(arguments: argparse.Namespace) -> int:
    from structgen.commands import doctor

    return doctor.main()


def _show_constraint_warnings_plainly() -> None:
    original = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *args: Any, **kwargs: Any) -> None:
        if issubclass(category, ConstraintWarning):
            print(f"structgen: warning: {message}", file=sys.stderr)
        else:
            original(message, category, *args, **kwargs)

    warnings.showwarning = show


if __name__ == "__main__":
    sys.exit(main())
