"""The names of a server's that a plugin patches or relies on, and how they are checked."""

import importlib
import inspect
from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce, update_wrapper
from typing import Any


class DriftError(RuntimeError):
    """The installed server is not one that the plugin fits."""


@dataclass(frozen=True)
class Seam:
    """`target` is "module:qualified.name", under the server's package.

    `parameters` are a function's, all of them and in order. `attributes` are those that a
    class or its instances must have. `wrapper` names a function of the plugin that takes
    the original and returns what replaces it; `setup` names one that is called with it.
    `record` names the type of what a class's instances hold as `_structgen`, or else None: the
    plugin hangs nothing else on them.
    """

    target: str
    parameters: str | None = None
    attributes: str = ""
    wrapper: str = ""
    setup: str = ""
    record: str = ""
    reason: str = ""

    def problem(self, server: str) -> str | None:
        try:
            found = resolve(f"{server}.{self.target}")
            if self.parameters is not None:
                actual = " ".join(inspect.signature(found).parameters)
                if actual != self.parameters:
                    return f"takes ({actual}), not ({self.parameters})"
        except Exception as error:
            return f"cannot be loaded: {error!r}"
        if self.record and not found.__dictoffset__:
            return "takes no attribute of ours"
        missing = [name for name in self.attributes.split() if not _has(found, name)]
        return f"has no {', '.join(missing)}" if missing else None


def patch(server: str, plugin: str, seams: Iterable[Seam]) -> None:
    """`server` and `plugin` are the packages under which the seams' names are found."""
    # Our own imports come first, so that a failure in one leaves the server whole.
    patches = [
        (seam, resolve(f"{plugin}.{seam.wrapper or seam.setup or seam.record}"))
        for seam in seams
        if seam.wrapper or seam.setup or seam.record
    ]
    for seam, function in patches:
        original = resolve(f"{server}.{seam.target}")
        if seam.record:
            original._structgen = None
        elif seam.setup:
            function(original)
        else:
            module, _, path = seam.target.partition(":")
            owner, _, name = path.rpartition(".")
            wrapper = update_wrapper(function(original), original)
            setattr(resolve(f"{server}.{module}:{owner}"), name, wrapper)


def report(server: str, title: str, seams: Iterable[Seam]) -> bool:
    """Print a line for each seam. False if one does not fit."""
    print(title)
    fits = True
    for seam in seams:
        problem = seam.problem(server)
        fits = fits and problem is None
        note = problem or (f"patched, since {seam.reason}" if seam.reason else "read")
        print(f"  {'DRIFT' if problem else 'ok':<5} {seam.target}: {note}")
    return fits


def resolve(target: str) -> Any:
    module, _, path = target.partition(":")
    return reduce(getattr, filter(None, path.split(".")), importlib.import_module(module))


def _has(owner: Any, name: str) -> bool:
    if hasattr(owner, name) or name in getattr(owner, "__dataclass_fields__", ()):
        return True
    # What a constructor assigns shows among the names in its code.
    code = getattr(inspect.unwrap(owner.__init__), "__code__", None)
    return code is not None and name in code.co_names
