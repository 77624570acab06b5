"""From masks to masked logits. The scheduler's side, the ledger, loads no torch."""

import importlib
from typing import TYPE_CHECKING, Any

from structgen.masks.ledger import MaskLedger, MaskUpdate

if TYPE_CHECKING:
    from structgen.masks.apply import apply_bitmask
    from structgen.masks.launch import kernel_status
    from structgen.masks.table import MaskTable

__all__ = ["MaskLedger", "MaskTable", "MaskUpdate", "apply_bitmask", "kernel_status"]

_NEED_TORCH = {"apply_bitmask": "apply", "kernel_status": "launch", "MaskTable": "table"}


def __getattr__(name: str) -> Any:
    if name not in _NEED_TORCH:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = getattr(importlib.import_module(f"{__name__}.{_NEED_TORCH[name]}"), name)
    globals()[name] = value
    return value
