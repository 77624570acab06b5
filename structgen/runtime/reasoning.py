"""All that comes before a request's answer: its reasoning, and the blank line after that."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from structgen.errors import ConstraintError
from structgen.runtime.marker import Marker
from structgen.runtime.mask_sets import MaskSets
from structgen.runtime.track import Encode, Steps, Track
from structgen.vocabulary.mask import Mask

TokenIds = tuple[int, ...]

_BLANK_LINE = b"\n\n"


@dataclass(frozen=True)
class Reasoning:
    """How a request's reasoning ends. Any one of the ways below is enough."""

    # What is written for a model that has to end it. Empty if that is not known.
    end_ids: TokenIds = ()
    # Text that ends it, however it is spelled.
    marker: Marker | None = None
    # Tokens that end it; and tokens that end it and begin the answer, such as `<tool_call>`.
    last_ids: frozenset[int] = frozenset()
    answer_ids: frozenset[int] = frozenset()
    # Whether one of those begins it only if the next token that is no blank fits the answer too.
    confirms_answer: bool = False
    # Whether it has ended after the output so far and some more tokens.
    has_ended: Callable[[Sequence[int], TokenIds], bool] | None = None
    # For a model that may skip its reasoning: the tokens with which it does not.
    start_ids: TokenIds = ()
    # The most tokens before the end is written.
    budget: int | None = None
    # The spellings of one line break, and of two.
    line_breaks: tuple[TokenIds, TokenIds] = ((), ())

    @classmethod
    def ended_by(cls, marker: Marker, budget: int | None) -> Self:
        breaks = line_breaks(marker.encode)
        return cls(tuple(marker.token_ids), marker, budget=budget, line_breaks=breaks)


def line_breaks(encode: Encode) -> tuple[TokenIds, TokenIds]:
    return tuple(encode("\n")), tuple(encode("\n\n"))


class Thinking(NamedTuple):
    """The text ends with `matched` bytes of the marker. `forced` is the rest of a written end."""

    matched: int = 0
    forced: TokenIds = ()


class Undecided(NamedTuple):
    """The `pending` tokens are the start of one of the `fillers`, and may also begin the answer.

    After reasoning, the fillers are line breaks. Before it, they are its markers. Inside it there
    are none: the pending tokens begin with one of `answer_ids`, which may be a mere mention.
    """

    fillers: tuple[TokenIds, ...]
    pending: TokenIds = ()
    reasoning_end: int | None = None
    in_thought: bool = False


class Start(NamedTuple):
    """The answer is the last `overlap` bytes of the first `num_tokens`, and the rest.

    The start may become known only some tokens later. `steps` are the answer's tokens till then.
    """

    reasoning_end: int | None
    num_tokens: int
    steps: Steps = ()
    overlap: bytes = b""


Stage = Thinking | Undecided


