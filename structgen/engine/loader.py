"""Load a transformers model, and work out how to run it."""

import logging
import os
from typing import Any

import torch
import transformers

from structgen.engine.config import BLOCK_SIZE, EngineConfig, ModelInfo, num_blocks
from structgen.engine.packed_runner import PackedRunner
from structgen.engine.plain_runner import PlainRunner
from structgen.engine.runner import Runner

logger = logging.getLogger(__name__)

_LENGTH_FIELDS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
_PLACEHOLDER_FIELDS = ("image_token_id", "video_token_id", "audio_token_id")
# For models that state no limit, as those with ALiBi or recurrent layers do.
_DEFAULT_LENGTH = 8192
_FIRST_CACHE_BYTES = {"cuda": 1 << 30}


def load(config: EngineConfig) -> tuple[Runner, ModelInfo]:
    model, takes_media = _load_model(config)
    max_model_len = _max_model_len(model, config)
    probe = torch.zeros((1, 1), dtype=torch.long, device=model.device)
    logits_width = model(input_ids=probe, use_cache=False).logits.shape[-1]

    runner: Runner
    runner = packed = PackedRunner(model)
    cache_blocks = config.max_num_seqs * num_blocks(max_model_len)
    if obstacle := packed.obstacle(max_model_len):
        runner = plain = PlainRunner(model)
        how = "in padded batches" if plain.pads else "one sequence at a time"
        logger.warning("%s runs %s, which is slower: %s", type(model).__name__, how, obstacle)
    else:
        block_bytes = packed.cache.block_bytes
        cache_blocks = min(cache_blocks, _cache_bytes(model.device, config) // block_bytes)
        max_model_len = _fit(max_model_len, cache_blocks * BLOCK_SIZE, config)
        packed.cache.max_blocks = cache_blocks
        packed.cache.grow(_FIRST_CACHE_BYTES.get(model.device.type, 0) // block_bytes)
        if model.device.type == "cuda" and not config.enforce_eager:
            packed.use_graphs(config.max_num_seqs)

    eos = model.generation_config.eos_token_id
    return runner, ModelInfo(
        logits_width=logits_width,
        num_embeddings=model.get_input_embeddings().weight.shape[0],
        eos_token_ids=(eos,) if isinstance(eos, int) else tuple(eos or ()),
        max_model_len=max_model_len,
        cache_blocks=cache_blocks,
        takes_media=takes_media,
        placeholder_ids=_placeholder_ids(model.config),
        lockstep=runner is not packed,
    )


def _load_model(config: EngineConfig) -> tuple[Any, bool]:
    source = {"revision": config.revision, "trust_remote_code": config.trust_remote_code}
    model_config = transformers.AutoConfig.from_pretrained(
        config.model, **source, **config.hf_overrides
    )
    if model_config.is_encoder_decoder:
        raise ValueError(
            f"{config.model} is an encoder-decoder model, and the engine runs decoder-only ones"
        )
    takes_media = type(model_config) in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING
    factory = transformers.AutoModelForCausalLM
    if takes_media:
        factory = transformers.AutoModelForMultimodalLM

    device = _device(config.device)
    dtype = config.dtype
    if dtype == "auto" and device.type == "cpu":
        dtype = "float32"
    resolved = None if dtype == "auto" else getattr(torch, dtype)
    if config.load_format == "dummy":
        with torch.random.fork_rng([device] if device.type == "cuda" else []), device:
            torch.manual_seed(config.seed or 0)
            model = factory.from_config(
                model_config,
                dtype=resolved or model_config.dtype,
                trust_remote_code=config.trust_remote_code,
            )
    else:
        model = factory.from_pretrained(
            config.model, config=model_config, dtype=resolved or "auto", **source
        ).to(device)
    return model.eval(), takes_media


def _placeholder_ids(config: Any) -> frozenset[int]:
    # PaliGemma reads its whole prompt both ways, so none of it is ordinary text.
    names = () if config.model_type == "paligemma" else _PLACEHOLDER_FIELDS
    token_ids = (getattr(config, name, None) for name in names)
    return frozenset(token_id for token_id in token_ids if isinstance(token_id, int))


def _device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cuda":
        if not torch.cuda.is_available():
            raise ValueError(f'device is "{name}", and torch finds no CUDA device')
        if device.index is not None:
            torch.cuda.set_device(device)
    return device


def _max_model_len(model: Any, config: EngineConfig) -> int:
    text_config = model.config.get_text_config(decoder=True)
    stated = (getattr(text_config, name, None) for name in _LENGTH_FIELDS)
    limit = next((length for length in stated if length and length > 0), None)
    rope = getattr(text_config, "rope_parameters", None) or {}
    if limit and rope.get("rope_type") == "yarn":
        original = rope.get("original_max_position_embeddings") or limit
        limit = max(limit, int(original * (rope.get("factor") or 1)))
    if config.max_model_len and limit and config.max_model_len > limit:
        raise ValueError(
            f"max_model_len is {config.max_model_len}, and the model has {limit} positions"
        )
    return config.max_model_len or limit or _DEFAULT_LENGTH


def _cache_bytes(device: torch.device, config: EngineConfig) -> int:
    if config.kv_cache_memory_bytes:
        return config.kv_cache_memory_bytes
    if device.type != "cuda":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4
    free, total = torch.cuda.mem_get_info(device)
    allowed = config.gpu_memory_utilization * total - torch.cuda.memory_reserved(device)
    # The rest is for activations, logits and graphs.
    return max(0, int(0.8 * min(free, allowed)))


def _fit(max_model_len: int, cache_tokens: int, config: EngineConfig) -> int:
    """The cache has to hold one sequence of full length, or that one could never finish."""
    if cache_tokens >= max_model_len:
        return max_model_len
    if config.max_model_len or not cache_tokens:
        raise ValueError(
            f"the KV cache has room for {cache_tokens} tokens, and max_model_len is "
            f"{max_model_len}; lower it, or raise kv_cache_memory_bytes or gpu_memory_utilization"
        )
    logger.warning("max_model_len is cut to %d, which is all the KV cache holds", cache_tokens)
    return cache_tokens
