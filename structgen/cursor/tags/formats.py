"""The tree of a tag: literals, sequences, choices and loops, and the states in them.

Formats are immutable, and hold nothing of one output. Build them with `literal`, `sequence`,
`choice` and `repeat`, which keep the tree small. The other leaves are in `spans`, `tokens`,
`values` and `markup`.
"""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from math import inf

from structgen.cursor.state import END, Signature, State, StateTable, Stretch, union
from structgen.cursor.tags.views import Viewable, Viewer, below
from structgen.cursor.words import Word
from structgen.lazy import lazy
from structgen.regex import terms
from structgen.regex.terms import Term
from structgen.schema.forms import Entries

_FEW_LITERALS = 32  # More are too slow to list at each step.


class Format:
    cost: float = inf  # about the bytes of its shortest text; infinite if it has none
    nullable = False  # it matches the empty text
    ends = False  # it does, or it is an end-of-sequence token, so the output may end before it
    in_markup = False  # it is an array or object whose `cost` leaves out the markup's bytes

    @abstractmethod
    def starts(self, following: State) -> State | None:
        """Its readings that take a byte or a token. Leaving out the empty one ends every loop."""

    def enter(self, following: State) -> State:
        """The state before it."""
        return Before(self, following)

    def cheapest(self, following: State) -> State | None:
        """Its shortest reading alone, as a state that is nearer the end than `Before` is."""
        return self.starts(following)

    def as_term(self) -> Term | None:
        """The same texts, if it is made of nothing but literals and plain regexes."""
        return None

    def parts(self) -> Iterable[tuple[Hashable, float]] | None:
        """The formats, nodes and forms in it, each with the most bytes that going into it adds to
        the shortest way to the end. None if that is not known, which only makes closing slower.
        """
        return None


class Before(Viewable):
    """Before a format, which is looked into only when the output gets here."""

    feeds_runs = True

    def __init__(self, format: Format, following: State) -> None:
        self.format = format
        self.next = following
        if following.complete and format.ends:
            self.complete = True

    @lazy
    def inside(self) -> State | None:
        state = self.format.starts(self.next)
        return union((state, self.next)) if self.format.nullable else state

    @property
    def first(self) -> Iterable[int]:
        return self.inside.first if self.inside else ()

    def step(self, byte: int) -> State | None:
        return self.inside and self.inside.step(byte)

    def feed(self, data: bytes) -> State | None:
        return self.inside and self.inside.feed(data) if data else self

    def parses(self) -> Iterable[State]:
        return self.inside.parses() if self.inside else ()

    def local(self) -> Hashable:
        return Before, self.format

    def followed_by(self, following: State) -> State:
        return Before(self.format, following)

    def signature(self, table: StateTable) -> Signature:
        own = Before, self.format, table.key(self.next)
        return self.signed(table, own, below(self.next, table))

    def look(self, viewer: Viewer) -> int | None:
        return viewer.of(self.inside)

    def stretch(self) -> Stretch | None:
        if self.complete:
            return b"", END
        state = self.next if self.format.nullable else self.format.cheapest(self.next)
        return (b"", state) if state else None


class _Empty(Format):
    cost = 0
    nullable = ends = True

    def starts(self, following: State) -> None:
        return None

    def enter(self, following: State) -> State:
        return following

    def as_term(self) -> Term:
        return terms.EMPTY

    def parts(self) -> Iterable[tuple[Hashable, float]]:
        return ()


class _Nothing(Format):
    def starts(self, following: State) -> None:
        return None


EMPTY = _Empty()
NOTHING = _Nothing()


