"""Lets the plugin see a request's JSON before vLLM's Pydantic model does."""

from collections.abc import Callable
from typing import Any

from pydantic import BaseModel, model_validator

Body = dict[str, Any]
Validate = Callable[[Any], Any]


def before_validation(model: Any, read: Callable[[Body, Validate], Any]) -> None:
    """Give a Pydantic model an outermost validator, which gets its own copy of the JSON."""

    def validate(cls: Any, data: Any, handler: Validate) -> Any:
        return read(dict(data), handler) if isinstance(data, dict) else handler(data)

    method: Any = classmethod(validate)
    members = {"_structgen_read": model_validator(mode="wrap")(method)}
    holder: Any = type("Holder", (BaseModel,), members)
    validators = holder.__pydantic_decorators__.model_validators
    for each in with_subclasses(model):
        each.__pydantic_decorators__.model_validators.update(validators)
        each.model_rebuild(force=True)


def with_subclasses(model: Any) -> list[Any]:
    return [model, *(each for child in model.__subclasses__() for each in with_subclasses(child))]
