"""One request's record in the scheduler: its guide, and what the front end is to be told."""

from collections.abc import Sequence
from typing import Any

from vllm.v1.structured_output.backend_types import StructuredOutputGrammar

from structgen.runtime.guide import Ending, Guide
from structgen.runtime.manager import Manager
from structgen.vllm.messages import (
    AnswerStarted,
    Failed,
    Message,
    ReasoningEnded,
    Refused,
    Steered,
    StoppedAtString,
    Verdict,
    Warned,
)
from structgen.vllm.scheduler.parking import Parking
from structgen.vocabulary.mask import Mask


class RequestGrammar:
    """A request holds this as `_structgen`. `open`, `find_masks` and `accept` are for
    `Manager.run`.
    """

    # Whether `news` may have any.
    has_news = True
    verdict: Verdict | None = None
    # When it began to wait for a worker's compile, and then how long that took.
    waits_since: float | None = None
    compile_seconds: float | None = None
    held_logprobs: tuple[Any, ...] | None = None  # of the token that the guide insists on
    parked_until = 0  # a step, as `Parking` counts them
    parked_at = 0  # the steps that its track had taken
    num_masked = 1  # of the step's rows

    def __init__(
        self, request_id: str, guide: Guide, manager: Manager, parking: Parking, splits: bool
    ) -> None:
        """The front end of a server that `splits` replies is told where each answer starts."""
        self.guide = guide
        self.request_id = request_id
        # The step's drafts and its masks, of which there may be fewer than rows.
        self.drafts: Sequence[int] = ()
        self.rows: list[Mask] = []
        # The step's tokens that may count, and the number of tokens before them.
        self.sampled: Sequence[int] = ()
        self.before = 0
        self._manager = manager
        self._parking = parking
        self._told: set[type] = set() if splits else {ReasoningEnded, AnswerStarted}

    @property
    def num_accepted(self) -> int:
        return len(self.guide.token_ids) - self.before

    def open(self) -> None:
        self.guide.open()

    def note_opened(self) -> None:
        guide = self.guide
        starts = guide.start is not None and AnswerStarted not in self._told
        self.has_news = starts or bool(guide.opened and guide.opened.warnings)

    def find_masks(self) -> None:
        try:
            self.guide.masks(self.rows, self.drafts)
        finally:
            self.num_masked = len(self.rows)

    def accept(self) -> None:
        guide, had_news, self.has_news = self.guide, self.has_news, True
        had_started = guide.start is not None
        for token_id in self.sampled[self.num_accepted :]:
            if not (guide.follow(token_id) or guide.accept(token_id)):
                break
        is_plain = guide.error is None and guide.ending in (None, Ending())
        self.has_news = had_news or not (had_started and is_plain)

    def news(self) -> list[Message]:
        """What has become known since the last call."""
        guide, self.has_news = self.guide, False
        known: list[Message] = []
        if guide.opened and guide.opened.warnings:
            known.append(Warned(guide.opened.warnings))
        if guide.reasoning_end is not None:
            known.append(ReasoningEnded(guide.reasoning_end))
        if guide.start is not None and guide.token_ids:
            known.append(AnswerStarted(guide.start.num_tokens, len(guide.start.overlap)))
        self.verdict = self.verdict or self._judge()
        known += [self.verdict] if self.verdict else []
        news = [message for message in known if type(message) not in self._told]
        self._told.update(map(type, news))
        return news

    def _judge(self) -> Verdict | None:
        guide, ending = self.guide, self.guide.ending
        if refusal := guide.refusal:
            return Refused(refusal.reason, refusal.pointer, refusal.hint)
        if guide.error is not None:
            return Failed(guide.error)
        if ending and ending.stop_string is not None:
            surplus = len(ending.cut.decode(errors="replace"))
            return StoppedAtString(ending.stop_string, self.num_accepted, surplus)
        return Steered(ending.pointers) if ending and ending.steered else None

    # vLLM calls these two, to shorten a request's drafts before it schedules them.

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        """Drafts that are kept for want of an answer are judged by the step's masks."""
        if self.guide.start is None:
            return tokens
        if self.request_id not in self._parking.attended:
            rows = self._parking.masks(self.request_id, tokens)
            return tokens[: len(rows) - 1] if rows else tokens
        self.drafts = tokens
        late = self._manager.run([self], RequestGrammar.find_masks)
        return tokens if late else tokens[: len(self.rows) - 1]

    def is_terminated(self) -> bool:
        return self.guide.ending is not None


StructuredOutputGrammar.register(RequestGrammar)
