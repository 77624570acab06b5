"""The constraint flags that `generate` and `check` share."""

import argparse
import os
from typing import Any

from structgen.commands.files import InputError, read_text
from structgen.commands.schemas import load_document, load_schema
from structgen.constraint import KEY_ORDERS
from structgen.params import OPTIONS, GuidedDecodingParams

SCHEMA_HELP = "a JSON or YAML file, module:Class, file.py:Class, or JSON text"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    kinds = parser.add_argument_group("constraint").add_mutually_exclusive_group()
    kinds.add_argument("--schema", help=SCHEMA_HELP)
    kinds.add_argument("--json-object", action="store_true", help="any JSON object")
    kinds.add_argument("--regex")
    kinds.add_argument("--choice", action="append", help="one allowed answer; repeat it for each")
    kinds.add_argument("--grammar", metavar="FILE", help="a GBNF or Lark grammar")
    kinds.add_argument("--structural-tag", metavar="FILE", help="a structural tag, JSON or YAML")

    options = parser.add_argument_group("constraint options")

    def option(flag: str, summary: str, **settings: Any) -> None:
        options.add_argument(flag, help=summary, default=None, **settings)

    option("--backend", "auto (the default), guidance, xgrammar, outlines or lm-format-enforcer")
    option("--extra-keys", "allow all keys that the schema allows", action="store_true")
    option("--key-order", "the order of keys (default: flexible)", choices=KEY_ORDERS)
    spacing = 'the space allowed between JSON tokens, or \'spaced\' for ", " and ": "'
    option("--whitespace-pattern", spacing, metavar="REGEX")
    option("--disable-any-whitespace", "fix the space between JSON tokens", action="store_true")
    option("--close-on-limit", "steer to a valid end within --max-tokens", action="store_true")
    option("--no-strict", "warn of what cannot be enforced", action="store_false", dest="strict")


def options_of(arguments: argparse.Namespace) -> dict[str, Any]:
    given = {name: getattr(arguments, name, None) for name in OPTIONS}
    return {name: value for name, value in given.items() if value is not None}


def params_of(arguments: argparse.Namespace) -> GuidedDecodingParams | None:
    kind: dict[str, Any]
    if arguments.schema is not None:
        kind = {"json": load_schema(arguments.schema)}
    elif arguments.json_object:
        kind = {"json_object": True}
    elif arguments.regex is not None:
        kind = {"regex": arguments.regex}
    elif arguments.choice:
        kind = {"choice": arguments.choice}
    elif arguments.grammar is not None:
        kind = {"grammar": _grammar(arguments.grammar)}
    elif arguments.structural_tag is not None:
        tag = load_document(arguments.structural_tag)
        if not isinstance(tag, dict):
            raise InputError(f"{arguments.structural_tag} does not hold a structural tag")
        kind = {"structural_tag": tag}
    else:
        return None
    return GuidedDecodingParams(**kind, **options_of(arguments))


def _grammar(source: str) -> str:
    is_inline = not os.path.exists(source) and ("::=" in source or "start:" in source)
    return source if is_inline else read_text(source)
