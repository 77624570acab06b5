"""A request's answer on its grammar. This is the part of a request that may run in a worker.

A track is a function of its `Terms` and its steps, so it can be built again anywhere.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from structgen.constraint import Constraint
from structgen.errors import ConstraintError
from structgen.grammar import Grammar, Matcher
from structgen.grammar.drafts import Drafts
from structgen.grammar.lookups import Node, TokenClasses
from structgen.grammar.positions.compiled import ENDLESS
from structgen.limits import tick
from structgen.vocabulary import Vocabulary
from structgen.vocabulary.mask import Mask

Encode = Callable[[str], list[int]]
# A token, or bytes that are only part of one. A first step of -n takes n tokens off the budget.
Step = int | bytes
Steps = tuple[Step, ...]

_WORTH_SKIPPING = 2  # steps


class Terms(NamedTuple):
    """`reserved` tokens of the budget go to the end of reasoning. It is None without any."""

    constraint: Constraint
    max_tokens: int | None = None
    end_ids: frozenset[int] = frozenset()
    max_forced: int = 0
    reserved: int | None = None
    gives_drafts: bool = False


class Opened(NamedTuple):
    """`closing_tokens` is a budget in which an answer after reasoning can be closed, or else 0."""

    warnings: tuple[str, ...] = ()
    special_tokens: Mapping[int, bytes] = {}
    closing_tokens: int = 0


class Position(NamedTuple):
    """`steered` says whether an output that ends here has been steered by `close_on_limit`.

    A worker may add the `still` tokens, which lead to this same position until the track has taken
    `until` steps.
    """

    mask: Mask
    complete: bool
    steered: bool = False
    forced: Sequence[int] = ()
    still: Mask | None = None
    until: int = 0
    drafts: Drafts | None = None


class Track:
    """This one is for a request with no constraint, and allows `everything`.

    In the others, any method but `follow` and `assume` may raise `Late`, and has then changed
    nothing. `ahead` are steps beyond those taken, which need not be taken later. `mask` is that of
    the present position, if it is known. So is `node`, if outputs share the position; the nodes
    after it hold until the track has taken `until` steps.
    """

    node: Node | None = None
    until = ENDLESS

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

    def skip(self, token_ids: Sequence[int], node: Node) -> None:
        """Take tokens that lead from the present node to that one."""
        self.steps += token_ids
        self.node, self.mask = node, node.mask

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

    tells_still = False

    def __init__(
        self, grammar: Grammar, terms: Terms, vocabulary: Vocabulary, encode: Encode | None = None
    ) -> None:
        super().__init__()
        self.terms = terms
        self.node = node = grammar._first_node(terms.end_ids)
        self.mask = node and node.mask
        self._last_node: tuple[int, Node | None] = 0, None  # after so many steps
        self._forces = bool(encode and (terms.max_forced or terms.gives_drafts))
        self._grammar = grammar
        self._vocabulary = vocabulary
        self._encode = encode
        self._first: Matcher | None = None
        self._matcher: Matcher
        self._depth = 0  # The matcher has taken so many of the steps,
        self._ahead: list[Step] = []  # and then these.
        self._here: tuple[int, Position | None] = -1, None  # after so many steps

    def opened(self) -> Opened:
        if self.node is None:
            self._seek(())
        grammar, budget, least = self._grammar, self.terms.max_tokens, 0
        if grammar.closes and budget is not None and self.terms.reserved is not None:
            least = grammar.enough_tokens()
            if least + self.terms.reserved > budget:
                least = grammar.min_tokens()
        return Opened(grammar.warnings, dict(grammar.special_tokens), least)

    def position(self, ahead: Steps = ()) -> Position | None:
        if self.node and not self._forces and len(nodes := self._nodes(ahead)) > len(ahead):
            return self._at(nodes[-1], self.until)
        if not ahead and self._here[0] == len(self.steps):
            return self._here[1]
        if not self._seek(ahead):
            return None
        matcher = self._matcher
        mask, complete = matcher.mask(), matcher.is_complete()
        if (node := self._note(mask)) and not self._forces:
            return self._at(node, len(self.steps) + len(ahead) + matcher._room_for_nodes())
        forced: Sequence[int] = ()
        if self._encode and self.terms.max_forced:
            forced = matcher.forced_tokens(self._encode, self.terms.max_forced)
        drafts = matcher._drafts(self._encode) if self._encode and self.terms.gives_drafts else None
        steered = False
        if complete and self._grammar.closes and self._seek((*ahead, min(self.terms.end_ids))):
            steered = matcher.steered
        position = Position(mask, complete, steered, forced, drafts=drafts)
        if not ahead:
            self._here = len(self.steps), position
        return position

    def look(self, ahead: Steps = ()) -> list[Mask]:
        return [node.mask for node in self._nodes(ahead)] or ([self.mask] if self.mask else [])

    def follow(self, token_id: int) -> bool:
        node = self.node and self.node.following(token_id)
        if node is None or len(self.steps) >= self.until:
            return False
        self.node, self.mask = node, node.mask
        self.steps.append(token_id)
        return True

    def advance(self, step: Step) -> bool:
        if type(step) is int and self.follow(step):
            return True
        is_level = self._first and self._depth == len(self.steps) and not self._ahead
        is_token = type(step) is int and step >= 0
        if not (self._take(step) if is_level and is_token else self._seek((step,))):
            return False
        self.steps.append(step)
        self._depth, self._ahead = len(self.steps), []
        self.node = self.mask = None
        if mask := self._matcher._ready_mask():
            self._note(mask)
        return True

    def assume(self, steps: Steps) -> None:
        for step in steps:
            if type(step) is not int or not self.follow(step):
                if self.node:
                    self._last_node = len(self.steps), self.node
                self.steps.append(step)
                self.node = self.mask = None

    def rewind(self, num_steps: int) -> None:
        self._ahead[:0] = self.steps[num_steps : self._depth]
        self._depth = min(self._depth, num_steps)
        del self.steps[num_steps:]
        self.node = self.mask = None
        self._here = self._last_node = -1, None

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

    def _at(self, node: Node, until: int) -> Position:
        if self.tells_still and type(node.classes) is TokenClasses:
            return Position(node.mask, node.complete, False, (), node.classes.still_tokens, until)
        return Position(node.mask, node.complete)

    def _nodes(self, ahead: Steps) -> list[Node]:
        """The present node and the one after each step, as far as they are known."""
        if (node := self.node) is None:
            return []
        nodes = [node]
        for step in ahead[: self.until - len(self.steps)]:
            if type(step) is not int or (node := node.following(step)) is None:
                break
            nodes.append(node)
        return nodes

    def _note(self, mask: Mask) -> Node | None:
        """Keep the matcher's mask where `follow` and `look` find it."""
        node = self._matcher._node(mask)
        if not self._ahead and not mask.empty:
            self.node, self.mask = node, mask
            if node:
                self.until = len(self.steps) + self._matcher._room_for_nodes()
        return node

    def _seek(self, ahead: Steps, keep: int | None = None) -> bool:
        """Bring the matcher past the first `keep` steps, by default all, and then `ahead`."""
        if self._first is None:
            self._first = self._matcher = self._new_matcher(self.terms.max_tokens)
        keep = len(self.steps) if keep is None else keep
        if keep == self._depth and not ahead and not self._ahead:
            return True
        if keep < self._depth:
            self._ahead[:0] = self.steps[keep : self._depth]
            self._depth = keep
        count, node = (len(self.steps), self.node) if self.node else self._last_node
        if node and self._depth + _WORTH_SKIPPING <= count <= keep:
            self._drop_ahead(0)
            token_ids: Any = self.steps[self._depth : count]
            if self._matcher._skip(token_ids, node):
                self._depth = count
        wanted, taken = [*self.steps[self._depth : keep], *ahead], self._ahead
        if taken:
            common = 0
            while common < min(len(taken), len(wanted)) and taken[common] == wanted[common]:
                common += 1
            self._drop_ahead(common)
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

    def _drop_ahead(self, keep: int) -> None:
        if keep + self._depth == 0 and self._first and self._matcher is not self._first:
            self._matcher = self._first
        else:
            self._matcher.rollback(len(self._ahead) - keep)
        del self._ahead[keep:]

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
