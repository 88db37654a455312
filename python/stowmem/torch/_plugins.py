"""Builds the plug-ins against the PyTorch that is installed."""

import ctypes
import importlib.util
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from .. import _build
from ..errors import InstallError

OLDEST, NEWEST = (2, 11), (2, 16)


def check_version(any_version: bool) -> None:
    version = tuple(int(part) for part in torch.__version__.split(".")[:2])
    known = "stowmem knows PyTorch {}.{} to {}.{}, and this is".format(*OLDEST, *NEWEST)
    if version < OLDEST:
        raise InstallError(f"{known} {torch.__version__}. Upgrade PyTorch.")
    if version > NEWEST and not any_version:
        raise InstallError(
            f"{known} {torch.__version__}. Upgrade stowmem, install an older PyTorch, "
            "or try this one with install(any_version=True)."
        )


def _package_folders(name: str) -> list[Path]:
    spec = importlib.util.find_spec(name)
    return [Path(folder) for folder in (spec and spec.submodule_search_locations) or []]


def _possible_cuda_includes(major: str) -> Iterator[Path]:
    for nvidia in _package_folders("nvidia"):
        yield from (
            nvidia / part / "include" for part in (f"cu{major}", "cuda_runtime", "cuda_nvcc")
        )
    for toolkit in filter(None, (os.environ.get("CUDA_HOME"), sys.prefix, "/usr/local/cuda")):
        yield from (Path(toolkit, "include"), *Path(toolkit).glob("targets/*/include"))
    # PyTorch's wheels need NVIDIA's runtime but not its compiler's headers, which Triton has.
    for triton in _package_folders("triton"):
        yield triton / "backends/nvidia/include"


def _cuda_includes(major: str) -> list[Path]:
    found = []
    for header in ("cuda_runtime_api.h", "crt/host_defines.h"):
        folders = (it for it in _possible_cuda_includes(major) if (it / header).exists())
        if not (folder := next(folders, None)):
            raise InstallError(
                f"stowmem's plug-in for PyTorch needs CUDA {major}'s {header}. Set CUDA_HOME to a "
                "toolkit, or for CUDA 13, `pip install nvidia-cuda-runtime nvidia-cuda-crt`."
            )
        found.append(folder)
    return found


def _load(source: str, libraries: list[str], includes: list[Path]) -> ctypes.CDLL:
    root = Path(torch.__file__).parent
    return _build.load(
        source,
        f"PyTorch {torch.__version__} ({torch.version.git_version:.8})",
        [root / "include", *includes],
        [root / "lib" / name for name in libraries],
        [f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"],
    )


def for_cpu() -> ctypes.CDLL:
    return _load("torch_cpu.cpp", ["libc10.so"], [])


def for_cuda() -> ctypes.CDLL:
    if not torch.version.cuda:
        raise InstallError(
            f"PyTorch {torch.__version__} has no CUDA. Install a build that has, "
            "or take over its CPU allocator with install('cpu')."
        )
    includes = _cuda_includes(torch.version.cuda.split(".")[0])
    return _load("shim.cpp", ["libc10_cuda.so", "libc10.so"], includes)
