"""A least-recently-used cache, bounded in bytes, that remembers refusals too."""

import copy
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

from structgen.constraint import Constraint
from structgen.errors import ConstraintError
from structgen.limits import Deadline, Limits


class Sized(Protocol):
    @property
    def size_bytes(self) -> int: ...


T = TypeVar("T", bound=Sized)

_MAX_ON_TRIAL = 64
_MAX_REMEMBERED = 1 << 16
_COSTLY_SECONDS = 0.05


class ConstraintCache(Generic[T]):
    """Many constraints never come again, and keeping them would only lengthen the garbage
    collector's pauses. So an entry that was quick to build is "on trial" until its first hit, and
    only the newest few such entries are kept.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._entries: OrderedDict[Constraint, tuple[T | ConstraintError, int]] = OrderedDict()
        self._on_trial: OrderedDict[Constraint, None] = OrderedDict()
        self._dismissed: OrderedDict[int, bool] = OrderedDict()  # by hash
        self._lock = threading.Lock()
        self.size_bytes = 0

    def __contains__(self, constraint: Constraint) -> bool:
        return constraint in self._entries

    def get(self, constraint: Constraint) -> T | None:
        """Raises the refusal, if that is what it remembers."""
        with self._lock:
            entry = self._entries.get(constraint)
            if entry is None:
                return None
            self._entries.move_to_end(constraint)
            self._on_trial.pop(constraint, None)
        if isinstance(entry[0], ConstraintError):
            raise copy.copy(entry[0])
        return entry[0]

    def build(self, constraint: Constraint, make: Callable[[], T], deadline: Deadline) -> T:
        check_text(constraint, self._limits)
        if (found := self.get(constraint)) is not None:
            return found
        try:
            with deadline:
                value = make()
        except MemoryError:
            raise ConstraintError("compiling the constraint ran out of memory") from None
        except ConstraintError as error:
            # A refusal with a pointer is the schema's own; others may be the moment's.
            if error.pointer:
                self._put(constraint, copy.copy(error), 1000)
            raise
        self._put(constraint, value, value.size_bytes, trial=deadline.used < _COSTLY_SECONDS)
        return value

    def _put(
        self,
        constraint: Constraint,
        value: T | ConstraintError,
        size_bytes: int,
        trial: bool = False,
    ) -> None:
        size_bytes += len(constraint.text) + len(constraint.source or "")
        if size_bytes > self._limits.grammar_cache_bytes:
            return
        with self._lock:
            self.size_bytes += size_bytes - self._entries.pop(constraint, (None, 0))[1]
            self._entries[constraint] = value, size_bytes
            if trial and not self._dismissed.pop(hash(constraint), False):
                self._on_trial[constraint] = None
        while self._evict():
            pass

    def _evict(self) -> bool:
        """One entry at a time, freed outside the lock, so that no lookup waits for it."""
        with self._lock:
            if len(self._on_trial) > _MAX_ON_TRIAL:
                constraint = next(iter(self._on_trial))
                self._dismissed[hash(constraint)] = True
                if len(self._dismissed) > _MAX_REMEMBERED:
                    self._dismissed.popitem(last=False)
            elif self.size_bytes > self._limits.grammar_cache_bytes:
                constraint = next(iter(self._entries))
            else:
                return False
            self._on_trial.pop(constraint, None)
            evicted = self._entries.pop(constraint)
            self.size_bytes -= evicted[1]
        return True


def check_text(constraint: Constraint, limits: Limits) -> None:
    """Refuse text that is too long or is not Unicode, before anything parses it."""
    texts = constraint.text, constraint.whitespace_pattern or "", constraint.source or ""
    for name, text in zip(("constraint", "whitespace_pattern", "source"), texts, strict=True):
        size = len(text) if text.isascii() else len(text.encode(errors="surrogatepass"))
        if size > limits.constraint_bytes:
            raise ConstraintError(
                f"the {name} is {size} bytes long, and the limit is {limits.constraint_bytes}",
                hint="shorten it, or raise STRUCTGEN_CONSTRAINT_BYTES",
            )
    try:
        (constraint.source or "").encode()
    except UnicodeEncodeError as error:
        raise ConstraintError(
            f"character {error.start} of the source is a lone surrogate, not text"
        ) from None
    if constraint.kind in ("regex", "grammar"):  # JSON has pointers, which say more.
        try:
            constraint.text.encode()
        except UnicodeEncodeError as error:
            raise ConstraintError(
                f"character {error.start} is a lone surrogate, not text"
            ) from None
