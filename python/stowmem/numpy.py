"""NumPy's arrays on a host device. It needs NumPy 2."""

from types import TracebackType
from typing import Any, Self

from numpy._core import _exceptions

from . import _native
from ._native import Budget, Device

__all__ = ["use"]


def _explain_refusals(error_class: Any) -> None:
    """NumPy's error knows only the array's size, and an allocator has no way to tell it more."""
    numpy_init, numpy_str = error_class.__init__, error_class.__str__

    def init(error: Any, *arguments: object) -> None:
        numpy_init(error, *arguments)
        error._stowmem_reason = _native.take_refusal()

    def text(error: Any) -> str:
        reason = error._stowmem_reason
        return f"{numpy_str(error)}. stowmem: {reason}" if reason else str(numpy_str(error))

    error_class.__init__, error_class.__str__ = init, text


_explain_refusals(_exceptions._ArrayMemoryError)


class use:
    """Makes new arrays take their data from `device`, until the end of a `with` block if there is one.

    As any allocator of NumPy's, it holds for the current thread or `asyncio` task. An array keeps its
    allocator for life.
    """

    def __init__(self, device: Device, *, tag: str | None = None, budget: Budget | None = None):
        handler = _native.numpy_handler(_native.Heap(device, tag, budget))
        self._before = _native.set_numpy_handler(handler)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        _native.set_numpy_handler(self._before)
        # A few of NumPy's functions raise a plain `MemoryError`.
        if (reason := _native.take_refusal()) and isinstance(error, MemoryError):
            error.add_note(f"stowmem: {reason}")
