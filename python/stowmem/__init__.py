"""stowmem, a device-memory allocator: what fits, runs; what doesn't fit, spills.

A `Device` manages one backend's memory, and its `Stream`s hand out `Buffer`s. `stowmem.torch`,
`stowmem.numpy`, `stowmem.pyarrow`, `stowmem.numba` and `stowmem.cupy` put those libraries on a
device, and `stowmem.plan` plans memory ahead of time.
"""

import importlib as _importlib
import typing as _typing

from . import plan
from ._native import (
    Budget,
    Buffer,
    Device,
    Event,
    Pending,
    Recording,
    Reservation,
    Spillable,
    Stream,
    __version__,
)
from .errors import (
    Error,
    Forked,
    InstallError,
    InvalidArgument,
    OutOfMemory,
    Pinned,
    SystemFailure,
    TimedOut,
    Unsupported,
    WouldBlock,
)
from .stats import BudgetStats, Counter, DeviceStats, SpillStats, TagStats, TierStats

if _typing.TYPE_CHECKING:
    from . import cupy as cupy
    from . import numba as numba
    from . import numpy as numpy
    from . import pyarrow as pyarrow
    from . import torch as torch
else:

    def __getattr__(name: str) -> object:
        """Imports a framework only when its module is first used."""
        if name in {"cupy", "numba", "numpy", "pyarrow", "torch"}:
            return _importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

__all__ = [
    "GIB",
    "KIB",
    "MIB",
    "Budget",
    "BudgetStats",
    "Buffer",
    "Counter",
    "Device",
    "DeviceStats",
    "Error",
    "Event",
    "Forked",
    "InstallError",
    "InvalidArgument",
    "OutOfMemory",
    "Pending",
    "Pinned",
    "Recording",
    "Reservation",
    "SpillStats",
    "Spillable",
    "Stream",
    "SystemFailure",
    "TagStats",
    "TierStats",
    "TimedOut",
    "Unsupported",
    "WouldBlock",
    "__version__",
    "plan",
]
