"""Backends that go wrong. With this folder on PYTHONPATH, its dist-info registers them."""

import ctypes
import os
import re
import time
from dataclasses import dataclass
from pathlib import Path

from fifth_backend import Fifth
from llguidance.gbnf_to_lark import gbnf_to_lark

from structgen_backends.guidance import GuidanceBackend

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


class Moody(GuidanceBackend):
    """llguidance, except that a word in the grammar, from `MOODS`, brings on a fault.

    It comes once a matcher has taken a few tokens, and DAWDLE hangs the compile.
    $MOODY_PID_FILE, if set, gets the id of a process that hangs.
    """

    kinds = GuidanceBackend.kinds | {"gbnf"}

    def compile(self, kind, text):
        letters = re.sub("[^A-Z]", "", text)  # A word may come letter by letter.
        if "DAWDLE" in letters:
            hang()
        mood = next((word for word in MOODS if word in letters), None)
        if kind == "gbnf":
            # The converter garbles escapes, and lets nothing refer to the first rule.
            text = re.sub(r"\\(?:u00|x)(2[189])", lambda found: chr(int(found[1], 16)), text)
            kind, text = "lark", gbnf_to_lark("root ::= top\n" + text.replace("root", "top"))
        return MoodyGrammar(super().compile(kind, text), mood)

    def dump(self, grammar):
        return None


class MoodyInHost(Moody):
    bounded = True


def hang():
    if path := os.environ.get("MOODY_PID_FILE"):
        Path(path).write_text(str(os.getpid()))
    sum(range(1 << 62))


def spoil(grammar):
    grammar.spoilt = True


# What happens, and in which method.
MOODS = {
    "DOZE": (lambda _: time.sleep(0.02), "fill_mask"),
    "NAP": (lambda _: time.sleep(0.4), "fill_mask"),
    "SLEEP": (lambda _: time.sleep(1e6), "fill_mask"),
    "HANG": (lambda _: hang(), "fill_mask"),
    "ABORT": (lambda _: os.abort(), "fill_mask"),
    "STUMBLE": (lambda _: hang(), "accept_token"),
    "SPOIL": (spoil, "accept_token"),
}


@dataclass
class MoodyGrammar:
    inner: object
    mood: str | None
    spoilt: bool = False
    size_bytes = 1000

    def matcher(self):
        return MoodyMatcher(self)


class MoodyMatcher:
    def __init__(self, grammar):
        self.grammar = grammar
        self.inner = grammar.inner.matcher()
        self.is_complete, self.forced_bytes = self.inner.is_complete, self.inner.forced_bytes
        self.taken = 0

    def act(self, method):
        fault, place = MOODS.get(self.grammar.mood, (None, None))
        if place == method and self.taken >= GOOD_TOKENS:
            fault(self.grammar)
        if self.grammar.spoilt:
            raise RuntimeError("the grammar is spoilt for good")

    def accept_token(self, token_id):
        self.act("accept_token")
        accepted = self.inner.accept_token(token_id)
        self.taken += accepted
        return accepted

    def rollback(self, num_tokens):
        self.taken -= num_tokens
        self.inner.rollback(num_tokens)

    def fill_mask(self, words):
        self.act("fill_mask")
        self.inner.fill_mask(words)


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
