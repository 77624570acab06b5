"""A step's masks, in the place of SGLang's bitmask: one for each request, or for each draft."""

from collections.abc import Iterator, Sequence
from typing import Any, Self

import torch
from sglang.srt.constrained.base_grammar_backend import GrammarMask

from structgen.masks import MaskUpdate
from structgen.runtime.guide import Policy
from structgen.sglang.grammar import Grammar, Runner
from structgen.vocabulary.mask import Mask


class Step:
    """SGLang takes this both for a bitmask and for the grammar that applies it."""

    def __init__(self, runner: Runner, masks: list[Mask | None]) -> None:
        self._runner = runner
        self._masks = masks
        # The rows that reason, by the model's end ids and the token that ends their reasoning.
        self._thinking: dict[tuple[frozenset[int], int], list[int]] = {}

    def note_thinking(self, row: int, policy: Policy) -> None:
        if policy.end_ids and policy.reasoning and len(marker := policy.reasoning.end_ids) == 1:
            self._thinking.setdefault((policy.end_ids, marker[0]), []).append(row)

    def to(self, device: Any, non_blocking: bool) -> Self:
        return self

    def update(self) -> MaskUpdate:
        """Made only when it is applied, since the table must see every one."""
        return self._runner.ledger.update(self._masks)

    def apply_vocab_mask(self, logits: torch.Tensor, vocab_mask: object) -> None:
        # A sampled token cannot be taken back, so the wish to end is moved to the marker.
        for (end_ids, marker), rows in self._thinking.items():
            index = torch.tensor(rows, pin_memory=logits.is_cuda).to(logits.device, None, True)
            wish = logits[:, marker].float()
            for end_id in end_ids:
                wish = torch.logaddexp(wish, logits[:, end_id].float())
            logits[:, marker].index_copy_(0, index, wish[index].to(logits.dtype))
        self._runner.table.apply(logits, self.update())


def wrap_build_grammar_mask(original: Any) -> Any:
    def build_grammar_mask(grammars: Sequence[Any] | None, **others: Any) -> Any:
        first = next(filter(None, grammars or ()), None)
        if grammars is None or not isinstance(first, Grammar):
            return original(grammars, **others)
        first.runner.begin_step()
        masks: list[Mask | None] = [each and each.guide.lookups.mask for each in grammars]
        step = Step(first.runner, masks)
        missing: dict[Grammar, tuple[int, list[Mask]]] = {}
        for row, each in enumerate(grammars):
            if each is None or (masks[row] and each.guide.start):
                continue
            if each.guide.is_thinking:
                step.note_thinking(row, each.guide.policy)
            if masks[row] is None and _goes_on(each):
                missing[each] = row, []
        if missing:
            first.runner.run(list(missing), lambda each: each.guide.masks(missing[each][1]))
            for row, (mask,) in missing.values():
                masks[row] = mask
        return GrammarMask(step, step)

    return build_grammar_mask


def wrap_generate_token_bitmask(original: Any) -> Any:
    def _generate_token_bitmask(
        grammars: Sequence[Any], children: Any, siblings: Any, tokens: Any, vocab_size: int
    ) -> Any:
        first = next(filter(None, grammars), None)
        if not isinstance(first, Grammar):
            return original(grammars, children, siblings, tokens, vocab_size)
        first.runner.begin_step()
        width = tokens.shape[-1]
        masks: list[Mask | None] = [None] * tokens.numel()
        step = Step(first.runner, masks)
        every = zip(grammars, children.tolist(), siblings.tolist(), tokens.tolist(), strict=True)
        trees = {
            grammar: (index * width, list(_paths(child, sibling, [0])), drafts)
            for index, (grammar, child, sibling, drafts) in enumerate(every)
            if grammar and _goes_on(grammar)
        }

        def find(grammar: Grammar) -> None:
            """A node that gets no mask lies past a draft that is banned or ends the output."""
            (root, paths, drafts), guide = trees[grammar], grammar.guide
            rows: list[Mask] = []
            while paths:  # After `Late`, it goes on with the same path.
                guide.masks(rows, [drafts[node] for node in paths[-1][1:]])
                for node, mask in zip(paths.pop(), rows, strict=False):
                    if guide.is_thinking and mask is rows[0] and masks[root + node] is None:
                        step.note_thinking(root + node, guide.policy)
                    masks[root + node] = mask

        first.runner.run(list(trees), find)
        return step, step

    return _generate_token_bitmask


def _goes_on(grammar: Grammar) -> bool:
    """Under the overlap scheduler, a request is in one more step than it needs."""
    return grammar.guide.ending is None and not grammar.finished


def _paths(children: list[int], siblings: list[int], path: list[int]) -> Iterator[list[int]]:
    """The nodes from the root to each leaf. A node names its first child and its next sibling."""
    if (node := children[path[-1]]) == -1:
        yield path
    while node != -1:
        yield from _paths(children, siblings, [*path, node])
        node = siblings[node]
