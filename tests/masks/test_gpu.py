import pytest
import torch

from structgen.masks import MaskTable, apply_bitmask, kernel_status, launch, staging
from tests.masks import cases

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("error:structgen's Triton kernel"),
]


@pytest.mark.parametrize("dtype", cases.DTYPES)
@pytest.mark.parametrize("layout", cases.LAYOUTS)
def test_the_kernels_are_bit_equal_to_the_twin(dtype, layout):
    for width in (7, 50257, 151936):
        cases.check_bitmask("cuda", dtype, width, layout, num_rows=33)
    for width in (50257, 128256):
        cases.check_table("cuda", dtype, width, num_steps=10, layout=layout)


@pytest.mark.parametrize("dtype", cases.DTYPES)
@pytest.mark.parametrize("mask_width", [1000, 128000, 140000])
def test_logits_wider_or_narrower_than_the_mask(dtype, mask_width):
    cases.check_bitmask("cuda", dtype, 128256, mask_width=mask_width)
    cases.check_table("cuda", dtype, 128256, num_steps=10, mask_width=mask_width)


@pytest.mark.parametrize("dtype", cases.DTYPES)
def test_arrays_tensors_and_lists_mean_the_same(dtype):
    cases.check_argument_forms("cuda", dtype)


def test_many_fresh_masks_in_one_step():
    cases.check_many_fresh_masks("cuda", 151936, 70)


@pytest.mark.parametrize("block_words", [64, staging._BLOCK_WORDS])
@pytest.mark.parametrize("num_streams", [1, 2])
def test_steps_in_flight_neither_wait_nor_disturb_each_other(monkeypatch, num_streams, block_words):
    monkeypatch.setattr(staging, "_BLOCK_WORDS", block_words)
    steps = list(cases.table_steps("cuda", torch.bfloat16, 128256, capacity=5, num_steps=40))
    streams = [torch.cuda.Stream() for _ in range(num_streams)]

    def enqueue(cycles):
        table, results = MaskTable(), []
        with torch.cuda.stream(streams[0]):
            torch.cuda._sleep(cycles)
        for step, (logits, _, update, rows, _) in enumerate(steps):
            with torch.cuda.stream(streams[step % num_streams]):
                results.append(logits.clone())
                table.apply(results[-1], update, rows)
        still_busy = not streams[0].query()
        torch.cuda.synchronize()
        return results, still_busy

    torch.cuda.synchronize()
    enqueue(10**9)  # compiles the kernel and fills the allocators' caches
    results, still_busy = enqueue(10**9)
    assert still_busy
    for actual, (*_, expected) in zip(results, steps, strict=True):
        cases.assert_same_bits(actual, expected)


def test_a_table_can_be_dropped_while_its_step_is_in_flight():
    [(logits, _, update, rows, expected)] = cases.table_steps("cuda", torch.bfloat16, 1000, 5, 1)
    MaskTable().apply(logits.clone(), update, rows)
    torch.cuda._sleep(10**8)
    MaskTable().apply(logits, update, rows)
    size = staging._BLOCK_WORDS
    others = [torch.empty(size, dtype=torch.int32, pin_memory=True).fill_(-1) for _ in range(4)]
    cases.assert_same_bits(logits, expected)
    assert all(other.eq(-1).all() for other in others)


def test_a_host_bitmask_can_be_refilled_at_once():
    logits = torch.zeros(2, 1024, device="cuda")
    bitmask = torch.full((2, 32), -1, dtype=torch.int32).pin_memory()
    apply_bitmask(logits, bitmask)
    torch.cuda._sleep(10**8)
    apply_bitmask(logits, bitmask)
    bitmask.zero_()
    assert not logits.any()


def test_a_row_on_the_device_that_is_out_of_range_is_skipped():
    storage = torch.zeros(4, 1024, device="cuda")
    bitmask = torch.zeros(2, 32, dtype=torch.int32)
    apply_bitmask(storage[:2], bitmask, torch.tensor([3, 1], device="cuda"))
    assert storage.isinf().all(dim=1).tolist() == [False, True, False, False]


def test_torch_takes_over_without_triton(monkeypatch):
    assert kernel_status().startswith("ok")
    monkeypatch.setattr(launch, "_failure", "no compiler")
    assert "no compiler" in kernel_status()
    cases.check_bitmask("cuda", torch.float16, 1000)
    cases.check_table("cuda", torch.float16, 1000)
