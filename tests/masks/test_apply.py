import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from structgen.masks import apply_bitmask, kernel_status
from structgen.masks.plain import apply_with_torch
from structgen.vocabulary.mask import words_of
from tests.masks import cases


def test_the_twin_keeps_exactly_the_allowed_logits():
    logits = torch.arange(210.0).reshape(3, 70)
    bitmask = torch.tensor(np.stack([words_of([0, 31, 32, 63], 64), words_of([], 64)]))
    apply_with_torch(logits, bitmask, torch.tensor([2, -1]))
    assert logits[:2].flatten().tolist() == list(range(140))
    assert logits[2].tolist() == [
        140 + token if token in (0, 31, 32, 63) else -torch.inf for token in range(70)
    ]


@pytest.mark.parametrize("dtype", cases.DTYPES)
@pytest.mark.parametrize("layout", cases.LAYOUTS)
def test_the_cpu_path_is_bit_equal_to_the_twin(dtype, layout):
    for width in (1, 31, 32, 1000, 50257):
        cases.check_bitmask("cpu", dtype, width, layout)


@pytest.mark.parametrize("mask_width", [40, 990, 1100])
def test_logits_wider_or_narrower_than_the_mask(mask_width):
    cases.check_bitmask("cpu", torch.float32, 1000, mask_width=mask_width, num_rows=20)


def test_arrays_tensors_and_lists_mean_the_same():
    cases.check_argument_forms("cpu", torch.bfloat16)


def test_logits_from_inference_mode_or_autograd():
    with torch.inference_mode():
        inferred = torch.zeros(1, 3)
    for logits in (inferred, torch.zeros(1, 3, requires_grad=True) * 2):
        apply_bitmask(logits, words_of([1], 3))
        assert logits.tolist() == [[-torch.inf, 0, -torch.inf]]


def test_no_masks_change_nothing():
    logits = torch.zeros(2, 64)
    apply_bitmask(logits, np.zeros((0, 2), dtype=np.int32), [])
    assert not logits.any()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"logits": np.zeros((3, 64))}, TypeError, "logits must be a torch tensor"),
        ({"logits": torch.zeros(3, 64, dtype=torch.int32)}, TypeError, "not torch.int32"),
        ({"logits": torch.zeros(3, 1, 64)}, ValueError, r"not \[3, 1, 64\]"),
        ({"logits": torch.zeros(64).expand(3, 64)}, ValueError, "share memory"),
        ({"bitmask": [[0, 0]] * 2}, TypeError, "not list"),
        ({"bitmask": np.zeros((2, 64), dtype=bool)}, TypeError, "32 tokens a word"),
        ({"bitmask": torch.zeros(2, 2, dtype=torch.int64)}, TypeError, "not torch.int64"),
        ({"bitmask": np.zeros((2, 1, 2), dtype=np.int32)}, ValueError, r"not \[2, 1, 2\]"),
        ({"rows": None}, ValueError, "2 masks for 3 rows"),
        ({"rows": [0]}, ValueError, "each of the 2 masks"),
        ({"rows": [0, 3]}, ValueError, r"rows\[1\] is 3"),
        ({"rows": [1, 1]}, ValueError, "row 1 is in `rows` more than once"),
        ({"rows": [0.0, 1.0]}, TypeError, "must be integers"),
        ({"rows": [True, False]}, TypeError, "must be integers"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(change, error, message):
    arguments = {
        "logits": torch.zeros(3, 64),
        "bitmask": np.zeros((2, 2), dtype=np.int32),
        "rows": [0, 1],
    } | change
    with pytest.raises(error, match=message):
        apply_bitmask(**arguments)
    assert not arguments["logits"].any()


def test_the_status_says_which_path_runs():
    assert kernel_status().startswith("ok" if torch.cuda.is_available() else "not used")


INTERPRETED = """
import sys, warnings, pytest, torch
from structgen.masks import launch, staging
from tests.masks import cases

warnings.filterwarnings("error", "structgen")
assert launch.has_kernel(torch.zeros(1))
for dtype, layout in zip(cases.DTYPES * 2, cases.LAYOUTS):
    cases.check_bitmask("cpu", dtype, 4203, layout)
for mask_width in (100, 9000):
    cases.check_bitmask("cpu", torch.bfloat16, 4203, mask_width=mask_width)
    cases.check_table("cpu", torch.float16, 4203, num_steps=5, mask_width=mask_width)
cases.check_argument_forms("cpu", torch.float32)
cases.check_table("cpu", torch.float32, 100, num_steps=12)
staging._THREADED_WORDS = 8
staging._READ_IN_PLACE, staging._BLOCK_WORDS = 20, 64
cases.check_table("cpu", torch.float32, 100, num_steps=12)
cases.check_many_fresh_masks("cpu", 100, 3)

# Where Triton stops working, torch takes over with a warning.
sys.modules["structgen.masks.kernel"].mask_from_table = None
with pytest.warns(RuntimeWarning, match="plain torch masks the logits"):
    cases.check_table("cpu", torch.float32, 100)
"""


def test_the_kernels_in_tritons_interpreter():
    pytest.importorskip("triton")
    result = subprocess.run(
        [sys.executable, "-c", INTERPRETED],
        env={**os.environ, "TRITON_INTERPRET": "1"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
