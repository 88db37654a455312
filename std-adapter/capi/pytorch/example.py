"""Puts PyTorch on stowmem: python example.py path/to/libstowmem_torch.so"""

import ctypes
import sys

import torch

# After `import torch`, and before anything uses CUDA.
if not ctypes.CDLL(sys.argv[1]).stowmem_torch_install():
    sys.exit("CUDA was already in use")

tensor = torch.empty(1 << 20, device="cuda")
print(torch.cuda.get_allocator_backend(), torch.cuda.memory_allocated(), "bytes")
