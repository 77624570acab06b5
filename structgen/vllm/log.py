"""The plugin's logger: under vLLM's name, so that its handlers and its log level apply."""

import logging

logger = logging.getLogger("vllm.structgen")


def adopt_core_logger() -> None:
    """What the rest of structgen logs in this process then goes where vLLM's lines go."""
    core = logging.getLogger("structgen")
    core.setLevel(core.level or logger.getEffectiveLevel())
    for handler in logging.getLogger("vllm").handlers:
        core.addHandler(handler)
