# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Attention that reads the KV cache in place, in Triton. `attention._attend` defines its answer."""

import torch
import triton
import triton.language as tl

from structgen.engine.config import BLOCK_SIZE


def attend(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    blocks: torch.Tensor,
    spans: torch.Tensor,
    scale: float,
    softcap: float | None,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    """From [tokens, heads, dim] queries and the cache's two pools, to [tokens, heads, dim].

    Token i sees the positions from `spans[i, 0]` to `spans[i, 1]`, inclusive, of `blocks[i]`.
    """
    num_tokens, num_heads, key_dim = queries.shape
    key_heads, value_dim = values.shape[2:]
    result = queries.new_empty((num_tokens, num_heads, value_dim))
    # So that a tile of keys and one of values fit in shared memory.
    tile = (1 << 14) // (_padded(max(key_dim, value_dim)) * keys.element_size())
    _attend[num_tokens, key_heads](
        *(queries.contiguous(), keys, values, blocks, spans, sinks, result),
        *(blocks.stride(0), scale, softcap or 0.0),
        KEY_HEADS=key_heads,
        REPEATS=num_heads // key_heads,
        KEY_DIM=key_dim,
        VALUE_DIM=value_dim,
        PADDED_REPEATS=_padded(num_heads // key_heads),
        PADDED_KEY_DIM=_padded(key_dim),
        PADDED_VALUE_DIM=_padded(value_dim),
        BLOCK=BLOCK_SIZE,
        TILE=min(max(tile, 16), 64),
        CAPPED=softcap is not None,
        num_stages=2,
    )
    return result


def _padded(size: int) -> int:
    """`tl.dot` takes powers of two, from 16."""
    return max(16, 1 << (size - 1).bit_length())


@triton.jit(do_not_specialize=["blocks_stride"])
def _attend(
    queries_ptr,
    keys_ptr,
    values_ptr,
    blocks_ptr,
    spans_ptr,
    sinks_ptr,
    result_ptr,
    blocks_stride,
    scale,
    softcap,
    KEY_HEADS: tl.constexpr,
    REPEATS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED_REPEATS: tl.constexpr,
    PADDED_KEY_DIM: tl.constexpr,
    PADDED_VALUE_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
    CAPPED: tl.constexpr,
):
    """Program (token, key head) runs an online softmax for the heads that share that key head."""
    token, key_head = tl.program_id(0), tl.program_id(1)
    repeats = tl.arange(0, PADDED_REPEATS)
    heads, is_head = key_head * REPEATS + repeats, repeats < REPEATS
    rows = (token * KEY_HEADS * REPEATS + heads)[:, None]
    key_dims = tl.arange(0, PADDED_KEY_DIM)[None, :]
    value_dims = tl.arange(0, PADDED_VALUE_DIM)[None, :]
    query_mask = is_head[:, None] & (key_dims < KEY_DIM)
    query = tl.load(queries_ptr + rows * KEY_DIM + key_dims, mask=query_mask, other=0.0)

    if sinks_ptr is None:
        peak = tl.full((PADDED_REPEATS,), float("-inf"), tl.float32)
    else:
        peak = tl.load(sinks_ptr + heads, mask=is_head, other=0.0).to(tl.float32)
    total = tl.full((PADDED_REPEATS,), 1.0, tl.float32)  # the sink's weight, if there is one
    result = tl.zeros((PADDED_REPEATS, PADDED_VALUE_DIM), tl.float32)
    first = tl.load(spans_ptr + 2 * token).to(tl.int32)
    end = tl.load(spans_ptr + 2 * token + 1).to(tl.int32) + 1
    for start in range(first, end, TILE):
        positions = start + tl.arange(0, TILE)
        seen = positions < end
        block = tl.load(blocks_ptr + token * blocks_stride + positions // BLOCK, mask=seen, other=0)
        slots = ((block * BLOCK + positions % BLOCK) * KEY_HEADS + key_head)[:, None]
        key_mask = seen[:, None] & (key_dims < KEY_DIM)
        key = tl.load(keys_ptr + slots * KEY_DIM + key_dims, mask=key_mask, other=0.0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        if CAPPED:
            scores = (2 * tl.sigmoid(2 * scores / softcap) - 1) * softcap
        scores = tl.where(seen[None, :], scores, float("-inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        value_mask = seen[:, None] & (value_dims < VALUE_DIM)
        value = tl.load(values_ptr + slots * VALUE_DIM + value_dims, mask=value_mask, other=0.0)
        added = tl.dot(weights.to(value.dtype), value, input_precision="ieee")
        result = result * decay[:, None] + added
        total = total * decay + tl.sum(weights, 1)
        peak = new_peak

    result = (result / total[:, None]).to(result_ptr.dtype.element_ty)
    result_mask = is_head[:, None] & (value_dims < VALUE_DIM)
    tl.store(result_ptr + rows * VALUE_DIM + value_dims, result, mask=result_mask)
