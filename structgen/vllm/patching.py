"""Checks the seams and patches them. It imports vLLM only by name, to describe any release."""

import importlib.util
import inspect
import os
import re
from collections.abc import Iterable
from functools import reduce, update_wrapper
from typing import Any

from structgen.vllm.seams import NAME, RELEASES, Seam

_SWITCH = "STRUCTGEN_VLLM"
_applied: set[Seam] = set()


class DriftError(RuntimeError):
    """The installed vLLM is not one that the plugin fits."""


def switched_off() -> bool:
    return os.environ.get(_SWITCH, "").strip().lower() in ("0", "false", "no", "off")


def is_named() -> bool:
    """Whether the user has asked for structgen, and not only installed it."""
    switched_on = os.environ.get(_SWITCH, "").strip().lower() in ("1", "true", "yes", "on")
    return switched_on or NAME in os.environ.get("VLLM_PLUGINS", "").split(",")


def _version() -> str:
    return str(importlib.import_module("vllm").__version__)


def _release() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", _version())[:2]))


def is_newer() -> bool:
    return _release() > RELEASES[-1]


def version_problem() -> str | None:
    if _release() in RELEASES:
        return None
    tested = " to ".join(f"{major}.{minor}" for major, minor in (RELEASES[0], RELEASES[-1]))
    return f"vLLM is {_version()}, and structgen is tested on {tested}"


def of_this_release(seams: Iterable[Seam]) -> list[Seam]:
    """An unknown release is held to the seams of the nearest known one."""
    release = min(max(_release(), RELEASES[0]), RELEASES[-1])
    return [seam for seam in seams if seam.since <= release <= seam.until and _is_there(seam)]


def _is_there(seam: Seam) -> bool:
    return not seam.needs or importlib.util.find_spec(seam.needs) is not None


def problem_of(seam: Seam) -> str | None:
    try:
        found = resolve(f"vllm.{seam.target}")
        if seam.parameters is not None:
            actual = " ".join(inspect.signature(found).parameters)
            if actual != seam.parameters:
                return f"takes ({actual}), not ({seam.parameters})"
    except Exception as error:
        return f"cannot be loaded: {error!r}"
    if seam.record and not found.__dictoffset__:
        return "takes no attribute of ours"
    missing = [name for name in seam.attributes.split() if not _has(found, name)]
    return f"has no {', '.join(missing)}" if missing else None


def check(seams: Iterable[Seam]) -> None:
    """Raise `DriftError` unless the release is known or newer, and has all these seams."""
    version = version_problem()
    problems = [version] if version else []
    if not version or is_newer():
        drifted = [f"{s.target} {why}" for s in of_this_release(seams) if (why := problem_of(s))]
        if not drifted:
            return
        problems += drifted
    major, minor = RELEASES[-1]
    raise DriftError(
        "structgen does not fit this vLLM, and serves nothing:\n  "
        + "\n  ".join(problems)
        + f"\nInstall vllm=={major}.{minor}.*; `structgen doctor` lists every seam."
    )


def apply(seams: Iterable[Seam]) -> None:
    """Patch all that are not patched yet, or raise `DriftError` and patch none."""
    pending = [seam for seam in of_this_release(seams) if seam not in _applied]
    if pending:
        check(pending)
        _patch(pending)


def _patch(pending: list[Seam]) -> None:
    # Our own imports come first too, so that a failure in one leaves vLLM whole.
    patches = [
        (seam, resolve(f"{__package__}.{seam.wrapper or seam.setup or seam.record}"))
        for seam in pending
        if seam.wrapper or seam.setup or seam.record
    ]
    for seam, function in patches:
        original = resolve(f"vllm.{seam.target}")
        if seam.record:
            original._structgen = None
        elif seam.setup:
            function(original)
        else:
            module, _, path = seam.target.partition(":")
            owner, _, name = path.rpartition(".")
            wrapper = update_wrapper(function(original), original)
            setattr(resolve(f"vllm.{module}:{owner}"), name, wrapper)
    _applied.update(pending)


def apply_those_that_fit(seams: Iterable[Seam]) -> None:
    """For patches that each stand alone, on a release of any age."""
    _patch([seam for seam in seams if seam not in _applied and problem_of(seam) is None])


def resolve(target: str) -> Any:
    module, _, path = target.partition(":")
    return reduce(getattr, filter(None, path.split(".")), importlib.import_module(module))


def _has(owner: Any, name: str) -> bool:
    if hasattr(owner, name) or name in getattr(owner, "__dataclass_fields__", ()):
        return True
    # What a constructor assigns shows among the names in its code.
    code = getattr(inspect.unwrap(owner.__init__), "__code__", None)
    return code is not None and name in code.co_names
