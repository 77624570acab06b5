"""`structgen doctor`: what is installed, and whether the plugin fits it. It patches nothing."""

import importlib.metadata
import importlib.util
import os
import platform

from structgen.backend import registry
from structgen.errors import ConstraintError
from structgen.vllm import patching, seams

_PACKAGES = (
    "structgen",
    "vllm",
    "torch",
    "triton",
    "transformers",
    "pydantic",
    "llguidance",
    "xgrammar",
    "outlines-core",
    "lm-format-enforcer",
)


def main() -> int:
    """Print the report. Returns 1 if a backend is broken or an installed vLLM does not fit."""
    from structgen.masks import kernel_status

    print("Versions")
    _line("python", platform.python_version())
    for package in _PACKAGES:
        _line(package, _version(package))
    healthy = _report_backends()
    print("GPU kernel")
    print(f"  {kernel_status()}")
    return 0 if _report_plugin() and healthy else 1


def _line(name: str, state: str) -> None:
    print(f"  {name:<20} {state}")


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _report_backends() -> bool:
    print("Backends")
    healthy = bool(registry.names())
    if not healthy:
        print("  none is registered: install structgen with pip")
    for name in registry.names():
        try:
            _line(name, f"ok: {', '.join(sorted(registry.load(name).kinds))}")
        except ConstraintError as error:
            _line(name, f"BROKEN: {error}")
            healthy = False
    return healthy


def _report_plugin() -> bool:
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
    _line("version", version)
    _line("loading", _loading())
    fits = version_problem is None
    groups = {
        "Seams": seams.SERVING,
        "Seams of jump-forward": seams.JUMP_FORWARD,
        "Seams of install()": seams.OLD_INTERFACE,
    }
    for title, group in groups.items():
        print(title)
        for seam in patching.of_this_release(group):
            problem = patching.problem_of(seam)
            fits = fits and problem is None
            note = problem or (f"patched, since {seam.reason}" if seam.reason else "read")
            print(f"  {'DRIFT' if problem else 'ok':<5} {seam.target}: {note}")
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
