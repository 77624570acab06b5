"""A `Track` whose matcher is in a worker: the host's end, and the worker's."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, final
from weakref import WeakSet, WeakValueDictionary

from structgen.backend import registry
from structgen.constraint import Constraint
from structgen.errors import ConstraintError
from structgen.grammar import Grammar
from structgen.grammar.compiler import Compiler
from structgen.grammar.positions.compiled import CursorGrammar
from structgen.grammar.warm_up import warm_up
from structgen.limits import Late, Limits, once
from structgen.runtime.track import Encode, LocalTrack, Opened, Position, Step, Steps, Terms, Track
from structgen.runtime.workers.main import Worker
from structgen.runtime.workers.messages import Open
from structgen.runtime.workers.pool import Pool, Seat
from structgen.runtime.workers.tasks import Task
from structgen.vocabulary import Vocabulary
from structgen.vocabulary.mask import Mask

# After a late answer, a track is not waited for during so many steps: at first, and at most.
# The number doubles each time, unless the answers have come in time for as many as the most.
_FIRST_DISTRUST, _MOST_DISTRUST = 2, 32
# The most that a compile which is harmless to a host takes: in all, and between two ticks.
_HARMLESS_SECONDS, _HARMLESS_TURN_SECONDS = 1.0, 0.1

# How many of the worker's steps to keep, the steps after those, and a method with its arguments.
# The usual question is a list of steps alone, which asks for the position after them.
_Question = tuple[int, Steps, str, tuple[Any, ...]]


class Compiled(NamedTuple):
    """One that `suits_host` has steps that can become lookups, and a compile that is harmless."""

    is_new: bool
    suits_host: bool


class _Asked:
    """A position that has been asked for, and those that steps lead to from it."""

    __slots__ = ("after", "asked_of", "known", "position")

    def __init__(self, asked_of: int = 0) -> None:
        self.after: dict[Step, _Asked] | None = None
        self.asked_of = asked_of  # the seat's number then
        self.known = False
        self.position: Position | None = None


@final
class RemoteTrack(Seat, Track):
    """A method that lacks its answer asks the worker, and raises `Late`."""

    def __init__(
        self, terms: Terms, pool: Pool, limits: Limits, on_compiled: Callable[[Compiled], None]
    ) -> None:
        Seat.__init__(self, hash(terms.constraint))
        Track.__init__(self)
        self.terms = terms
        self._pool = pool
        self._limits = limits
        self._on_compiled = on_compiled
        self._here = _Asked()
        self._sent = 0  # how many of the steps the worker has
        self._has_rewound = False  # It has others after those.
        self._answers: dict[tuple[str, tuple[Any, ...]], Any] = {}  # at the present position
        self._error: Exception | None = None
        self._distrust = self._trusted_from = 0

    @property
    def is_prompt(self) -> bool:
        """Whether its answers have lately come in time."""
        return len(self.steps) >= self._trusted_from

    def note_late(self) -> None:
        if len(self.steps) >= self._trusted_from + _MOST_DISTRUST or not self._distrust:
            self._distrust = _FIRST_DISTRUST
        elif self.is_prompt:
            self._distrust = min(2 * self._distrust, _MOST_DISTRUST)
        self._trusted_from = len(self.steps) + self._distrust

    def opened(self) -> Opened:
        self.look()
        opened: Opened = self._call("opened")
        return opened

    def position(self, ahead: Steps = ()) -> Position | None:
        node = self._nodes(ahead)[-1]
        if not node.known:
            self.look(ahead)
            raise self._error or Late
        return node.position

    def look(self, ahead: Steps = ()) -> list[Mask]:
        nodes, masks = self._nodes(ahead), []
        for index, node in enumerate(nodes):
            if node.position and not node.position.mask.empty:
                masks.append(node.position.mask)
            elif node.known:
                break
            else:
                number = self.number if self.worker else -1
                while index < len(nodes) and nodes[index].asked_of == number:
                    index += 1
                if index < len(nodes):
                    self._ask("positions", (ahead, index), nodes[index:])
                    for asked in nodes[index:]:
                        asked.asked_of = self.number
                break
        return masks

    def follow(self, token_id: int) -> bool:
        here, steps = self._here, self.steps
        position = here.position
        if (
            position is None
            or self._error
            or (position.complete and token_id in self.terms.end_ids)
        ):
            return False
        still = position.still
        if still and len(steps) < position.until and token_id in still and not self._answers:
            steps.append(token_id)
            return True
        if token_id not in position.mask:
            return False
        if here.after or self._answers or not self.worker or self._has_rewound:
            self._move(token_id)
            self.look()
            return True
        steps.append(token_id)
        self._here, self.mask = _Asked(self.number), None
        self._pool.ask(self, steps[self._sent :], self._here)
        self._sent = len(steps)
        return True

    def follow_all(self, token_ids: Sequence[int]) -> bool:
        """`follow` for accepted drafts and the token after them. It asks for nothing."""
        *drafts, last = token_ids
        position = self._nodes(tuple(drafts))[-1].position
        if (
            position is None
            or self._error
            or last in self.terms.end_ids
            or last not in position.mask
        ):
            return False
        self.assume((*drafts, last))
        return True

    def advance(self, step: Step) -> bool:
        """Without a mask to judge it by, the step is left for the worker to reject."""
        if self._error:
            raise self._error
        if self.mask is not None and isinstance(step, int) and step not in self.mask:
            return False
        self._move(step)
        return True

    def assume(self, steps: Steps) -> None:
        for step in steps:
            self._move(step)

    def rewind(self, num_steps: int) -> None:
        del self.steps[num_steps:]
        self._has_rewound |= num_steps < self._sent
        self._sent = min(self._sent, num_steps)
        self._here, self.mask, self._answers = _Asked(), None, {}

    def accepted(self, texts: tuple[bytes, ...]) -> list[bool]:
        verdicts: list[bool] = self._call("accepted", texts)
        return verdicts

    def first_complete(self, step: Step, cuts: tuple[int, ...]) -> int | None:
        cut: int | None = self._call("first_complete", step, cuts)
        return cut

    def steered_values(self, ahead: Steps) -> tuple[str, ...]:
        pointers: tuple[str, ...] = self._call("steered_values", ahead)
        return pointers

    def opening(self, question: _Question) -> Open:
        make = partial(_Served, self.terms, tuple(self.steps))
        return Open(make, self._limits.compile_seconds, (len(self.steps), (), *question[2:]))

    def receive(self, note: Any, answer: Any, masks: Mapping[int, Mask]) -> None:
        if type(note) is _Asked:
            note.known, note.position = True, (position := _read(answer, masks))
            if note is self._here and not position.mask.empty:
                self.mask = position.mask
            return
        compiled, answer = answer
        if compiled:
            self._on_compiled(compiled)
        if type(note) is not list:
            note[0][note[1]] = answer
            return
        for index, node in enumerate(note):
            node.known = True
            if index < len(answer):
                node.position = _read(answer[index], masks)
        self._show_mask()

    def fail(self, error: Exception) -> None:
        self._error, self.mask = error, None

    def _nodes(self, ahead: Steps) -> list[_Asked]:
        nodes = [node := self._here]
        for count, step in enumerate(ahead, len(self.steps)):
            if not _stays(node.position, step, count):
                after = node.after = node.after or {}
                node = after.get(step) or after.setdefault(step, _Asked())
            nodes.append(node)
        return nodes

    def _move(self, step: Step) -> None:
        if not _stays(self._here.position, step, len(self.steps)):
            after = self._here.after
            self._here = (after and after.get(step)) or _Asked()
        self.steps.append(step)
        if self._answers:
            self._answers = {}
        self._show_mask()

    def _show_mask(self) -> None:
        position = self._here.position
        self.mask = position.mask if position and not position.mask.empty else None

    def _call(self, method: str, *arguments: Any) -> Any:
        key = (method, arguments)
        if (answer := self._answers.get(key, self)) is not self and answer is not Late:
            return answer
        if answer is self or not self.pending:
            self._answers[key] = Late
            self._ask(method, arguments, (self._answers, key))
        raise self._error or Late

    def _ask(self, method: str, arguments: tuple[Any, ...], note: Any) -> None:
        if self._error is None:
            sent, self._sent, self._has_rewound = self._sent, len(self.steps), False
            self._pool.ask(self, (sent, tuple(self.steps[sent:]), method, arguments), note)


def _stays(position: Position | None, step: Step, count: int) -> bool:
    """Whether a step that comes after so many others leads to the same position."""
    if position is None or position.still is None or count >= position.until:
        return False
    return (
        type(step) is int and 0 <= step < 32 * position.still.num_words and step in position.still
    )


def _read(answer: tuple[Any, ...], masks: Mapping[int, Mask]) -> Position:
    mask_id, complete, steered, forced, still_id, *rest = answer
    return Position(masks[mask_id], complete, steered, forced, masks.get(still_id), *rest)


class _Compile:
    """The outcome of one compile, for all the requests that wait for it."""

    def __init__(self) -> None:
        self.outcome: dict[None, Grammar | ConstraintError] = {}


class Context:
    """What a host's workers share. Those of no group have the default backend, and no other."""

    def __init__(
        self, vocabulary: Vocabulary, limits: Limits, encode: Encode | None, group: str
    ) -> None:
        self.limits = limits
        self.cache_bytes = 0 if group else limits.grammar_cache_bytes + limits.mask_cache_bytes
        self.encode = encode
        self.group = group
        self.compiler = Compiler(vocabulary, limits, in_process=True)
        self._compiles: WeakValueDictionary[Constraint, _Compile] = WeakValueDictionary()
        self._for_the_host: WeakSet[Grammar] = WeakSet()
        if group:
            self.compiler.pool.preload(group)
        else:
            warm_up(self.compiler)
            registry.seal()

    def compile(self, constraint: Constraint, task: Task) -> tuple[Grammar, Compiled]:
        shared, is_new = self._compiles.setdefault(constraint, _Compile()), False

        def run() -> Grammar | ConstraintError:
            nonlocal is_new
            is_new = constraint not in self.compiler.cache
            try:
                grammar = shared.outcome[None] = self.compiler.compile(constraint, task)
                task.check()
            except ConstraintError as error:
                if task.cancelled:  # The next that waits takes over.
                    raise
                return shared.outcome.setdefault(None, copy.copy(error))
            harmless = task.used < _HARMLESS_SECONDS and task.longest_turn < _HARMLESS_TURN_SECONDS
            if is_new and harmless and isinstance(grammar.compiled, CursorGrammar):
                self._for_the_host.add(grammar)
            return grammar

        result = once(shared.outcome, None, run)
        if isinstance(result, ConstraintError):
            raise copy.copy(result)
        return result, Compiled(is_new, not self.group and result in self._for_the_host)


