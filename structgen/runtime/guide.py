"""One request's policy, the same under every host: what may come next, and how the output ends."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from structgen.constraint import Constraint
from structgen.errors import ConstraintError, printable
from structgen.grammar.drafts import Drafts
from structgen.grammar.lookups import Node
from structgen.runtime.mask_sets import MaskSets
from structgen.runtime.reasoning import Prelude, Reasoning, Stage, Start, Thinking, Undecided
from structgen.runtime.stop_strings import StopStrings
from structgen.runtime.track import Opened, Position, Step, Steps, Terms, Track
from structgen.vocabulary.mask import Mask

logger = logging.getLogger("structgen")

DEAD_END = "the output reached a point from which no token leads to a valid end"
_STOP_TOKENS = "; it may need a token in stop_token_ids, which are never written as text"
_NO_MARKER = (
    "/: close_on_limit cannot end this model's reasoning, since the text that does is not known, "
    "so the answer is closed only if the reasoning leaves it room"
)


@dataclass(frozen=True)
class Policy:
    """What a request asks for beside its constraint."""

    end_ids: frozenset[int]  # of the model and of the request, each below the logits' width
    max_tokens: int | None = None
    min_tokens: int = 0
    stop: Sequence[str] = ()
    include_stop: bool = False
    reasoning: Reasoning | None = None
    max_forced: int = 0  # the most tokens that `Guide.forced` gives for the constraint
    # Whether masks allow only those, where the model might otherwise spell them in other tokens.
    holds_to_forced: bool = False
    gives_drafts: bool = False  # whether `Guide.masks` fills `next_drafts`
    # Whether the host can take back a token that it has sampled.
    able_to_retract: bool = True
    # The end ids that are held back wherever anything else may follow.
    avoided_ids: frozenset[int] = frozenset()

    @property
    def jumps(self) -> bool:
        """Whether a step needs more of each position than its mask."""
        return self.holds_to_forced or self.gives_drafts

    def terms(self, constraint: Constraint) -> Terms:
        reserved = len(self.reasoning.end_ids) if self.reasoning else None
        return Terms(
            constraint, self.max_tokens, self.end_ids, self.max_forced, reserved, self.gives_drafts
        )


class Ending(NamedTuple):
    """A valid end. `cut` is the end of the text that is no part of the output.

    If `close_on_limit` has `steered` it, `pointers` has the values that may be cut short.
    """

    stop_string: str | None = None
    cut: bytes = b""
    steered: bool = False
    pointers: tuple[str, ...] = ()


class Lookups(Protocol):
    """The steps that need no work. `mask` is the next one, or None to ask the guide.

    If there is a `node`, a host may follow the nodes itself for `Guide.room` tokens, and then
    tell the guide by `Guide.skip`.
    """

    mask: Mask | None
    node: Node | None

    def follow(self, token_id: int) -> bool: ...


class _Thoughts:
    """`Lookups` on a node that leads only to itself, until the output has so many tokens."""

    def __init__(self, node: Node | None, output: list[int], until: float) -> None:
        self.node = node
        self.mask = node and node.mask
        self.until = until
        self._output = output

    def follow(self, token_id: int) -> bool:
        node = self.node
        return bool(node and len(self._output) < self.until and node.following(token_id))


_NO_LOOKUPS = _Thoughts(None, [], 0)


class Guide:
    """A host calls `open`, and then `masks` and `accept` in turn, until `ending` or `error` is set.

    Those calls, `forced` and `must_end` do work, so a host makes them through `Manager.run`. They
    may raise `Late`, and can then be made again. `follow` and `lookups.mask` do no work.
    """

    opened: Opened | None = None
    ending: Ending | None = None
    error: str | None = None
    refusal: ConstraintError | None = None
    start: Start | None = None  # set once it is known where the answer starts
    _insisted: int | None = None
    _overlap_due = b""  # the answer's part of a token that ended reasoning, and then was late
    work_seconds = 0.0  # what it has cost the host's steps, as counted by the manager

    def __init__(
        self, constraint: Constraint | None, policy: Policy, track: Track, masks: MaskSets
    ) -> None:
        self.lookups: Lookups = _NO_LOOKUPS
        self.token_ids: list[int] = []
        self.next_drafts: dict[int, Drafts] = {}  # by row of the last `masks`
        self.constraint = constraint
        self.policy = policy
        self.track = track
        self._masks = masks
        self._stops = StopStrings(policy.stop, policy.include_stop) if policy.stop else None
        self._prelude: Prelude
        self._stage: Stage | None = None
        self._stages: list[tuple[int, Stage]] = []  # each with the tokens before it, for `rewind`
        self._told_at = 0  # the tokens that it took to know `start`
        self._hurried = False

    @property
    def is_thinking(self) -> bool:
        return isinstance(self._stage, Thinking)

    @property
    def reasoning_end(self) -> int | None:
        """The number of tokens up to the end of reasoning, once there has been one."""
        stage = self.start or self._stage
        return stage.reasoning_end if isinstance(stage, Start | Undecided) else None

    def open(self) -> None:
        """Raises `ConstraintError` for a refusal. Afterwards the first mask is at hand."""
        if self.opened is not None or self.error is not None:
            return
        opened, policy, constraint = self.track.opened(), self.policy, self.constraint
        if policy.reasoning is None:
            self.start = Start(None, 0)
        else:
            self._prelude = Prelude(
                policy.reasoning,
                self._masks,
                policy.end_ids,
                policy.max_tokens,
                None if constraint is None else opened.closing_tokens,
                policy.able_to_retract,
            )
            self._stage = self._prelude.first()
            self._stages = [(0, self._stage)]
            if constraint and constraint.close_on_limit and not constraint.close_if_possible:
                self._prelude.require_room()
                if not policy.reasoning.end_ids:
                    opened = opened._replace(warnings=(*opened.warnings, _NO_MARKER))
        self._position()
        self.masks([])
        self.opened = opened

    def masks(self, rows: list[Mask], drafts: Sequence[int] = ()) -> None:
        """Fill `rows` with the next token's mask, and the mask after each draft that fits.

        On `Late`, the rows so far stay. A guide that has ended or failed allows only the end.
        """
        rows.clear()
        self.next_drafts.clear()
        if self.error is not None or self.ending is not None:
            rows.append(self._last_mask())
            return
        if self._insisted is not None:
            rows.append(self._masks.only(self._insisted))
            return
        if drafts and self._stage is None:
            known = self.track.look(tuple(drafts))
            rows += known if self.lookups is self.track and not self.policy.jumps else ()
            if len(rows) > len(drafts):
                return
        stage: Stage | Start | None = self._stage
        ahead: Steps = ()
        for row in range(len(drafts) + 1):
            count = len(self.token_ids) + row
            if row == len(rows):
                if stage is None:
                    rows.append(self._answer_mask(ahead, count))
                else:
                    assert not isinstance(stage, Start)
                    rows.append(self._prelude.mask(stage, count, self.track))
            if rows[row].empty:  # After a draft this is no fault: the model may reject the draft.
                del rows[row:]
                if not row:
                    self._dead_end()
                    rows.append(self._last_mask())
                return
            if row == 0:
                self._find_lookups(rows[0])
            if row == len(drafts) or not self._may_draft(drafts[row], rows[row]):
                del rows[row + 1 :]
                return
            if stage is None:
                ahead += (drafts[row],)
                continue
            assert not isinstance(stage, Start)
            stage = self._prelude.after(stage, self.token_ids, tuple(drafts[: row + 1]), self.track)
            if isinstance(stage, Start):
                ahead, stage = (*stage.steps, *_first_steps(stage, count, drafts[row])), None
                self.track.look((*ahead, *drafts[row + 1 :]))

    def follow(self, token_id: int) -> bool:
        """`accept`, if that is a lookup. False leaves the token to `accept`."""
        if self.lookups.follow(token_id):
            self.token_ids.append(token_id)
            return True
        return False

    @property
    def room(self) -> float:
        """For how many more tokens the nodes after `lookups.node` hold."""
        if isinstance(self.lookups, _Thoughts):
            return self.lookups.until - len(self.token_ids)
        return self.track.until - len(self.track.steps)

    def skip(self, token_ids: Sequence[int], node: Node | None = None) -> None:
        """Catch up with a host that has followed the nodes to `node`, or stepped the track."""
        self.token_ids += token_ids
        if node and self._stage is None:
            self.track.skip(token_ids, node)

    def accept(self, token_id: int) -> bool:
        """False with no `error` asks the host to take the token back, and to sample again.

        That is for a model that wants to end while it reasons: its answer is started instead.
        """
        if self.error is not None or self.ending is not None:
            return False
        self.lookups, self._insisted = _NO_LOOKUPS, None
        if (stage := self._stage) is None:
            fits = self._answer(self._overlap_due or token_id)
        elif isinstance(stage, Thinking) and token_id in self._prelude.retracted_ids:
            self.end_reasoning()
            return False
        else:
            fits = self._reason(stage, token_id)
        if not fits:
            self.error = (
                f"token {token_id} is outside the constraint: allowed_token_ids, bad_words or "
                "another setting may have banned all that it allows"
            )
            return False
        self.token_ids.append(token_id)
        self._overlap_due = b""
        self._find_lookups()
        return True

    def insist_on(self, token_id: int) -> None:
        """Allow only this token next: it was sampled, and taken back since `accept` was late."""
        self.lookups, self._insisted = _NO_LOOKUPS, token_id

    def end_reasoning(self) -> None:
        """Force the end of reasoning, if the model is reasoning and that end is known."""
        if isinstance(self._stage, Thinking):
            self._stage, self.lookups = self._prelude.leaving(self._stage), _NO_LOOKUPS

    def forced(self, after: int | None = None) -> Sequence[int]:
        """Tokens that must follow, spelled as the model would; or must follow `after` that one."""
        if self.error is not None or self.ending is not None:
            return ()
        if self._stage is not None:
            return self._prelude.forced(self._stage, len(self.token_ids)) if after is None else ()
        position = self.track.position(() if after is None else (after,))
        return position.forced if position else ()

    def must_end(self) -> bool:
        """Whether the output is complete, and only an end id may follow."""
        if self._stage is not None or self.error is not None or self.constraint is None:
            return False
        mask, complete, *_ = self._position()
        return complete and self._masks.without(mask, self.policy.end_ids).empty

    def num_held_back(self) -> int:
        """How many of the answer's last bytes may yet be cut off as a stop string."""
        return self._stops.num_held_back() if self._stops and self.ending is None else 0

    def rewind(self, num_tokens: int) -> None:
        """Keep only the first so many tokens, and forget what came of the others."""
        self.lookups, self.ending, self.error = _NO_LOOKUPS, None, None
        self._insisted, self._overlap_due = None, b""
        start, num_dropped = self.start, len(self.token_ids) - num_tokens
        del self.token_ids[num_tokens:]
        if start and num_tokens >= self._told_at:
            self.track.rewind(len(self.track.steps) - num_dropped)
        else:
            self._stages = [each for each in self._stages if each[0] <= num_tokens]
            self._stage, self.start = self._stages[-1][1], None
            self._hurried &= num_tokens > self._prelude.latest_end
            self.track.rewind(0)
        if self._stops:
            self._stops.reset()
            for step in self.track.steps:
                self._note_text(step)

    def fail(self, error: BaseException) -> None:
        """End the request for an exception of its own. A Rust panic is no `Exception`."""
        if isinstance(error, KeyboardInterrupt | SystemExit):
            raise error
        self.lookups = _NO_LOOKUPS
        if self.opened is None and isinstance(error, ConstraintError):
            self.refusal = ConstraintError(error.reason, pointer=error.pointer, hint=error.hint)
            self.error = str(error)
            return
        self.error = printable(f"the matcher failed: {type(error).__name__}: {error}")
        if self.opened is None:
            self.refusal = ConstraintError(self.error)
        logger.warning("A request ends, since %s", self.error)
        logger.debug("The matcher's traceback", exc_info=error)

    def move_to(self, track: Track) -> None:
        """Go on with a new track for the same terms."""
        track.assume(tuple(self.track.steps))
        self.track, self.lookups = track, _NO_LOOKUPS

    def _reason(self, stage: Stage, token_id: int) -> bool:
        count, prelude = len(self.token_ids), self._prelude
        if self.constraint is None and token_id in self.policy.end_ids:
            self.ending = Ending()
            return True
        if token_id not in prelude.mask(stage, count, self.track):
            return False
        following = prelude.after(stage, self.token_ids, (token_id,), self.track)
        self._hurried |= isinstance(stage, Thinking) and count >= prelude.latest_end
        if not isinstance(following, Start):
            if following is not None and following != stage:
                self._stage = following
                self._stages.append((count + 1, following))
            return following is not None
        self.track.assume(following.steps)
        for step in following.steps:
            self._note_text(step)
        self.start, self._stage, self._told_at = following, None, count + 1
        self._overlap_due = following.overlap
        return all(map(self._answer, _first_steps(following, count, token_id)))

    def _answer(self, step: Step) -> bool:
        if step in self.policy.end_ids:
            _, complete, steered, *_ = self._position()
            if complete:
                pointers = self.track.steered_values((step,)) if steered else ()
                self.ending = Ending(steered=steered or self._hurried, pointers=pointers)
                self.track.assume((step,))
            return complete
        ending = None
        counts = len(self.token_ids) >= self.policy.min_tokens
        if self._stops and counts and (strings := self._stops.find(text := self._text(step))):
            cut = self.track.first_complete(step, tuple(strings))
            ending = None if cut is None else Ending(strings[cut], self._stops.last(cut, text))
        if not self.track.advance(step):
            return False
        self._note_text(step)
        self.ending = ending
        return True

    def _text(self, step: Step) -> bytes:
        return step if isinstance(step, bytes) else self._masks.vocabulary.decode((step,))

    def _note_text(self, step: Step) -> None:
        if self._stops and (text := self._text(step)):
            self._stops.take(text)
        elif self._stops:
            self._stops.reset()

    def _position(self) -> Position:
        position = self.track.position()
        assert position is not None
        return position

    def _answer_mask(self, ahead: Steps, count: int) -> Mask:
        if (position := self.track.position(ahead)) is None:
            return self._masks.only()
        if position.drafts:
            self.next_drafts[count - len(self.token_ids)] = position.drafts
        if position.forced and self.policy.holds_to_forced:
            return self._masks.only(position.forced[0])
        held = self.policy.end_ids if count < self.policy.min_tokens else self.policy.avoided_ids
        if held and position.complete:
            onward = self._masks.without(position.mask, held)
            return position.mask if onward.empty else onward
        return position.mask

    def _may_draft(self, token_id: int, mask: Mask) -> bool:
        width = self._masks.vocabulary.logits_width
        return 0 <= token_id < width and token_id in mask and token_id not in self.policy.end_ids

    def _find_lookups(self, mask: Mask | None = None) -> None:
        """`mask` is the next one, if that is known."""
        stage, count, policy = self._stage, len(self.token_ids), self.policy
        if stage is None:
            plain = self._stops is None and self.ending is None and count >= policy.min_tokens
            self.lookups = self.track if plain and not policy.avoided_ids else _NO_LOOKUPS
        elif mask is not None and stage == Thinking() and count < self._prelude.ends_at:
            reasoning = self._prelude.reasoning
            if not (reasoning.marker or reasoning.has_ended):
                watched = reasoning.last_ids | reasoning.answer_ids | policy.end_ids
                node = self._masks.loop(mask, watched)
                self.lookups = _Thoughts(node, self.token_ids, self._prelude.ends_at - 1)

    def _dead_end(self) -> None:
        has_text = any(map(self._text, self.policy.end_ids))
        self.lookups, self.error = _NO_LOOKUPS, DEAD_END + (_STOP_TOKENS if has_text else "")

    def _last_mask(self) -> Mask:
        """With no end id at all, any token will do: it is rejected, and the request ends."""
        end_ids = self.policy.end_ids
        return self._masks.only(*end_ids) if end_ids else self._masks.everything


def _first_steps(start: Start, count: int, token_id: int) -> Steps:
    """What the token at index `count`, which told where the answer starts, adds to it."""
    if start.num_tokens <= count:
        return (token_id,)
    return (start.overlap,) if start.overlap else ()
