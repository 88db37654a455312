"""Taking over PyTorch's allocators."""

import ctypes
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, TypeAlias

import torch

from .. import _native
from .._native import Device
from ..errors import InstallError, InvalidArgument
from . import _plugins

Where: TypeAlias = torch.device | str | int | None
_Settings: TypeAlias = list[tuple[str, str]]

_cpu_device: Device | None = None
# What each installed allocator was asked for.
_installed: dict[str, object] = {}


def install(
    on: Literal["cuda", "cpu"] | Device | None = None,
    *,
    any_version: bool = False,
    **settings: str | int | os.PathLike[str],
) -> None:
    """Makes stowmem PyTorch's allocator for `"cuda"`, or for `"cpu"`, or puts the CPU's tensors on a
    host `Device`. With no argument it is CUDA's if there is a GPU.

    `settings` are the keys of `STOWMEM_CONF`, such as `limit="20GiB"`, and outrank that variable.
    The first call compiles a plug-in for this PyTorch, and later ones find it in a cache.
    """
    if on is None:
        on = "cuda" if torch.cuda.is_available() else "cpu"
    if isinstance(on, Device) and settings:
        raise InvalidArgument("a Device has its settings already")
    if not isinstance(on, Device) and on not in ("cuda", "cpu"):
        raise InvalidArgument(f"expected 'cuda', 'cpu' or a stowmem.Device, not {on!r}")
    kind, asked = ("cpu", on) if isinstance(on, Device) else (on, settings)
    if kind in _installed:
        if asked not in ({}, _installed[kind]):
            raise InstallError(
                f"stowmem is installed for {kind} already, with other settings. "
                "To change the limit, use stowmem.torch.device().held_budget.set_limit()."
            )
        return
    _plugins.check_version(any_version)
    _claim_log()
    if kind == "cuda":
        _install_cuda(_merged({"spill_to_host": (1 << 64) - 1}, settings))
    elif isinstance(on, Device):
        _install_cpu(on)
    else:
        defaults = {"slack": 2, "spill_to_dir": tempfile.gettempdir()}
        _install_cpu(_native.open_host(_merged(defaults, {**settings, "backend": "host"})))
    _installed[kind] = asked


def _merged(defaults: Mapping[str, object], settings: Mapping[str, object]) -> _Settings:
    variable = (it.partition("=") for it in os.environ.get("STOWMEM_CONF", "").split(","))
    merged = {**defaults, **{key.strip(): it.strip() for key, _, it in variable if key.strip()}}
    return [
        (key, str(value).lower() if isinstance(value, bool) else str(value))
        for key, value in {**merged, **settings}.items()
    ]


def _claim_log() -> None:
    """Gives each rank of a job, and each process that they spawn, its own `STOWMEM_LOG`."""
    name = os.environ.get("STOWMEM_LOG")
    if not name or "%p" in name or _installed:
        return
    path = Path(name)
    if os.environ.get("STOWMEM_LOG_CLAIMED") == name:
        path = path.with_suffix(f".pid%p{path.suffix}")
    elif (rank := os.environ.get("RANK", "")).isdigit():
        path = path.with_suffix(f".rank{rank}{path.suffix}")
    os.environ["STOWMEM_LOG"] = os.environ["STOWMEM_LOG_CLAIMED"] = str(path)


def _install_cpu(host: Device) -> None:
    global _cpu_device
    heap = _native.Heap(host)
    if not _plugins.for_cpu().stowmem_torch_install_cpu(ctypes.c_void_p(heap.leak())):
        raise InstallError("another library has replaced PyTorch's CPU allocator: leave one out")
    _cpu_device = host


def _install_cuda(settings: _Settings) -> None:
    too_late = InstallError(
        "PyTorch is using CUDA already. Call stowmem.torch.install() at the top of the program, "
        "before anything makes a tensor or a stream on the GPU, or asks for its properties."
    )
    if torch.cuda.is_initialized():
        raise too_late
    if (backend := torch.cuda.get_allocator_backend()) != "native":
        raise InstallError(
            f"PyTorch's CUDA allocator is {backend!r}. Take `backend` out of PYTORCH_ALLOC_CONF and "
            "PYTORCH_CUDA_ALLOC_CONF, and install no other allocator."
        )
    _native.configure_cuda(settings)
    if not _plugins.for_cuda().stowmem_torch_install():
        raise too_late


def resolve(where: Where) -> torch.device:
    """Names one device on which stowmem is installed. `None` is the current GPU, or else the CPU."""
    if where is None:
        where = "cuda" if "cuda" in _installed else "cpu"
    place = torch.device("cuda", where) if isinstance(where, int) else torch.device(where)
    if place.type not in _installed:
        raise InstallError(f"call stowmem.torch.install({place.type!r}) first")
    if place.type == "cuda" and place.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return place


def is_installed(place: torch.device) -> bool:
    return place.type in _installed


def device(where: Where = None) -> Device:
    """The `Device` under PyTorch's device `where`: by default the current GPU, or else the CPU."""
    place = resolve(where)
    if place.type == "cpu" and _cpu_device:
        return _cpu_device
    return _native.cuda_device(place.index)
