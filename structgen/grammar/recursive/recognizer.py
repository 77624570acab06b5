"""A backend's grammar as a `Compiled`, and its matcher as a `Recognizer`."""

import threading
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from structgen.backend.pool import BackendPool
from structgen.backend.protocol import BackendGrammar
from structgen.vocabulary.mask import Mask, Words, words_of

_RECENT_MASKS = 16


class RecursiveGrammar:
    """`named` are the ids that the backend was given, as in Lark's `<[5]>`. `spelled` are the
    special tokens whose names stand in a tag's literals, which the backend sees as text.

    `special_tokens` has the text of each special token that an output may hold.
    """

    def __init__(
        self,
        backend: str,
        grammar: BackendGrammar,
        pool: BackendPool,
        warnings: Sequence[str],
        named: Collection[int],
        spelled: Iterable[str],
    ) -> None:
        vocabulary = pool.vocabulary
        names = {token_id: name for name, token_id in vocabulary.special_tokens.items()}
        self.backend = backend
        self.warnings = tuple(warnings)
        self.grammar = grammar
        self.pool = pool
        self.releases_gil = pool.releases_gil(backend)
        self.names_ids = bool(named)
        self.named = {token_id for token_id in named if token_id in names}
        self.spelled = {
            vocabulary.special_tokens[name]: _tokenise(name.encode(), pool) for name in spelled
        }
        # An end id cannot be stepped over, but it can stand for the last token of the grammar.
        self.ends = [i for i in vocabulary.eos_token_ids if i in self.named or i in self.spelled]
        self.special_tokens = {
            i: names[i].encode() for i in (*self.named, *self.spelled) if i not in self.ends
        }
        self.allowed = pool.text_words
        if steppable := self.named - set(self.ends):
            self.allowed = self.allowed | words_of(steppable, vocabulary.logits_width)
        self.size_bytes = grammar.size_bytes + (_RECENT_MASKS + 1) * self.allowed.nbytes
        self._recent: dict[bytes, Mask] = {}
        self._lock = threading.Lock()

    def start(self) -> "BackendRecognizer":
        return BackendRecognizer(self)

    def mask_of(self, words: Words) -> Mask:
        """Free text and strings repeat their masks, and the device keeps a mask by its id."""
        key = words.tobytes()
        with self._lock:
            mask = self._recent.pop(key, None) or Mask(np.frombuffer(key, np.int32), shared=True)
            self._recent[key] = mask
            if len(self._recent) > _RECENT_MASKS:
                del self._recent[next(iter(self._recent))]
        return mask


def _tokenise(data: bytes, pool: BackendPool) -> list[int]:
    token_ids = []
    while data:
        size = next((n for n in range(len(data), 1, -1) if data[:n] in pool.token_ids), 1)
        token_ids.append(pool.token_ids[data[:size]] if size > 1 else pool.byte_tokens[data[0]])
        data = data[size:]
    return token_ids


class BackendRecognizer:
    def __init__(self, compiled: RecursiveGrammar) -> None:
        self._compiled = compiled
        self._pool = compiled.pool
        self._matcher = compiled.grammar.matcher()
        self._steps: list[int] = []  # How many of the backend's tokens each step took.
        self._mask: Mask | None = None

    def mask(self) -> Mask:
        if self._mask is None:
            compiled = self._compiled
            words = self._pool.words(self._matcher, compiled.allowed)
            for token_id in compiled.spelled:
                if token_id not in compiled.ends and self._spells(token_id):
                    words.view(np.uint32)[token_id >> 5] |= 1 << (token_id & 31)
            self._mask = compiled.mask_of(words)
        return self._mask

    def ready_mask(self) -> Mask | None:
        return self._mask if self._compiled.releases_gil else self.mask()

    def advance(self, token_id: int) -> bool:
        tokens = self._pool.vocabulary.tokens
        if not 0 <= token_id < len(tokens) or token_id in self._compiled.ends:
            return False
        if tokens[token_id] is not None:
            return self._step([token_id])
        return any(self._step(way) for way in self._ways(token_id))

    def advance_bytes(self, data: bytes) -> bool:
        return self._step(self._bytes(data))

    def rollback(self, num_steps: int) -> None:
        if num_steps:
            self._undo(sum(self._steps[-num_steps:]))
            del self._steps[-num_steps:]
            self._mask = None

    def is_complete(self) -> bool:
        return self._matcher.is_complete() or any(
            self._fits(way, to_the_end=True)
            for token_id in self._compiled.ends
            for way in self._ways(token_id)
        )

    def forced_bytes(self) -> bytes:
        """Stops short of a special token's name, which the model writes as that token."""
        compiled = self._compiled
        if compiled.names_ids or self.is_complete():
            return b""
        forced = self._matcher.forced_bytes()
        for token_ids in compiled.spelled.values():
            name = self._pool.vocabulary.decode(token_ids)
            for start in range(len(forced)):
                if name.startswith(forced[start : start + len(name)]):
                    forced = forced[:start]
                    break
        return forced

    def _ways(self, special_id: int) -> list[list[int]]:
        """The backend's tokens that a special token may stand for here."""
        ways = [[special_id]] if special_id in self._compiled.named else []
        if special_id in self._compiled.spelled and self._spells(special_id):
            ways.append(self._compiled.spelled[special_id])
        return ways

    def _spells(self, special_id: int) -> bool:
        """Whether the token's name fits here, other than as the content of a JSON string.

        Such a string would take the name with its end spoilt, but unlike free text no bad escape.
        """
        name = self._compiled.spelled[special_id]
        return self._fits(name) and (
            self._fits(self._bytes(b"\\q")) or not self._fits([*name[:-1], *self._bytes(b"~q~")])
        )

    def _bytes(self, data: bytes) -> list[int]:
        return [self._pool.byte_tokens[byte] for byte in data]

    def _fits(self, token_ids: list[int], to_the_end: bool = False) -> bool:
        if not to_the_end and (accepts_all := getattr(self._matcher, "accepts_all", None)):
            return bool(accepts_all(token_ids))
        if not self._feed(token_ids):
            return False
        fits = not to_the_end or self._matcher.is_complete()
        self._undo(len(token_ids))
        return fits

    def _step(self, token_ids: list[int]) -> bool:
        if not self._feed(token_ids):
            return False
        self._steps.append(len(token_ids))
        self._mask = None
        return True

    def _feed(self, token_ids: list[int]) -> bool:
        for taken, token_id in enumerate(token_ids):
            if not self._matcher.accept_token(token_id):
                self._undo(taken)
                return False
        return True

    def _undo(self, num_tokens: int) -> None:
        if num_tokens:
            self._matcher.rollback(num_tokens)
