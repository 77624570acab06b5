"""A model that reads each context once, however many decoders come by it.

That makes a dozen decoders affordable on a CPU. It also gives equal contexts equal logits, where
batches of other shapes would round them differently, so decoders differ only by what they do.
"""

import pickle
from pathlib import Path

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AutoModelForCausalLM

ROOT = -1
_CAPACITY = 400_000  # tokens, in sparse files
_PASS = 512  # tokens in a forward pass
_GROUP = 16  # tokens in an attention call
_RANKED = 128


class Model:
    """Contexts form a tree of tokens, and a node is a number. `folder` keeps it between runs."""

    def __init__(self, name, folder: Path, dtype: torch.dtype):
        AttentionInterface.register("tree", self._attend)
        self._model = AutoModelForCausalLM.from_pretrained(
            name, dtype=dtype, attn_implementation="tree"
        )
        config = self._model.config
        self.logits_width = config.vocab_size
        folder.mkdir(parents=True, exist_ok=True)
        heads = (config.num_key_value_heads, config.head_dim)
        self._states = _mapped(
            folder / "states", dtype, config.num_hidden_layers, _CAPACITY, 2, *heads
        )
        self._hidden = _mapped(folder / "hidden", dtype, _CAPACITY, config.hidden_size)
        self._file = folder / "tree"
        saved = pickle.loads(self._file.read_bytes()) if self._file.exists() else ([], {})
        self._edges, self._ranked = saved  # each node's parent and token; its likeliest tokens
        self._nodes = {edge: node for node, edge in enumerate(self._edges)}
        self._num_read = len(self._edges)

    def save(self):
        self._file.write_bytes(pickle.dumps((self._edges[: self._num_read], self._ranked)))

    def after(self, node, token_ids):
        for token_id in token_ids:
            edge = (node, token_id)
            node = self._nodes.setdefault(edge, len(self._edges))
            if node == len(self._edges):
                self._edges.append(edge)
        return node

    def knows(self, node):
        return node in self._ranked

    @torch.inference_mode()
    def read(self, nodes):
        """Run the model, so that it knows what follows these nodes."""
        while self._num_read < len(self._edges):
            self._forward(range(self._num_read, min(self._num_read + _PASS, len(self._edges))))
        for batch in torch.tensor(sorted(set(nodes))).split(_PASS):
            ranked = self._model.lm_head(self._hidden[batch]).topk(_RANKED).indices
            self._ranked.update(zip(batch.tolist(), ranked.int().numpy(), strict=True))

    @torch.inference_mode()
    def likeliest(self, node, words=None):
        """The greedy choice among the tokens that a bitmask's row allows."""
        ranked = self._ranked[node]
        if words is None:
            return int(ranked[0])
        if not (words[ranked >> 5] >> (ranked & 31) & 1).any():
            ranked = self._model.lm_head(self._hidden[node]).argsort(descending=True).numpy()
        return int(ranked[(words[ranked >> 5] >> (ranked & 31) & 1).argmax()])

    def _path(self, node):
        path = []
        while node != ROOT:
            path.append(node)
            node = self._edges[node][0]
        return path

    def _forward(self, nodes):
        paths = [self._path(node) for node in nodes]
        self._new, self._groups = slice(nodes.start, nodes.stop), []
        for start in range(0, len(paths), _GROUP):
            group = paths[start : start + _GROUP]
            seen = torch.tensor(sorted(set().union(*group)))
            visible = torch.stack([torch.isin(seen, torch.tensor(path)) for path in group])
            self._groups.append((seen, visible))
        self._hidden[self._new] = self._model.model(
            input_ids=torch.tensor([[self._edges[node][1] for node in nodes]]),
            position_ids=torch.tensor([[len(path) - 1 for path in paths]]),
            use_cache=False,
        ).last_hidden_state[0]
        self._num_read = nodes.stop

    def _attend(self, module, query, key, value, attention_mask, scaling, **options):
        states = self._states[module.layer_idx]
        states[self._new] = torch.cat([key, value]).permute(2, 0, 1, 3)
        results = []
        for own, (seen, visible) in zip(query.split(_GROUP, dim=2), self._groups, strict=True):
            keys, values = states.index_select(0, seen).permute(1, 2, 0, 3).split(1)
            results.append(
                scaled_dot_product_attention(
                    own, keys, values, visible, scale=scaling, enable_gqa=True
                )
            )
        return torch.cat(results, dim=2).transpose(1, 2), None


def _mapped(path, dtype, *shape):
    size = torch.Size(shape).numel()
    with path.open("ab") as file:
        file.truncate(dtype.itemsize * size)
    return torch.from_file(str(path), shared=True, size=size, dtype=dtype).view(shape)
