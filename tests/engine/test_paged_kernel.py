"""The paged attention kernel against plain torch: on a GPU, or else in Triton's interpreter."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from structgen.engine.attention import Group, Layout, Reach, _attention, _layout
from structgen.engine.kv_cache import KVCache

# Heads, key heads, the keys' and the values' dimensions, the reach, and the model's options.
CASES = [
    (8, 2, 64, 64, Reach(), {}),
    (3, 3, 80, 80, Reach(window=70), {"scaling": 0.3}),
    (6, 1, 24, 8, Reach(chunk=40), {"softcap": 2.0}),
    (20, 1, 256, 256, Reach(window=5), {"s_aux": torch.linspace(-2, 3, 20)}),
]


def check(device, dtype, tolerance):
    torch.manual_seed(0)
    positions = torch.tensor([[0], [15], [16], [79], [150]], device=device)
    blocks = 1 + torch.randperm(50, device=device).view(5, 10)
    slots = (blocks.gather(1, positions // 16) * 16 + positions % 16)[:, 0]
    for heads, key_heads, key_dim, value_dim, reach, given in CASES:
        options = {
            name: value.to(device, dtype) if torch.is_tensor(value) else value
            for name, value in given.items()
        }
        shapes = [(heads, key_dim), (key_heads, key_dim), (key_heads, value_dim)]
        states = [torch.randn(1, n, 5, dim, device=device, dtype=dtype) for n, dim in shapes]
        cache = KVCache()
        cache.grow(51)
        past = [torch.randn(51 * 16, *shape, device=device, dtype=dtype) for shape in shapes[1:]]
        cache.write(0, torch.arange(51 * 16, device=device), *past)
        results = []
        for paged in (True, False):
            token = _layout.set(Layout(cache, slots, [Group(None, positions, blocks, paged)]))
            results.append(_attention(torch.nn.Identity(), *states, reach, **options)[0])
            _layout.reset(token)
        torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 1e-2), (torch.bfloat16, 5e-2)]
)
def test_on_a_gpu(dtype, tolerance):
    check("cuda", dtype, tolerance)


def test_in_the_interpreter():
    pytest.importorskip("triton")
    script = "from tests.engine.test_paged_kernel import *; check('cpu', torch.float32, 1e-4)"
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-c", script], env=environment, cwd=root, check=True)
