"""`sglang.launch_server` with a model that wants to write the text in a file.

SGLang spawns its processes, so each of them runs this module's top level.
"""

import os
import runpy
import sys
from functools import cache, partial
from pathlib import Path

from sglang.srt.runtime_context import get_parallel
from sglang.srt.sampling import sampling_pipeline

FOLDER = Path(os.environ["SCRIPTED_FOLDER"])
FAULT = "FAULT"  # The last rank's matcher raises once the output has this.
_adjust = sampling_pipeline._adjust_before_watermark
_build_verify_mask = sampling_pipeline.build_verify_grammar_mask


@cache
def _tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(FOLDER)


def _wishes(token_ids):
    from tests.runtime.test_hosts import wishes

    return wishes(_tokenizer(), (FOLDER / "script").read_text(encoding="utf-8"), token_ids)


def _broken_masks(guide, *args):
    if guide.error is None:
        raise RuntimeError("a fault that the test has planted")
    type(guide).masks(guide, *args)


def _follow_script(row, guide, drafts=()):
    for token_id, bias in _wishes([*guide.token_ids, *drafts]).items():
        row[token_id] += bias
    is_last = get_parallel().tp_rank == get_parallel().tp_size - 1
    if is_last and not guide.error and FAULT in _tokenizer().decode(guide.token_ids):
        guide.rewind(len(guide.token_ids))  # The next mask is then no lookup.
        guide.masks = partial(_broken_masks, guide)


def _adjust_scripted(logits, sampling_info, **others):
    for index, grammar in enumerate(sampling_info.grammars or ()):
        if grammar and others.get("rows") is None:
            _follow_script(logits[index], grammar.guide)
        elif grammar:
            tree = _trees[index]
            for node in range(len(tree)):
                path = [tree[each] for each in drafts.path_to(node)]
                _follow_script(logits[index * len(tree) + node], grammar.guide, path)
    return _adjust(logits, sampling_info, **others)


def _note_trees(*, tree, **others):
    _trees[:] = tree.resolve()[2].tolist()
    return _build_verify_mask(tree=tree, **others)


_trees = []
sampling_pipeline._adjust_before_watermark = _adjust_scripted
sampling_pipeline.build_verify_grammar_mask = _note_trees
if "--speculative-algorithm=NGRAM" in sys.argv:
    from tests.sglang import drafts

    drafts.install(lambda token_ids: next(iter(_wishes(token_ids))))

if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
