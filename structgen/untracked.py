"""Keeps long-lived objects out of the garbage collector's sight.

A full collection visits every object that it tracks, and holds up the step loop meanwhile.
"""

import ctypes
from collections.abc import Callable

untrack: Callable[[object], None] = ctypes.PYFUNCTYPE(None, ctypes.py_object)(
    ("PyObject_GC_UnTrack", ctypes.pythonapi)
)
"""Only for a container that is on no reference cycle. Its reference count still frees it."""
