"""Keeps what autograd saves for the backward pass in spillable buffers."""

import atexit
import functools
import threading
import weakref
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack
from torch.utils.weak import WeakIdRef

from .._native import Budget, Buffer, Spillable, Stream
from ..errors import OutOfMemory
from . import _install

# A copy starts at a multiple of this in its storage, so that kernels see the same alignment.
_ALIGN = 256


def _current_stream(place: torch.device) -> Stream:
    device = _install.device(place)
    if place.type == "cpu":
        return device.default_stream
    return device.borrow_stream(torch.cuda.current_stream(place).cuda_stream)


def _export(pin: Buffer) -> Tensor:
    """The pin lasts as long as the tensor, or any view of it."""
    tensor: Tensor = from_dlpack(pin)
    return tensor


@contextmanager
def _with_pytorchs_error(place: torch.device) -> Iterator[None]:
    """Training frameworks look for its class, and for its first words."""
    try:
        yield
    except OutOfMemory as error:
        is_gpu = place.type == "cuda"
        words = "CUDA out of memory" if is_gpu else "DefaultCPUAllocator: can't allocate memory"
        raise torch.OutOfMemoryError(f"{words}. stowmem: {error}") from None


@functools.cache
def _empty_autograds_queue_at_exit() -> None:
    """A backward pass that fails leaves nodes in the queue, and PyTorch crashes if one that has Python
    hooks outlives the interpreter. A pass over an older node takes all newer ones off first."""
    with torch.inference_mode(False), torch.enable_grad():
        oldest = torch.zeros((), device="cpu", requires_grad=True).clone()
    atexit.register(torch.autograd.backward, oldest)


@dataclass(eq=False)
class _Copy:
    """Some bytes of a storage, as they were when they were last saved."""

    memory: Spillable
    place: torch.device
    # The copies that were saved last before this one, latest first. The backward pass needs them next.
    earlier: list["weakref.ref[_Copy]"]
    is_on_its_way: bool = False


@dataclass
class _Spilled:
    copy: _Copy
    dtype: torch.dtype
    offset: int
    shape: torch.Size
    strides: tuple[int, ...]


@dataclass
class _Kept:
    tensor: Tensor
    version: int


@dataclass(eq=False)
class _Deferred:
    """An operation saves its inputs before it runs, and may then fill one that has no gradient, as
    `RReLU` does its noise. So those are kept until the operation is over, and copied then."""

    saved: _Spilled | _Kept
    base: WeakIdRef
    stream: torch.cuda.Stream | None


class _Operation(threading.local):
    """The last one that saved something on this thread."""

    def __init__(self) -> None:
        self.number = -1
        self.deferred: list[weakref.ref[_Deferred]] = []


def _base_of(tensor: Tensor) -> Tensor:
    """Tensors with one base have one version counter. Others on their storage may not."""
    return tensor if tensor._base is None else tensor._base


