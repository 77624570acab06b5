"""The fields of a tag's JSON, checked as they are read, with a pointer in each refusal."""

import json
from typing import Any

from structgen.errors import ConstraintError

_REQUIRED: Any = object()


class Fields:
    """An object, or an array with its indices as keys. A null counts as left out."""

    def __init__(self, source: Any, pointer: str) -> None:
        if not isinstance(source, dict):
            raise ConstraintError("expected an object", pointer=pointer)
        self._source: dict[str, Any] = source
        self.pointer = pointer
        self.keys = source.keys()

    def error(self, key: str, reason: str, hint: str = "") -> ConstraintError:
        return ConstraintError(reason, pointer=f"{self.pointer}/{key}", hint=hint)

    def get(self, key: str, types: Any, default: Any = _REQUIRED) -> Any:
        value = self._source.get(key)
        if type(value) is types:
            return value
        if value is None and default is not _REQUIRED:
            return default
        if key not in self._source:
            raise ConstraintError(f"{key!r} is missing", pointer=self.pointer)
        if not isinstance(value, types) or (type(value) is bool and isinstance(1, types)):
            raise self.error(key, f"{key!r} cannot be {json.dumps(value)[:60]}")
        return value

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self.get(key, bool, default))

    def count(self, key: str, default: float = _REQUIRED) -> float:
        count: float = self.get(key, int, default)
        if not (count is default or 0 <= count < 1 << 31):
            raise self.error(key, f"expected a count, not {count}")
        return count

    def text(self, key: str) -> str:
        text: str = self.get(key, str)
        if not text.isascii() and text.encode(errors="ignore").decode() != text:
            raise self.error(key, "a lone surrogate is not text")
        return text

    def marker(self, key: str) -> str:
        if not (text := self.text(key)):
            raise self.error(key, "expected a string that is not empty")
        return text

    def child(self, key: str) -> "Fields":
        return Fields(self.get(key, dict), f"{self.pointer}/{key}")

    def items(self, key: str, default: list[Any] | None = None) -> "Fields":
        items = self.get(key, list, _REQUIRED if default is None else default)
        return Fields({str(i): item for i, item in enumerate(items)}, f"{self.pointer}/{key}")

    def children(self, key: str) -> list["Fields"]:
        items = enumerate(self.get(key, list))
        return [Fields(item, f"{self.pointer}/{key}/{index}") for index, item in items]

    def texts(self, key: str) -> list[str]:
        """One string, or a list of them."""
        if isinstance(self._source.get(key), str):
            return [self.text(key)]
        items = self.items(key)
        return list(map(items.text, items.keys))

    def markers(self, key: str, default: list[str] | None = None) -> list[str]:
        if default is not None and not self.get(key, list, None):
            return default
        items = self.items(key)
        return list(map(items.marker, items.keys))

    def pairs(self, key: str) -> list["Fields"]:
        items = self.items(key)
        pairs = list(map(items.items, items.keys))
        for pair in pairs:
            if len(pair.keys) != 2:
                raise ConstraintError("expected a pattern and a format", pointer=pair.pointer)
        return pairs
