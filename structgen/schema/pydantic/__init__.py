"""A Python type as a JSON Schema so tight that what we generate for it passes its validation.

docs/pydantic.md lists what is tightened, and what no schema can say.
"""

import json
import time
from functools import lru_cache
from typing import Any

from pydantic import BaseModel, TypeAdapter

from structgen.errors import ConstraintError
from structgen.schema.pydantic.generator import TightJsonSchema

__all__ = ["adapter_of", "schema_of", "schema_text_of"]


def adapter_of(annotation: Any) -> TypeAdapter[Any]:
    """Raises `ConstraintError` if Pydantic cannot validate the type."""
    return _adapter(_Key(annotation))


def schema_text_of(annotation: Any) -> str:
    """The schema as JSON. Raises `ConstraintError` if the type has none."""
    # Kept by the hour, since the bounds of `FutureDate` and its like follow the clock.
    return _schema_text(_Key(annotation), time.localtime()[:4])


def schema_of(annotation: Any) -> dict[str, Any]:
    """The schema as the caller's own copy."""
    schema: dict[str, Any] = json.loads(schema_text_of(annotation))
    return schema


class _Key:
    """An annotation as a cache key, even if it cannot be hashed."""

    def __init__(self, annotation: Any) -> None:
        self.annotation = annotation
        # Unions are equal in any order, but validate in their own: the repr tells them apart.
        spelling = "" if isinstance(annotation, type) else repr(annotation)
        self._identity: object = (annotation, spelling)
        try:
            self._hash = hash(self._identity)
        except TypeError:
            self._identity = self._hash = id(annotation)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Key) and bool(self._identity == other._identity)


@lru_cache(maxsize=256)
def _adapter(key: _Key) -> TypeAdapter[Any]:
    annotation = key.annotation
    if isinstance(annotation, TypeAdapter):
        return annotation
    if isinstance(annotation, BaseModel):
        name = type(annotation).__name__
        raise ConstraintError(f"json is an instance of {name}", hint=f"pass the class {name}")
    try:
        adapter: TypeAdapter[Any] = TypeAdapter(annotation)
        adapter.rebuild(raise_errors=True)
    except Exception as error:
        raise _refusal(annotation, error) from error
    return adapter


@lru_cache(maxsize=256)
def _schema_text(key: _Key, hour: tuple[int, ...]) -> str:
    adapter = _adapter(key)
    try:
        return json.dumps(adapter.json_schema(schema_generator=TightJsonSchema), allow_nan=False)
    except Exception as error:
        raise _refusal(key.annotation, error) from error


def _refusal(annotation: Any, error: Exception) -> ConstraintError:
    name = annotation.__name__ if isinstance(annotation, type) else f"{annotation!r:.80}"
    cause = str(error).partition("\n")[0] or type(error).__name__
    return ConstraintError(
        f"Pydantic has no JSON Schema for {name}: {cause}", pointer=getattr(error, "pointer", "")
    )