class _Served:
    """The worker's end of a `RemoteTrack`."""

    def __init__(self, terms: Terms, steps: Steps, worker: Worker, task: Task) -> None:
        context: Context = worker.context
        compiler, self._outbox = context.compiler, worker.outbox
        self._compiled: Compiled | None
        grammar, self._compiled = context.compile(terms.constraint, task)
        self._track = LocalTrack(grammar, terms, compiler.pool.vocabulary, context.encode)
        self._track.tells_still = True
        self._track.assume(steps)
        self._opened = self._track.opened()  # It replays the steps, under the compile's limit.

    def __call__(self, question: _Question | list[Step]) -> tuple[Any, ...]:
        if isinstance(question, list):
            for step in question:
                if not self._track.advance(step):
                    raise RuntimeError(f"the grammar rejects {step!r}, which it allowed")
            position = self._track.position()
            assert position is not None
            return self._written(position)
        keep, steps, method, arguments = question
        track = self._track
        if keep < len(track.steps):
            track.rewind(keep)
        track.assume(steps)
        if method == "positions":
            answer: Any = self._positions(*arguments)
        else:
            answer = self._opened if method == "opened" else getattr(track, method)(*arguments)
        compiled, self._compiled = self._compiled, None
        return compiled, answer

    def _positions(self, ahead: Steps, first: int) -> list[tuple[Any, ...]]:
        """After the `first` of the steps ahead, and after each further one that fits."""
        found = []
        for count in range(first, len(ahead) + 1):
            if (position := self._track.position(ahead[:count])) is None:
                break
            found.append(position)
        return [self._written(each) for each in found]

    def _written(self, position: Position) -> tuple[Any, ...]:
        mask, complete, steered, forced, still, *rest = position
        mask_id = self._outbox.mask_id
        return mask_id(mask), complete, steered, forced, mask_id(still) if still else -1, *rest
