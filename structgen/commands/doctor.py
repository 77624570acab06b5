"""`structgen doctor`: what is installed, and whether the plugins fit it. It patches nothing."""

import importlib.metadata
import platform

from structgen.backend import registry
from structgen.errors import ConstraintError
from structgen.sglang import doctor as sglang
from structgen.vllm import doctor as vllm

_PACKAGES = (
    "structgen",
    "vllm",
    "sglang",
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
    """Print the report. Returns 1 if a backend is broken or an installed server does not fit."""
    from structgen.masks import kernel_status

    print("Versions")
    _line("python", platform.python_version())
    for package in _PACKAGES:
        _line(package, _version(package))
    healthy = _report_backends()
    print("GPU kernel")
    print(f"  {kernel_status()}")
    return 0 if all([healthy, vllm.report(), sglang.report()]) else 1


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
            if isinstance(error.__cause__, ConstraintError):  # The backend itself declines.
                _line(name, f"off: {error.__cause__}")
            else:
                _line(name, f"BROKEN: {error}")
                healthy = False
    return healthy
