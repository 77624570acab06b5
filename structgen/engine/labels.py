"""Labels as the tokens to score, and the scores as a classification."""

from collections.abc import Callable, Iterable

import numpy as np

from structgen.engine.outputs import Classification, RequestOutput
from structgen.sampling_params import SamplingParams


class Labels:
    """A label also counts after a space, which is how a model goes on from "Label:"."""

    def __init__(self, labels: Iterable[str], encode: Callable[[str], list[int]]) -> None:
        self._labels = checked_labels(labels)
        self._owners: list[int] = []
        self.spellings: list[list[int]] = []
        for index, label in enumerate(self._labels):
            texts = [label]
            if not (label[0].isspace() or f" {label}" in self._labels):
                texts.append(f" {label}")
            self._owners += [index] * len(texts)
            self.spellings += map(encode, texts)
        self.params = SamplingParams(n=len(self.spellings), max_tokens=None, jump_forward=False)

    def classification(self, result: RequestOutput) -> Classification:
        for output in result.outputs:
            if output.finish_reason != "stop":
                return Classification(None, {}, output.error or "the request was aborted")
        scores = np.array([output.cumulative_logprob for output in result.outputs])
        if not np.isfinite(best := scores.max()):
            return Classification(None, {}, "the model gives no label a chance")
        weights = np.bincount(self._owners, np.exp(scores - best))
        probabilities = dict(zip(self._labels, (weights / weights.sum()).tolist(), strict=True))
        return Classification(self._labels[int(weights.argmax())], probabilities)


def checked_labels(labels: Iterable[str]) -> list[str]:
    if isinstance(labels, str) or not isinstance(labels, Iterable) or not (given := list(labels)):
        raise ValueError(f'labels must be a list such as ["yes", "no"], not {labels!r}')
    seen = set()
    for label in given:
        if not (
            isinstance(label, str) and label and label.encode(errors="ignore").decode() == label
        ):
            raise ValueError(f"a label must be valid Unicode text that is not empty, not {label!r}")
        if label in seen:
            raise ValueError(f"the label {label!r} appears twice")
        seen.add(label)
    return given
