"""The vLLM plugin. Importing this package imports no vLLM and patches nothing."""

import sys

from structgen.seams import DriftError
from structgen.vllm import patching, seams
from structgen.vllm.log import logger

__all__ = ["install", "register"]


def register() -> None:
    """The `vllm.general_plugins` entry point, which vLLM calls in each of its processes."""
    if patching.switched_off():
        return
    try:
        patching.apply(seams.SERVING)
    except DriftError as error:
        if patching.is_named():
            raise
        logger.warning(
            "%s\nvLLM's own backends will serve structured outputs, and a request that needs "
            "structgen will be refused.",
            error,
        )
        from structgen.vllm.front_end import unserved

        unserved.guard()


def install() -> None:
    """Load the plugin now, and give vLLM `SamplingParams(guided_decoding=...)` back.

    Raises `RuntimeError`, with nothing patched, on a vLLM that structgen does not fit.
    """
    serving = () if patching.switched_off() else seams.SERVING
    patching.apply((*serving, *seams.OLD_INTERFACE))

    from structgen.vllm.front_end import guided_decoding

    guided_decoding.restore(sys._getframe(1).f_globals)
