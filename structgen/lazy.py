"""Values that are computed once."""

import threading
from collections.abc import Callable, Hashable
from functools import wraps
from typing import Any, Generic, ParamSpec, TypeVar
from weakref import WeakValueDictionary

P = ParamSpec("P")
T = TypeVar("T")


class lazy(Generic[T]):
    """`functools.cached_property` without its lock, which Python 3.11 shares among all instances.

    Two threads may both compute the value, so it must not matter whose is kept.
    """

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute
        self._name = compute.__name__
        self.__doc__ = compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        value = self._compute(instance)
        setattr(instance, self._name, value)
        return value


def interned(make: Callable[P, T]) -> Callable[P, T]:
    """Equal positional arguments give one object, for as long as anything holds it.

    These can be as large as a schema, so only the caches that count bytes keep them alive.
    """
    alive: WeakValueDictionary[Hashable, T] = WeakValueDictionary()
    lock = threading.Lock()

    @wraps(make, updated=())
    def find(*arguments: P.args, **named: P.kwargs) -> T:
        found = alive.get(arguments)
        if found is None:
            made = make(*arguments, **named)
            with lock:
                found = alive.setdefault(arguments, made)
        return found

    return find
