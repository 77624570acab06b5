"""What SGLang's NGRAM method needs and a plain CPU lacks: drafts, and its kernels in Python.

The drafts are a tree that follows the script, with wrong turns. SGLang verifies it as usual.
"""

import numpy as np
import torch
from sglang.kernels.ops.kvcache import cache_move
from sglang.kernels.ops.speculative import cache_locs, spec_tree
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.mem_cache import allocation
from sglang.srt.speculative import ngram_worker

PARENTS = [-1, 0, 0, 2, 2, 4]  # Nodes 2, 4 and 5 follow the script.


def path_to(node):
    return [*path_to(PARENTS[node]), node] if node else []


class _NoCorpus:
    def __init__(self, **options):
        pass

    def __getattr__(self, name):
        return lambda *args: None


def _reconstruct(mask, lengths, positions, index, children, siblings, size, width):
    child, sibling = ngram_worker._derive_tree_links(mask.numpy(), size, width)
    children.copy_(child), siblings.copy_(sibling)
    index.copy_(torch.arange(size * width).view(size, width))
    positions.copy_((mask.view(size, width, width).sum(-1) - 1 + lengths[:, None]).flatten())


def _read_slots(requests, table, starts, ends, out, _):
    rows = zip(requests, starts, ends, strict=True)
    slots = torch.cat([table[row, start:end] for row, start, end in rows])
    out[: len(slots)] = slots


def _write_slots(requests, table, starts, ends, slots, _):
    for row, start, end in zip(requests, starts, ends, strict=True):
        table[row, start:end], slots = slots[: end - start], slots[end - start :]


def _verify(predicts, accept_index, accept_token_num, candidates, target_predict, **links):
    for row, (drafts, wanted) in enumerate(zip(candidates, target_predict, strict=True)):
        node, depth = 0, 0
        while node is not None:
            accept_index[row, depth] = index = links["retrive_index"][row, node]
            predicts[index], accept_token_num[row] = wanted[node], depth
            fits = (i for i, up in enumerate(PARENTS) if up == node and drafts[i] == wanted[node])
            node, depth = next(fits, None), depth + 1


def install(next_token):
    """`next_token(token_ids)` is what the model would write after that output."""

    def prepare(self, batch):
        trees = []
        for request in batch.reqs:
            tree = [request.output_ids[-1]]
            for node in range(1, len(PARENTS)):
                before = [*request.output_ids, *(tree[i] for i in path_to(node)[:-1])]
                tree.append(next_token(before) if node in (2, 4, 5) else 100 + node)
            trees += tree
        nodes = range(len(PARENTS))
        mask = [above in (0, *path_to(node)) for node in nodes for above in nodes]
        return np.array(trees), np.array(mask * len(batch.reqs))

    extend = TorchNativeAttnBackend.forward_extend

    def forward_extend(self, q, k, v, layer, batch, *args, **kwargs):
        if batch.forward_mode.is_target_verify():  # The script decides, so any values will do.
            return torch.zeros_like(q)
        return extend(self, q, k, v, layer, batch, *args, **kwargs)

    TorchNativeAttnBackend.forward_extend = forward_extend
    ngram_worker.NgramCorpus = _NoCorpus
    ngram_worker.NGRAMWorker._prepare_draft_tokens = prepare
    ngram_worker.NGRAMWorker._update_ngram_corpus = lambda *args: None
    ngram_worker.move_accept_tokens_to_target_kvcache = lambda *args: None
    ngram_worker.reconstruct_indices_from_tree_mask_func = _reconstruct
    cache_move.copy_all_layer_kv_cache_cpu = lambda *args: None
    cache_locs.assign_extend_cache_locs_cpu = _read_slots
    allocation.assign_req_to_token_pool_cpu = _write_slots
    spec_tree.sgl_verify_tree_greedy_cpu = _verify
