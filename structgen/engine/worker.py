"""The worker: holds the model, runs forward passes, masks and samples."""

from collections.abc import Sequence
from typing import Any

import torch

from structgen.engine import rpc
from structgen.engine.config import EngineConfig
from structgen.engine.loader import load
from structgen.engine.messages import Payload, Ranked, Row, Sample, Sampled
from structgen.engine.sampler import NO_TOKEN, rank, sample, weigh
from structgen.masks import MaskTable


class Worker:
    """What `LLM.collective_rpc` calls its method on. A step is `forward`, then `sample`."""

    rank = 0

    @torch.no_grad()
    def __init__(self, config: EngineConfig) -> None:
        self.config = config
        self.model_runner, self.info = load(config)
        self._masks = MaskTable()
        self._sampled_ids: list[int] = []
        self._logits: list[torch.Tensor] = []
        self._errors: dict[int, str] = {}
        self._wanted_ids: list[int] = []
        self._held: dict[int, torch.Tensor] = {}

    @property
    def model(self) -> Any:
        return self.model_runner.model

    @property
    def device(self) -> torch.device:
        return torch.device(self.model.device)

    def get_model(self) -> Any:
        return self.model

    @torch.no_grad()
    def forward(self, rows: Sequence[Row], released: Sequence[int]) -> None:
        """Start the model on the rows, after freeing the caches of the `released` sequences."""
        for sequence_id in released:
            self.model_runner.release(sequence_id)
            self._held.pop(sequence_id, None)
        self._wanted_ids = [row.sequence_id for row in rows if row.sample]
        self._sampled_ids, self._logits, self._errors = [], [], {}
        for row in rows:
            if (held := self._held.pop(row.sequence_id, None)) is not None and not row.token_ids:
                self._sampled_ids.append(row.sequence_id)
                self._logits.append(held)
        batches = self.model_runner.batches([row for row in rows if row.token_ids])
        for batch in batches:
            # A CUDA graph writes over the logits of the one before.
            self._forward(batch, copy=batch is not batches[-1])

    @torch.no_grad()
    def sample(self, step: Sample) -> Sampled:
        """Mask the logits of the last `forward`, and pick a token from each row."""
        try:
            return self._sample(step)
        except Exception as error:
            self._masks.plain_rows(step.masks)  # The table must see every update.
            message = f"sampling failed: {type(error).__name__}: {error}"
            count = len(self._wanted_ids)
            errors = dict.fromkeys(self._wanted_ids, message) | self._errors
            return Sampled([NO_TOKEN] * count, [None] * count, errors)

    def _sample(self, step: Sample) -> Sampled:
        wanted, errors = self._wanted_ids, self._errors
        logits = self._take_logits()
        for sequence_id in step.late:
            self._held[sequence_id] = logits[wanted.index(sequence_id), None].clone()
        asking = [
            row
            for row, each in enumerate(step.samplings)
            if each.logprobs is not None or each.scored
        ]
        raw = logits[asking].float().log_softmax(-1) if asking else None

        self._masks.apply(logits, step.masks)
        weighed = [row for row, each in enumerate(step.samplings) if each.weigh]
        allowed = None
        if weighed:
            rows = logits if len(weighed) == len(logits) else logits[weighed]
            allowed = rows.softmax(-1, dtype=torch.float32)
        token_ids = sample(logits, step.samplings)
        weights = [] if allowed is None else weigh(allowed, [token_ids[row] for row in weighed])

        logprobs: list[Ranked | None] = [None] * len(wanted)
        if raw is not None:
            counts = [step.samplings[row].logprobs or 0 for row in asking]
            named = [step.samplings[row].scored or [token_ids[row]] for row in asking]
            ranked = rank(raw, named, counts)
            for row, entry in zip(asking, ranked, strict=True):
                logprobs[row] = entry
        if NO_TOKEN in token_ids:
            self.model_runner.overflowed()
            for sequence_id, token_id in zip(wanted, token_ids, strict=True):
                if token_id == NO_TOKEN:
                    errors[sequence_id] = "the model gave no allowed token a finite logit"
        return Sampled(token_ids, logprobs, errors, dict(zip(weighed, weights, strict=True)))

    @torch.no_grad()
    def call(self, payload: Payload) -> bytes:
        try:
            if isinstance(payload, bytes):
                return rpc.run(self, payload)
            payload(self)
            return b""
        finally:
            self.model_runner.model_changed()

    def _forward(self, rows: Sequence[Row], copy: bool = False) -> None:
        try:
            logits = self.model_runner.forward(rows)
            if logits.shape[-1] < self.info.logits_width:
                raise ValueError(f"the logits were {self.info.logits_width} wide, and have shrunk")
            # `apply_model` may have padded the output layer since. Those ids are no tokens.
            logits = logits[:, : self.info.logits_width]
        except Exception as error:
            if len(rows) == 1:
                message = f"the forward pass failed: {type(error).__name__}: {error}"
                self._errors[rows[0].sequence_id] = message
                return
        else:
            if len(logits):
                self._sampled_ids += [row.sequence_id for row in rows if row.sample]
                self._logits.append(logits.clone() if copy else logits)
            return
        # Alone, the rows show whose fault it was, and may fit where together they did not.
        for row in rows:
            self._forward([row], copy=True)

    def _take_logits(self) -> torch.Tensor:
        """In the order of the rows, with zeros for those that failed."""
        parts, self._logits = self._logits, []
        if not parts:
            return torch.zeros((len(self._wanted_ids), self.info.logits_width), device=self.device)
        logits = parts[0] if len(parts) == 1 else torch.cat(parts)
        if self._sampled_ids == self._wanted_ids:
            return logits
        ordered = logits.new_zeros((len(self._wanted_ids), logits.shape[1]))
        ordered[[self._wanted_ids.index(each) for each in self._sampled_ids]] = logits
        return ordered
