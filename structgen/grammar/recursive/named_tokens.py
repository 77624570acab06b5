"""Tokens that a grammar names on purpose: the one way for a special token to be generated."""

from structgen.backend.pool import BackendPool
from structgen.cfg.rules import Tokens
from structgen.errors import ConstraintError
from structgen.vocabulary import Vocabulary

_STAND_INS = 4096


def stand_in_vocabulary() -> Vocabulary:
    """For checking a constraint without a model: the bytes, and special tokens for any name."""
    special = {f"<{index}>": 256 + index for index in range(_STAND_INS)}
    return Vocabulary([bytes([byte]) for byte in range(256)] + [None] * _STAND_INS, [], special)


class TokenNames:
    """Finds ids for one constraint, and keeps in `named` the ones that it asks for.

    Without a pool every name is taken on trust, and gets an id of `stand_in_vocabulary`.
    """

    def __init__(self, pool: BackendPool | None) -> None:
        self.named: set[int] = set()
        self._pool = pool
        self._stand_ins: dict[str | int, int] = {}

    def token(self, token: str | int, *, wanted: bool = True) -> int:
        if self._pool is None:
            return self._stand_ins.setdefault(token, 256 + len(self._stand_ins) % _STAND_INS)
        vocabulary = self._pool.vocabulary
        found: int | None
        if isinstance(token, int):
            found = token if 0 <= token < vocabulary.logits_width else None
        else:
            # Lark wraps a name such as [TOOL_CALLS] in angle brackets that are not part of it.
            special = vocabulary.special_tokens
            found = special.get(token, special.get(token[1:-1]) if token[:2] == "<[" else None)
            if found is None:
                found = self._pool.token_ids.get(token.encode(errors="surrogatepass"))
        if found is None:
            raise ConstraintError(f"the vocabulary has no token {token!r}")
        if wanted:
            self.named.add(found)
        return found

    def ids(self, tokens: Tokens) -> str:
        """What stands between `<[` and `]>` for a backend, which is given no negation."""
        spans = []
        for member in tokens.members:
            ends = [member] if isinstance(member, str) else [member[0], member[-1]]
            ids = sorted(set(map(self.token, ends)))
            self.named.update(range(ids[0], ids[-1]))
            spans.append("-".join(map(str, ids)))
        return ",".join(spans)

    def ranges(self, text: str) -> str:
        """Take the inside of Lark's `<[1,5-9]>`. A negation or a `*` names no token."""
        if self._pool is None:
            return "256"
        if text[0].isdigit():
            for span in text.split(","):
                ids = [self.token(int(bound)) for bound in span.split("-")]
                self.named.update(range(ids[0], ids[-1]))
        return text
