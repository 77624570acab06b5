"""How the scheduler tells the front end why a request ends: as text, in its `stop_reason`."""

import json
from dataclasses import astuple, dataclass
from typing import Literal, Self

_PREFIX = "structgen:"


@dataclass(frozen=True)
class Verdict:
    """`text` is an error's message, or the stop string.

    A stop string ends in the first `num_tokens` of the step's tokens, and the text of
    those has `surplus` characters too many.
    """

    kind: Literal["error", "steered", "stop_string"]
    text: str = ""
    num_tokens: int = 0
    surplus: int = 0

    def encode(self) -> str:
        return _PREFIX + json.dumps(astuple(self))

    @classmethod
    def decode(cls, stop_reason: object) -> Self | None:
        if isinstance(stop_reason, str) and stop_reason.startswith(_PREFIX):
            return cls(*json.loads(stop_reason.removeprefix(_PREFIX)))
        return None
