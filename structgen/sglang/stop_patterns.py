"""`stop_regex` beside a constraint. Like a stop string, it counts only at a valid end."""

import codecs
from typing import Any, Self

import regex

from structgen.runtime.guide import Guide
from structgen.vocabulary import Vocabulary
from structgen.vocabulary.mask import Mask

_SEARCH_SECONDS = 0.05  # A search that takes longer ends its request.


def is_plain(pattern: str) -> bool:
    """SGLang cuts a match off the output only if it is the pattern's text, as a stop string is."""
    return not any(sign in pattern for sign in "\\.^$*+?{[|(")


class StopPatterns:
    """The output ends with the token that finishes a match, if it is complete there."""

    def __init__(self, patterns: list[str], longest: int) -> None:
        self._patterns = patterns
        self._longest = longest
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._num_tokens = 0
        self._text = ""  # of the answer, since the last match
        self._matched: str | None = None

    @classmethod
    def of(cls, params: Any) -> Self | None:
        patterns = [pattern for pattern in params.stop_regex_strs if not is_plain(pattern)]
        return cls(patterns, params.stop_regex_max_len) if patterns else None

    def end_at_match(self, guide: Guide, vocabulary: Vocabulary) -> None:
        """For `Manager.run`, after each token."""
        if guide.start is None or guide.ending is not None or guide.error is not None:
            return
        if new := guide.token_ids[max(self._num_tokens, guide.start.num_tokens) :]:
            self._num_tokens = len(guide.token_ids)
            text = self._text + self._decode(vocabulary.decode(new))
            found = (p for p in self._patterns if regex.search(p, text, timeout=_SEARCH_SECONDS))
            self._matched = next(found, None)
            self._text = "" if self._matched else text[-self._longest - 1 :]
        if self._matched:
            guide.masks(rows := list[Mask]())
            end_id = next((i for i in guide.policy.end_ids if i in rows[0]), None)
            if end_id is not None and guide.accept(end_id) and guide.ending:
                guide.token_ids.pop()
                guide.ending = guide.ending._replace(stop_string=self._matched)
