"""Attention over the KV cache, plugged into transformers' attention interface.

The model sees a step's tokens as one long row with no padding. Only attention mixes tokens,
so only this module needs to know where one sequence ends and the next begins.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from structgen.engine.config import BLOCK_SIZE
from structgen.engine.kv_cache import KVCache

_NAME = "structgen"
# Not cuDNN, which plans anew for each shape, and the shapes change at every step.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_UNSUPPORTED_ARGUMENTS = ("position_bias", "indices", "block_indices")


class Reach(NamedTuple):
    """How far back a layer looks. The model carries this where it would carry a mask."""

    window: int | None = None
    chunk: int | None = None


class _Scoring(NamedTuple):
    scale: float
    softcap: float | None
    sinks: torch.Tensor | None


@dataclass
class Group:
    """Sequences of about one shape, padded to it, that share one attention call.

    `tokens` [sequences, queries] indexes the step's row; None stands for one query for each
    of its tokens. Padding repeats a sequence's last query. With one query for each token, a
    `paged` group is left to the kernel that needs no copy of the keys.
    """

    tokens: torch.Tensor | None
    positions: torch.Tensor
    blocks: torch.Tensor
    paged: bool = False
    _spans: dict[Reach, torch.Tensor] = field(default_factory=dict, init=False)
    _biases: dict[tuple[Reach, int], torch.Tensor] = field(default_factory=dict, init=False)

    def spans(self, reach: Reach) -> torch.Tensor:
        """[sequences, queries, 2]: the first and the last position that each query sees."""
        if reach not in self._spans:
            last = self.positions
            first = last // reach.chunk * reach.chunk if reach.chunk else torch.zeros_like(last)
            if reach.window:
                first = torch.maximum(first, last - reach.window + 1)
            self._spans[reach] = torch.stack((first, last), -1)
        return self._spans[reach]

    def bias(self, reach: Reach, repeats: int, dtype: torch.dtype) -> torch.Tensor:
        if (reach, repeats) not in self._biases:
            first, last = self.spans(reach)[:, None, :, None].unbind(-1)
            keys = torch.arange(self.blocks.shape[1] * BLOCK_SIZE, device=last.device)
            visible = (first <= keys) & (keys <= last)
            self._biases[reach, repeats] = _bias(visible, repeats, dtype)
        return self._biases[reach, repeats]


@dataclass
class Layout:
    """Where a step's tokens go in the cache, and what they attend to.

    `order` picks each token's result from the groups' padded ones. With no groups, the row is
    one whole prompt under the model's own masks, which for images need not be causal.
    """

    cache: KVCache
    slots: torch.Tensor
    groups: list[Group]
    order: torch.Tensor | None = None
    layers_seen: int = 0


_layout: ContextVar[Layout] = ContextVar("layout")


@contextmanager
def attending(config: Any, layout: Layout) -> Iterator[None]:
    """Route the layers of `config` here, for one forward pass. The model is as it was after."""
    original = config._attn_implementation
    config._attn_implementation = {"": _NAME}
    token = _layout.set(layout)
    try:
        with sdpa_kernel(_KERNELS):
            yield
    finally:
        _layout.reset(token)
        config._attn_implementation = {"": original}


def _mask(*, config: Any, local_size: int | None = None, **arguments: Any) -> Any:
    if not _layout.get().groups:
        arguments.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
        return sdpa_mask(local_size=local_size, **arguments)
    if local_size == getattr(config, "attention_chunk_size", None):
        return Reach(chunk=local_size)
    return Reach(window=local_size)


def _attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """From [1, heads, tokens, dim] states to [1, tokens, heads, dim]."""
    for name in _UNSUPPORTED_ARGUMENTS:
        if options.get(name) is not None:
            raise NotImplementedError(f"attention with {name}")
    layout = _layout.get()
    keys, values = layout.cache.write(
        layout.layers_seen, layout.slots, key[0].transpose(0, 1), value[0].transpose(0, 1)
    )
    layout.layers_seen += 1
    repeats = query.shape[1] // key.shape[1]
    scoring = _Scoring(
        options.get("scaling") or query.shape[-1] ** -0.5,
        options.get("softcap"),
        options.get("s_aux", options.get("sinks")),
    )
    if not layout.groups:
        bias = _bias(attention_mask, repeats, query.dtype)
        return _attend(query, key, value, bias, scoring).contiguous(), None
    if not isinstance(attention_mask, Reach):
        raise NotImplementedError("attention with a mask of the model's own making")

    queries = query[0].transpose(0, 1)
    results = []
    for group in layout.groups:
        if group.paged:
            from structgen.engine.paged_kernel import attend

            spans = group.spans(attention_mask)[:, 0]
            results.append(attend(queries, keys, values, group.blocks, spans, *scoring))
            continue
        own = queries[:, None] if group.tokens is None else queries[group.tokens]
        result = _attend(
            own.transpose(1, 2),
            _gather(keys, group.blocks),
            _gather(values, group.blocks),
            group.bias(attention_mask, repeats, query.dtype),
            scoring,
        )
        results.append(result.flatten(0, 1))
    merged = results[0] if layout.order is None else torch.cat(results)[layout.order]
    return merged[None].contiguous(), None


def _gather(pool: torch.Tensor, blocks: torch.Tensor) -> torch.Tensor:
    gathered = pool.index_select(0, blocks.flatten())
    return gathered.view(len(blocks), -1, *pool.shape[2:]).transpose(1, 2)


def _bias(visible: torch.Tensor, repeats: int, dtype: torch.dtype) -> torch.Tensor:
    bias = torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)
    return bias.repeat(1, 1, repeats, 1)


def _attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    bias: torch.Tensor,
    scoring: _Scoring,
) -> torch.Tensor:
    """From [batch, heads, length, dim] to [batch, queries, heads, dim]."""
    batch, heads, length, dim = query.shape
    # Heads that share a key head become more queries of it, so that keys are never repeated.
    query = query.reshape(batch, key.shape[1], -1, dim)
    scale, softcap, sinks = scoring
    if softcap is None and sinks is None:
        result = scaled_dot_product_attention(query, key, value, bias, scale=scale)
    else:
        scores = query @ key.transpose(2, 3) * scale
        if softcap is not None:
            scores = torch.tanh(scores / softcap) * softcap
        scores = (scores + bias).float()
        if sinks is not None:
            sinks = sinks.view(1, heads, 1).expand(batch, heads, length)
            scores = torch.cat([scores, sinks.reshape(*scores.shape[:3], 1)], dim=-1)
        result = scores.softmax(-1)[..., : key.shape[2]].to(value.dtype) @ value
    return result.reshape(batch, heads, length, -1).transpose(1, 2)


AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, _mask)
