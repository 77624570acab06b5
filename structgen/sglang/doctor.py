"""The plugin's part of `structgen doctor`. It patches nothing."""

import importlib.metadata
import os

from structgen.runtime.options import NAME
from structgen.seams import report as report_seams
from structgen.sglang import seams


def report() -> bool:
    """False if an installed SGLang does not fit."""
    print("SGLang plugin")
    try:
        problem = seams.version_problem()
    except importlib.metadata.PackageNotFoundError:
        print("  SGLang is not installed")
        return True
    print(f"  {'version':<20} {f'DRIFT: {problem}' if problem else 'ok'}")
    print(f"  {'loading':<20} {_loading()}")
    fits = problem is None
    for role, group in seams.ROLES.items():
        fits &= report_seams(seams.SERVER, f"Seams of SGLang's {role}", group)
    return fits


def _loading() -> str:
    allowed = os.environ.get("SGLANG_PLUGINS")
    if allowed and NAME not in map(str.strip, allowed.split(",")):
        return "off: SGLANG_PLUGINS is set and does not name structgen"
    if not importlib.metadata.entry_points(group="sglang.srt.plugins", name=NAME):
        return "off: the entry point is missing; install structgen with pip"
    return f"on, with --grammar-backend {NAME}"
