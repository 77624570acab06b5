"""Stop strings, in the tokens and characters that vLLM's detokenizer counts."""

import codecs
from collections.abc import Sequence

from structgen.grammar.stop_strings import StopStrings
from structgen.vllm.messages import StoppedAtString
from structgen.vocabulary import Vocabulary


class TokenStops:
    def __init__(self, stops: StopStrings, vocabulary: Vocabulary) -> None:
        self._stops = stops
        self._vocabulary = vocabulary
        self._decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        self._pending = b""

    def find(self, token_ids: Sequence[int], first: int, skipped: int) -> StoppedAtString | None:
        """Take `token_ids[first:]`. No stop string counts that ends in `token_ids[:skipped]`."""
        for index in range(first, len(token_ids)):
            data = self._vocabulary.decode(token_ids[index : index + 1])
            self._decoder.decode(data, final=not data)
            self._pending += data
            if self._decoder.getstate()[0]:
                # The detokenizer, too, holds back a token that ends inside a character.
                continue
            text, self._pending = self._pending, b""
            if stop := self._stops.feed(text, counts=bool(data) and index >= skipped):
                surplus = len(stop.surplus.decode(errors="replace"))
                return StoppedAtString(stop.string, index + 1, surplus)
            if not data:
                self._stops.feed_special(token_ids[index])
        return None
