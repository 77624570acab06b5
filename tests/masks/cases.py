"""Checks that every way of masking must pass, on whichever device they are given."""

import pickle

import numpy as np
import torch

from structgen.masks import MaskLedger, MaskTable, apply_bitmask
from structgen.masks.plain import AS_BITS, apply_with_torch
from structgen.vocabulary.mask import Mask, num_words, pack

DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float64]
LAYOUTS = ["contiguous", "padded", "offset", "last_position", "transposed"]


def random_words(rng, width):
    """Dense, sparse and even stretches, so that chunks are skipped, stored and blended."""
    density = rng.choice([0, 0.02, 0.5, 0.98, 1], size=width // 100 + 1, p=rng.dirichlet([1] * 5))
    return pack(rng.random(width) < np.repeat(density, 100)[:width])


def random_logits(rng, num_rows, width, dtype, device, layout="contiguous"):
    """Any bit patterns, NaNs too. Returns the storage, and a function to the logits in it."""
    shape, select = {
        "contiguous": ((num_rows, width), lambda x: x),
        "padded": ((num_rows, width // 64 * 64 + 64), lambda x: x[:, :width]),
        "offset": ((num_rows, width + 16), lambda x: x[:, 3 : width + 3]),
        "last_position": ((num_rows, 2, width), lambda x: x[:, -1]),
        "transposed": ((width, num_rows), lambda x: x.T),
    }[layout]
    data = bytearray(rng.bytes(int(np.prod(shape)) * dtype.itemsize))
    return torch.frombuffer(data, dtype=dtype).reshape(shape).to(device), select


def assert_same_bits(actual, expected):
    integer, _ = AS_BITS[actual.dtype]
    assert torch.equal(actual.view(integer), expected.view(integer))


def check_bitmask(device, dtype, width, layout="contiguous", mask_width=None, num_rows=5):
    rng = np.random.default_rng(width)
    storage, select = random_logits(rng, num_rows, width, dtype, device, layout)
    bitmask = np.stack([random_words(rng, mask_width or width) for _ in range(num_rows - 1)])
    rows = rng.permutation(num_rows)[:-1]
    rows[1] = -1
    expected = storage.clone()
    apply_with_torch(
        select(expected), torch.tensor(bitmask, device=device), torch.tensor(rows, device=device)
    )
    apply_bitmask(select(storage), bitmask, rows)
    assert_same_bits(storage, expected)


def check_argument_forms(device, dtype):
    rng = np.random.default_rng(0)
    logits, _ = random_logits(rng, 3, 1008, dtype, device)
    bitmask = np.stack([random_words(rng, 1008) for _ in range(3)])
    tensor = torch.tensor(bitmask, device=device)
    order = [2, 0, 1]
    on_device = torch.tensor(order, device=device)
    expected = logits.clone()
    apply_with_torch(expected, tensor, on_device)
    for masks, rows in [
        (bitmask.view(np.uint32), order),
        (np.asfortranarray(bitmask), np.array(order, dtype=np.uint8)),
        (torch.tensor(bitmask), torch.tensor(order)),
        (tensor, on_device),
        (tensor.repeat(1, 2)[:, :32], on_device.int()),
        (tensor.T.contiguous().T, tuple(order)),
        (tensor[[1, 2, 0]], None),
    ]:
        actual = logits.clone()
        apply_bitmask(actual, masks, rows)
        assert_same_bits(actual, expected)
    apply_bitmask(logits[2], bitmask[0])
    assert_same_bits(logits[2], expected[2])


def table_steps(device, dtype, width, capacity, num_steps, layout="contiguous", mask_width=None):
    """Random steps, with more masks than fit: (storage, select, update, rows, expected)."""
    rng = np.random.default_rng(capacity)
    mask_width = mask_width or width
    ledger = MaskLedger(mask_width, capacity)
    pool = [Mask(random_words(rng, mask_width), shared=i % 4 > 0) for i in range(16)]
    for _ in range(num_steps):
        masks = [pool[i] if i < 16 else None for i in rng.integers(19, size=rng.integers(9))]
        rows = rng.permutation(10)[: len(masks)] - 1
        storage, select = random_logits(rng, 9, width, dtype, device, layout)
        expected = storage.clone()
        for mask, row in zip(masks, rows, strict=True):
            if mask is not None:
                words = torch.tensor(mask.words[None], device=device)
                apply_with_torch(select(expected), words, torch.tensor([row], device=device))
        update = pickle.loads(pickle.dumps(ledger.update(masks)))
        assert (len(update), update.masks.shape[1]) == (len(masks), num_words(mask_width))
        yield storage, select, update, rows, expected


def check_many_fresh_masks(device, width, num_masks):
    """Enough misses in one step, between hits, to be staged on several threads."""
    rng = np.random.default_rng(0)
    ledger, table = MaskLedger(width), MaskTable()
    masks = [Mask(random_words(rng, width), shared=True) for _ in range(2 * num_masks)]
    for batch in (masks[::2], masks, masks):
        logits, _ = random_logits(rng, len(batch) + 1, width, torch.bfloat16, device)
        rows = rng.permutation(len(batch) + 1)
        bitmask = torch.tensor(np.stack([mask.words for mask in batch]), device=device)
        expected = logits.clone()
        apply_with_torch(expected, bitmask, torch.tensor(rows[:-1], device=device))
        table.apply(logits, ledger.update([*batch, None]), rows)
        assert_same_bits(logits, expected)


def check_table(device, dtype, width, capacity=5, num_steps=40, **options):
    """Two workers follow one ledger; the second takes plain rows at every third step."""
    first, second = MaskTable(), MaskTable()
    steps = table_steps(device, dtype, width, capacity, num_steps, **options)
    for step, (storage, select, update, rows, expected) in enumerate(steps):
        copy = storage.clone()
        first.apply(select(storage), update, rows.tolist())
        if step % 3 == 1:
            rows = np.where(update.slots == -1, -1, rows)
            apply_bitmask(select(copy), second.plain_rows(update), rows)
        else:
            second.apply(select(copy), update, torch.tensor(rows, device=device))
        assert_same_bits(storage, expected)
        assert_same_bits(copy, expected)
