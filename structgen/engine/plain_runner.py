"""The runner for any other model: left-padded batches, on the model's own cache.

Such a cache can lose rows but not gain them. So the sequences that start in one step form a
cohort, which shares its forward passes to the end, one token for each sequence at a time.
Those that sit out a step split off, with a copy of the cache.
"""

import copy
import inspect
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from structgen.engine.messages import Row
from structgen.engine.runner import TRIAL_PROMPTS, agrees_with_model, read_media, short_rope_length

# The argument, and the field of the output, by version of transformers and kind of model.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
_MAX_PADDED_TOKENS = 8192


@dataclass(eq=False)
class _Cohort:
    """`mask` has a row for each of `sequence_ids`, with zeros where it is padded."""

    sequence_ids: list[int]
    mask: torch.Tensor
    shift: int = 0
    cache: dict[str, Any] = field(default_factory=dict)


class PlainRunner:
    """After a sequence's first row, each further one must be a single token."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self._parameters = set(inspect.signature(model.forward).parameters)
        self._options: dict[str, Any] = {"use_cache": True}
        if "logits_to_keep" in self._parameters:
            self._options["logits_to_keep"] = 1
        self._token_ids: dict[int, list[int]] = {}
        self._cohorts: dict[int, _Cohort] = {}
        # Whether a batch gives what each sequence would get alone.
        self.pads = True
        self.pads = short_rope_length(model) is None and self._passes_trial()

    def batches(self, rows: Sequence[Row]) -> list[list[Row]]:
        continuing: dict[_Cohort, list[Row]] = {}
        batches: list[list[Row]] = []
        starting: list[Row] = []
        for row in sorted(rows, key=lambda row: -row.end):
            if cohort := self._cohorts.get(row.sequence_id):
                continuing.setdefault(cohort, []).append(row)
            elif row.media_inputs is not None or not self.pads:
                batches.append([row])
            elif starting and (len(starting) + 1) * starting[0].end <= _MAX_PADDED_TOKENS:
                starting.append(row)
            else:
                batches.append(starting := [row])
        return [*batches, *continuing.values()]

    def forward(self, rows: Sequence[Row]) -> torch.Tensor:
        for row in rows:
            self._token_ids.setdefault(row.sequence_id, [])[row.start :] = row.token_ids
        sequence_ids = [row.sequence_id for row in rows]
        cohort = self._cohorts.get(sequence_ids[0])
        if rows[0].media_inputs is not None:
            output, shift = read_media(self.model, rows[0], **self._options)
            cohort = _Cohort(sequence_ids, torch.ones((1, rows[0].end), dtype=torch.long), shift)
        elif cohort and cohort.cache:
            output = self._continue(cohort, rows)
        else:
            cohort, output = self._start(sequence_ids)
        cohort.cache = next(({name: output[name]} for name in _CACHE_NAMES if name in output), {})
        # A model that hands back no cache may keep one in its layers, for all sequences alike.
        self._options["use_cache"] = bool(cohort.cache)
        self._cohorts.update(dict.fromkeys(sequence_ids, cohort))
        wanted = [cohort.sequence_ids.index(row.sequence_id) for row in rows if row.sample]
        logits: torch.Tensor = output.logits[wanted, -1]
        return logits

    def release(self, sequence_id: int) -> None:
        self._token_ids.pop(sequence_id, None)
        self._cohorts.pop(sequence_id, None)

    def model_changed(self) -> None:
        pass

    def overflowed(self) -> None:
        pass

    def _start(self, sequence_ids: list[int]) -> tuple[_Cohort, Any]:
        prompts = [self._token_ids[each] for each in sequence_ids]
        longest = max(map(len, prompts))
        padding = torch.tensor([[longest - len(prompt)] for prompt in prompts])
        cohort = _Cohort(sequence_ids, (torch.arange(longest) >= padding).long())
        padded = [prompt[:1] * (longest - len(prompt)) + prompt for prompt in prompts]
        return cohort, self._run(cohort, padded, {})

    def _continue(self, cohort: _Cohort, rows: Sequence[Row]) -> Any:
        # If this fails halfway, the cache is gone, and each sequence is read again from its start.
        token_ids = {row.sequence_id: row.token_ids for row in rows}
        members = {each for each in cohort.sequence_ids if self._cohorts.get(each) is cohort}
        if absent := members - token_ids.keys():
            rest = copy.deepcopy(cohort)
            self._keep(rest, rest.cache, absent)
            self._cohorts.update(dict.fromkeys(absent, rest))
        cache, cohort.cache = cohort.cache, {}
        self._keep(cohort, cache, token_ids)
        cohort.mask = torch.nn.functional.pad(cohort.mask, (0, 1), value=1)
        return self._run(cohort, [token_ids[each] for each in cohort.sequence_ids], cache)

    def _keep(self, cohort: _Cohort, cache: dict[str, Any], sequence_ids: Container[int]) -> None:
        kept = [index for index, each in enumerate(cohort.sequence_ids) if each in sequence_ids]
        if len(kept) < len(cohort.sequence_ids):
            for part in cache.values():
                part.reorder_cache(torch.tensor(kept, device=self.model.device))
            cohort.sequence_ids = [cohort.sequence_ids[index] for index in kept]
            cohort.mask = cohort.mask[kept]

    def _run(self, cohort: _Cohort, token_ids: list[list[int]], cache: dict[str, Any]) -> Any:
        inputs = {"input_ids": torch.tensor(token_ids)}
        if "position_ids" in self._parameters:
            positions = (cohort.mask.cumsum(-1) - 1).clamp(min=0) + cohort.shift
            inputs["position_ids"] = positions[:, -len(token_ids[0]) :]
        if not cohort.mask.all():
            inputs["attention_mask"] = cohort.mask
        inputs = {name: tensor.to(self.model.device) for name, tensor in inputs.items()}
        return self.model(**inputs, **cache, **self._options)

    def _passes_trial(self) -> bool:
        """Two prompts of different lengths go on after a longer one has left their cohort."""
        prompts = dict(enumerate([[2, 3, 5, 7, 11, 13, 17, 19], *TRIAL_PROMPTS]))
        try:
            self.forward([Row(each, 0, prompt[:-1]) for each, prompt in prompts.items()])
            del prompts[0]
            rows = [Row(each, len(prompt) - 1, prompt[-1:]) for each, prompt in prompts.items()]
            return agrees_with_model(self.model, self.forward(rows))
        except Exception:
            return False
        finally:
            self._token_ids.clear()
            self._cohorts.clear()
