"""Causal paged attention in plain torch. Decoder-only, full attention."""

import torch
from torch.nn.functional import scaled_dot_product_attention
from vllm.v1.attention.backend import AttentionImpl, AttentionMetadataBuilder
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend


class TorchAttentionBackend(CPUAttentionBackend):
    """Inherits the cache shape: [block, kv head, offset, key and value]."""

    @staticmethod
    def get_impl_cls():
        return TorchAttention

    @staticmethod
    def get_builder_cls():
        return SpanBuilder


class SpanBuilder(AttentionMetadataBuilder):
    """Lists, per request, its query rows, cache blocks and causal mask."""

    def __init__(self, kv_cache_spec, layer_names, vllm_config, device):
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self.block_size = kv_cache_spec.block_size

    def build(self, common_prefix_len, common_attn_metadata, fast_build=False):
        batch = common_attn_metadata
        bounds = batch.query_start_loc.tolist()
        spans = []
        for i, length in enumerate(batch.seq_lens[: batch.num_reqs].tolist()):
            count = bounds[i + 1] - bounds[i]
            if count:
                blocks = batch.block_table_tensor[i, : -(-length // self.block_size)]
                visible = torch.ones(count, length, dtype=torch.bool).tril(length - count)
                spans.append((slice(bounds[i], bounds[i + 1]), blocks.long(), visible))
        return spans


class TorchAttention(AttentionImpl):
    def __init__(
        self,
        num_heads,
        head_size,
        scale,
        num_kv_heads,
        alibi_slopes,
        sliding_window,
        kv_cache_dtype,
        *args,
        **kwargs,
    ):
        if alibi_slopes is not None:
            raise NotImplementedError("the harness has no ALiBi")
        self.window = sliding_window
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads
        self.head_size, self.scale = head_size, scale
        self.kv_cache_dtype = kv_cache_dtype

    def do_kv_cache_update(self, layer, key, value, kv_cache, slot_mapping):
        rows = (slot_mapping >= 0).nonzero().squeeze(1)
        slots, size = slot_mapping[rows], kv_cache.shape[2]
        kv_cache[slots // size, :, slots % size] = torch.cat((key[rows], value[rows]), -1)

    def forward(self, layer, query, key, value, kv_cache, attn_metadata, output, **kwargs):
        for rows, blocks, visible in attn_metadata or ():
            history = kv_cache[blocks].transpose(0, 1).flatten(1, 2)[:, : visible.shape[1]]
            if self.window:
                count, length = visible.shape
                visible = visible.triu(length - count - self.window + 1)
                history = history.where(visible.any(0)[:, None], 0)  # Freed blocks hold anything.
            keys, values = history[None].chunk(2, dim=-1)
            output[rows] = scaled_dot_product_attention(
                query[rows].transpose(0, 1)[None],
                keys,
                values,
                attn_mask=visible,
                scale=self.scale,
                enable_gqa=True,
            )[0].transpose(0, 1)
        return output
