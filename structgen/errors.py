"""What structgen raises and warns of."""

from typing import Any


def printable(text: str) -> str:
    """Text that any process, log or HTTP reply can encode: lone surrogates become escapes."""
    return text.encode(errors="backslashreplace").decode()


class ConstraintError(ValueError):
    """A constraint was refused before generation.

    `pointer` is the JSON pointer of the keyword at fault, and empty where the
    constraint as a whole is.
    """

    def __init__(self, reason: str, *, pointer: str = "", hint: str = "") -> None:
        reason, pointer, hint = printable(reason), printable(pointer), printable(hint)
        place = f"at {pointer}: " if pointer else ""
        super().__init__(f"{place}{reason}" + (f"; {hint}" if hint else ""))
        self.reason = reason
        self.pointer = pointer
        self.hint = hint

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.reason,), {**self.__dict__, "args": self.args}


class ConstraintWarning(UserWarning):
    """Part of a constraint is not enforced. The message names it by pointer."""


class IncompleteOutputError(ValueError):
    """`.parsed` was read on an output that did not reach the end of its constraint."""
