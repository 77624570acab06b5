"""Python stand-ins for the C++ helpers of vLLM's standalone CPU runner.

`slots` maps a batch position to the runner's per-request state row, and
`bounds` holds the start of each request's tokens in the flat batch.
"""

import torch

_OPS = {}


def _op(function):
    _OPS[function.__name__ + "_cpu"] = function
    return function


def install() -> None:
    for name, function in _OPS.items():
        setattr(torch.ops._C, name, function)


def _spans(slots, bounds):
    edges = bounds.tolist()
    return zip(slots.tolist(), edges, edges[1:], strict=False)


@_op
def gather_block_table(table, out, slots, num_blocks, num_rows):
    for row, slot in enumerate(slots.tolist()):
        used = int(num_blocks[slot])
        out[row, :used] = table[slot, :used]


@_op
def compute_slot_mapping(table, out, slots, bounds, positions, block_size, enabled, pad):
    out.fill_(pad)
    for slot, lo, hi in _spans(slots, bounds) if enabled else ():
        at = positions[lo:hi]
        out[lo:hi] = table[slot, at // block_size] * block_size + at % block_size


@_op
def prepare_prefill_inputs(input_ids, upcoming, slots, bounds, tokens, prefill_len, computed):
    for slot, lo, hi in _spans(slots, bounds):
        done = int(computed[slot])
        if done < prefill_len[slot]:
            input_ids[lo:hi] = tokens[slot, done : done + hi - lo]


@_op
def prepare_pos_seq_lens(slots, bounds, computed, positions, seq_lens):
    seq_lens.zero_()
    for row, (slot, lo, hi) in enumerate(_spans(slots, bounds)):
        done = int(computed[slot])
        positions[lo:hi] = torch.arange(done, done + hi - lo)
        seq_lens[row] = done + hi - lo


@_op
def combine_sampled_and_draft_tokens(input_ids, slots, last, bounds, seq_lens, prefill_len, *_):
    # This runner never has drafts, so each request has exactly one logits row.
    for row, (slot, _lo, hi) in enumerate(_spans(slots, bounds)):
        if seq_lens[row] > prefill_len[slot]:
            input_ids[hi - 1] = last[slot].item()
    return bounds[1 : len(slots) + 1].long() - 1


@_op
def post_update(
    slots, computed, last, counts, sampled, num_sampled, num_rejected, bounds, tokens, total_len
):
    # An earlier pipeline stage passes no bounds, and a negative slot for a request to skip.
    if bounds is None:
        bounds = torch.zeros(len(slots) + 1, dtype=torch.int32)
    for row, (slot, lo, hi) in enumerate(_spans(slots, bounds)):
        if slot < 0:
            continue
        for token in sampled[row, : num_sampled[row]].tolist():
            last[slot] = tokens[slot, total_len[slot]] = token
            total_len[slot] += 1
            if counts is not None:
                counts[slot, token] += 1
        computed[slot] += hi - lo - num_rejected[row]


@_op
def gumbel_sample(logits, slots, temperature, seeds, positions, apply_temperature, *_):
    picks = []
    for scores, slot, position in zip(
        logits.float(), slots.tolist(), positions.tolist(), strict=False
    ):
        if heat := float(temperature[slot]):
            rng = torch.Generator().manual_seed(hash((int(seeds[slot]), position)))
            noise = torch.empty_like(scores).exponential_(generator=rng).clamp_min(1e-20)
            scores = (scores / heat if apply_temperature else scores) - noise.log()
        picks.append(scores.argmax())
    return torch.stack(picks)


@_op
def apply_logit_bias(
    logits,
    slots,
    positions,
    num_allowed,
    allowed,
    num_biased,
    biased,
    bias,
    min_lens,
    num_stops,
    keep_last_resort,
    stops,
    _any_last_resort,
):
    """Handles allowed_token_ids, logit_bias and min_tokens."""
    for scores, slot, position in zip(logits, slots.tolist(), positions.tolist(), strict=False):
        if num_allowed[slot]:
            banned = torch.ones_like(scores, dtype=torch.bool)
            banned[allowed[slot, : num_allowed[slot]]] = False
            scores[banned] = -torch.inf
        scores[biased[slot, : num_biased[slot]]] += bias[slot, : num_biased[slot]]
        if position + 1 < min_lens[slot]:
            ids = stops[slot, : num_stops[slot]]
            before = scores[ids]
            scores[ids] = -torch.inf
            if keep_last_resort[slot] and scores.isneginf().all():
                scores[ids] = before  # the grammar allows nothing but stopping


@_op
def get_prompt_logprobs_token_ids(num_tokens, bounds, slots, computed, tokens):
    targets = torch.zeros(num_tokens, dtype=torch.int64)
    for slot, lo, hi in _spans(slots, bounds):
        following = tokens[slot, computed[slot] + 1 :][: hi - lo]
        targets[lo : lo + len(following)] = following
    return targets
