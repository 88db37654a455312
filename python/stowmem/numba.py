"""Numba's device arrays on CUDA devices, through its External Memory Management interface."""

import ctypes
import threading
import weakref
from typing import Any

import numba.cuda

from ._cuda import Devices
from ._native import Budget, Buffer, Device
from .errors import InstallError, OutOfMemory, Unsupported

__all__ = ["use"]

# Numba doesn't say which streams use an array, and counts on the wait that `cuMemFree` makes. So
# freed arrays are kept until there are this many, or memory is short, and then share one wait.
_FREES_PER_WAIT = 32


def use(*devices: Device, tag: str | None = None, budget: Budget | None = None) -> None:
    """Makes Numba allocate from `devices`, one for each GPU. Call it before Numba first uses CUDA."""
    by_ordinal = Devices(devices)
    # numba-cuda replaces this module as it is imported, which type checkers can't follow.
    cuda: Any = numba.cuda

    class Manager(cuda.HostOnlyCUDAMemoryManager):  # type: ignore[misc]
        interface_version = 1

        def __init__(self, *arguments: Any, **keywords: Any):
            super().__init__(*arguments, **keywords)
            self._freed: list[Buffer] = []
            self._releasing = threading.Lock()

        def initialize(self) -> None:
            # Numba's own queue of freed pinned memory needs this.
            self.deallocations.memory_capacity = self.get_memory_info().total

        def _device(self) -> Device:
            return by_ordinal[int(self.context.device.id)]

        def _release_freed(self) -> None:
            # The wait covers only what was freed before it. Others may add to the list meanwhile.
            with self._releasing:
                if count := len(self._freed):
                    self._device().synchronize()
                    del self._freed[:count]

        def memalloc(self, size: int) -> Any:
            stream = self._device().default_stream
            if len(self._freed) >= _FREES_PER_WAIT and not self.deallocations.is_disabled:
                self._release_freed()
            try:
                buffer = stream.alloc(size, tag=tag, budget=budget)
            except OutOfMemory:
                self._release_freed()
                buffer = stream.alloc(size, tag=tag, budget=budget)
            return cuda.MemoryPointer(
                weakref.proxy(self.context),
                ctypes.c_void_p(buffer.address),
                size,
                finalizer=lambda: self._freed.append(buffer),
            )

        def reset(self) -> None:
            super().reset()
            self._release_freed()

        def get_memory_info(self) -> Any:
            free, total = cuda.cudadrv.driver.driver.cuMemGetInfo()
            return cuda.MemoryInfo(free=free, total=total)

        def get_ipc_handle(self, memory: Any) -> Any:
            raise Unsupported("stowmem's memory can't be shared between processes")

    if cuda.cudadrv.driver.driver.is_initialized and any(
        gpu.primary_context is not None for gpu in cuda.gpus
    ):
        raise InstallError("Numba is using CUDA already: call stowmem.numba.use() before that")
    cuda.set_memory_manager(Manager)
