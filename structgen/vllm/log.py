"""The plugin's logger: under vLLM's name, so that its handlers and its log level apply."""

import logging

logger = logging.getLogger("vllm.structgen")
