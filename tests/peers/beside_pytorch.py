#!/usr/bin/env python3
"""Replay traces on a GPU through PyTorch's allocators and stowmem's. It runs in the GPU pack.

Each replay has a process of its own. All go through the same two functions of PyTorch,
so every time includes the same cost of calling them from Python.
"""

import importlib
import os
import subprocess
import sys
import time
from pathlib import Path

PACK = Path(__file__).resolve().parent
ALLOCATORS = {
    "PyTorch": {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:False"},
    "PyTorch expandable": {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"},
    "stowmem": {"STOWMEM_CONF": "streams=trusted"},
}
PASSES = 4


def replay(allocator: str, operations: list[tuple[int, ...]]) -> str:
    torch = importlib.import_module("torch")
    if allocator == "stowmem":
        names = (str(PACK / "libstowmem_c.so"), "stowmem_malloc", "stowmem_free")
        torch.cuda.memory.change_current_allocator(torch.cuda.memory.CUDAPluggableAllocator(*names))
    streams = [torch.cuda.Stream().cuda_stream for _ in range(max(it[2] for it in operations) + 1)]
    allocate = torch._C._cuda_cudaCachingAllocator_raw_alloc
    free = torch._C._cuda_cudaCachingAllocator_raw_delete
    free(allocate(1, streams[0]))  # Starting up is not part of the first pass.
    free_at_start, seconds = torch.cuda.mem_get_info()[0], []
    for _ in range(PASSES):
        live: dict[int, int] = {}
        start = time.perf_counter()
        for slot, size, stream in operations:
            if size == 0:
                free(live.pop(slot))
                continue
            try:
                live[slot] = allocate(size, streams[stream])
            except torch.OutOfMemoryError:
                return "doesn't fit"
            if not live[slot]:
                return "doesn't fit"
        seconds.append(time.perf_counter() - start)
        for address in live.values():
            free(address)
    held = (free_at_start - torch.cuda.mem_get_info()[0]) / 2**30
    warm = min(seconds[1:]) / len(operations) * 1e9
    return f"{seconds[0] * 1e3:.0f} ms, {warm:.0f} ns, {held:.2f} GiB"


def compare(traces: list[str]) -> None:
    print("\nFirst pass, warm time per operation from Python, and memory held")
    print(*(name.ljust(32) for name in ALLOCATORS), "Trace")
    for trace in traces:
        listing = subprocess.check_output([PACK / "gpu_report", "--list", trace], text=True)
        for name, env in ALLOCATORS.items():
            command = [sys.executable, __file__, "--replay", name]
            try:
                cell = subprocess.check_output(
                    command, input=listing, text=True, env=os.environ | env
                )
            except subprocess.CalledProcessError as failure:
                # Not every platform has expandable segments.
                if name == "stowmem":
                    raise
                cell = f"failed, with status {failure.returncode}"
            print(cell.strip().ljust(32), end=" ")
        print(repr(trace), flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--replay"]:
        print(replay(sys.argv[2], [tuple(map(int, line.split())) for line in sys.stdin]))
    else:
        compare(sys.argv[1:])
