"""Backends that go wrong. With this folder on PYTHONPATH, its dist-info registers them."""

import ctypes
import os
from dataclasses import dataclass
from pathlib import Path

from fifth_backend import Fifth

GOOD_TOKENS = 3


class Raises(Fifth):
    """Its matcher raises once it has taken a few tokens."""

    def compile(self, kind, text):
        return Failing(super().compile(kind, text), raises=True)


class Empty(Fifth):
    """Its matcher is never complete, and allows nothing once it has taken a few tokens."""

    def compile(self, kind, text):
        return Failing(super().compile(kind, text), raises=False)


class Hangs(Fifth):
    """Spins in native code with the GIL held. $HANGS_PID_FILE, if set, gets its process id."""

    def compile(self, kind, text):
        if path := os.environ.get("HANGS_PID_FILE"):
            Path(path).write_text(str(os.getpid()))
        return sum(range(1 << 62))


class Crashes(Fifth):
    def compile(self, kind, text):
        return ctypes.string_at(0)


class Hogs(Fifth):
    """Asks for a gibibyte before it compiles."""

    def compile(self, kind, text):
        bytearray(1 << 30)
        return super().compile(kind, text)


@dataclass
class Failing:
    inner: object
    raises: bool
    size_bytes = 1000

    def matcher(self):
        return FailingMatcher(self.inner.matcher(), self.raises)


class FailingMatcher:
    def __init__(self, inner, raises):
        self.inner = inner
        self.raises = raises
        self.taken = 0

    def works(self):
        if self.taken >= GOOD_TOKENS and self.raises:
            raise RuntimeError("the matcher broke on purpose")
        return self.taken < GOOD_TOKENS

    def accept_token(self, token_id):
        accepted = self.works() and self.inner.accept_token(token_id)
        self.taken += accepted
        return accepted

    def rollback(self, num_tokens):
        self.taken -= num_tokens
        self.inner.rollback(num_tokens)

    def is_complete(self):
        return False

    def fill_mask(self, words):
        if self.works():
            self.inner.fill_mask(words)

    def forced_bytes(self):
        return b""
