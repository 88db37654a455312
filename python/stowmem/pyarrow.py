"""Arrow's buffers on a host device. The first call compiles a plug-in, which takes a few seconds."""

import ctypes
from pathlib import Path
from types import TracebackType
from typing import Any

import pyarrow

from . import _build, _native
from ._native import Budget, Device
from .errors import InstallError

__all__ = ["memory_pool", "use"]


def _plugin() -> ctypes.CDLL:
    folders = map(Path, pyarrow.get_library_dirs())
    library = min((path for it in folders for path in it.glob("libarrow.so*")), default=None)
    if library is None:
        raise InstallError("this PyArrow has no libarrow.so: install the wheel from PyPI")
    framework = f"PyArrow {pyarrow.__version__}"
    return _build.load("arrow.cpp", framework, [Path(pyarrow.get_include())], [library])


def _box(pool: int) -> Any:
    """Makes a `pyarrow.MemoryPool` of a pointer, with the function that PyArrow offers to Cython."""
    capsule = pyarrow.lib.__pyx_capi__["box_memory_pool"]
    pointer, python = ctypes.c_void_p, ctypes.py_object
    name_of = ctypes.PYFUNCTYPE(pointer, python)(("PyCapsule_GetName", ctypes.pythonapi))
    unwrap = ctypes.PYFUNCTYPE(pointer, python, pointer)(("PyCapsule_GetPointer", ctypes.pythonapi))
    return ctypes.PYFUNCTYPE(python, pointer)(unwrap(capsule, name_of(capsule)))(pool)


def memory_pool(device: Device, *, tag: str | None = None, budget: Budget | None = None) -> Any:
    """A `pyarrow.MemoryPool`, for the calls that take one. It and `device` then live for good."""
    heap = _native.Heap(device, tag, budget)
    make = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(("stowmem_arrow_pool", _plugin()))
    return _box(make(heap.leak()))


class use:
    """Makes `memory_pool(device)` PyArrow's default, until the end of a `with` block if there is one."""

    def __init__(self, device: Device, *, tag: str | None = None, budget: Budget | None = None):
        self.pool = memory_pool(device, tag=tag, budget=budget)
        self._before = pyarrow.default_memory_pool()
        pyarrow.set_memory_pool(self.pool)

    def __enter__(self) -> Any:
        return self.pool

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        pyarrow.set_memory_pool(self._before)
