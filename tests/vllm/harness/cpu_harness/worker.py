"""vLLM's CPU worker with stand-ins for the compiled operators it calls."""

import torch
from vllm.v1.worker import cpu_worker

from cpu_harness import MODE, ops


class HarnessWorker(cpu_worker.CPUWorker):
    def __init__(self, *args, **kwargs):
        torch.ops._C.init_cpu_memory_env = lambda nodes: None  # NUMA binding
        # vLLM wants a NUMA node for each data-parallel rank.
        cpu_worker.get_worker_memory_nodes = lambda *args, **kwargs: [0]
        if MODE == "torch":
            ops.install()
        super().__init__(*args, **kwargs)

    def has_mask_table(self):
        """Whether masks have reached this worker by id."""
        own = getattr(self.model_runner.structured_outputs_worker, "_structgen", None)
        return own is not None and own.table is not None
