#!/bin/sh
# run.sh [TRACE]...: check stowmem on this machine's GPU, through CUDA and through Vulkan. An
# interface that has no device is skipped, and with neither it fails.
# It runs from the folder that `tests/gpu.sh --pack` makes.
set -eu
here=$(dirname "$0")
found=

has_device() {
  printf '%s\n' Thread,Time,Action,Pointer,Size,Stream 1,00:00:00.000001,allocate,0x1000,256,0x0 |
    "$here/stowmem" replay - --backend "$1" >/dev/null || { echo "SKIPPED $1" >&2; return 1; }
  found=yes
}

# Trains under PyTorch's allocator and under ours.
train() {
  torch=$(python3 -c 'import torch; print(torch.__path__[0])')
  for headers in "$torch"/../nvidia/cu13 "$torch"/../nvidia/cuda_runtime "${CUDA_HOME:-/usr/local/cuda}"; do
    [ ! -f "$headers/include/cuda_runtime_api.h" ] || break
  done
  CXXFLAGS="-O2 -idirafter $torch/../triton/backends/nvidia/include" "$here/pytorch/build.sh" "$torch" "$headers/include" "$here"
  python3 "$here/pytorch/train.py" "$here/libstowmem_torch.so"
  python3 "$here/pytorch/train.py" "$here/libstowmem_torch.so" --graphs
}

if has_device cuda; then
  STOWMEM_REQUIRE_GPU=1 "$here/contract" --exact cuda_keeps_the_contract_on_a_gpu
  "$here/gpu_report" "$here"/traces/*.zst "$@"
  if python3 -c 'import torch; assert torch.cuda.is_available()' 2>/dev/null; then
    python3 "$here/beside_pytorch.py" "$here"/traces/*.zst "$@"
    train
  else
    echo "SKIPPED PyTorch's allocator: python3 has no torch with CUDA" >&2
  fi
  "$here/spill" "${TMPDIR:-/tmp}" "${SPILL_MIB:-2048}"
fi

if has_device vulkan; then
  "$here/backend"
  "$here/vulkan"
  "$here/vulkan" --no-pages
  for trace in "$here"/traces/*.zst "$@"; do
    # Status 1 says that the trace is larger than the device.
    "$here/stowmem" replay "$trace" --backend vulkan || [ $? = 1 ]
  done
fi
[ -n "$found" ]
