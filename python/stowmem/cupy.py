"""CuPy's arrays on CUDA devices. This has not been run yet: CuPy needs a real GPU."""

from typing import Any

import cupy

from ._cuda import Devices
from ._native import Budget, Device

__all__ = ["use"]


def use(*devices: Device, tag: str | None = None, budget: Budget | None = None) -> None:
    """Makes CuPy allocate from `devices`, one for each GPU, in the order of its current stream."""
    by_ordinal = Devices(devices)

    def allocate(size: int) -> Any:
        ordinal, current = cupy.cuda.get_device_id(), cupy.cuda.get_current_stream()
        buffer = by_ordinal[ordinal].borrow_stream(current.ptr).alloc(size, tag=tag, budget=budget)
        # The stream has to outlive the buffer, and a tuple drops its last item first.
        memory = cupy.cuda.UnownedMemory(buffer.address, size, (current, buffer), ordinal)
        return cupy.cuda.MemoryPointer(memory, 0)

    cupy.cuda.set_allocator(allocate)
