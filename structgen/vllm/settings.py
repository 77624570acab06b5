"""What an engine's configuration means for structgen, read alike in each of its processes."""

import os
from collections.abc import Mapping
from typing import Any, Literal, get_args

from pydantic.dataclasses import rebuild_dataclass
from vllm import envs

from structgen.vllm.log import logger
from structgen.vllm.seams import NAME
from structgen.vocabulary import Vocabulary

# Keys of the server's table that are no options of a request.
OF_THE_ENGINE = ("warm_start", "jump_forward")


def add_backend_name(config_class: Any) -> None:
    field = config_class.__dataclass_fields__["backend"]
    names: Any = Literal[(*get_args(field.type), NAME)]
    field.type = config_class.__annotations__["backend"] = names
    config_class.__pydantic_fields__["backend"].annotation = names
    rebuild_dataclass(config_class, force=True)


def add_speculative_method(register: Any) -> None:
    register(NAME, "structgen.vllm.jump_forward.ForcedTextConfig")


def table_of(config: Any) -> Mapping[str, Any]:
    """What `--additional-config '{"structgen": {...}}'` gave, unchecked."""
    additional = config.additional_config
    table = additional.get(NAME, {}) if isinstance(additional, dict) else {}
    if not isinstance(table, Mapping):
        raise ValueError(f"additional_config[{NAME!r}] must hold an object, not {table!r}")
    return table


def is_chosen(config: Any) -> bool:
    """False also where vLLM has no structured outputs at all, and says so itself."""
    model = config.model_config
    return (
        config.structured_outputs_config.backend in ("auto", NAME)
        and not (model.skip_tokenizer_init or model.is_diffusion)
        and model.runner_type == "generate"
    )


def vocabulary_for(config: Any, tokenizer: Any) -> Vocabulary | None:
    """The model's vocabulary, or None if this engine is left to vLLM's own backends."""
    if not is_chosen(config):
        return None
    model = config.model_config
    try:
        vocabulary = Vocabulary.from_tokenizer(
            tokenizer, model.get_vocab_size(), model.try_get_generation_config().get("eos_token_id")
        )
        if not vocabulary.eos_token_ids:
            raise ValueError("the model has no end-of-sequence token")
    except Exception as error:
        if config.structured_outputs_config.backend == NAME:
            raise ValueError(f"structgen cannot serve this model: {error}") from error
        logger.warning("structgen leaves this model to vLLM's own backends: %s", error)
        return None
    return vocabulary


def has_rust_front_end() -> bool:
    return bool(envs.VLLM_USE_RUST_FRONTEND)


def wants_jump_forward(config: Any) -> bool:
    """As the engine's speculative method, or beside another one."""
    beside = table_of(config).get("jump_forward", False)
    if not isinstance(beside, bool):
        raise ValueError(
            f"additional_config[{NAME!r}]: 'jump_forward' must be true or false, not {beside!r}"
        )
    return beside or is_only_drafter(config)


def is_only_drafter(config: Any) -> bool:
    return config.speculative_config is not None and config.speculative_config.custom_method == NAME


def rows_per_request(config: Any) -> int:
    """A request's rows in a step's bitmask. From vLLM 0.36, a prefill node verifies no drafts."""
    drafts = getattr(config, "num_spec_tokens_for_verification", config.num_speculative_tokens)
    return 1 + int(drafts)


def needs_plain_rows(config: Any) -> bool:
    """Whether workers must be sent bitmask rows, since mask ids would not work there."""
    from vllm.platforms import current_platform as platform

    speculation = config.speculative_config
    return bool(
        os.environ.get("STRUCTGEN_VLLM_PLAIN_ROWS", "") not in ("", "0")
        # Other platforms bring their own code to apply a bitmask.
        or platform.is_out_of_tree()
        or not (platform.is_cuda_alike() or platform.is_cpu())
        # It slices the bitmask by request.
        or config.parallel_config.enable_batch_sharded_sampling
        # A step may be dropped, and a table must see every one.
        or config.parallel_config.enable_fault_tolerance
        # Only the device knows which logits belong to a request.
        or (speculation is not None and speculation.enable_adaptive_verification)
    )
