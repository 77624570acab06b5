"""Memoized functions that share one limit in bytes.

`functools.lru_cache` counts entries, and one entry can hold a whole constraint. So whatever takes
input from a request is `memoized` instead.
"""

from collections.abc import Callable
from functools import cache, lru_cache, wraps
from typing import Any, ClassVar, TypeVar, cast
from weakref import WeakSet

from structgen.limits import Limits

F = TypeVar("F", bound=Callable[..., Any])

_SHARE = 8  # the limit is `grammar_cache_bytes` divided by this
_OBJECT_BYTES = 64
_LONG = 16  # a longer sequence of numbers or tuples is measured by its first

_functions: WeakSet[Any] = WeakSet()


class Allocations:
    """Counts the bytes of shared objects as they are made, such as a regex's terms.

    A cache entry that refers to one keeps all that it leads to alive, which no entry's own size
    shows. So caches count all such bytes since they were last emptied as theirs.
    """

    total: ClassVar[int] = 0
    _memoized_until: ClassVar[int] = 0  # the total at which the memoized functions are emptied

    @classmethod
    def add(cls, size_bytes: int) -> None:
        if cls.total > cls._memoized_until:
            cls._memoized_until = cls.total + _limit()
            for function in list(_functions):
                function.cache_clear()
        cls.total += size_bytes


@cache
def _limit() -> int:
    return Limits.from_environment().grammar_cache_bytes // _SHARE


def memoized(maxsize: int) -> Callable[[F], F]:
    """`lru_cache`, but all such caches are emptied once they may hold more than their limit.

    A result that is not plain data tells its size by a `size_bytes` attribute, if it is large.
    """

    def decorate(function: F) -> F:
        @wraps(function, updated=())
        def counted(*arguments: Any, **named: Any) -> Any:
            result = function(*arguments, **named)
            Allocations.add(_size((*arguments, *named.values(), result)))
            return result

        _functions.add(cached := lru_cache(maxsize)(counted))
        return cast(F, cached)

    return decorate


def _size(value: object) -> int:
    if isinstance(value, str | bytes):
        return _OBJECT_BYTES + len(value) * (1 if value.isascii() else 4)
    if isinstance(value, dict):
        return sum(map(_size, value.items()))
    if not isinstance(value, tuple | list | set | frozenset):
        size: int = getattr(value, "size_bytes", 0)
        return _OBJECT_BYTES // 2 + size
    if len(value) > _LONG and isinstance(first := next(iter(value)), int | tuple):
        return len(value) * (8 + _size(first))
    return _OBJECT_BYTES + sum(map(_size, value))
