"""A step at a known position, for a host whose own work leaves the processor's caches cold.

There a step costs what it touches, and not what it computes. So a state notes the id of its mask,
and the host moves from state to state without the matcher, which then keeps no history of it.
"""

from typing import Any

from structgen.grammar.deputies.output import AWAITED, Delegated
from structgen.grammar.matcher import Matcher
from structgen.grammar.positions.compiled import CursorRecognizer
from structgen.vocabulary.mask import Mask


class _Nowhere:
    state = AWAITED


class Shortcut:
    """For an output that is never rolled back past a token that it took this way.

    If `cursor.state.jumps` has a token, assigning what it leads to as `cursor.state` accepts it.
    """

    __slots__ = ("cursor", "ends")

    def __init__(self) -> None:
        self.close()

    def close(self) -> None:
        """Until the next `note`, each step goes through the matcher."""
        self.cursor: Any = _Nowhere
        self.ends: object = _Nowhere  # which no state has

    def note(self, matcher: Matcher, mask: Mask | None) -> None:
        """Call this with each mask that the matcher was asked for, and None for a late one."""
        cursor: Any = matcher._recognizer
        if type(cursor) is Delegated:
            cursor = cursor.home or cursor
        if (
            mask is None
            or type(cursor) not in (CursorRecognizer, Delegated)
            or matcher.error is not None
            or matcher.is_terminated()
            or matcher._ends.text_ids
        ):
            self.close()
            return
        self.cursor, self.ends = cursor, matcher._ends
        if (state := cursor.state) is not AWAITED:
            state.mask_id, state.ends = mask.id, matcher._ends
