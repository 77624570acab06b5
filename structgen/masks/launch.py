"""Whether the Triton kernels can run, and how they are launched."""

import os
import warnings
from collections.abc import Hashable
from typing import Any

import torch

from structgen.masks.plain import AS_BITS, apply_with_torch

# One shape of program for every dtype. Triton 3.6 has miscompiled others, so after a change
# run tests/masks/test_gpu.py on a GPU.
_CHUNKS = 512
_WARPS = 8

# Triton reads this as the kernels are defined, and then runs them on the CPU.
_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"

_failure: str | None = None
# By kernel: all that its last launch was specialised on, and what Triton compiled for that.
# To look that up again would take Triton longer than the launch.
_last: dict[str, tuple[Hashable, Any]] = {}


def has_kernel(logits: torch.Tensor) -> bool:
    return (logits.is_cuda or _INTERPRETED) and _failure is None


def launch(
    name: str,
    logits: torch.Tensor,
    num_jobs: int,
    rows: torch.Tensor | None,
    buffers: tuple[torch.Tensor, ...],
    counts: tuple[int, ...],
) -> bool:
    """Run a kernel of `kernel.py` on the current stream.

    False means that Triton does not work here, as without a C compiler. It is then not tried
    again, and the caller masks with torch.
    """
    global _failure
    device = logits.get_device()
    if device >= 0 and device != torch.cuda.current_device():
        with torch.cuda.device(device):
            return launch(name, logits, num_jobs, rows, buffers, counts)

    dtype = logits.dtype
    integer, minus_infinity = AS_BITS[dtype]
    lanes = 16 // integer.itemsize
    shape, strides = logits.shape, logits.stride()
    num_programs = num_jobs * -(-shape[1] // (lanes * _CHUNKS))
    rest = (*shape, *strides, rows, *buffers, *counts, minus_infinity, lanes, _CHUNKS)
    kind = (device, dtype, logits.data_ptr() % 16, shape[1], strides, rows is None or rows.dtype)
    last_kind, compiled = _last.get(name, (None, None))
    try:
        if kind == last_kind and device >= 0:
            stream = torch._C._cuda_getCurrentRawStream(device)
            compiled[num_programs, 1, 1](logits, *rest, stream=stream)
        else:
            from structgen.masks import kernel

            run = getattr(kernel, name)[(num_programs,)]
            _last[name] = kind, run(logits.view(integer), *rest, num_warps=_WARPS)
    except Exception as error:
        _failure = f"{type(error).__name__}: {error}"
        warnings.warn(
            f"structgen's Triton kernel cannot run, so plain torch masks the logits, "
            f"which is slower ({_failure})",
            RuntimeWarning,
            stacklevel=3,
        )
        return False
    return True


def kernel_status() -> str:
    """One line on how logits are masked here. With a GPU, it runs the kernel to find out."""
    if not torch.cuda.is_available():
        return "not used: no CUDA device; logits are masked on the CPU"
    generator = torch.Generator().manual_seed(0)
    bitmask = torch.randint(-(2**31), 2**31, (2, 313), dtype=torch.int32, generator=generator)
    bitmask, rows = bitmask.cuda(), torch.tensor([2, 0], dtype=torch.int32).cuda()
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        logits = torch.randn(3, 10_000, generator=generator).to("cuda", dtype)
        expected = logits.clone()
        apply_with_torch(expected, bitmask, rows)
        launch("mask_from_bitmask", logits, 2, rows, (bitmask,), (313, 313))
        if _failure:
            return f"unavailable, so plain torch masks the logits ({_failure})"
        if not torch.equal(logits, expected):
            return f"WRONG: the Triton kernel disagrees with plain torch on {dtype}"
    return f"ok: the Triton kernel agrees with plain torch on {torch.cuda.get_device_name()}"
