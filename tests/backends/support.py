"""What the backends' tests share: a small hard vocabulary, and a judge of viable prefixes."""

from functools import cache
from pathlib import Path

import regex

from structgen import GuidedDecodingParams, compile_grammar
from structgen.backend.pool import BackendPool
from structgen.grammar.positions.compiled import CursorGrammar
from structgen.limits import Limits
from structgen.vocabulary import Vocabulary
from structgen.vocabulary.mask import token_ids_of

BUILT_IN = ["guidance", "xgrammar", "outlines", "lm-format-enforcer"]
ALL = [*BUILT_IN, "fifth"]
FAULT_BACKENDS = str(Path(__file__).parents[1] / "fault_backends")

SPECIAL = ["<|end|>", "<|call|>", "<|stop|>", "[TOOL]", "<|pad|>"]
WORDS = [
    *["ab", "abc", "aa", "ba", "bc", "abab", "hello", "he", "llo", " world", "12", "123", "1."],
    *['{"', '":', '",', '"}', '":"', ', "', "  ", "\n  ", "true", "null", '\\"', "\\n", 'a"', '""'],
    *[
        "é",
        "éé",
        "aé",
        "春",
        "春a",
        "🦉",
        "a\x7f",
        "a\0",
        "<f",
        "<f=",
        "</",
        "></",
        "f>",
        "}<",
        "<|",
    ],
    *["((", "))", "a)", "+(", "a" * 11, "a" * 31, "<think>", "ab"],
]
PIECES = [
    *[
        b"a\xc3",
        b"\xa9a",
        b"\xa9\xc3",
        b"\xe6\x98",
        b"\x98\xa5",
        b"\xf0\x9f",
        b"\xa6\x89",
        b'\xa5"',
    ],
    *[b"\xed\xa0", b"\xed\x9f", b"\xe0\x80", b"\xc0\x80", b"\xf4\x90", b"\xed\xa0\x80"],
    *[b"\xffa", b"a\xff", b"\xff<|call|>", b"\xff[1]"],
]


@cache
def small_vocabulary() -> Vocabulary:
    """Special tokens first, two of them ends; then text; then ids that have no token."""
    text = [bytes([byte]) for byte in range(256)] + [word.encode() for word in WORDS] + PIECES
    tokens = [name.encode() for name in SPECIAL] + text + [b"", None, None]
    return Vocabulary(tokens, [0, 2], {name: index for index, name in enumerate(SPECIAL)})


@cache
def pool_of(vocabulary: Vocabulary) -> BackendPool:
    return BackendPool(vocabulary, Limits())


def compile_on(pool, backend, kind, text):
    """The backend's own grammar, in this process."""
    chosen = pool.backend(backend)
    grammar = chosen.compile(kind, text)
    data = chosen.dump(grammar)
    return grammar if data is None else chosen.load(kind, text, data)


def allowed(pool, matcher) -> set[int]:
    return set(token_ids_of(pool.words(matcher)).tolist())


@cache
def _completions(tail: bytes, edges: tuple[int, ...]) -> list[str]:
    """Characters that start with the bytes: the first, the last, and those among `edges`."""
    size = 2 if tail[0] < 0xE0 else 3 if tail[0] < 0xF0 else 4
    seconds = [b""] if len(tail) > 1 else [bytes([byte]) for byte in range(0x80, 0xC0)]
    padded = [
        (tail + second).ljust(size, fill) for second in seconds for fill in (b"\x80", b"\xbf")
    ]
    valid = [text for data in padded if (text := data.decode(errors="ignore")).encode() == data]
    inside = [chr(code) for code in edges if chr(code).encode().startswith(tail)]
    return valid and [valid[0], valid[-1], *inside]


class Judge:
    """Brute force, by the `regex` package's partial matching."""

    def __init__(self, pattern: str):
        self.pattern = regex.compile(pattern)
        escapes = regex.findall(r"\\u(\w{4})|\\U(\w{8})", pattern)
        self.edges = tuple(sorted({int(short or long, 16) for short, long in escapes}))

    def complete(self, data: bytes) -> bool:
        text = data.decode(errors="ignore")
        return text.encode() == data and self.pattern.fullmatch(text) is not None

    def viable(self, data: bytes) -> bool:
        try:
            texts = [data.decode()]
        except UnicodeDecodeError as error:
            if error.reason != "unexpected end of data":
                return False
            head = data[: error.start].decode()
            texts = [head + last for last in _completions(data[error.start :], self.edges)]
        return any(self.pattern.fullmatch(text, partial=True) for text in texts)

    def allowed(self, vocabulary: Vocabulary, data: bytes) -> set[int]:
        tokens = enumerate(vocabulary.tokens)
        return {token_id for token_id, token in tokens if token and self.viable(data + token)}


def grammar_of(vocabulary=None, **params):
    return compile_grammar(GuidedDecodingParams(**params), vocabulary or small_vocabulary())


# The ways to run a grammar.
ROUTES = {
    "auto": {},
    "closing": {"close_on_limit": True},
    "xgrammar": {"backend": "xgrammar"},
}


def on_cursor(grammar) -> bool:
    return isinstance(grammar.compiled, CursorGrammar)


def accepted(grammar, texts):
    return [t for t in texts if grammar.accepts(t if isinstance(t, bytes) else t.encode())]


def mask_ids(matcher) -> set[int]:
    return set(token_ids_of(matcher.mask().words).tolist())


def random_output(grammar, vocabulary, rng, steps=150, likes=b'"]},') -> bytes | None:
    """A walk under the mask that leans towards the end. None if it does not get there."""
    matcher, taken = grammar.matcher(), []
    for _ in range(steps):
        ids = sorted(mask_ids(matcher))
        assert ids, f"dead end after {vocabulary.decode(taken)}"
        if matcher.is_complete() and (
            rng.random() < 0.7 or set(ids) <= {*vocabulary.eos_token_ids}
        ):
            return vocabulary.decode(taken)
        ids = [i for i in ids if i not in vocabulary.eos_token_ids]
        solid = [i for i in ids if not (vocabulary.tokens[i] or b"").isspace()] or ids
        liked = [i for i in ids if (vocabulary.tokens[i] or b"\0")[-1] in likes] or solid
        taken.append(rng.choice(rng.choice([ids, solid, solid, liked, liked])))
        assert matcher.accept_token(taken[-1])
    return None
