"""vLLM's CPU worker with stand-ins for the compiled operators it calls."""

import torch
from vllm.v1.worker.cpu_worker import CPUWorker

from cpu_harness import MODE, ops


class HarnessWorker(CPUWorker):
    def __init__(self, *args, **kwargs):
        torch.ops._C.init_cpu_memory_env = lambda nodes: None  # NUMA binding
        if MODE == "torch":
            ops.install()
        super().__init__(*args, **kwargs)

    def has_mask_table(self):
        """Whether masks have reached this worker by id."""
        return hasattr(self.model_runner.structured_outputs_worker, "_structgen")
