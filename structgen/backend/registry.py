"""Backends by name, found through the `structgen.backends` entry points."""

from collections.abc import Iterator
from functools import cache
from importlib.metadata import EntryPoint, entry_points

from structgen.backend.protocol import Backend
from structgen.errors import ConstraintError
from structgen.limits import off_the_clock
from structgen.runtime.workers.messages import WrongGroup

GROUP = "structgen.backends"

_PREFERRED = ("guidance", "xgrammar", "outlines", "lm-format-enforcer")
_NOUNS = {
    "regex": "JSON Schemas, regexes or choices",
    "gbnf": "GBNF grammars",
    "lark": "Lark grammars",
    "structural_tag": "structural tags",
}

_loaded: dict[str, type[Backend]] = {}
_sealed = False


def seal() -> None:
    """From now on, a backend that this process has not loaded raises `WrongGroup`."""
    global _sealed
    _sealed = True


@cache
def _entry_points() -> dict[str, EntryPoint]:
    return {point.name: point for point in entry_points(group=GROUP)}


def names() -> list[str]:
    """Every registered backend, in the order in which `auto` tries them. Imports none."""
    found = _entry_points()
    return [name for name in _PREFERRED if name in found] + sorted(found.keys() - set(_PREFERRED))


def load(name: str) -> type[Backend]:
    if name in _loaded:
        return _loaded[name]
    if name not in _entry_points():
        _entry_points.cache_clear()  # It may have been installed since the last look.
    if name not in _entry_points():
        raise ConstraintError(
            f"there is no backend named {name!r}", hint=f"choose from auto, {', '.join(names())}"
        )
    if _sealed:
        raise WrongGroup(name)
    try:
        with off_the_clock():
            backend = _entry_points()[name].load()
    except Exception as error:
        raise ConstraintError(f"backend {name!r} cannot be imported: {error!r}") from error
    if not (isinstance(backend, type) and issubclass(backend, Backend)):
        raise ConstraintError(f"backend {name!r} is not a subclass of structgen's Backend")
    _loaded[name] = backend
    return backend


def candidates(kind: str) -> Iterator[str]:
    """The working backends that take the kind, best first, each imported only when reached."""
    for name in names():
        try:
            if kind in getattr(load(name), "kinds", ()):
                yield name
        except ConstraintError:
            continue


def route(kind: str, name: str = "auto") -> str:
    """The backend to use for one of the four kinds. A named one never falls back."""
    if name != "auto" and kind in getattr(load(name), "kinds", ()):
        return name
    best = next(candidates(kind), None)
    if best is None:
        raise ConstraintError(f"no installed backend takes {_NOUNS[kind]}")
    if name != "auto":
        raise ConstraintError(
            f"backend {name!r} does not take {_NOUNS[kind]}", hint=f"use backend={best!r} or 'auto'"
        )
    return best
