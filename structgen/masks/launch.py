"""Whether the Triton kernels can run, and how they are launched."""

import os
import warnings
from typing import Any

import torch

from structgen.masks.plain import AS_BITS, apply_with_torch

# One shape of program for every dtype. Triton 3.6 has miscompiled others, so after a change
# run tests/masks/test_gpu.py on a GPU.
_CHUNKS = 512
_NUM_WARPS = 4

# Triton reads this as the kernels are defined, and then runs them on the CPU.
_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"

_failure: str | None = None
_variants: dict[tuple[object, ...], Any] = {}


def has_kernel(logits: torch.Tensor) -> bool:
    return (logits.is_cuda or _INTERPRETED) and _failure is None


def launch(
    name: str, logits: torch.Tensor, num_jobs: int, *arguments: int | torch.Tensor | None
) -> bool:
    """Run a kernel of `kernel.py` on the current stream.

    False means that Triton does not work here, as without a C compiler. It is then not tried
    again, and the caller masks with torch.
    """
    global _failure
    try:
        if logits.is_cuda and logits.get_device() != torch.cuda.current_device():
            with torch.cuda.device(logits.device):
                _launch(name, logits, num_jobs, arguments)
        else:
            _launch(name, logits, num_jobs, arguments)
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


def _launch(name: str, logits: torch.Tensor, num_jobs: int, arguments: tuple[Any, ...]) -> None:
    integer, minus_infinity = AS_BITS[logits.dtype]
    lanes = 16 // integer.itemsize
    num_rows, width = logits.shape
    grid = (num_jobs * -(-width // (lanes * _CHUNKS)), 1, 1)
    arguments = (num_rows, width, *logits.stride(), *arguments)
    constants = (minus_infinity, lanes, _CHUNKS)

    # Triton takes longer to look its variant up than the kernel takes on 64 rows. So we keep
    # the variants, by all that it specialises on: types, being 1, and being a multiple of 16.
    address, device = logits.data_ptr(), logits.get_device()
    values, traits = [address], [name, device, logits.dtype, not address & 15]
    for value in arguments:
        if type(value) is int:
            traits.append(None if value == 1 else (not value & 15) + 2 * (value > 0x7FFF_FFFF))
        elif value is None:
            traits.append("absent")
        else:
            traits.append(value.dtype)
            value = value.data_ptr()
            traits.append(not value & 15)
        values.append(value)
    key = tuple(traits)
    if (variant := _variants.get(key)) is not None:
        variant[grid](*values, *constants, stream=torch._C._cuda_getCurrentRawStream(device))
        return

    from structgen.masks import kernel

    run = getattr(kernel, name)[grid]
    variant = run(logits.view(integer), *arguments, *constants, num_warps=_NUM_WARPS)
    if not _INTERPRETED:
        _variants[key] = variant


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
        if _failure or not launch("mask_from_bitmask", logits, 2, rows, bitmask, 313, 313):
            return f"unavailable, so plain torch masks the logits ({_failure})"
        if not torch.equal(logits, expected):
            return f"WRONG: the Triton kernel disagrees with plain torch on {dtype}"
    return f"ok: the Triton kernel agrees with plain torch on {torch.cuda.get_device_name()}"
