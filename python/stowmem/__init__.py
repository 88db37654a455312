"""stowmem, a device-memory allocator. `stowmem.plan` plans memory ahead of time."""

from . import plan
from ._native import __version__

__all__ = ["__version__", "plan"]
