"""What the scheduler tells the front end. It travels as text, in an output's `stop_reason`."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, get_args

from structgen.errors import ConstraintError

_PREFIX = "structgen:"


@dataclass(frozen=True)
class Warned:
    """What is not enforced. It comes with a request's first output."""

    warnings: Sequence[str]


@dataclass(frozen=True)
class ReasoningEnded:
    """The output's first `num_tokens` are its reasoning, with the marker that ends it.

    What follows is not part of the answer until `AnswerStarted` says so.
    """

    num_tokens: int


@dataclass(frozen=True)
class AnswerStarted:
    """The answer is the last `overlap` bytes of the output's first `num_tokens`, and the rest.

    Only a server on which constraints wait for reasoning sends it.
    """

    num_tokens: int
    overlap: int = 0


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
    """The output is valid, and `close_on_limit` has had a say in the values at these pointers."""

    pointers: Sequence[str] = ()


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
Message = Warned | ReasoningEnded | AnswerStarted | Verdict | Tally
_TYPES: tuple[type[Message], ...] = get_args(Message)


def put(messages: Iterable[Message], output: Any) -> None:
    """Send them with an `EngineCoreOutput`. The text is ASCII, so any string gets across."""
    encoded = [[_TYPES.index(type(each)), *vars(each).values()] for each in messages]
    output.stop_reason = _PREFIX + json.dumps([output.stop_reason, *encoded])


def put_plainly(messages: Iterable[Message], output: Any) -> None:
    """For a front end that cannot `take`: say how the request ended, in vLLM's own fields."""
    for message in messages:
        match message:
            case Refused(reason, pointer, hint):
                output.stop_reason = str(ConstraintError(reason, pointer=pointer, hint=hint))
            case Failed(cause):
                output.stop_reason = cause
            case Steered():
                output.finish_reason = type(output.finish_reason).LENGTH
                output.stop_reason = "close_on_limit"


def take(output: Any) -> list[Message]:
    """What `put` was given. The output gets its own `stop_reason` back."""
    text = output.stop_reason
    if not (isinstance(text, str) and text.startswith(_PREFIX)):
        return []
    output.stop_reason, *encoded = json.loads(text.removeprefix(_PREFIX))
    return [_TYPES[int(index)](*fields) for index, *fields in encoded]
