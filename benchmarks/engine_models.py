"""The models that the engine's benchmarks run: a given one, or a random one with 128k logits."""

import argparse
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import transformers

from benchmarks import llama3

SHAPES = {
    # The body of SmolLM2-135M at a third of its depth, and that of Llama 3.2 1B.
    "cpu": (576, 1536, 10, 9, 3),
    "cuda": (2048, 8192, 16, 32, 8),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help="default: random weights and the Llama 3 vocabulary")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")


@contextmanager
def model_folder(arguments: argparse.Namespace) -> Iterator[str]:
    if arguments.model:
        yield arguments.model
        return
    tokenizer = llama3.tokenizer()
    hidden, intermediate, layers, heads, key_value_heads = SHAPES[arguments.device]
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=hidden,
        intermediate_size=intermediate,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=key_value_heads,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        with torch.device(arguments.device):
            transformers.LlamaForCausalLM(config).to(dtype(arguments)).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        yield folder


def dtype(arguments: argparse.Namespace) -> torch.dtype:
    return torch.float32 if arguments.device == "cpu" else torch.bfloat16


def describe(arguments: argparse.Namespace) -> str:
    hardware = f"CPU, {torch.get_num_threads()} threads"
    if arguments.device != "cpu":
        hardware = torch.cuda.get_device_name()
    model = arguments.model or "a random Llama with 128,256 logits"
    return f"{model}, {str(dtype(arguments)).removeprefix('torch.')}, {hardware}"
