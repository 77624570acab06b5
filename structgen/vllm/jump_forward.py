"""Jump-forward: the text that a grammar expects next becomes a step's draft tokens.

Under async scheduling, a step starts before the scheduler has seen the last one's tokens. So each
step's masks travel with a table of the drafts that follow each likely token, and the worker looks
the sampled tokens up on the device. What it finds replaces the speculator's proposals.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.core.sched.output import GrammarOutput
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator
from vllm.v1.worker.gpu.spec_decode.speculator_config import SpeculatorConfig

from structgen.vllm import patching, seams, settings

# In a larger batch a forward pass is bound by compute, so that draft slots are no longer free.
_MAX_BATCH = 16
_KEEP = -1  # in a table, leaves the speculator's proposal in place


def check(config: Any, *, serving: bool) -> None:
    """Refuse an engine in which jump-forward cannot work; otherwise apply its patches."""
    from vllm.platforms import current_platform

    speculation = config.speculative_config
    if not serving:
        cause = "structgen does not serve its structured outputs; leave the backend at 'auto'"
    elif speculation is None:
        cause = f"it has no draft slots; give it a speculative method, such as {seams.NAME!r}"
    elif current_platform.is_cpu() and current_platform.uses_standalone_cpu_model_runner():
        cause = "vLLM's standalone CPU runner verifies no drafts"
    elif config.parallel_config.pipeline_parallel_size > 1:
        cause = "it does not support pipeline parallelism"
    elif speculation.enable_adaptive_verification:
        cause = "adaptive verification needs confidences, which a grammar's drafts do not have"
    elif speculation.draft_sample_method != "greedy":
        cause = (
            "a grammar's drafts would be verified by the drafter's probabilities; "
            "leave draft_sample_method at 'greedy'"
        )
    else:
        patching.apply(seams.JUMP_FORWARD)
        return
    raise ValueError(f"jump-forward cannot work in this engine: {cause}")


class ForcedTextConfig(SpeculatorConfig):  # type: ignore[misc]
    """The speculative method for an engine that has no other drafter."""

    speculator_class = f"{__name__}.EmptySpeculator"

    @classmethod
    def default_model(cls, spec: Any) -> str:
        return seams.NAME

    @classmethod
    def configure(cls, spec: Any) -> None:
        super().configure(spec)
        if spec.num_speculative_tokens and spec.num_speculative_tokens_per_batch_size is None:
            # This also has vLLM capture CUDA graphs for steps without drafts.
            spec.num_speculative_tokens_per_batch_size = [
                (1, _MAX_BATCH, spec.num_speculative_tokens),
                (_MAX_BATCH + 1, _MAX_BATCH + 1, 0),
            ]


class EmptySpeculator(BaseSpeculator):  # type: ignore[misc]
    """Has vLLM keep draft slots, for the tables to fill."""

    def __init__(self, vllm_config: Any, device: torch.device) -> None:
        shape = (vllm_config.scheduler_config.max_num_seqs, vllm_config.num_speculative_tokens)
        self._slots = torch.zeros(shape, dtype=torch.int64, device=device)

    def init_cudagraph_manager(self, cudagraph_mode: Any) -> None:
        """There is no draft model to capture."""

    def capture(self) -> None:
        """There is no draft model to capture."""

    def propose(self, input_batch: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        # vLLM writes -1 into the slots that it does not schedule, and no model can read that.
        return self._slots[: input_batch.num_reqs].clone()


@dataclass(slots=True)
class MasksAndDrafts(GrammarOutput):  # type: ignore[misc]
    """A row of `table` is a request's place in `structured_output_request_ids`, the number of
    tokens that the step gives it, the last of them, and the drafts that then follow. Slots that
    the table has nothing for get the `filler`.
    """

    table: NDArray[np.int64]
    filler: int


class Jumps:
    """The scheduler's side. It wraps the object's methods, as `Host.join` does."""

    def __init__(self, scheduler: Any, config: Any, end_id: int) -> None:
        self._scheduler = scheduler
        self._seats = config.scheduler_config.max_num_seqs
        self._width = config.num_speculative_tokens
        self._is_alone = settings.is_only_drafter(config)
        # A model must be able to read a filler, and no mask is ever needed after an end token.
        self._filler = end_id if self._is_alone else _KEEP
        self._expects_drafts = False
        for name in ("add_request", "schedule", "get_grammar_bitmask"):
            setattr(scheduler, name, partial(getattr(self, f"_{name}"), getattr(scheduler, name)))

    def _add_request(self, original: Any, request: Any) -> None:
        """On a crowded server, a request's tables would cost more than they save."""
        original(request)
        batch, slots = (
            min(len(self._scheduler.requests), self._seats),
            self._scheduler.dynamic_sd_lookup,
        )
        if request._structgen and not (slots[batch] if slots else batch <= _MAX_BATCH):
            guide = request._structgen.guide
            guide.policy = replace(guide.policy, gives_drafts=False)

    def _schedule(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """All requests have draft slots or none has, since only such a step has a CUDA graph."""
        if self._is_alone and not self._expects_drafts:
            for request in self._scheduler.running:
                request.spec_token_ids = []
        return original(*args, **kwargs)

    def _get_grammar_bitmask(self, original: Any, step: Any) -> Any:
        masks, self._expects_drafts = original(step), False
        if masks is None or not step.num_spec_tokens_to_schedule:
            return masks
        width, padding, rows = self._width, (self._filler,) * self._width, []
        for place, request_id in enumerate(masks.structured_output_request_ids):
            if record := self._scheduler.requests[request_id]._structgen:
                rows += [
                    (place, accepted + 1, token_id, *drafts[:width], *padding[len(drafts) :])
                    for accepted, table in record.guide.next_drafts.items()
                    for token_id, drafts in table.items()
                ]
        if not rows:
            return masks
        self._expects_drafts = True
        table = np.array(rows, dtype=np.int64)
        return MasksAndDrafts(
            masks.structured_output_request_ids, masks.grammar_bitmask, table, self._filler
        )


def wrap_sample_tokens(original: Any) -> Any:
    def sample_tokens(self: Any, grammar_output: Any) -> Any:
        if type(grammar_output) is not MasksAndDrafts:
            return original(self, grammar_output)
        speculator, propose = self.speculator, self.speculator.propose
        speculator.propose = partial(_propose, propose, grammar_output)
        try:
            return original(self, grammar_output)
        finally:
            speculator.propose = propose

    return sample_tokens


def _propose(original: Any, step: MasksAndDrafts, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Nothing here waits for the device."""
    proposed: torch.Tensor = original(*args, **kwargs)
    batch, _, _, _, _, num_sampled, _, last_sampled, *_ = args
    size, width = proposed.shape
    row_of = dict(zip(batch.req_ids, range(size), strict=True))
    rows = np.fromiter(map(row_of.__getitem__, step.structured_output_request_ids), np.int64)
    table = step.table.copy()
    table[:, 0] = rows[table[:, 0]]
    sent = async_tensor_h2d(table, device=proposed.device)
    row, count, token_id = sent[:, :3].unbind(1)
    sampled = last_sampled.view(-1)[batch.idx_mapping]
    matches = (num_sampled[row] == count) & (sampled[row] == token_id)
    # At most one entry matches a request, and all the others go to a spare row.
    found = sent.new_full((size + 1, width), step.filler)
    found[torch.where(matches, row, size)] = sent[:, 3 : 3 + width]
    return torch.where(found[:size] == _KEEP, proposed, found[:size].to(proposed.dtype))
