"""The backend that `--grammar-backend structgen` names. It gives each request a guide."""

import copy
import logging
from functools import lru_cache, partial
from typing import Any

from sglang.srt.constrained.base_grammar_backend import BaseGrammarBackend

from structgen.errors import printable
from structgen.runtime.guide import Guide, Policy
from structgen.runtime.manager import Manager
from structgen.runtime.workers.cores import usable_cores
from structgen.sglang.grammar import Grammar, Opening, Runner
from structgen.sglang.requests import Requests
from structgen.sglang.stop_patterns import StopPatterns
from structgen.vocabulary import Vocabulary

logger = logging.getLogger("structgen")


class Backend(BaseGrammarBackend):  # type: ignore[misc]
    """SGLang's cache stays empty: the manager has its own, and knows the options."""

    # The request that SGLang is asking about, and the model's configuration.
    asking: tuple[Any, Any] | None = None

    def __init__(self, arguments: Any, tokenizer: Any, vocab_size: int, eos_ids: Any) -> None:
        super().__init__()
        vocabulary = Vocabulary.from_tokenizer(tokenizer, vocab_size, eos_ids)
        manager = Manager(vocabulary, spare_cores=_spare_cores(arguments), prefers_host=True)
        self.runner = Runner(manager)
        self._requests = Requests(tokenizer, vocabulary, manager.limits)
        manager.start()

    def get_cached_or_future_value(self, key: Any, require_reasoning: bool) -> tuple[Any, bool]:
        assert self.asking is not None
        self.runner.begin_step()
        request = self.asking[0]
        patterns = StopPatterns.of(request.sampling_params)
        grammar = Grammar(self._guide(*self.asking), self.runner, patterns)
        opening = Opening(grammar, partial(_on_open, request.sampling_params))
        # Whether it is ready at once differs between ranks. They agree on those in the queue.
        if opening.done() and not self.runner.rank_groups:
            return opening.result(), True
        return opening, False

    def set_cache(self, key: Any, value: Any) -> None:
        pass

    def _guide(self, request: Any, model_config: Any) -> Guide:
        manager = self.runner.manager
        try:
            constraint = self._requests.constraint(request.sampling_params)
            guide = manager.guide(constraint, self._requests.policy(request, model_config))
            manager.admit(guide)
        except Exception as error:
            guide = manager.guide(None, Policy(frozenset()))
            guide.fail(error)
        # The guide decides where these hold. Other samples of the prompt may share the object.
        params = request.sampling_params = copy.copy(request.sampling_params)
        params.stop_strs, params.stop_regex_strs, params.min_new_tokens = [], [], 0
        return guide


def _spare_cores(arguments: Any) -> float:
    """This rank's part of the machine, less the front end, the detokenizer and its own loop."""
    if arguments.device == "cpu":
        return 0
    ranks = max(arguments.tp_size * arguments.dp_size // arguments.nnodes, 1)
    return float((usable_cores() - 2) / ranks - 1)


def _on_open(params: Any, guide: Guide) -> None:
    if guide.opened and guide.opened.special_tokens:  # The constraint asks for them in the text.
        params.skip_special_tokens = params.spaces_between_special_tokens = False
    if guide.opened and guide.opened.warnings:
        _log_once(printable("; ".join(guide.opened.warnings)))


@lru_cache(maxsize=1024)
def _log_once(warning: str) -> None:
    logger.warning("%s", warning)
