"""The positions in a context-free grammar: a GLR parser that takes one byte at a time.

There is no separate lexer pass. Every terminal that the parser expects runs as a thread, and may
end wherever it matches, so no reading of the text is lost. Equal positions are one object, which
remembers where each byte leads.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import reduce
from math import inf
from operator import or_
from typing import Any

from structgen.cfg.items import Automaton
from structgen.cfg.lexer import ENDED, Ban, Lexer, Opaque, Symbol
from structgen.cfg.stacks import Frame, Frames, Stacks
from structgen.cfg.syntax import Cfg
from structgen.cursor.finishing import Finisher
from structgen.cursor.state import Signature, State, StateTable, Stretch, union
from structgen.cursor.tags.formats import Before, Format
from structgen.lazy import lazy
from structgen.limits import tick
from structgen.regex.lexeme import Lex
from structgen.regex.spellings import AnySpelling

# A terminal's state, what it will ban once it ends, and the stacks with that terminal shifted.
Thread = tuple[Lex, Ban, Frames]

_MAX_SIZE = 200_000  # objects that are built with no mask in between, which would count them
_MAX_END_TOKENS = 4  # in a row, that the output may leave out


class Parser(Format):
    """A whole grammar. Its tables are caches: `forget` drops them, and positions stay valid."""

    def __init__(
        self,
        cfg: Cfg,
        format_of: Callable[[Opaque], Format],
        *,
        spelling: AnySpelling,
        banned: bytes,
    ) -> None:
        self.formats: dict[object, Format] = {}

        def length_of(leaf: Opaque) -> float:
            self.formats[leaf] = format_of(leaf)
            return self.formats[leaf].cost

        self.lexer = Lexer(cfg.ignored, spelling, length_of)
        self.automaton = Automaton(cfg.rules, self.lexer)
        self.stacks = Stacks(self.automaton)
        self.finisher = Finisher(self.automaton, self.stacks, self.formats, cfg.has_dead_ends)
        self.banned = banned
        self.summaries: dict[int, dict[Any, Any]] = {}  # for whoever computes the masks
        self._positions: dict[tuple[frozenset[Thread], bytes], Position] = {}
        self._start: Position | None = None
        self.cost = self.automaton.length
        self.nullable = not self.cost
        self.ends = self.nullable or (bool(self.formats) and self.cost < inf and self.start().ends)

    def forget(self) -> None:
        self.summaries, self._positions, self._start = {}, {}, None
        for tables in (self.automaton, self.stacks, self.finisher):
            tables.forget()

    @lazy
    def first(self) -> int:
        """A bit for each byte that any terminal may start with."""
        symbols = (*self.lexer.symbols(), *self.lexer.ignored)
        return reduce(or_, [symbol.first_bytes for symbol in symbols], 0)

    def start(self) -> "Position":
        if self._start is None:
            self._start = self.after_leaf(self.stacks.frame(self.automaton.start(), frozenset()))
        return self._start

    def after_leaf(self, frame: Frame) -> "Position":
        return self.position([(ENDED, self.lexer.no_ban, frozenset((frame,)))])

    def position(self, threads: Iterable[Thread], seen: bytes = b"") -> "Position":
        key = (frozenset(threads), seen)
        position = self._positions.get(key)
        if position is None:
            if self.automaton.size > _MAX_SIZE:
                self.automaton.size = 0
                self.forget()
            position = self._positions[key] = Position(self, *key)
            self.automaton.size += 3 + len(key[0])
        return position

    def starts(self, following: State) -> State | None:
        return self.start().starts(following)

    def cheapest(self, following: State) -> State | None:
        return self.start().cheapest(following)


class Position(Format):
    """The rest of the grammar after some text. `seen` is the longest end of that text which
    begins the parser's `banned` text.
    """

    def __init__(self, parser: Parser, threads: frozenset[Thread], seen: bytes) -> None:
        self.parser = parser
        self.threads = threads
        self.seen = seen
        self.moves: dict[int, Position | None] = {}

    @lazy
    def ready(self) -> list[tuple[Ban, Frame]]:
        """The frames that wait for a terminal, after each thread that may end here."""
        ended: dict[Ban, Frames] = {}
        for lex, ban, frames in self.threads:
            if lex.accepting:
                ended[ban] = ended[ban] | frames if ban in ended else frames
        ready = self.parser.stacks.ready
        return [(ban, frame) for ban, frames in ended.items() for frame in ready(frames)]

    @lazy
    def nullable(self) -> bool:
        return any(not frame.below and frame.items.may_end for _, frame in self.ready)

    @lazy
    def ends(self) -> bool:
        return self._ends_within(_MAX_END_TOKENS)

    def _ends_within(self, count: int) -> bool:
        leaves = self.leaves if count else ()
        return self.nullable or any(f.ends and rest._ends_within(count - 1) for f, rest in leaves)

    @lazy
    def leaves(self) -> list[tuple[Format, "Position"]]:
        """The tokens and JSON values that may come next, each with the position after it."""
        parser, found = self.parser, dict[Symbol, list[Frame]]()
        for ban, frame in self.ready if parser.formats else ():
            for shift in frame.items.leaves(ban):
                if shift.symbol.leaf in parser.formats:
                    found.setdefault(shift.symbol, []).append(parser.stacks.shifted(frame, shift))
        return [
            (
                parser.formats[symbol.leaf],
                parser.position([(ENDED, symbol.ban, parser.stacks.merged(frames))]),
            )
            for symbol, frames in found.items()
        ]

    def step(self, byte: int) -> "Position | None":
        if byte not in self.moves:
            self.moves[byte] = self._move(byte)
            self.parser.automaton.size += not len(self.moves) % 8
        return self.moves[byte]

    def _move(self, byte: int) -> "Position | None":
        tick()
        parser, seen = self.parser, self.seen
        if parser.banned:
            seen += bytes((byte,))
            while not parser.banned.startswith(seen):
                seen = seen[1:]
            if seen == parser.banned:
                return None
        found: dict[tuple[Lex, Ban], list[Frame]] = {}
        for lex, ban, frames in self.threads:
            if following := lex.step(byte):
                found.setdefault((following, ban), []).extend(frames)
        bit, stacks = 1 << byte, parser.stacks
        for ban, frame in self.ready:
            for shift in frame.items.shifts(ban) if frame.items.first(ban) & bit else ():
                symbol, matching = shift.symbol, shift.matching
                if matching and matching.first & bit and (lex_ := matching.lexeme.start.step(byte)):
                    found.setdefault((lex_, symbol.ban), []).append(stacks.shifted(frame, shift))
        threads = [(lex, ban, stacks.merged(frames)) for (lex, ban), frames in found.items()]
        return parser.position(threads, seen) if threads else None

    @lazy
    def first(self) -> bytes:
        """At least the bytes that `step` takes."""
        bits = 0
        for ban, frame in self.ready:
            bits |= frame.items.first(ban)
        going_on = {byte for lex, _, _ in self.threads for byte in lex.first}
        return bytes(going_on.union(byte for byte in range(bits.bit_length()) if bits >> byte & 1))

    def starts(self, following: State) -> State | None:
        state = InGrammar(self, following)
        if not self.parser.formats:
            return state
        return union([state, *(f.starts(rest.enter(following)) for f, rest in self.leaves)])

    def cheapest(self, following: State) -> State:
        return InGrammar(self, following)


class InGrammar(State):
    """The readings in which the next byte belongs to a terminal.

    Those in which it belongs to a JSON value, or to what follows the grammar, are the other
    parses of the `Before` that each step leads to.
    """

    feeds_runs = True

    def __init__(self, position: Position, following: State) -> None:
        self.position = position
        self.next = following

    @property
    def first(self) -> bytes:
        return self.position.first

    def step(self, byte: int) -> State | None:
        position = self.position.step(byte)
        return Before(position, self.next) if position else None

    def feed(self, data: bytes) -> State | None:
        if not data:
            return self
        position, leaving = self.position, self.next.first_bytes
        if position.parser.formats or len(data.translate(None, leaving)) < len(data):
            state: State | None = self
            for byte in data:
                state = state and state.step(byte)
            return state
        for byte in data:
            if (following := position.moves.get(byte) or position.step(byte)) is None:
                return None
            position = following
        return Before(position, self.next)

    def take_marker(self, name: bytes) -> State | None:
        is_value = self.position.parser.lexer.escaped
        return None if is_value else self.feed(name)

    def local(self) -> Hashable:
        return InGrammar, self.position

    def followed_by(self, following: State) -> State:
        return InGrammar(self.position, following)

    def signature(self, table: StateTable) -> Signature:
        return (InGrammar, self.position, table.key(self.next)), self.next.detail

    def stretch(self) -> Stretch | None:
        state = self.position.parser.finisher.best(self._readings(), self.next)
        return (b"", state) if state else None

    def _readings(self) -> Iterator[tuple[Lex, Ban, Frame]]:
        return ((lex, ban, f) for lex, ban, frames in self.position.threads for f in frames)
