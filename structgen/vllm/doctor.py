"""The plugin's part of `structgen doctor`. It patches nothing."""

import importlib.metadata
import importlib.util
import os

from structgen.seams import report as report_seams
from structgen.vllm import patching, seams


def report() -> bool:
    """False if an installed vLLM does not fit."""
    print("vLLM plugin")
    if importlib.util.find_spec("vllm") is None:
        print("  vLLM is not installed; the `vllm` extra brings it")
        return True
    try:
        version_problem = patching.version_problem()
    except Exception as error:
        print(f"  BROKEN: vLLM cannot be imported: {error!r}")
        return False
    version = "ok"
    if version_problem:
        version = f"DRIFT: {version_problem}"
        if patching.is_newer():
            version += "; if all seams match, it serves"
    print(f"  {'version':<20} {version}")
    print(f"  {'loading':<20} {_loading()}")
    fits = version_problem is None
    groups = {
        "Seams": seams.SERVING,
        "Seams of jump-forward": seams.JUMP_FORWARD,
        "Seams of install()": seams.OLD_INTERFACE,
    }
    for title, group in groups.items():
        fits &= report_seams("vllm", title, patching.of_this_release(group))
    return fits


def _loading() -> str:
    allowed = os.environ.get("VLLM_PLUGINS")
    if patching.switched_off():
        return "off, by STRUCTGEN_VLLM"
    if allowed is not None and seams.NAME not in allowed.split(","):
        return "off: VLLM_PLUGINS is set and does not name structgen"
    if not importlib.metadata.entry_points(group="vllm.general_plugins", name=seams.NAME):
        return "off: the entry point is missing; install structgen with pip"
    return "on, through the vllm.general_plugins entry point"
