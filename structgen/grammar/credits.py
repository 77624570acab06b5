"""How long each request's masks may hold up the step loop."""

import time
from weakref import WeakKeyDictionary

from structgen.grammar.deputies.output import Delegated
from structgen.grammar.matcher import Matcher

# A mask may hold up a step for the first of these for nothing, and never for more than the second.
_FREE_SECONDS, _MOST_SECONDS = 0.001, 0.005
# The rest comes off its request's credit, which grows back at this part of the time that passes.
_CREDIT_SECONDS, _CREDIT_RATE = 0.025, 0.03


class Credits:
    def __init__(self) -> None:
        self._in_credit_at: WeakKeyDictionary[Matcher, float] = WeakKeyDictionary()

    def allowance(self, matcher: Matcher) -> float:
        """How long the matcher may hold up this step."""
        if type(recognizer := matcher._recognizer) is Delegated and recognizer.home is None:
            return 0.0  # Its deputy has had that time.
        if (full_at := self._in_credit_at.get(matcher)) is None:
            return _MOST_SECONDS
        credit = _CREDIT_SECONDS - (full_at - time.monotonic()) * _CREDIT_RATE
        return min(max(credit, _FREE_SECONDS), _MOST_SECONDS) if credit > 0 else 0.0

    def spend(self, matcher: Matcher, seconds: float) -> None:
        if seconds > _FREE_SECONDS:
            # A pause of the collector may have fallen into it, so only so much counts.
            cost = min(seconds - _FREE_SECONDS, 2 * _MOST_SECONDS)
            since = max(self._in_credit_at.get(matcher, 0), time.monotonic())
            self._in_credit_at[matcher] = since + cost / _CREDIT_RATE
