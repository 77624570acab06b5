"""A backend's grammar as a `Compiled`, and its matcher as a `Recognizer`."""

import threading
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from structgen.backend.matchers import HostedGrammar
from structgen.backend.pool import BackendPool
from structgen.vocabulary.mask import Mask, Words, words_of

_RECENT_MASKS = 16
_KEPT_STEPS = 32  # Drafts are rolled back and then taken again, up to about so many.


class RecursiveGrammar:
    """`named` are the ids that the backend was given, as in Lark's `<[5]>`. `spelled` are the
    special tokens whose names stand in a tag's literals, which the backend sees as text.

    `special_tokens` has the text of each special token that an output may hold.
    """

    def __init__(
        self,
        backend: str,
        grammar: HostedGrammar,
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


@dataclass(slots=True)
class _Position:
    """`step` has the backend's tokens that led here."""

    step: list[int]
    mask: Mask | None = None
    complete: bool | None = None


class BackendRecognizer:
    """A token that is in the known mask is taken at once, and the backend hears of it with the
    next mask. So a step in the loop runs no code of the backend's.
    """

    def __init__(self, compiled: RecursiveGrammar) -> None:
        self._compiled = compiled
        self._pool = compiled.pool
        self._matcher = compiled.grammar.matcher()
        self._path = [_Position([])]
        self._undone: list[_Position] = []  # those that were rolled back, the nearest last

    def mask(self) -> Mask:
        here, compiled = self._path[-1], self._compiled
        if here.mask is None:
            words = self._pool.words(self._matcher, compiled.allowed)
            for token_id in compiled.spelled:
                if token_id not in compiled.ends and self._spells(token_id):
                    words.view(np.uint32)[token_id >> 5] |= 1 << (token_id & 31)
            self.is_complete()  # so that it is known wherever the mask is
            here.mask = compiled.mask_of(words)
        return here.mask

    def ready_mask(self) -> Mask | None:
        return self._path[-1].mask

    def advance(self, token_id: int) -> bool:
        tokens, compiled = self._pool.vocabulary.tokens, self._compiled
        if not 0 <= token_id < len(tokens) or token_id in compiled.ends:
            return False
        mask = self._path[-1].mask
        if mask is not None and token_id not in compiled.spelled:
            return token_id in mask and self._step([token_id], known=True)
        if tokens[token_id] is not None:
            return self._step([token_id])
        return any(self._step(way) for way in self._ways(token_id))

    def advance_bytes(self, data: bytes) -> bool:
        return self._step(self._bytes(data))

    def rollback(self, num_steps: int) -> None:
        for _ in range(num_steps):
            self._undone.append(self._path.pop())
            self._matcher.rollback(len(self._undone[-1].step))

    def is_complete(self) -> bool:
        here = self._path[-1]
        if here.complete is None:
            here.complete = self._matcher.is_complete() or any(
                self._matcher.fits(way, to_the_end=True)
                for token_id in self._compiled.ends
                for way in self._ways(token_id)
            )
        return here.complete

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
        name, fits = self._compiled.spelled[special_id], self._matcher.fits
        return fits(name) and (
            fits(self._bytes(b"\\q")) or not fits([*name[:-1], *self._bytes(b"~q~")])
        )

    def _bytes(self, data: bytes) -> list[int]:
        return [self._pool.byte_tokens[byte] for byte in data]

    def _step(self, token_ids: list[int], known: bool = False) -> bool:
        again = bool(self._undone) and self._undone[-1].step == token_ids
        if known or again:
            self._matcher.assume(token_ids)
        elif not self._matcher.accept_tokens(token_ids):
            return False
        if not again:
            self._undone = [_Position(token_ids)]
        self._path.append(self._undone.pop())
        if len(self._path) > _KEPT_STEPS:
            self._path[-_KEPT_STEPS].mask = None
        return True
