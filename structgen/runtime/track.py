"""A request's answer on its grammar. This is the part of a request that may run in a worker.

A track is a function of its `Terms` and its steps, so it can be built again anywhere.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from structgen.constraint import Constraint
from structgen.cursor.state import END, State
from structgen.errors import ConstraintError
from structgen.grammar import Grammar, Matcher
from structgen.limits import tick
from structgen.vocabulary import Vocabulary
from structgen.vocabulary.mask import Mask

Encode = Callable[[str], list[int]]
# A token, or bytes that are only part of one. A first step of -n takes n tokens off the budget.
Step = int | bytes
Steps = tuple[Step, ...]


class Terms(NamedTuple):
    """`reserved` tokens of the budget go to the end of reasoning."""

    constraint: Constraint
    max_tokens: int | None = None
    end_ids: frozenset[int] = frozenset()
    max_forced: int = 0
    reserved: int = 0


class Opened(NamedTuple):
    """`closing_tokens` is a budget in which the answer can be closed, or 0 if it is not closed."""

    warnings: tuple[str, ...] = ()
    special_tokens: Mapping[int, bytes] = {}
    closing_tokens: int = 0


class Position(NamedTuple):
    """`steered` says whether an output that ends here has been steered by `close_on_limit`."""

    mask: Mask
    complete: bool
    steered: bool = False
    forced: Sequence[int] = ()


class Track:
    """This one is for a request with no constraint, and allows `everything`.

    In the others, any method but `follow` and `assume` may raise `Late`, and has then changed
    nothing. `ahead` are steps beyond those taken, which need not be taken later. `mask` is that of
    the present position, if it is known.
    """

    def __init__(self, everything: Mask | None = None) -> None:
        self.steps: list[Step] = []
        self.mask = everything

    def opened(self) -> Opened:
        """Raises `ConstraintError` for a refusal."""
        return Opened()

    def position(self, ahead: Steps = ()) -> Position | None:
        """None if the grammar rejects the steps."""
        return None if self.mask is None else Position(self.mask, True)

    def look(self, ahead: Steps = ()) -> list[Mask]:
        """The masks here and after each step, as far as known. A worker starts on the rest."""
        return []

    def follow(self, token_id: int) -> bool:
        """Take a token that is no end id, if that is a lookup. False leaves it to `advance`."""
        return False

    def advance(self, step: Step) -> bool:
        self.assume((step,))
        return True

    def assume(self, steps: Steps) -> None:
        """Take steps that are known to fit."""
        self.steps += steps

    def rewind(self, num_steps: int) -> None:
        """Keep only the first so many steps."""
        del self.steps[num_steps:]

    def accepted(self, texts: tuple[bytes, ...]) -> list[bool]:
        """Whether each text may come next."""
        return [True] * len(texts)

    def first_complete(self, step: Step, cuts: tuple[int, ...]) -> int | None:
        """The first cut at which the text is complete, and not steered. A cut is a number of
        bytes off the end of the text with the step.
        """
        return cuts[0]

    def steered_values(self, ahead: Steps) -> tuple[str, ...]:
        return ()


class LocalTrack(Track):
    """A `Track` on a matcher, which catches up with the steps only when there is work to do."""

    def __init__(
        self, grammar: Grammar, terms: Terms, vocabulary: Vocabulary, encode: Encode | None = None
    ) -> None:
        super().__init__()
        self.terms = terms
        # For lookups: the present state, if outputs share it, and how many steps it may lead.
        self._state: State = END
        self._lookups_until = 0
        self._ends: object = None
        self._grammar = grammar
        self._vocabulary = vocabulary
        self._encode = encode
        self._first: Matcher | None = None
        self._matcher: Matcher
        self._depth = 0  # The matcher has taken so many of the steps,
        self._ahead: list[Step] = []  # and then these.
        self._here: tuple[int, Position | None] = -1, None  # after so many steps

    def opened(self) -> Opened:
        self._seek(())
        grammar, budget, least = self._grammar, self.terms.max_tokens, 0
        if grammar.closes and budget is not None:
            least = grammar.enough_tokens()
            if least + self.terms.reserved > budget:
                least = grammar.min_tokens()
        return Opened(grammar.warnings, dict(grammar.special_tokens), least)

    def position(self, ahead: Steps = ()) -> Position | None:
        if not ahead and self._here[0] == len(self.steps):
            return self._here[1]
        if not self._seek(ahead):
            return None
        matcher = self._matcher
        mask, complete = matcher.mask(), matcher.is_complete()
        self._note(mask)
        forced: Sequence[int] = ()
        if self._encode and self.terms.max_forced:
            forced = matcher.forced_tokens(self._encode, self.terms.max_forced)
        steered = False
        if complete and self._grammar.closes and self._seek((*ahead, min(self.terms.end_ids))):
            steered = matcher.steered
        position = Position(mask, complete, steered, forced)
        if not ahead:
            self._here = len(self.steps), position
        return position

    def look(self, ahead: Steps = ()) -> list[Mask]:
        if self.mask is None:
            return []
        masks, state = [self.mask], self._state
        for step in ahead[: max(self._lookups_until - len(self.steps), 0)]:
            following = (
                state.transitions.get(step) if state.transitions and type(step) is int else None
            )
            if following is None or following.ends is not self._ends:
                break
            masks.append((state := following).mask)
        return masks

    def follow(self, token_id: int) -> bool:
        # A host's own work leaves the processor's caches cold, so this touches few objects.
        known = self._state.transitions
        state = known.get(token_id) if known else None
        if state is None or state.ends is not self._ends or len(self.steps) >= self._lookups_until:
            return False
        self._state, self.mask = state, state.mask
        self.steps.append(token_id)
        return True

    def advance(self, step: Step) -> bool:
        if not self._seek((step,)):
            return False
        self.assume((step,))
        self._depth, self._ahead = len(self.steps), []
        if mask := self._matcher._ready_mask():
            self._note(mask)
        return True

    def assume(self, steps: Steps) -> None:
        if steps:
            self.steps += steps
            self._state, self.mask = END, None

    def rewind(self, num_steps: int) -> None:
        self._ahead[:0] = self.steps[num_steps : self._depth]
        self._depth = min(self._depth, num_steps)
        del self.steps[num_steps:]
        self._state, self.mask, self._here = END, None, (-1, None)

    def accepted(self, texts: tuple[bytes, ...]) -> list[bool]:
        return [self._seek((text,)) for text in texts]

    def first_complete(self, step: Step, cuts: tuple[int, ...]) -> int | None:
        for cut in cuts:
            keep, text = len(self.steps), self._text(step)
            while len(text) < cut:
                keep -= 1
                text = self._text(self.steps[keep]) + text
            text = text[: len(text) - cut]
            matcher = self._matcher if self._seek((text,) if text else (), keep) else None
            if matcher and matcher.is_complete() and not matcher.steered:
                return cut
        return None

    def steered_values(self, ahead: Steps) -> tuple[str, ...]:
        return self._matcher.steered_values if self._seek(ahead) else ()

    def _text(self, step: Step) -> bytes:
        return step if isinstance(step, bytes) else self._vocabulary.decode((step,))

    def _note(self, mask: Mask) -> None:
        """Keep the matcher's mask where `follow` and `look` find it."""
        matcher, here = self._matcher, not self._ahead
        if here and not mask.empty:
            self.mask = mask
        cursor = matcher._plain
        if (
            cursor is None
            or cursor.state.transitions is None
            or mask.empty
            or matcher.is_terminated()
        ):
            return
        if (room := cursor.plain_until - len(cursor.history)) > 0:
            cursor.state.mask, cursor.state.ends = mask, matcher._ends
            if here:
                self._state, self._ends = cursor.state, matcher._ends
                self._lookups_until = len(self.steps) + room - 1

    def _seek(self, ahead: Steps, keep: int | None = None) -> bool:
        """Bring the matcher past the first `keep` steps, by default all, and then `ahead`."""
        if self._first is None:
            self._first = self._matcher = self._new_matcher(self.terms.max_tokens)
        keep = len(self.steps) if keep is None else keep
        if keep < self._depth:
            self._ahead[:0] = self.steps[keep : self._depth]
            self._depth = keep
        wanted, taken = [*self.steps[self._depth : keep], *ahead], self._ahead
        if taken:
            common = 0
            while common < min(len(taken), len(wanted)) and taken[common] == wanted[common]:
                common += 1
            if common + self._depth == 0 and self._matcher is not self._first:
                self._matcher = self._first
            else:
                self._matcher.rollback(len(taken) - common)
            del taken[common:]
        try:
            for step in wanted[len(taken) :]:
                if not self._take(step):
                    break
                taken.append(step)
                if len(taken) % 64 == 0:
                    tick()
        finally:
            settled = min(len(taken), keep - self._depth)
            self._depth += settled
            del taken[:settled]
        if self._depth < keep:
            raise RuntimeError(f"the grammar rejects {self.steps[self._depth]!r}, which it allowed")
        return len(taken) == len(ahead)

    def _take(self, step: Step) -> bool:
        if isinstance(step, bytes):
            return self._matcher.accept_bytes(step)
        if step >= 0:
            return self._matcher.accept_token(step)
        assert self.terms.max_tokens is not None
        # With too little left, the output is cut off like any other.
        with suppress(ConstraintError):
            self._matcher = self._new_matcher(self.terms.max_tokens + step)
            return True
        self._matcher = self._new_matcher(None)
        return True

    def _new_matcher(self, max_tokens: int | None) -> Matcher:
        return self._grammar.matcher(max_tokens, stop_token_ids=self.terms.end_ids)
