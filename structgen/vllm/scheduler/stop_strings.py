"""Finds the first stop string at which an output satisfies its constraint."""

import codecs
from collections.abc import Sequence

from structgen.grammar import Grammar
from structgen.vllm.verdict import Verdict
from structgen.vocabulary import Vocabulary

_BATCH = 32  # characters


class StopStrings:
    """Follows one request's constrained tokens. Its work is linear in their text."""

    def __init__(
        self, strings: Sequence[str], included: bool, grammar: Grammar, vocabulary: Vocabulary
    ) -> None:
        self._strings = strings
        self._longest = max(map(len, strings))
        self._included = included
        self._vocabulary = vocabulary
        self._decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        # A matcher of its own, which lags: `_text` is what it has not been given yet.
        self._matcher = grammar.matcher()
        self._text = ""
        self._searched = 0
        self._lost = False

    def find(self, token_ids: Sequence[int], first: int, skipped: int) -> Verdict | None:
        """Take `token_ids[first:]`. No stop string counts that ends in `token_ids[:skipped]`."""
        for index in range(first, len(token_ids)):
            data = self._vocabulary.decode(token_ids[index : index + 1])
            if not data:
                # A special token that the grammar names. No stop string spans one.
                self._text += self._decoder.decode(b"", final=True)
                self._settle(len(self._text))
                self._lost = self._lost or not self._matcher.accept_token(token_ids[index])
                continue
            self._text += self._decoder.decode(data)
            if self._decoder.getstate()[0]:
                # The detokenizer, too, holds back a token that ends inside a character.
                continue
            for _, order, cut in sorted(self._matches()) if index >= skipped else ():
                if self._is_complete_at(cut):
                    surplus = len(self._text) - cut
                    return Verdict("stop_string", self._strings[order], index + 1, surplus)
            self._searched = len(self._text)
            # No later stop string can reach back this far.
            if (settled := len(self._text) - self._longest) >= _BATCH:
                self._settle(settled)
        return None

    def _matches(self) -> list[tuple[int, int, int]]:
        """Each new one's end, the rank of its string, and where the text would be cut."""
        matches = []
        for order, string in enumerate(self._strings):
            start = self._text.find(string, max(0, self._searched - len(string) + 1))
            while start >= 0:
                end = start + len(string)
                matches.append((end, order, end if self._included else start))
                start = self._text.find(string, start + 1)
        return matches

    def _is_complete_at(self, cut: int) -> bool:
        if self._lost:
            return False
        if cut == 0:
            return self._matcher.is_complete()
        if not self._matcher.accept_bytes(self._bytes(cut)):
            return False
        complete = self._matcher.is_complete()
        self._matcher.rollback(1)
        return complete

    def _settle(self, length: int) -> None:
        if length:
            self._lost = self._lost or not self._matcher.accept_bytes(self._bytes(length))
            self._text = self._text[length:]
            self._searched = len(self._text)

    def _bytes(self, length: int) -> bytes:
        return self._text[:length].encode(errors="surrogateescape")
