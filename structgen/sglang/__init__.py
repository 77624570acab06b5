"""The SGLang plugin. Importing this package imports no SGLang and patches nothing."""

from typing import Any

from structgen.runtime.options import NAME
from structgen.sglang import seams

__all__ = ["register"]


def register() -> None:
    """The `sglang.srt.plugins` entry point, which SGLang calls in each of its processes.

    SGLang only logs what is raised here, so the seams are checked once the flag is known.
    """
    from sglang.srt.constrained.base_grammar_backend import register_grammar_backend
    from sglang.srt.server_args import add_grammar_backend_choices

    add_grammar_backend_choices([NAME])
    register_grammar_backend(NAME, _create_backend)
    seams.watch_configuration()


def _create_backend(server_args: Any, tokenizer: Any, vocab_size: int, eos_token_ids: Any) -> Any:
    seams.apply("scheduler")
    from structgen.sglang.backend import Backend

    return Backend(server_args, tokenizer, vocab_size, eos_token_ids)
