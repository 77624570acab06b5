"""The vLLM plugin. Importing this package imports no vLLM and patches nothing."""

import logging
import os
import sys

from structgen.vllm import seams

__all__ = ["install", "register"]

# Under vLLM's name, so that its handlers and its log level apply.
logger = logging.getLogger("vllm.structgen")


def register() -> None:
    """The `vllm.general_plugins` entry point, which vLLM calls in each of its processes."""
    if seams.switched_off():
        return
    try:
        seams.apply(seams.SERVING)
    except seams.DriftError as error:
        if "structgen" in os.environ.get("VLLM_PLUGINS", "").split(","):
            raise
        logger.warning(
            "%s\nvLLM's own backends will serve structured outputs, and the backend name "
            "'structgen' will be refused.",
            error,
        )


def install() -> None:
    """Load the plugin now, and give vLLM `SamplingParams(guided_decoding=...)` back.

    Raises `RuntimeError`, with nothing patched, on a vLLM that structgen does not fit.
    """
    serving = () if seams.switched_off() else seams.SERVING
    seams.apply((*serving, *seams.OLD_INTERFACE))

    from structgen.vllm.front_end import guided_decoding

    guided_decoding.restore(sys._getframe(1).f_globals)
