"""What a host and its deputy say to each other. An output is known by a number."""

from dataclasses import dataclass, field
from typing import NamedTuple

from structgen.constraint import Constraint
from structgen.errors import ConstraintError

HEARTBEAT_SECONDS = 1.0

Orders = list[tuple[int, Constraint | None]]  # outputs to begin, or with None to forget
Moves = list[tuple[int, int]]  # outputs, each with its next token


class Admitted(NamedTuple):
    backend: str
    warnings: tuple[str, ...]
    special_tokens: dict[int, bytes]


@dataclass(slots=True)
class Reply:
    """`answered` counts the lists of moves so far. The mask after a move may still be to come."""

    answered: int = 0
    compiled: dict[int, Admitted | ConstraintError] = field(default_factory=dict)
    forget_masks: bool = False
    masks: dict[int, bytes] = field(default_factory=dict)  # those not sent before, by id
    # Each output with its mask's id, and whether it is complete.
    positions: list[tuple[int, int, bool]] = field(default_factory=list)
    failed: list[int] = field(default_factory=list)
