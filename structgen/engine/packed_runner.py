"""The usual runner: a step's tokens, of all sequences, in one forward pass with no padding."""

import inspect
import logging
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from structgen.engine.attention import Layout, attending
from structgen.engine.config import BLOCK_SIZE
from structgen.engine.graphs import DecodeGraphs
from structgen.engine.kv_cache import KVCache
from structgen.engine.messages import Row
from structgen.engine.packing import Batch, grouped, pack
from structgen.engine.runner import TRIAL_PROMPTS, agrees_with_model, read_media, short_rope_length

logger = logging.getLogger(__name__)

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}


class PackedRunner:
    def __init__(self, model: Any) -> None:
        self.model = model
        self.cache = KVCache()
        self.graphs: DecodeGraphs | None = None
        self._config = model.config.get_text_config(decoder=True)
        self._device = model.device
        self._keeps_logits = "logits_to_keep" in inspect.signature(model.forward).parameters
        # By a sequence's first block, which all share that have the same media.
        self._shifts: dict[int, int] = {}

    def obstacle(self, max_model_len: int) -> str | None:
        """Why this runner would get the model wrong, if it would. Ends with a trial run."""
        config = self._config
        layers = set(getattr(config, "layer_types", None) or ())
        if getattr(self.model, "_is_stateful", False) or layers - _ATTENTION_LAYERS:
            return "it has layers other than plain attention"
        if getattr(config, "cross_attention_layers", None):
            return "it has cross-attention layers"
        if (short := short_rope_length(self.model)) is not None and max_model_len > short:
            return f"its rotary embedding changes past {short} tokens, and max_model_len is more"
        try:
            return None if self._passes_trial() else "its layers mix tokens outside attention"
        except Exception:
            logger.debug("The trial run failed", exc_info=True)
            return "it does not use transformers' attention interface as it is"

    def use_graphs(self, max_rows: int) -> None:
        """With the paged kernel, if Triton works here and a trial run agrees with the model."""
        graphs = partial(DecodeGraphs, self._run, self.cache, self._device, max_rows)
        self.graphs = graphs(paged=True)
        try:
            if self._passes_trial() and self.graphs.enabled:
                return
        except Exception:
            logger.debug("The paged attention kernel cannot run", exc_info=True)
        self.graphs = graphs(paged=False)

    def batches(self, rows: Sequence[Row]) -> list[list[Row]]:
        """In an order that has each block filled before it is shared or copied."""
        media = [[row] for row in rows if row.media_inputs is not None]
        text = [row for row in rows if row.media_inputs is None]
        filling = {block for row in text for block in row.blocks[row.start // BLOCK_SIZE :]}
        first = [row for row in text if row.source not in filling]
        later = [row for row in text if row.source in filling]
        return [batch for batch in (*media, first, later) if batch]

    def forward(self, rows: Sequence[Row]) -> torch.Tensor:
        for row in rows:
            if row.start < BLOCK_SIZE and (row.source or not row.start):
                self._shifts[row.blocks[0]] = self._shifts.get(row.source or 0, 0)
        packed = pack(rows, [self._shifts[row.blocks[0]] for row in rows])
        self.cache.reach(int(packed.tables.max()))
        copies = [(row.source, row.blocks[row.start // BLOCK_SIZE]) for row in rows if row.source]
        if copies:
            self.cache.copy(*torch.tensor(copies, device=self._device).T)
        if rows[0].media_inputs is not None:
            return self._read_media(rows[0], torch.from_numpy(packed.slots).to(self._device))
        logits = self.graphs.forward(packed) if self.graphs else None
        return self._run(grouped(packed, self.cache, self._device)) if logits is None else logits

    def release(self, sequence_id: int) -> None:
        pass

    def model_changed(self) -> None:
        self._device = self.model.device
        if self.graphs:
            # A replay would pass by the hooks.
            modules = self.model.modules()
            hooked = any(module._forward_hooks or module._forward_pre_hooks for module in modules)
            self.graphs.reset(enabled=not hooked)

    def overflowed(self) -> None:
        self.cache.scrub()

    def _run(self, batch: Batch) -> torch.Tensor:
        input_ids = batch.token_ids[None]
        with attending(self._config, batch.layout):
            logits: torch.Tensor = self.model(
                input_ids=input_ids,
                position_ids=batch.position_ids[None],
                # Without one, transformers reads the positions on the host to look for packing.
                attention_mask=torch.ones_like(input_ids),
                use_cache=False,
                **({"logits_to_keep": batch.keep} if self._keeps_logits else {}),
            ).logits[0]
        if not batch.layout.layers_seen:
            raise NotImplementedError("it has attention of its own")
        return logits if self._keeps_logits else logits[batch.keep]

    def _read_media(self, row: Row, slots: torch.Tensor) -> torch.Tensor:
        keep = {"logits_to_keep": 1} if self._keeps_logits else {}
        with attending(self._config, Layout(self.cache, slots, [])):
            output, shift = read_media(self.model, row, use_cache=False, **keep)
        self._shifts[row.blocks[0]] = shift
        logits: torch.Tensor = output.logits[0, -1:]
        return logits[: int(row.sample)]

    def _passes_trial(self) -> bool:
        """Whether two sequences, packed and read in two steps, get the logits they get alone."""
        prompts = list(enumerate(TRIAL_PROMPTS, 1))
        self.forward([Row(each, 0, prompt[:3], blocks=[each]) for each, prompt in prompts])
        logits = self.forward([Row(each, 3, prompt[3:], blocks=[each]) for each, prompt in prompts])
        return agrees_with_model(self.model, logits)
