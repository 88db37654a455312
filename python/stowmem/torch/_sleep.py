"""Tensors that can give their memory back for a while, and keep their addresses."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

import torch

from .. import _native
from ._install import Where, device, resolve


@functools.cache
def _tagged_allocator() -> Any:
    return torch.cuda.memory.CUDAPluggableAllocator(
        _native.__file__, "stowmem_tagged_malloc", "stowmem_tagged_free"
    )


@contextmanager
def tag(name: str, where: Where = None) -> Iterator[None]:
    """The tensors that this thread makes inside can `sleep` under `name`.

    That holds for the CPU's if stowmem is installed there, and for those of the GPU `where`.
    """
    place = resolve(where)
    with ExitStack() as stack:
        stack.callback(_native.set_thread_tag, _native.set_thread_tag(name))
        if place.type == "cuda":
            with torch.cuda.device(place):
                pool = torch.cuda.MemPool(_tagged_allocator().allocator())
            stack.enter_context(torch.cuda.use_mem_pool(pool, place))
        yield


def sleep(tag: str, contents: Literal["keep", "discard"] = "keep", where: Where = None) -> int:
    """Gives back the memory of the tensors that were made under `tag`, and returns its bytes.

    Their contents are kept in a lower tier, or become zeros. Until `wake`, don't touch them.
    """
    if resolve(where).type == "cuda":
        # Freed tensors of the tag would otherwise be saved too.
        torch.cuda.empty_cache()
    return device(where).sleep(tag, contents)


def wake(tag: str, where: Where = None) -> None:
    """Brings the tensors of `tag` back to their addresses, all or none."""
    device(where).wake(tag)
