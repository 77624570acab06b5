"""Install vLLM's official wheel without the packages that only a GPU needs.

That is enough for the tests' CPU harness, and a third of the size. `--release` picks a release.
Other arguments go to pip, to be resolved together with vLLM's requirements.
"""

import argparse
import importlib.metadata
import re
import subprocess
import sys

# The harness runs vLLM's kernels in Triton's interpreter, where 3.9 fails in one of them.
PINS = ["torch==2.13.0", "triton==3.8.0"]
GPU_ONLY = re.compile(
    "torch|pynv|flashinfer|tilelang|nvidia|nvtx|fastsafe|instantt|quack|tokenspeed|humming"
    "|numba|apache-tvm",
    re.IGNORECASE,
)


def pip(*arguments: str) -> None:
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile"]
    subprocess.run([*command, *arguments], check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--release", default="0.36.0")
    options, for_pip = parser.parse_known_args()
    pip("--upgrade", "pip")
    pip("--no-deps", f"vllm=={options.release}")
    importlib.invalidate_caches()
    requirements = [
        requirement
        for requirement in importlib.metadata.requires("vllm")
        if "extra ==" not in requirement and not GPU_ONLY.match(requirement)
    ]
    pip("--no-warn-conflicts", *PINS, *requirements, *for_pip)
