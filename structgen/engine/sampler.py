"""From masked logits to tokens.

Each row brings its own random number, so its token does not depend on its neighbours.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from structgen.engine.messages import Penalties, Ranked, Sampling
from structgen.engine.weights import ENTRY, NUM_OTHERS, Weights

NO_TOKEN = -1
_MIN_TEMPERATURE = 1e-5
_SEGMENT = 256  # tokens whose weights are summed as one


def sample(logits: torch.Tensor, samplings: Sequence[Sampling]) -> list[int]:
    """One token a row, or `NO_TOKEN` where no allowed logit is a number. Overwrites `logits`."""
    if penalties := {row: each.penalties for row, each in enumerate(samplings) if each.penalties}:
        logits = _penalised(logits.float(), penalties)
    banned = [(row, token) for row, sampling in enumerate(samplings) for token in sampling.banned]
    if banned:
        rows, columns = torch.tensor(banned, device=logits.device).T
        logits[rows, columns] = -torch.inf

    best, tokens = logits.max(dim=-1)
    chosen = [
        row
        for row, sampling in enumerate(samplings)
        if sampling.temperature >= _MIN_TEMPERATURE and sampling.top_k != 1
    ]
    if chosen:
        index = slice(None) if len(chosen) == len(logits) else tokens.new_tensor(chosen)
        shifted = (logits[index] - best[index, None].float()).float()
        tokens[index] = _draw(shifted, [samplings[row] for row in chosen], tokens[index])
    return torch.where(best.isfinite(), tokens, NO_TOKEN).tolist()


def rank(
    logprobs: torch.Tensor, token_ids: Sequence[Sequence[int]], counts: Sequence[int]
) -> list[Ranked]:
    """For each row the given tokens, and then its `count` likeliest."""
    width = max(map(len, token_ids))
    padded = [[*row, *[0] * (width - len(row))] for row in token_ids]
    own = logprobs.gather(1, torch.tensor(padded, device=logprobs.device).clamp(min=0))
    ranks = torch.stack([(logprobs > column[:, None]).sum(-1) + 1 for column in own.T], 1).tolist()
    top = logprobs.topk(min(max(counts), logprobs.shape[1]))
    top_ids, top_values, own_values = top.indices.tolist(), top.values.tolist(), own.tolist()
    return [
        [
            *zip(token_ids[row], own_values[row], ranks[row], strict=False),
            *zip(top_ids[row], top_values[row], range(1, count + 1), strict=False),
        ]
        for row, count in enumerate(counts)
    ]


def weigh(probabilities: torch.Tensor, token_ids: Sequence[int]) -> list[Weights]:
    """For each row its token, and then the likeliest others. Overwrites `probabilities`."""
    own = torch.tensor(token_ids, device=probabilities.device).clamp(min=0)[:, None]
    shares = probabilities.gather(1, own)
    top = probabilities.scatter_(1, own, 0.0).topk(min(NUM_OTHERS, probabilities.shape[1]))
    entries = np.empty((len(token_ids), 1 + top.indices.shape[1]), ENTRY)
    entries["token_id"] = torch.cat((own, top.indices), 1).cpu().numpy()
    entries["probability"] = torch.cat((shares, top.values), 1).cpu().numpy()
    return [row.tobytes() for row in entries]


def _penalised(logits: torch.Tensor, penalties: Mapping[int, Penalties]) -> torch.Tensor:
    """Every change is finite, so a token that the mask has taken out stays out."""

    def entries(rows: list[Mapping[int, float]]) -> tuple[torch.Tensor, torch.Tensor]:
        starts = np.repeat(list(penalties), [len(row) for row in rows]) * logits.shape[1]
        index = starts + np.array([token for row in rows for token in row], dtype=np.int64)
        values = np.array([value for row in rows for value in row.values()], dtype=np.float32)
        return torch.from_numpy(index).to(logits.device), torch.from_numpy(values).to(logits.device)

    flat, each = logits.flatten(), penalties.values()
    flat.index_add_(0, *entries([row.bias for row in each]))
    index, factors = entries([dict.fromkeys(row.seen, row.repetition) for row in each])
    flat[index] = torch.where(flat[index] > 0, flat[index] / factors, flat[index] * factors)
    flat.index_add_(0, *entries([row.costs for row in each]), alpha=-1)
    return flat.view_as(logits)


def _draw(
    shifted: torch.Tensor, samplings: Sequence[Sampling], fallback: torch.Tensor
) -> torch.Tensor:
    """Invert each row's cumulative distribution at its random number."""
    settings = [(each.temperature, each.uniform, each.min_p) for each in samplings]
    temperature, uniform, min_p = torch.tensor(settings, device=shifted.device).T[..., None]
    weights = shifted.div_(temperature.clamp(max=1e30)).exp_()
    if any(each.min_p for each in samplings):
        weights.masked_fill_(weights < min_p, 0.0)  # The likeliest token weighs 1.

    cut = [row for row, each in enumerate(samplings) if each.top_k > 0 or each.top_p < 1]
    if cut:
        index = torch.tensor(cut, device=weights.device)
        part = weights[index]
        least = _least_weight(part, [samplings[row] for row in cut])
        weights[index] = part.masked_fill_(part < least, 0.0)

    # First the segment and then the token in it, which spares a running sum over the whole row.
    width = weights.shape[1]
    whole = width - width % _SEGMENT
    segments = weights[:, :whole].view(len(weights), whole // _SEGMENT, _SEGMENT).sum(-1)
    segments = torch.cat((segments, weights[:, whole:].sum(-1, keepdim=True)), 1)
    segment, uniform = _invert(segments, uniform)
    columns = segment * _SEGMENT + torch.arange(_SEGMENT, device=weights.device)
    part = weights.gather(1, columns.clamp(max=width - 1)).masked_fill_(columns >= width, 0.0)
    offset, _ = _invert(part, uniform)
    # Rounding must never land on a token that the mask has taken out.
    return torch.where(part.gather(1, offset) > 0, columns.gather(1, offset), fallback[:, None])[
        :, 0
    ]


def _invert(weights: torch.Tensor, uniform: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The column that holds that share of a row's total weight, and the share of its own."""
    totals = weights.cumsum(-1, dtype=torch.float32 if weights.is_mps else torch.float64)
    target = uniform * totals[:, -1:]
    column = torch.searchsorted(totals, target, right=True).clamp_(max=weights.shape[1] - 1)
    return column, (1 - (totals.gather(1, column) - target) / weights.gather(1, column)).clamp(
        min=0
    )


def _least_weight(weights: torch.Tensor, samplings: Sequence[Sampling]) -> torch.Tensor:
    """The lightest token of each row that passes top-k, and then top-p."""
    width = weights.shape[1]
    sizes = [min(each.top_k, width) if each.top_k > 0 else width for each in samplings]
    top_k = torch.tensor(sizes, device=weights.device)[:, None]
    top_p = torch.tensor([each.top_p for each in samplings], device=weights.device)[:, None]
    if weights.is_cpu:
        # numpy's vectorised sort is far quicker than torch's.
        head = torch.from_numpy(np.sort(weights.numpy()))[:, -max(sizes) :].flip(-1)
    else:
        head = weights.topk(max(sizes)).values
    running = head.cumsum(-1)
    last = top_k - 1
    wanted = top_p * running.gather(1, last)
    nucleus = torch.where(top_p < 1, (running < wanted).sum(-1, keepdim=True), last)
    return head.gather(1, torch.minimum(nucleus, last))
