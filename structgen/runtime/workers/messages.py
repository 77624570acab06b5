"""What passes between a host and one of its workers.

The host sends lists of (number, question). A number's first question is an `Open`, and None ends
it. The worker answers each number's questions in order, and sends `Reply`s. An answer that is an
exception ends the number too.
"""

import pickle
import socket
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from structgen.vocabulary.mask import Mask, Patched

# A worker's page is a few floats in memory that it shares with its host, which can read them
# while the worker hangs, and after it has died.
PAGE_BYTES = 64
(
    PID,
    EXIT_STATUS,
    NUMBER,  # whose task has the turn; 0 between turns
    TURNS,  # grows for as long as the worker makes progress
    LIMIT,  # the seconds that this task may take; negative for a compile
    HOST_BUSY_UNTIL,  # on the monotonic clock; set by a host that has no core to spare
) = range(6)

_LENGTH = struct.Struct("Q")
_REMEMBERED_BYTES, _MASK_BYTES = 24 << 20, 1000  # in the host; and for a mask beside its words

# A mask's id in the worker, and either its words and whether it is shared, or the id of its base
# and its further tokens.
NewMask = tuple[int, bytes, bool] | tuple[int, int, tuple[int, ...]]
# The new masks, the answers, and whether all masks are to be forgotten after those.
Reply = tuple[list[NewMask], list[tuple[int, Any]], bool]


class Open(NamedTuple):
    """`make(worker, task)` has `seconds` to build the function that answers this number."""

    make: Callable[[Any, Any], Callable[[Any], Any]]
    seconds: float
    question: Any


class WrongGroup(BaseException):
    """The work belongs to the group of workers with this name."""


class Line:
    """Pickled messages over a socket. Neither sending nor receiving ever waits."""

    def __init__(self, connected: socket.socket) -> None:
        connected.setblocking(False)
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)
        self.socket = connected
        self.unsent = bytearray()
        self._received = bytearray()
        self._buffer = memoryview(bytearray(1 << 19))

    def send(self, message: object) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self.unsent += _LENGTH.pack(len(data))
        self.unsent += data
        self.flush()

    def flush(self) -> None:
        try:
            del self.unsent[: self.socket.send(self.unsent)]
        except BlockingIOError:
            pass
        except OSError:  # The other end has gone, as `receive` will tell.
            self.unsent.clear()

    def receive(self) -> list[Any]:
        """The whole messages that have come. Raises `EOFError` once the other end has gone."""
        received, messages = self._received, []
        try:
            count = self.socket.recv_into(self._buffer)
        except BlockingIOError:
            return []
        except OSError:
            count = 0
        if not count:
            raise EOFError
        received += self._buffer[:count]
        while len(received) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(received)[0]
            if len(received) < end:
                break
            messages.append(pickle.loads(received[_LENGTH.size : end]))
            del received[:end]
        return messages


class Outbox:
    """A worker's next `Reply`. A mask is sent once, and its id after that."""

    def __init__(self) -> None:
        self.answers: list[tuple[int, Any]] = []
        self._masks: list[NewMask] = []
        self._sent: set[int] = set()
        self._sent_bytes = 0

    def mask_id(self, mask: Mask) -> int:
        """Valid in this reply, so call it when no `tick` will follow before the answer."""
        if mask.id not in self._sent:
            self._sent.add(mask.id)
            self._sent_bytes += _MASK_BYTES
            if isinstance(mask, Patched):
                self._masks.append((mask.id, self.mask_id(mask.base), mask.token_ids))
            else:
                self._masks.append((mask.id, mask.words.tobytes(), mask.shared))
                self._sent_bytes += mask.size_bytes
        return mask.id

    def take(self) -> Reply:
        reply = self._masks, self.answers, self._sent_bytes > _REMEMBERED_BYTES
        self._masks, self.answers = [], []
        if reply[2]:
            self._sent, self._sent_bytes = set(), 0
        return reply


def read_masks(new_masks: list[NewMask], table: dict[int, Mask]) -> None:
    """They stay out of the host's store, where they would evict what recurring constraints need."""
    for mask_id, content, more in new_masks:
        if isinstance(content, int) and isinstance(more, tuple):
            table[mask_id] = Patched(table[content], more)
        elif isinstance(content, bytes):
            table[mask_id] = Mask(np.frombuffer(content, np.int32), shared=bool(more))