def _bytes_used(tensor: Tensor) -> tuple[int, int]:
    """The part of the storage to copy. Views that cover most of one share a copy of it all."""
    size, total = tensor.element_size(), tensor.untyped_storage().nbytes()
    first = int(tensor.storage_offset())
    last = first + sum(
        (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    start, end = first * size // _ALIGN * _ALIGN, (last + 1) * size
    return (0, total) if 2 * (end - start) > total else (start, end)


class spill_activations(torch.autograd.graph.saved_tensors_hooks):  # type: ignore[misc, unused-ignore]
    """Inside, the tensors that autograd saves may leave the device when memory runs short.

    The backward pass, which may run outside, brings them back, up to `prefetch_bytes` ahead
    of need. Parameters and storages under `min_bytes` stay. The copies are counted under the tag `activations`,
    and charged to `budget` while they are on the device, which bounds what they keep there.
    """

    def __init__(
        self,
        *,
        budget: Budget | None = None,
        min_bytes: int = 64 << 10,
        prefetch_bytes: int = 128 << 20,
    ):
        _install.resolve(None)
        _empty_autograds_queue_at_exit()
        self._budget, self._min_bytes, self._prefetch_bytes = budget, min_bytes, prefetch_bytes
        # Many tensors are saved more than once. Neither table keeps anything alive.
        self._copies: weakref.WeakKeyDictionary[
            torch.UntypedStorage, weakref.WeakValueDictionary[Hashable, _Copy]
        ] = weakref.WeakKeyDictionary()
        self._latest: list[weakref.ref[_Copy]] = []
        self._operation = _Operation()
        super().__init__(self._pack, self._unpack)

    def __exit__(self, *exception: object) -> None:
        super().__exit__(*exception)
        if exception[0] is None:
            self._spill_deferred()

    def _is_worth_spilling(self, tensor: Tensor) -> bool:
        base = _base_of(tensor)
        return (
            type(tensor) is Tensor
            and tensor.layout == torch.strided
            and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
            and _install.is_installed(tensor.device)
            and tensor.numel() > 0
            # A small view would keep all its storage on the device.
            and tensor.untyped_storage().nbytes() >= self._min_bytes
            # Others hold these, so a copy would save nothing.
            and not isinstance(base, torch.nn.Parameter)
            and not (base.is_leaf and base.requires_grad)
            and not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
        )

    def _pack(self, tensor: Tensor) -> _Spilled | _Kept | _Deferred:
        if (number := torch._C._autograd._get_sequence_nr()) != self._operation.number:
            self._operation.number = number
            self._spill_deferred()
        if not self._is_worth_spilling(tensor):
            return _Kept(tensor.detach(), tensor._version)
        base = WeakIdRef(_base_of(tensor))
        if tensor.requires_grad:
            return self._spill(tensor, base)
        stream = torch.cuda.current_stream(tensor.device) if tensor.is_cuda else None
        deferred = _Deferred(_Kept(tensor.detach(), tensor._version), base, stream)
        self._operation.deferred.append(weakref.ref(deferred))
        return deferred

    def _spill_deferred(self) -> None:
        references, self._operation.deferred = self._operation.deferred, []
        for it in filter(None, (reference() for reference in references)):
            if isinstance(it.saved, _Kept) and it.saved.tensor._version == it.saved.version:
                with torch.cuda.stream(it.stream) if it.stream is not None else nullcontext():
                    if self._is_worth_spilling(it.saved.tensor):
                        it.saved = self._spill(it.saved.tensor, it.base)

    def _spill(self, tensor: Tensor, base: WeakIdRef) -> _Spilled:
        storage, (start, end) = tensor.untyped_storage(), _bytes_used(tensor)
        copies = self._copies.setdefault(storage, weakref.WeakValueDictionary())
        source = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
        stream = _current_stream(tensor.device)
        with _with_pytorchs_error(tensor.device):
            memory = stream.alloc_spillable(end - start, tag="activations", budget=self._budget)
            _export(memory.pin_mut(stream)).copy_(source[start:end])
        key = (base, tensor._version, start, end)
        if (copy := copies.get(key)) is None:
            copy = copies[key] = self._enlist(memory, tensor.device, stream)
        else:
            # A write through `.data`, NumPy or a kernel leaves the version alone, so only the new
            # bytes are sure to be right. The earlier saves would see them without us too.
            copy.memory, copy.is_on_its_way = memory, False
        offset = int(tensor.storage_offset()) - start // tensor.element_size()
        return _Spilled(copy, tensor.dtype, offset, tensor.shape, tensor.stride())

    def _enlist(self, memory: Spillable, place: torch.device, stream: Stream) -> _Copy:
        copy = _Copy(memory, place, self._latest)
        # What is fetched ahead must not push out what is needed first.
        limits = (it.limit for it in (stream.device.held_budget, self._budget) if it)
        room = min([self._prefetch_bytes, *(limit // 4 for limit in limits if limit is not None)])
        self._latest = []
        for reference in (weakref.ref(copy), *copy.earlier):
            if (earlier := reference()) is None or (room := room - len(earlier.memory)) < 0:
                break
            self._latest.append(reference)
        return copy

    def _unpack(self, saved: _Spilled | _Kept | _Deferred) -> Tensor:
        if isinstance(saved, _Deferred):
            saved = saved.saved
        if isinstance(saved, _Kept):
            # Autograd leaves this check to the hooks.
            if saved.tensor._version != saved.version:
                raise RuntimeError(
                    "one of the variables needed for gradient computation has been modified by an "
                    f"inplace operation: a tensor of shape {list(saved.tensor.shape)} is at version "
                    f"{saved.tensor._version}; expected version {saved.version} instead"
                )
            return saved.tensor
        copy, stream = saved.copy, _current_stream(saved.copy.place)
        with _with_pytorchs_error(copy.place):
            storage = _export(copy.memory.pin(stream)).untyped_storage()
        copy.is_on_its_way = False
        for earlier in filter(None, (reference() for reference in copy.earlier)):
            is_away = earlier.memory.tier != "device" and not earlier.is_on_its_way
            if is_away and earlier.place == copy.place:
                # If this fails, the pin tries again, and has the reason.
                earlier.memory.prefetch(stream)
                earlier.is_on_its_way = True
        tensor = torch.empty(0, dtype=saved.dtype, device=copy.place)
        return tensor.set_(storage, saved.offset, saved.shape, saved.strides)
