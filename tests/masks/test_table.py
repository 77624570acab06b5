import pickle
import subprocess
import sys

import pytest
import torch

from structgen.masks import MaskLedger, MaskTable
from structgen.vocabulary.mask import Mask, words_of
from tests.masks import cases


def only(token_id, width=64, shared=True):
    return Mask(words_of([token_id], width), shared=shared)


@pytest.mark.parametrize("capacity", [0, 1, 5, 64])
def test_workers_mask_right_through_evictions(capacity):
    cases.check_table("cpu", torch.float32, 1000, capacity, num_steps=150)


@pytest.mark.parametrize("mask_width", [500, 1500])
def test_logits_wider_or_narrower_than_the_ledgers(mask_width):
    cases.check_table("cpu", torch.bfloat16, 1000, mask_width=mask_width)


def test_a_mask_travels_once():
    ledger = MaskLedger(128256)
    masks = [only(1, 128256), only(2, 128256)] * 32
    assert len(ledger.update(masks).masks) == 2
    assert len(pickle.dumps(ledger.update(masks))) < 1000


def test_one_off_masks_evict_nothing():
    ledger = MaskLedger(64, capacity=2)
    shared = [only(0), only(1)]
    ledger.update(shared)
    ledger.update([only(token, shared=False) for token in range(50)])
    assert len(ledger.update(shared).masks) == 0


def test_the_mask_used_longest_ago_goes_first():
    ledger = MaskLedger(64, capacity=2)
    a, b, c = only(0), only(1), only(2)
    sent = [len(ledger.update([mask]).masks) for mask in (a, b, a, c, a, b)]
    assert sent == [1, 1, 0, 1, 0, 1]


def test_updates_made_ahead_survive_later_evictions():
    ledger, table = MaskLedger(64, capacity=3), MaskTable()
    masks = [only(token) for token in range(20)]
    batches = [range(start, start + 8) for start in (0, 1, 10, 0, 11, 2)]
    updates = [ledger.update([masks[token] for token in batch]) for batch in batches]
    for batch, update in zip(batches, updates, strict=True):
        logits = torch.zeros(8, 64)
        table.apply(logits, update)
        assert logits.isfinite().nonzero()[:, 1].tolist() == list(batch)


def test_plain_rows_allow_everything_in_an_unconstrained_row():
    update = MaskLedger(64).update([None, only(33)])
    assert MaskTable().plain_rows(update).tolist() == [[-1, -1], [0, 2]]


def test_a_missed_update_is_an_error_not_a_wrong_mask():
    ledger = MaskLedger(64)
    ledger.update([only(0)])
    with pytest.raises(RuntimeError, match="update 2 came after update 0"):
        MaskTable().plain_rows(ledger.update([None]))


def test_a_refused_call_loses_no_mask():
    ledger, table, mask = MaskLedger(64), MaskTable(), only(5)
    with pytest.raises(ValueError, match="row 1 has 4 words"):
        ledger.update([mask, only(0, width=100)])
    with pytest.raises(ValueError, match="the logits have 1 rows"):
        table.apply(torch.zeros(1, 64), ledger.update([mask]), [4])
    update = ledger.update([mask])
    assert table.plain_rows(update).tolist() == table.plain_rows(update).tolist() == [[32, 0]]


def test_the_ledger_loads_no_torch():
    code = "import sys; from structgen.masks import MaskLedger; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
