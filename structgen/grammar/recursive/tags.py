"""A structural tag that a backend must run, in the one form that backends are handed."""

import json
from dataclasses import dataclass, field
from typing import Any

from structgen.cfg import lark
from structgen.constraint import Constraint
from structgen.errors import ConstraintError
from structgen.grammar.recursive.named_tokens import TokenNames
from structgen.limits import tick
from structgen.schema.notes import Notes

_LITERALS = ("begin", "end", "value", "separator", "pattern", "grammar")


@dataclass
class Source:
    """What a backend is handed: a tag in XGrammar's format, with every token an id.

    `literals` is its fixed text, in which special tokens may be named.
    """

    text: str = ""
    literals: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def prepare(constraint: Constraint, names: TokenNames) -> Source:
    source, notes = Source(), Notes(strict=constraint.strict)

    def token(value: Any, wanted: bool = True) -> Any:
        if isinstance(value, list):
            return [token(each, wanted) for each in value]
        return names.token(value, wanted=wanted) if isinstance(value, str | int) else value

    def convert(value: Any, pointer: str) -> Any:
        tick()
        if isinstance(value, list):
            return [convert(each, f"{pointer}/{index}") for index, each in enumerate(value)]
        if not isinstance(value, dict):
            return value
        if "json_schema" in value:
            reason = "a schema beside this grammar is left to a backend, which may ignore keywords"
            notes.refuse(
                f"{pointer}/json_schema", reason, "write the grammar in plain GBNF or Lark"
            )
            return value
        result = {key: convert(each, f"{pointer}/{key}") for key, each in value.items()}
        for key in result.keys() & {"token", "trigger_tokens", "exclude_tokens"}:
            result[key] = token(result[key], key != "exclude_tokens")
        for each in filter(None, map(result.get, _LITERALS)):
            source.literals += map(str, each if isinstance(each, list) else [each])
        if isinstance(text := result.get("grammar"), str) and result.get("syntax") == "lark":
            result["grammar"] = _lark(text, names, pointer)
        return result

    root = convert(json.loads(constraint.text).get("format"), "/format")
    source.text = json.dumps({"type": "structural_tag", "format": root}, ensure_ascii=False)
    source.warnings = list(notes.warnings)
    return source


def _lark(text: str, names: TokenNames, pointer: str) -> str:
    try:
        return lark.prepare(text, names.token, names.ranges)
    except ConstraintError as error:
        raise ConstraintError(error.reason, pointer=f"{pointer}/grammar", hint=error.hint) from None
