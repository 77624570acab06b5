"""Checks the seams and patches them. It imports vLLM only by name, to describe any release."""

import importlib.util
import os
import re
from collections.abc import Iterable

from structgen.seams import DriftError, patch
from structgen.vllm.seams import NAME, RELEASES, Seam

_SWITCH = "STRUCTGEN_VLLM"
_applied: set[Seam] = set()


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


def check(seams: Iterable[Seam]) -> None:
    """Raise `DriftError` unless the release is known or newer, and has all these seams."""
    version = version_problem()
    problems = [version] if version else []
    if not version or is_newer():
        here = of_this_release(seams)
        drifted = [f"{s.target} {why}" for s in here if (why := s.problem("vllm"))]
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
    patch("vllm", "structgen.vllm", pending)
    _applied.update(pending)


def apply_those_that_fit(seams: Iterable[Seam]) -> None:
    """For patches that each stand alone, on a release of any age."""
    _patch([seam for seam in seams if seam not in _applied and seam.problem("vllm") is None])
