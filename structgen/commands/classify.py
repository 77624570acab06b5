"""`structgen classify`: the probability of each label, for one prompt or a file of them."""

import argparse
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from structgen.commands import jobs
from structgen.commands.batch import Outcome
from structgen.commands.files import InputError
from structgen.commands.requests import Engine
from structgen.engine import LLM, Classification
from structgen.engine.labels import checked_labels


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--label", action="append", required=True, help="repeat it for each")
    jobs.add_arguments(parser)
    parser.set_defaults(base_url=None)


def run(arguments: argparse.Namespace) -> int:
    try:
        task = _Classifying(checked_labels(arguments.label))
    except ValueError as error:
        raise InputError(str(error)) from None
    return jobs.run(arguments, task, task.answer)


class _Classifying:
    def __init__(self, labels: list[str]) -> None:
        self.settings: dict[str, Any] = {"labels": sorted(labels)}
        self._labels = labels

    def objection(self, record: Mapping[str, Any], fields: Mapping[str, Any]) -> str | None:
        if (labels := sorted(record.get("probabilities", ()))) == self.settings["labels"]:
            return None
        return f"has the labels {labels}" if labels else "is from structgen generate"

    def request(self, prompt: dict[str, Any], fields: Mapping[str, Any]) -> dict[str, Any]:
        return prompt

    def run(
        self, llm: Engine, requests: Iterable[dict[str, Any] | None]
    ) -> Iterator[tuple[int, Outcome]]:
        assert isinstance(llm, LLM)
        for position, result in llm.classify_as_completed(requests, self._labels):
            if result.error:
                yield position, Outcome.failed(result.error)
            else:
                yield position, Outcome({**_fields(result), "finish_reason": "stop"})

    def answer(self, llm: Engine, prompt: dict[str, Any]) -> int:
        assert isinstance(llm, LLM)
        (result,) = llm.classify(prompt, self._labels, use_tqdm=False)
        if result.error:
            raise InputError(result.error)
        print(json.dumps(_fields(result), ensure_ascii=False))
        return 0


def _fields(result: Classification) -> dict[str, Any]:
    return {"label": result.label, "probabilities": result.probabilities}