class Literals(Format):
    """One of some fixed texts, each with what comes after it. None is the start of another."""

    def __init__(self, options: Sequence[tuple[bytes, Format]]) -> None:
        self.options = options
        if len(options) == 1:
            self.cost = len(options[0][0]) + options[0][1].cost
        else:
            self.cost = min([len(text) + rest.cost for text, rest in options])

    @lazy
    def entries(self) -> Entries:
        return [(text, index) for index, (text, _) in enumerate(self.options)]

    def starts(self, following: State) -> State:
        return InLiteral(self, self.entries, following)

    def enter(self, following: State) -> State:
        return self.starts(following)

    def after(self, index: int, following: State) -> State | None:
        return self.options[index][1].enter(following)

    def cost_after(self, index: int) -> float:
        return self.options[index][1].cost

    def parts(self) -> Iterable[tuple[Hashable, float]]:
        if len(self.options) == 1:
            return ((self.options[0][1], 0),)
        return ((rest, len(text) + rest.cost) for text, rest in self.options)

    def as_term(self) -> Term | None:
        rests = _terms(rest for _, rest in self.options)
        texts = (terms.words([text.decode()]) for text, _ in self.options)
        return terms.alt(map(terms.cat, texts, rests)) if rests else None


class InLiteral(Word, Viewable):
    source: Literals

    def finish(self, index: int) -> State | None:
        return self.source.after(index, self.next)

    def cost(self, entry: tuple[bytes, int]) -> float:
        return len(entry[0]) + self.source.cost_after(entry[1])

    def take_marker(self, name: bytes) -> State | None:
        return self.feed(name)

    def local(self) -> Hashable:
        return self.source, self.start, self.depth

    def signature(self, table: StateTable) -> Signature:
        return self.signed(table, super().signature(table)[0], below(self.next, table))

    def look(self, viewer: Viewer) -> tuple[Hashable, ...] | None:
        if self.end - self.start > _FEW_LITERALS:
            return None
        views: list[Hashable] = [InLiteral]
        for text, index in self.entries[self.start : self.end]:
            if (seen := viewer.reach[rest := text[self.depth :]]) is not None:
                views += [seen] * (seen != views[-1])
            elif (after := viewer.of(self.finish(index))) is None:
                return None
            else:
                views.append((rest, after))
        return tuple(views)

    def followed_by(self, following: State) -> State:
        return InLiteral(self.source, self.entries, following, self.start, self.end, self.depth)


class EndMarker(Format):
    """The name of an end-of-sequence token. Where it comes last, that token ends the output."""

    ends = True

    def __init__(self, name: bytes) -> None:
        self._spelled = literal(name)
        self.cost = len(name)

    def starts(self, following: State) -> State | None:
        return self._spelled.starts(following)

    def parts(self) -> Iterable[tuple[Hashable, float]]:
        return ((self._spelled, self.cost),)


class _Pair(Format):
    def __init__(self, head: Format, tail: Format) -> None:
        self.head, self.tail = head, tail
        self.cost = head.cost + tail.cost
        self.nullable = head.nullable and tail.nullable
        self.ends = head.ends and tail.ends

    def starts(self, following: State) -> State | None:
        states: list[State | None] = []
        rest: Format = self
        while isinstance(rest, _Pair):
            states.append(rest.head.starts(rest.tail.enter(following)))
            rest = rest.tail if rest.head.nullable else NOTHING
        return union([*states, rest.starts(following)])

    def cheapest(self, following: State) -> State:
        return self.head.enter(self.tail.enter(following))

    def parts(self) -> Iterable[tuple[Hashable, float]]:
        return (self.head, 0), (self.tail, 0)

    def as_term(self) -> Term | None:
        return terms.cat(*parts) if (parts := _terms((self.head, self.tail))) else None


class _Choice(Format):
    def __init__(self, options: Sequence[Format]) -> None:
        self.options = options
        self.cost = min(option.cost for option in options)
        self.nullable = any(option.nullable for option in options)
        self.ends = any(option.ends for option in options)

    def starts(self, following: State) -> State | None:
        return union([option.starts(following) for option in self.options])

    def cheapest(self, following: State) -> State:
        return min(self.options, key=lambda option: option.cost).enter(following)

    def parts(self) -> Iterable[tuple[Hashable, float]]:
        return ((option, option.cost) for option in self.options)

    def as_term(self) -> Term | None:
        return terms.alt(parts) if (parts := _terms(self.options)) else None


