"""What the scheduler tells the front end. It travels as text, in an output's `stop_reason`."""

import json
from dataclasses import astuple, dataclass
from typing import get_args

_PREFIX = "structgen:"


@dataclass(frozen=True)
class Refused:
    """The parts of a `ConstraintError`."""

    reason: str
    pointer: str
    hint: str


@dataclass(frozen=True)
class Failed:
    cause: str


@dataclass(frozen=True)
class Steered:
    """The output is valid, and `close_on_limit` has had a say in it."""


@dataclass(frozen=True)
class StoppedAtString:
    """The string ends in the first `num_tokens` of the step's tokens, and the text of those has
    `surplus` characters too many.
    """

    string: str
    num_tokens: int
    surplus: int


@dataclass(frozen=True)
class Tally:
    """For the metrics: what one scheduler has done since its last tally. It is no request's.

    `ended` has a kind and an outcome for each request, and `mask_seconds` an entry for each step.
    """

    engine: int
    ended: list[tuple[str, str]]
    compile_seconds: list[float]
    mask_seconds: list[float]
    steps_sat_out: int
    cache_hits: dict[str, int]
    cache_misses: dict[str, int]
    cache_bytes: dict[str, int]


Verdict = Refused | Failed | Steered | StoppedAtString
Message = Verdict | Tally
_TYPES: tuple[type[Message], ...] = get_args(Message)


def encode(message: Message) -> str:
    """ASCII, so any text gets across."""
    return _PREFIX + json.dumps([_TYPES.index(type(message)), *astuple(message)])


def decode(stop_reason: object) -> Message | None:
    if not (isinstance(stop_reason, str) and stop_reason.startswith(_PREFIX)):
        return None
    index, *fields = json.loads(stop_reason.removeprefix(_PREFIX))
    return _TYPES[int(index)](*fields)
