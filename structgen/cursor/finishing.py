"""Short texts that finish a grammar from any position, for `close_on_limit`."""

from collections.abc import Iterable, Iterator, Mapping

from structgen.cfg.items import Automaton
from structgen.cfg.lexer import Ban, Symbol
from structgen.cfg.rules import Derivation
from structgen.cfg.stacks import Frame, Stacks, Way, way_from
from structgen.cursor.state import END, Signature, State, StateTable, Stretch
from structgen.cursor.tags.formats import Format
from structgen.lazy import lazy
from structgen.limits import tick
from structgen.regex.lexeme import Lex
from structgen.regex.terms import Term

_MAX_LENGTH = 1 << 20
_MAX_DETOURS = 200


class Spelled(State):
    """Not a position that an output reaches: it has only a completion, `text` and then `next`'s."""

    first = b""

    def __init__(self, text: bytes, following: State) -> None:
        self.text = text
        self.next = following

    def step(self, byte: int) -> None:
        return None

    def signature(self, table: StateTable) -> Signature:
        return (self,), None

    def stretch(self) -> Stretch | None:
        return self.text, self.next


class _Finishing(Spelled):
    """A way through the stack. It is spelled when it is first priced, one frame at a time."""

    def __init__(self, finisher: "Finisher", way: Way, ban: Ban, following: State) -> None:
        super().__init__(b"", following)
        self._finisher, self._way, self._ban = finisher, way, ban

    def stretch(self) -> Stretch | None:
        state = self._finisher.spell(self._way, self._ban, self.next)
        return (b"", state) if state else None


class Finisher:
    """`has_dead_ends` says that a terminal can ban the one that a rule has next."""

    def __init__(
        self,
        automaton: Automaton,
        stacks: Stacks,
        formats: Mapping[object, Format],
        has_dead_ends: bool,
    ) -> None:
        self._automaton = automaton
        self._lexer = automaton.lexer
        self._stacks = stacks
        self._formats = formats
        self._has_dead_ends = has_dead_ends
        self._states: dict[tuple[Way | bytes, Ban | None, State], State] = {}

    def forget(self) -> None:
        self._states = {}

    def best(self, readings: Iterable[tuple[Lex, Ban, Frame]], following: State) -> State | None:
        """For the reading that is nearest to the end."""
        ranked = sorted(readings, key=lambda each: len(each[0].shortest) + way_from(each[2]).length)
        return next(filter(None, (self.of(*each, following) for each in ranked)), None)

    def of(self, lex: Lex, ban: Ban, frame: Frame, following: State) -> State | None:
        """The end of the terminal at hand, and then the shortest way through the stack."""
        state = self._along(way_from(frame), ban, following)
        if state and self.may_block(ban) and not state.completion():
            state = self._detour(ban, frame, following)
        return state and self._after(lex.shortest, state)

    def may_block(self, ban: Ban) -> bool:
        """Whether the shortest way may need a terminal that cannot come after this ban."""
        return self._has_dead_ends or ban in self._blocking

    @lazy
    def _blocking(self) -> set[Ban]:
        """As a comment's ban is, where line ends are not ignored."""
        lexer = self._lexer
        return {s.ban for s in lexer.ignored if not all(map(s.ban.reaches, lexer.symbols()))}

    @lazy
    def most_bytes(self) -> float:
        """How many times longer than a way's `length` its text can be."""
        lexer, most = self._lexer, 1.0
        bans = [*lexer.bans.values(), *(symbol.ban for symbol in lexer.ignored)]
        for symbol in lexer.symbols():
            tick()
            if 0 < symbol.length <= _MAX_LENGTH:
                longest = max(len(ban.spell(symbol) or b"") for ban in bans)
                if (format := self._formats.get(symbol.leaf)) is not None:
                    completion = format.enter(END).completion()
                    longest += completion.length if completion else _MAX_LENGTH
                most = max(most, longest / symbol.length)
        return most

    def _after(self, text: bytes, state: State) -> State:
        if not text:
            return state
        found = self._states.get(key := (text, None, state))
        if found is None:
            found = self._states[key] = Spelled(text, state)
            self._automaton.size += 4 + len(text) // 4
        return found

    def _along(self, way: Way | None, ban: Ban, following: State) -> State | None:
        if way is None or not way.length:
            return following
        if way.length > _MAX_LENGTH:
            return None
        found = self._states.get(key := (way, ban, following))
        if found is None:
            found = self._states[key] = _Finishing(self, way, ban, following)
            self._automaton.size += 2
        return found

    def spell(self, way: Way, ban: Ban, following: State) -> State | None:
        """None if a terminal bans the next, and no ignored text can stand between."""
        texts, formats = [bytearray()], []
        for symbol in self._symbols(way.atoms):
            if (text := ban.spell(symbol)) is None:
                return None
            texts[-1] += text
            if not isinstance(symbol.leaf, Term):
                formats.append(self._formats[symbol.leaf])
                texts.append(bytearray())
            ban = symbol.ban
        if (state := self._along(way.rest, ban, following)) is None:
            return None
        while formats:
            state = formats.pop().enter(self._after(bytes(texts.pop()), state))
        return self._after(bytes(texts[0]), state)

    def _symbols(self, atoms: Derivation) -> Iterator[Symbol]:
        pending = [atoms]
        while pending:
            if isinstance(part := pending.pop(), tuple):
                pending += reversed(part)
            else:
                tick()
                yield self._lexer.symbol(part)

    def _detour(self, ban: Ban, frame: Frame, following: State) -> State | None:
        """A best-first search for a few terminals after which the shortest way can be spelled."""
        stacks, seen = self._stacks, {(ban, frame)}
        queue = [(0.0, b"", ban, frame)]
        while queue and len(seen) < _MAX_DETOURS:
            _, text, ban, frame = queue.pop()
            if (state := self._along(way_from(frame), ban, following)) and state.completion():
                return self._after(text, state)
            for ready in stacks.ready(frozenset((frame,))):
                for shift in ready.items.shifts(ban):
                    after = shift.symbol.ban, stacks.shifted(ready, shift)
                    if shift.matching and after not in seen:
                        seen.add(after)
                        longer = text + shift.matching.sample
                        queue.append((len(longer) + way_from(after[1]).length, longer, *after))
            queue.sort(key=lambda entry: -entry[0])
        return None
