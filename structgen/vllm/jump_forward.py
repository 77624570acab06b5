"""Jump-forward as a speculative method: the drafts are the tokens that the grammar forces."""

from typing import Any

import numpy as np
import torch
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator
from vllm.v1.worker.gpu.spec_decode.speculator_config import SpeculatorConfig

from structgen.vllm import patching, seams


def check(config: Any, *, serving: bool) -> None:
    """Refuse an engine in which jump-forward cannot work; otherwise apply its patches."""
    from vllm.platforms import current_platform

    if not serving:
        cause = "structgen does not serve its structured outputs; leave the backend at 'auto'"
    elif current_platform.is_cpu() and current_platform.uses_standalone_cpu_model_runner():
        cause = "vLLM's standalone CPU runner verifies no drafts"
    elif config.scheduler_config.async_scheduling:
        cause = (
            "async scheduling starts a step before the grammar has seen the last token; "
            "pass async_scheduling=False (--no-async-scheduling)"
        )
    elif config.parallel_config.pipeline_parallel_size > 1:
        cause = "pipeline stages take their drafts from each other, not from the scheduler"
    elif config.speculative_config.enable_adaptive_verification:
        cause = "adaptive verification needs confidences, which forced tokens do not have"
    else:
        patching.apply(seams.JUMP_FORWARD)
        return
    raise ValueError(
        f"jump-forward (speculative method {seams.NAME!r}) cannot work in this engine: {cause}"
    )


class ForcedTextConfig(SpeculatorConfig):  # type: ignore[misc]
    speculator_class = f"{__name__}.ForcedTextSpeculator"

    @classmethod
    def default_model(cls, spec: Any) -> str:
        return seams.NAME


class ForcedTextSpeculator(BaseSpeculator):  # type: ignore[misc]
    """Proposes empty slots, which the scheduler fills."""

    def __init__(self, vllm_config: Any, device: torch.device) -> None:
        patching.apply(seams.JUMP_FORWARD)
        shape = (vllm_config.scheduler_config.max_num_seqs, vllm_config.num_speculative_tokens)
        self._empty = torch.full(shape, -1, dtype=torch.int64, device=device)

    def init_cudagraph_manager(self, cudagraph_mode: Any) -> None:
        """There is no draft model to capture."""

    def capture(self) -> None:
        """There is no draft model to capture."""

    def propose(self, input_batch: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        return self._empty[: input_batch.num_reqs]


def wrap_trim(original: Any) -> Any:
    def trim_spec_tokens(self: Any, request: Any, spec_tokens: list[int]) -> Any:
        host = self._structgen
        if host is None or not host.jumps_forward:
            return original(self, request, spec_tokens)
        record = request._structgen
        return record.forced_drafts()[: len(spec_tokens)] if record else []

    return trim_spec_tokens


def wrap_prepare_inputs(original: Any) -> Any:
    def prepare_inputs(self: Any, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        drafts = scheduler_output.scheduled_spec_decode_tokens
        if drafts and isinstance(self.speculator, ForcedTextSpeculator):
            table = self.req_states.draft_tokens
            # Each row is a request's place in the table, then its drafts.
            staged = np.full((len(drafts), 1 + table.shape[1]), -1, dtype=np.int64)
            for row, (request_id, token_ids) in zip(staged, drafts.items(), strict=True):
                row[0] = self.req_states.req_id_to_index[request_id]
                row[1 : 1 + len(token_ids)] = token_ids
            sent = async_tensor_h2d(staged, device=self.device)
            table[sent[:, 0]] = sent[:, 1:].to(table.dtype)
        return original(self, scheduler_output, *args, **kwargs)

    return prepare_inputs
