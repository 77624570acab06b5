"""What a host and its deputy say to each other. An output is known by a number.

They have two lines. On the first, the host's step loop sends moves and reads the answers itself,
in packets, so that it never waits for half a message. On the second, threads send orders and read
the news: all that the loop is not waiting for. Messages are plain tuples, which pickle soonest.
"""

from typing import NamedTuple

from structgen.constraint import Constraint
from structgen.errors import ConstraintError

HEARTBEAT_SECONDS = 1.0
PACKET_BYTES = 1 << 18


class Admitted(NamedTuple):
    backend: str
    warnings: tuple[str, ...]
    special_tokens: dict[int, bytes]


Orders = list[tuple[int, Constraint | None]]  # outputs to begin, or with None to forget
Moves = list[tuple[int, int]]  # outputs, each with its next token

# A line has its own table of masks: this puts one in a place, before a report names the place.
# It comes as its words or, if it is `Patched`, as its base's place and its further tokens.
NewMask = tuple[int, bytes | tuple[int, tuple[int, ...]]]
Compiles = dict[int, Admitted | ConstraintError]
Positions = list[tuple[int, int, bool]]  # outputs, each with its mask's place and if it is complete
# The last are the outputs that failed. Each list of moves gets one, which may still lack masks.
Report = tuple[Compiles, Positions, list[int]]
# A report comes with the last of the masks that it needs.
Message = tuple[list[NewMask], Report | None]
