"""Steps the requests whose tokens need no policy, without their guides.

A parked request is only a node here, or only its track if a worker finds its masks. Its guide
catches up at a token that needs more. Each further object that a token touched would be a miss of
the processor's cache, and at 256 sequences those cost a small model a tenth of its throughput.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from vllm.v1.structured_output.utils import strip_speculative_padding

from structgen.grammar.lookups import Node
from structgen.runtime.remote_track import RemoteTrack
from structgen.vllm import settings
from structgen.vocabulary.mask import Mask


class Parking:
    """Each of our requests is in one of `nodes`, `tracks` and `attended`, by its id."""

    def __init__(self, config: Any) -> None:
        self.nodes: dict[str, Node] = {}
        self.tracks: dict[str, RemoteTrack] = {}
        self.attended: dict[str, Any] = {}
        self._parked: dict[str, Any] = {}
        self._thinking: dict[str, frozenset[int]] = {}  # each with its end ids
        self._stride = settings.rows_per_request(config)
        self._width = config.model_config.get_vocab_size()
        self._longest = config.model_config.max_model_len
        self._steps = 0
        self._due: defaultdict[int, list[str]] = defaultdict(list)

    def park(self, request: Any) -> None:
        """Park it if its next step needs no guide. Otherwise it stays attended."""
        record, request_id = request._structgen, request.request_id
        guide = record.guide
        if record.has_news or guide.policy.jumps:
            return
        # Until its first step, a track may yet move to the host.
        if type(track := guide.lookups) is RemoteTrack and track.steps:
            record.parked_at, self.tracks[request_id] = len(track.steps), track
            self._parked[request_id] = self.attended.pop(request_id)
        if (node := guide.lookups.node) is None:
            return
        if (room := guide.room) < self._longest + self._stride:
            if (steps := int(room + 1) // self._stride - 1) < 1:
                return
            record.parked_until = self._steps + steps
            self._due[record.parked_until].append(request_id)
        if guide.start is None:
            self._thinking[request_id] = guide.policy.end_ids
        self.nodes[request_id] = node
        self._parked[request_id] = self.attended.pop(request_id)

    def attend(self, request_id: str, unseen: int = 0) -> None:
        """Bring its guide up to date, but for its last `unseen` tokens."""
        if (request := self._parked.pop(request_id, None)) is None:
            return
        self.attended[request_id] = request
        record, output = request._structgen, request.output_token_ids
        record.num_masked = self._stride
        if track := self.tracks.pop(request_id, None):
            record.guide.skip(track.steps[record.parked_at :])
            return
        self._thinking.pop(request_id, None)
        token_ids = output[len(record.guide.token_ids) : len(output) - unseen]
        record.guide.skip(token_ids, self.nodes.pop(request_id))

    def before_tokens(self, request_ids: Sequence[str], sampled: Sequence[list[int]]) -> None:
        """An end while reasoning is to be taken back, so its guide must see it before vLLM does."""
        self._steps += 1
        if self._thinking:
            rows = zip(request_ids, map(self._thinking.get, request_ids), sampled, strict=False)
            for request_id in [key for key, ends, row in rows if ends and not ends.isdisjoint(row)]:
                self.attend(request_id)

    def after_tokens(self) -> None:
        for request_id in self._due.pop(self._steps, ()):
            request = self._parked.get(request_id)
            if request and request._structgen.parked_until == self._steps:
                self.attend(request_id)

    def forget(self, request_id: str) -> None:
        for table in (self.nodes, self.tracks, self.attended, self._parked, self._thinking):
            table.pop(request_id, None)

    def masks(self, request_id: str, drafts: Sequence[int]) -> list[Mask] | None:
        """The next mask, and the one after each draft that fits. None if that takes the guide."""
        if (node := self.nodes.get(request_id)) is None:
            track = self.tracks.get(request_id)
            known = track.look(tuple(strip_speculative_padding(drafts))) if track else None
            return known if track and not track.pending else None
        masks = [node.mask]
        for token_id in drafts:
            if not 0 <= token_id < self._width:
                break
            classes = node.classes
            following = node.after.get(token_id if classes is None else classes[token_id])
            if following is None:
                return None if token_id in node.mask else masks
            masks.append((node := following).mask)
        return masks
