"""Llama models with no weights, for `load_format="dummy"`."""

from pathlib import Path

from benchmarks import llama3

SHAPES = {"tiny": (64, 64, 1), "1B": (2048, 8192, 16), "8B": (4096, 14336, 32)}
MARKERS = ["<tool_call>", "</tool_call>", "<think>", "</think>"]
# It leaves the tools out, so that prefill is as short as in the other workloads.
CHAT_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}<think>"


def write_tokenizer(folder: Path, ranks: Path | None = None) -> None:
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import TikTokenConverter

    special = llama3.SPECIAL[: -len(MARKERS)]
    ranks = ranks or llama3.ranks_path()
    converter = TikTokenConverter(str(ranks), llama3.SPLIT, extra_special_tokens=special)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=converter.converted(),
        bos_token=special[0],
        eos_token=special[1],
        chat_template=CHAT_TEMPLATE,
    )
    tokenizer.add_tokens(MARKERS)
    tokenizer.save_pretrained(folder)


def write_config(folder: Path, shape: str) -> None:
    """The model's, and in the subfolder `eagle` that of a drafter for it."""
    from transformers import LlamaConfig

    hidden, intermediate, layers = SHAPES[shape]
    heads = 4 if shape == "tiny" else 32
    for place, depth in ((folder, layers), (Path(folder, "eagle"), 1)):
        LlamaConfig(
            architectures=["LlamaForCausalLM"],
            vocab_size=128256,
            hidden_size=hidden,
            intermediate_size=intermediate,
            num_hidden_layers=depth,
            num_attention_heads=heads,
            num_key_value_heads=heads // 4,
            tie_word_embeddings=shape != "8B",
            bos_token_id=128000,
            eos_token_id=128001,
            dtype="bfloat16",
        ).save_pretrained(place)


def write_model(folder: Path, shape: str, ranks: Path | None = None) -> None:
    write_tokenizer(folder, ranks)
    write_config(folder, shape)
