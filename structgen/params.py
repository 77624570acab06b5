"""How a caller states a constraint."""

import json as jsonlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import PurePath
from typing import Annotated, Any

from structgen.constraint import KEY_ORDERS, QUOTE, Constraint, KeyOrder, Kind, may_quote
from structgen.errors import ConstraintError

FIELDS = ("json", "regex", "choice", "grammar", "json_object", "structural_tag")
OPTIONS = tuple(field.name for field in fields(Constraint))[2:-1]
_FILE_NAME = re.compile(r"[\w./\\~-]{1,200}\.(json|ya?ml|gbnf|ebnf|lark)").fullmatch
_FLAGS = ("extra_keys", "disable_any_whitespace", "close_on_limit", "strict")


class _Quoted:
    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> dict[str, Any]:
        return {**handler(schema), QUOTE: True}


# In a Pydantic model, a string that must be a stretch of the request's `source`.
Quote = Annotated[str, _Quoted()]


@dataclass
class GuidedDecodingParams:
    """Exactly one kind of constraint, and options. docs/api.md describes each.

    `json` is a schema, as a dict or as text, or any type that Pydantic's `TypeAdapter` takes.
    """

    json: Any = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    backend: str | None = "auto"
    structural_tag: str | Mapping[str, Any] | None = None
    extra_keys: bool = False
    key_order: KeyOrder = "flexible"
    whitespace_pattern: str | None = None
    disable_any_whitespace: bool = False
    close_on_limit: bool = False
    strict: bool = True
    source: str | None = None

    def __post_init__(self) -> None:
        self._checked_kind()

    def _checked_kind(self) -> str:
        given = [name for name in FIELDS if getattr(self, name) is not None]
        if self.json_object is False:
            given.remove("json_object")
        if len(given) != 1:
            raise ConstraintError(
                f"give exactly one of {', '.join(FIELDS)}; got {' and '.join(given) or 'none'}"
            )
        value = getattr(self, given[0])
        if given[0] != "regex" and _is_path(value):
            raise ConstraintError(
                f"{given[0]}={str(value)!r} looks like a path", hint="pass the file's text"
            )
        for name in ("regex", "grammar", "backend", "whitespace_pattern", "source"):
            if not isinstance(getattr(self, name), str | None):
                raise self._wrong(name, "a string")
        for name in _FLAGS:
            if getattr(self, name) not in (True, False):
                raise self._wrong(name, "True or False")
        if self.json_object not in (None, True, False):
            raise self._wrong("json_object", "True")
        if self.key_order not in KEY_ORDERS:
            raise self._wrong("key_order", "'flexible', 'declared' or 'any'")
        if self.choice is not None and not _is_strings(self.choice):
            raise self._wrong("choice", "a list of one or more strings (an Enum goes in json=)")
        if self.disable_any_whitespace and self.whitespace_pattern:
            raise ConstraintError("give whitespace_pattern or disable_any_whitespace, not both")
        return given[0]

    def _wrong(self, name: str, expected: str) -> ConstraintError:
        return ConstraintError(f"{name} must be {expected}, not {repr(getattr(self, name))[:80]}")

    def constraint(self) -> Constraint:
        """The same as plain data."""
        name = self._checked_kind()
        kind: Kind = "json" if name == "json_object" else name  # type: ignore[assignment]
        value = {"type": "object"} if name == "json_object" else getattr(self, name)
        if self._is_type():
            from structgen.schema.pydantic import schema_text_of

            value = schema_text_of(value)
        text = value if isinstance(value, str) else _as_json(name, value)
        return Constraint(
            kind,
            text,
            self.backend or "auto",
            bool(self.extra_keys),
            self.key_order,
            self.whitespace_pattern,
            bool(self.disable_any_whitespace),
            bool(self.close_on_limit),
            bool(self.strict),
            self.source if self.source is not None and may_quote(text) else None,
        )

    def _is_type(self) -> bool:
        return not isinstance(self.json, Mapping | str | bool | int | float | list | None)

    def parse(self, text: str) -> Any:
        """A finished output as an instance of the type, as plain data, or else as it is."""
        if self._is_type():
            from structgen.schema.pydantic import adapter_of

            return adapter_of(self.json).validate_json(text)
        return jsonlib.loads(text) if self.json is not None or self.json_object else text


def _is_path(value: object) -> bool:
    return isinstance(value, PurePath) or (isinstance(value, str) and bool(_FILE_NAME(value)))


def _is_strings(value: object) -> bool:
    return (
        isinstance(value, Sequence)
        and not isinstance(value, str)
        and len(value) > 0
        and all(isinstance(item, str) for item in value)
    )


def _as_json(name: str, value: Any) -> str:
    try:
        return jsonlib.dumps(value, default=_plain)
    except RecursionError:
        raise ConstraintError(f"{name} nests too deeply") from None
    except (TypeError, ValueError) as error:
        raise ConstraintError(f"{name} is not JSON data: {error}") from None


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, type):  # a Pydantic model as a tag's schema
        from structgen.schema.pydantic import schema_of

        return schema_of(value)
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", by_alias=True)
    raise TypeError(f"it holds a {type(value).__name__}")