class Prelude:
    """The rules of one request. A stage never changes, so drafts need no rollback.

    `count` is the number of tokens before a stage. `closing_tokens` is as in `Opened`, and None
    for a request with no constraint. A host that cannot take a sampled token back is not
    `able_to_retract`.
    """

    def __init__(
        self,
        reasoning: Reasoning,
        masks: MaskSets,
        end_ids: frozenset[int],
        max_tokens: int | None,
        closing_tokens: int | None,
        able_to_retract: bool,
    ) -> None:
        self.reasoning = reasoning
        self._masks = masks
        self._constrained = closing_tokens is not None
        self._closes = bool(closing_tokens)
        # The answer can be closed if it starts by the first, so reasoning ends by the second.
        self._latest_start = self.latest_end = math.inf
        if closing_tokens and max_tokens is not None:
            self._latest_start = max_tokens - closing_tokens
            if reasoning.end_ids and self._latest_start >= len(reasoning.end_ids):
                self.latest_end = self._latest_start - len(reasoning.end_ids)
        budget = math.inf if reasoning.budget is None else reasoning.budget
        self.ends_at = min(budget, self.latest_end)
        self._banned_ends = end_ids if self._constrained else frozenset()
        # An end id may be part of the marker, and would then be taken back for ever.
        self._banned_ends -= set(reasoning.end_ids)
        if reasoning.marker:
            self._banned_ends -= set(reasoning.marker.token_ids)
        self.retracted_ids = frozenset[int]()
        if able_to_retract and reasoning.end_ids:
            self.retracted_ids, self._banned_ends = self._banned_ends, frozenset()
        self._thinking_masks: dict[int, Mask] = {}

    def require_room(self) -> None:
        """For a request that asked to be closed."""
        needed = len(self.reasoning.end_ids)
        if self._latest_start < needed and not self.reasoning.start_ids:
            raise ConstraintError(
                "closing the reasoning and a valid document take "
                f"{needed - self._latest_start:.0f} tokens more than the budget has",
                hint="raise max_tokens, or shorten the prompt",
            )

    def first(self) -> Stage:
        start, end = self.reasoning.start_ids, self.reasoning.end_ids
        if start and self._constrained:
            fits = not self._closes or len(start) <= self.latest_end < math.inf
            return Undecided((start, end) * fits)
        return Thinking()

    def forced(self, stage: Stage, count: int) -> TokenIds:
        """What is left of the end of reasoning, once that has to be written."""
        if not isinstance(stage, Thinking):
            return ()
        return stage.forced or (self.leaving(stage).forced if count >= self.ends_at else ())

    def leaving(self, stage: Thinking) -> Thinking:
        """The same stage, with the end of reasoning to be written next."""
        marker, forced = self.reasoning.marker, self.reasoning.end_ids
        if marker and stage.matched and forced == tuple(marker.token_ids):
            forced = tuple(marker.rest(stage.matched))
        return Thinking(stage.matched, stage.forced or forced)

    def mask(self, stage: Stage, count: int, track: Track) -> Mask:
        if isinstance(stage, Undecided) and stage.in_thought:
            return self._masks.without(self.mask(Thinking(), 0, track), self.retracted_ids)
        if isinstance(stage, Undecided):
            fillers = self._masks.only(*self._next_fillers(stage, count))
            return self._masks.union(
                [*(m for _, m in self._readings(stage, count, track)), fillers]
            )
        if forced := self.forced(stage, count):
            return self._masks.only(forced[0])
        if (mask := self._thinking_masks.get(stage.matched)) is None:
            banned = self._banned_ends | self._bad_beginnings(stage.matched, track)
            mask = self._masks.without(self._masks.everything, banned)
            self._thinking_masks[stage.matched] = mask
        return mask

    def after(
        self, stage: Stage, output: Sequence[int], ahead: TokenIds, track: Track
    ) -> Stage | Start | None:
        """Past the last token `ahead`. None if that token does not fit."""
        count, token_id = len(output) + len(ahead) - 1, ahead[-1]
        if isinstance(stage, Undecided) and stage.in_thought:
            position, start = track.position(stage.pending), count - len(stage.pending)
            if position is None or token_id not in position.mask:
                return self.after(Thinking(), output, ahead, track)
            if self._masks.vocabulary.decode((token_id,)).isspace():
                return stage._replace(pending=(*stage.pending, token_id))
            return Start(start, start, stage.pending)
        if isinstance(stage, Undecided):
            return self._decide(stage, count, token_id, track)
        reasoning, forced = self.reasoning, self.forced(stage, count)
        if token_id in reasoning.answer_ids:
            if reasoning.confirms_answer and self._constrained and not self._closes:
                return Undecided((), (token_id,), count, in_thought=True)
            return Start(count, count, self._spent(count))
        matched, found, rest = 0, b"", b""
        if marker := reasoning.marker:
            text = marker.end[: stage.matched] + marker.piece(token_id)
            _, found, rest = text.partition(marker.end)
            matched = marker.matched(text)
        if not (
            found
            or token_id in reasoning.last_ids
            or forced == (token_id,)
            or (reasoning.has_ended and reasoning.has_ended(output, ahead))
        ):
            return Thinking(matched, forced[1:] if forced[:1] == (token_id,) else ())
        overlap = _past_the_blank_line(rest) if self._constrained else rest
        if overlap or not self._constrained:
            return Start(count + 1, count + 1, (), overlap)
        return self._gap(count + 1, len(_BLANK_LINE) - len(rest))

    def _gap(self, count: int, num_breaks: int) -> Undecided:
        one, two = self.reasoning.line_breaks
        return Undecided(((), (one,), (one + one, two))[num_breaks], reasoning_end=count)

    def _decide(
        self, stage: Undecided, count: int, token_id: int, track: Track
    ) -> Stage | Start | None:
        if token_id not in self._next_fillers(stage, count):
            readings = self._readings(stage, count, track)
            return next((start for start, mask in readings if token_id in mask), None)
        pending = (*stage.pending, token_id)
        if stage.reasoning_end is None and pending == self.reasoning.start_ids:
            return Thinking()
        if stage.reasoning_end is None and pending == self.reasoning.end_ids:
            return self._gap(count + 1, len(_BLANK_LINE))
        return stage._replace(pending=pending)

    def _next_fillers(self, stage: Undecided, count: int) -> list[int]:
        done = len(stage.pending)
        longer = (each for each in stage.fillers if len(each) > done)
        fits = count < self._latest_start
        return [each[done] for each in longer if fits and each[:done] == stage.pending]

    def _readings(self, stage: Undecided, count: int, track: Track) -> list[tuple[Start, Mask]]:
        """Where the answer may have started, the latest first, each with its next mask."""
        readings, pending = [], stage.pending
        # Half a marker can only be the answer's, while any line break may be the template's.
        lengths = [len(pending)] if stage.reasoning_end is None else range(len(pending) + 1)
        for length in lengths:
            taken = pending[len(pending) - length :]
            if taken and taken[0] not in self._first_mask(track):
                continue
            steps = (*self._spent(count - length), *taken)
            if position := track.position(steps):
                readings.append((Start(stage.reasoning_end, count - length, steps), position.mask))
        return readings

    def _spent(self, count: int) -> Steps:
        return (-count,) if self._closes and count else ()

    def _first_mask(self, track: Track) -> Mask:
        position = track.position()
        assert position is not None
        return position.mask

    def _bad_beginnings(self, matched: int, track: Track) -> frozenset[int]:
        """The tokens that would end the reasoning, and begin an answer that does not fit.

        Under closing, none may begin it: that could lead where the tokens left are too few.
        """
        if not self._constrained:
            return frozenset()
        answer_ids, marker = self.reasoning.answer_ids, self.reasoning.marker
        banned = {i for i in answer_ids if self._closes or i not in self._first_mask(track)}
        crossing = marker.crossing(matched) if marker else {}
        overlaps = {i: text for i, rest in crossing.items() if (text := _past_the_blank_line(rest))}
        if texts := tuple(sorted(set(overlaps.values()))):
            verdicts = [False] * len(texts) if self._closes else track.accepted(texts)
            fits = dict(zip(texts, verdicts, strict=True))
            banned.update(i for i, text in overlaps.items() if not fits[text])
        return frozenset(banned)


def _past_the_blank_line(text: bytes) -> bytes:
    return text.removeprefix(b"\n").removeprefix(b"\n")
