"""The rewritten tree as the cursor reads it: a node is a union of forms."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from math import inf
from typing import NamedTuple

from structgen.lazy import interned, lazy
from structgen.limits import tick
from structgen.regex.lengths import without_length
from structgen.regex.lexeme import Lex, Lexeme
from structgen.regex.quotes import quote_of
from structgen.regex.spellings import Spelling
from structgen.regex.strings import Text, json_spelling, text_of
from structgen.regex.terms import NOTHING, Term
from structgen.schema import algebra
from structgen.schema.escapes import has_escapable
from structgen.schema.numbers import number_of
from structgen.schema.shapes import Conjunction, NumberShape, StringShape

_FEW = 500

Entries = Sequence[tuple[bytes, int]]  # words in sorted order, each with an index


class Form:
    """`cost` is about the bytes of the shortest value, and infinite if there is none."""

    cost: float = inf
    checks: Conjunction = ()
    is_recursive = False  # set by closing, for at least one form on each cycle

    def few_texts(self, limit: int) -> Collection[bytes] | None:
        """A spelling of each of its values, if it is known to have under `limit`."""
        return None

    def children(self) -> Iterable["Node"]:
        return ()

    def containers(self) -> Iterable[object]:
        """Those that this form alone holds."""
        return ()

    @property
    @abstractmethod
    def first(self) -> Iterable[int]:
        """The bytes that a value can start with."""

    @abstractmethod
    def measure(self) -> float:
        """The cost, from the children's as they stand."""


class Node:
    """Once the tree is built, `forms` holds only those with a value, the cheapest first."""

    def __init__(self, pointer: str, anything: bool) -> None:
        self.pointer = pointer
        self.anything = anything  # the schema says nothing of the value
        self.forms: list[Form] = []
        self.cost = inf

    @lazy
    def starting(self) -> dict[int, list[Form]]:
        """The forms by their first byte. Bytes share a list where they can."""
        found: dict[int, list[Form]] = {}
        for form in self.forms:
            alone = self.forms if len(self.forms) == 1 else [form]
            for byte in form.first:
                found[byte] = found[byte] + alone if byte in found else alone
        return found


NodeOf = Callable[[Conjunction], Node]


class Option(NamedTuple):
    """A way to write an item or a member's value, and the obligations that it meets, as bits."""

    node: Node
    meets: int = 0


def subsets(bits: int) -> list[int]:
    found = [0]
    for index in range(bits.bit_length()):
        if bits >> index & 1:
            found += [subset | 1 << index for subset in found]
    return found


def entries_of(texts: Iterable[bytes]) -> Entries:
    return tuple((text, index) for index, text in enumerate(sorted(texts)))


class WordsForm(Form):
    """Values from a list: null, the booleans, and the strings of an enum."""

    def __init__(self, texts: list[bytes]) -> None:
        self.texts = texts

    @property
    def first(self) -> Iterable[int]:
        return {text[0] for text in self.texts}

    def measure(self) -> float:
        return min(map(len, self.texts))

    def containers(self) -> Iterable[object]:
        return self, self.texts

    def few_texts(self, limit: int) -> Collection[bytes] | None:
        return self.texts

    @lazy
    def entries(self) -> Entries:
        return entries_of(self.texts)

    @lazy
    def escapable(self) -> bool:
        """Whether any can also be written with escapes."""
        return bool(has_escapable(b"".join(self.texts)))


class ScalarForm(Form):
    """A string, a number or bare text: one lexeme, of so many characters.

    If it is `quoted`, the byte `quote` ends it. `is_format` says that it is a value such as a URL.
    """

    def __init__(
        self,
        lexeme: Lexeme,
        quoted: bool,
        low: int = 0,
        high: float = inf,
        quote: int = ord('"'),
        *,
        is_format: bool = False,
    ) -> None:
        self.lexeme = lexeme
        self.quoted = quoted
        self.is_format = is_format
        self.quote = bytes((quote,)) * quoted
        self.low, self.high = low, high
        self.counted = low > 0 or high < inf
        self.last_count = low if high == inf else int(high) + 1  # higher counts are all alike
        # From every state there are endless ways on, so no set of taken values can trap it.
        self.endless = isinstance(lexeme, Text) and lexeme.free and high == inf

    @property
    def first(self) -> Iterable[int]:
        return b'"' if self.quoted else self.lexeme.start.first

    def measure(self) -> float:
        length = self.lexeme.start.least(self.low)
        return length + 2 * self.quoted if length <= self.high else inf

    def respelled(self, lexeme: Lexeme, *, quoted: bool) -> "ScalarForm":
        """The same values under another lexeme."""
        return ScalarForm(lexeme, quoted, self.low, self.high, is_format=self.is_format)

    def count_after(self, count: int, lex: Lex, chars: int) -> int | None:
        """After so many more characters, which lead to `lex`. None if it cannot end in time."""
        count += chars
        least = lex.least(self.low - count)
        if count + least > self.high or least == inf:
            return None
        return min(count, self.low) if self.high == inf else count

    def few_texts(self, limit: int) -> Collection[bytes] | None:
        found: list[bytes] = []
        pending = [(self._canonical.start, 0, b"")]
        while pending:
            tick()
            lex, count, text = pending.pop()
            again = not self.quoted and (text.endswith(b".0") or text == b"-0")
            if lex.accepting and count >= self.low and not again:
                found.append(text)
            count += lex.counts
            for byte in lex.first:
                if (after := lex.step(byte)) and count + after.least(self.low - count) <= self.high:
                    pending.append((after, count, text + bytes((byte,))))
            # Each open branch holds a value, and a long text is the mark of a loop.
            if len(found) + len(pending) >= 2 * min(limit, _FEW) + 2 or len(text) > _FEW:
                return None
        return found

    @property
    def distinct(self) -> "ScalarForm":
        """The form for values that must not repeat."""
        return self

    @property
    def _canonical(self) -> Lexeme:
        """The lexeme with one spelling a value."""
        if not isinstance(text := self.distinct.lexeme, Text):
            return text
        return text.but(text.term, Spelling.CANONICAL, text.avoided)


class NumberForm(ScalarForm):
    def __init__(self, shape: NumberShape, distinct: bool = False) -> None:
        super().__init__(number_of(shape, distinct), quoted=False)
        self.shape = shape
        self._length = len(start.ending()) if (start := self.lexeme.start).first else inf

    def measure(self) -> float:
        return self._length

    @lazy
    def distinct(self) -> ScalarForm:
        return NumberForm(self.shape, distinct=True)


number_form = interned(NumberForm)


@interned
def string_form(shape: StringShape) -> ScalarForm:
    term, low, high = algebra.term_of(shape), shape.min_length, algebra.longest(shape)
    if shape.source is None:
        is_format = any(pattern.is_format and matches for pattern, matches in shape.patterns)
        return text_form(term, Spelling.ANY_ESCAPE, low, high, is_format=is_format)
    term, shortest, longest = without_length(term)
    quote = quote_of(term, Spelling.COMMON_ESCAPES, NOTHING, shape.source)
    return ScalarForm(quote, True, max(low, shortest), min(high, longest))


def text_form(
    term: Term, spelling: Spelling, low: int = 0, high: float = inf, *, is_format: bool = False
) -> ScalarForm:
    term, shortest, longest = without_length(term)
    low, high = max(low, shortest), min(high, longest)
    if spelling is Spelling.ANY_ESCAPE:
        spelling = json_spelling(term)
    low = low if low > term.least else 0
    return ScalarForm(
        text_of(term, spelling), spelling is not Spelling.BARE, low, high, is_format=is_format
    )
