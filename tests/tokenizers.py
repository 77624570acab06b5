"""Real tokenizers of each family, loaded once. Tests that change one must copy it first."""

from functools import cache
from importlib.resources import files


@cache
def smollm2():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


@cache
def gpt2():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained("openai-community/gpt2")


@cache
def tekken():
    return _mistral("tekken_240911.json")


@cache
def sentencepiece():
    """With byte fallback."""
    return _mistral("mistral_instruct_tokenizer_240323.model.v3")


def mistral_file(name: str) -> str:
    return str(files("mistral_common") / "data" / name)


def _mistral(name: str):
    from transformers import MistralCommonBackend

    return MistralCommonBackend(mistral_file(name))