class _Repeat(Format):
    def __init__(self, content: Format, low: int, high: float) -> None:
        self.content, self.low, self.high = content, low, high
        self.cost = low * content.cost
        self.nullable = low == 0
        self.ends = low == 0 or (low == 1 and content.ends)

    @lazy
    def _rest(self) -> Format:
        if (self.low, self.high) == (0, inf):
            return self
        return repeat(self.content, max(self.low - 1, 0), self.high - 1)

    def starts(self, following: State) -> State | None:
        return self.content.starts(self._rest.enter(following))

    def cheapest(self, following: State) -> State:
        return self.content.enter(self._rest.enter(following))

    def parts(self) -> Iterable[tuple[Hashable, float]]:
        return ((self.content, self.content.cost),)

    def as_term(self) -> Term | None:
        return terms.repeat(part, self.low, self.high) if (part := self.content.as_term()) else None


class Deferred(Format):
    """A format that is built only when an output gets there. It matches no empty text."""

    def __init__(self, build: Callable[[], Format], cost: float) -> None:
        self._build = build
        self.cost = cost

    @lazy
    def _format(self) -> Format:
        return self._build()

    def starts(self, following: State) -> State | None:
        return self._format.starts(following)

    def enter(self, following: State) -> State:
        return self._format.enter(following)

    def cheapest(self, following: State) -> State | None:
        return self._format.cheapest(following)

    def parts(self) -> Iterable[tuple[Hashable, float]]:
        return ((self._format, 0),)


def _terms(formats: Iterable[Format]) -> list[Term]:
    """Empty unless each has one."""
    found = []
    for format in formats:
        if (term := format.as_term()) is None:
            return []
        found.append(term)
    return found


def literal(text: bytes) -> Format:
    return Literals(((text, EMPTY),)) if text else EMPTY


def sequence(*parts: Format) -> Format:
    result: Format = EMPTY
    for head in reversed(parts):
        result = _prepend(head, result)
    return result


def _prepend(head: Format, tail: Format) -> Format:
    if head is EMPTY or tail is NOTHING:
        return tail
    if tail is EMPTY or head is NOTHING:
        return head
    if type(head) is not Literals or len(head.options) > 1:
        return _Pair(head, tail)
    text, rest = head.options[0]
    if rest is EMPTY and type(tail) is Literals and len(tail.options) == 1:
        return Literals(((text + tail.options[0][0], tail.options[0][1]),))
    return Literals(((text, tail if rest is EMPTY else _Pair(rest, tail)),))


def choice(options: Iterable[Format]) -> Format:
    """Options that open with a literal share one state until their texts part."""
    others: list[Format] = []
    rests: dict[bytes, list[Format]] = {}
    for option in dict.fromkeys(options):
        if type(option) is Literals:
            for text, rest in option.options:
                rests.setdefault(text, []).append(rest)
        elif option is not NOTHING:
            others.append(option)
    # A text goes one layer above the longest that it starts with.
    layers: list[list[tuple[bytes, Format]]] = []
    starts: list[bytes] = []
    for text in sorted(rests):
        while starts and not text.startswith(starts[-1]):
            starts.pop()
        if len(layers) == len(starts):
            layers.append([])
        alike = rests[text]
        layers[len(starts)].append((text, _Choice(alike) if len(alike) > 1 else alike[0]))
        starts.append(text)
    others += map(Literals, layers)
    return _Choice(others) if len(others) > 1 else others[0] if others else NOTHING


def repeat(content: Format, low: int, high: float) -> Format:
    if content is NOTHING:
        return NOTHING if low else EMPTY
    if content is EMPTY or high == 0:
        return EMPTY
    return content if low == high == 1 else _Repeat(content, 0 if content.nullable else low, high)


def optional(content: Format) -> Format:
    return repeat(content, 0, 1)
