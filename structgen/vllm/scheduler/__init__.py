"""What runs in the engine core's process, beside vLLM's scheduler."""
