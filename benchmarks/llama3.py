"""The Llama 3 tokenizer, from the ranks that the `llama-models` package ships."""

import base64
import importlib.util
import os
from functools import cache
from pathlib import Path

from structgen.vocabulary import Vocabulary

SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SPECIAL = ["<|begin_of_text|>", "<|end_of_text|>"] + [f"<|reserved_{i}|>" for i in range(254)]


def ranks_path() -> Path:
    spec = importlib.util.find_spec("llama_models")
    if spec is None:
        raise SystemExit("the Llama 3 vocabulary comes from `pip install llama-models`")
    return Path(spec.submodule_search_locations[0]) / "llama3" / "tokenizer.model"


@cache
def tokenizer():
    """As a transformers tokenizer. The conversion is slow, so it is kept in the user's cache."""
    from transformers import PreTrainedTokenizerFast

    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    path = home / "structgen" / "llama3-tokenizer.json"
    if not path.exists():
        from transformers.convert_slow_tokenizer import TikTokenConverter

        converter = TikTokenConverter(str(ranks_path()), SPLIT, extra_special_tokens=SPECIAL)
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        converter.converted().save(str(partial), pretty=False)
        partial.replace(path)
    return PreTrainedTokenizerFast(
        tokenizer_file=str(path), bos_token=SPECIAL[0], eos_token=SPECIAL[1]
    )


@cache
def vocabulary() -> Vocabulary:
    """Equal to `Vocabulary.from_tokenizer(tokenizer())`, without importing transformers."""
    tokens = [base64.b64decode(line.split()[0]) for line in ranks_path().read_bytes().splitlines()]
    special = {name: len(tokens) + i for i, name in enumerate(SPECIAL)}
    return Vocabulary(tokens + [None] * len(SPECIAL), [special[SPECIAL[1]]], special)
