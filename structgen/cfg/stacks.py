"""The graph-structured stack of a GLR parser. Equal stacks are one object, so that outputs which
reach the same place by different texts share all that is known about it.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from math import inf

from structgen.cfg.items import START, Automaton, Items, Shift
from structgen.cfg.rules import Derivation
from structgen.limits import tick

Frames = frozenset["Frame"]


@dataclass(eq=False, slots=True)
class Way:
    """A shortest way to the end of the text: some atoms, and then the `rest`."""

    length: float
    atoms: Derivation
    rest: "Way | None"


_ARRIVED = Way(0, (), None)
_NO_WAY = Way(inf, (), None)


class Frame:
    """The top of some stacks: items, and the frames in which their rules were called."""

    __slots__ = ("below", "items", "resumed", "ways")

    def __init__(self, items: Items, below: Frames) -> None:
        self.items = items
        self.below = below
        self.resumed: dict[frozenset[str], tuple[Frame, ...]] = {}
        self.ways: dict[str | None, Way] = {}  # after a rule that it called; None for from here


class Stacks:
    def __init__(self, automaton: Automaton) -> None:
        self._automaton = automaton
        self._frames: dict[tuple[Items, Frames], Frame] = {}
        self._ready: dict[Frames, Frames] = {}

    def forget(self) -> None:
        self._frames, self._ready = {}, {}

    def frame(self, items: Items, below: Frames) -> Frame:
        frame = self._frames.get((items, below))
        if frame is None:
            frame = self._frames[items, below] = Frame(items, below)
            self._automaton.size += 2 + len(below) // 8
        return frame

    def moved(self, frame: Frame, items: Items, called: bool) -> Frame:
        """The frame with other items or, if they are of rules that it `called`, one above it."""
        if called:
            return self.frame(items, frozenset((self.frame(frame.items.calls, frame.below),)))
        return self.frame(items, frame.below)

    def shifted(self, frame: Frame, shift: Shift) -> Frame:
        return self.moved(frame, frame.items.target(shift), shift.called)

    def resumed(self, caller: Frame, done: frozenset[str]) -> tuple[Frame, ...]:
        """The frames that go on once rules end which this one called."""
        found = caller.resumed.get(done)
        if found is None:
            pairs = zip(caller.items.resumed(done), (True, False), strict=True)
            found = tuple(
                self.moved(caller, items, on_top) for items, on_top in pairs if items.dots
            )
            caller.resumed[done] = found
        return found

    def ready(self, frames: Frames) -> Frames:
        """After all reductions: the frames that wait for a terminal."""
        found = self._ready.get(frames)
        if found is None:
            seen, pending = set(frames), list(frames)
            for frame in pending:
                tick()
                for caller in frame.below if (done := frame.items.done) else ():
                    for each in self.resumed(caller, done):
                        if each not in seen:
                            seen.add(each)
                            pending.append(each)
            waiting = (self.frame(f.items.open, f.below) for f in pending if f.items.open.dots)
            found = self._ready[frames] = self.merged(waiting)
            self._automaton.size += 2 + len(found) // 8
        return found

    def merged(self, frames: Iterable[Frame]) -> Frames:
        """The same stacks, with no two frames alike in their items. This bounds their number."""
        if len(frames := frozenset(frames)) < 2:
            return frames
        by_below: dict[Frames, list[Items]] = {}
        for frame in frames:
            by_below.setdefault(frame.below, []).append(frame.items)
        by_items: dict[Items, Frames] = {}
        for below, (items, *more) in by_below.items():
            if more:
                items = self._automaton.items(items.dots.union(*[each.dots for each in more]))
            by_items[items] = by_items[items] | below if items in by_items else below
        return frozenset([self.frame(items, below) for items, below in by_items.items()])


def way_from(frame: Frame, done: str | None = None) -> Way:
    """From the frame's items or, given `done`, from the end of a rule that they called."""
    pending = [(frame, done)]
    while done not in frame.ways:
        tick()
        top, name = pending[-1]
        endings = top.items.endings if name is None else top.items.returns(name)
        if missing := [(f, rule) for rule in endings for f in top.below if rule not in f.ways]:
            pending += missing
            continue
        best = _NO_WAY
        for rule, (length, atoms) in endings.items():
            for rest in [_ARRIVED] if rule == START else [f.ways[rule] for f in top.below]:
                if length + rest.length < best.length:
                    best = Way(length + rest.length, atoms, rest) if length else rest
        top.ways[name] = best
        pending.pop()
    return frame.ways[done]
