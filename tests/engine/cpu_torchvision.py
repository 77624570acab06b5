"""A pytest plugin that lets PyPI's torchvision be imported beside a CPU build of torch.

Its compiled operators need CUDA's libraries, and its import fails if these two are unknown.
transformers' video processors use only its transforms, which are Python.
"""

import torch

for name in ("nms", "qnms"):
    torch.library.define(
        f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou) -> Tensor"
    )
