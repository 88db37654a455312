#!/bin/bash
# The CUDA backend beside other CUDA versions, and the GPU pack on the stand-in.
set -euo pipefail

cargo check -p stowmem-cuda --target-dir target/cuda-versions --features cudarc/cuda-12000
cargo check -p stowmem-cuda --target-dir target/cuda-versions --features cudarc/cuda-13000

pack=target/gpu-pack
rm -rf $pack
GPU_PROFILE=dev tests/gpu.sh --pack $pack
[ "$(du -sm $pack | cut -f1)" -lt 64 ]
# One trace is enough for a debug build.
find $pack/traces -name '*.zst' ! -name 'graphsage_powerlaw.*' -delete
STANDIN_DEVICE_BYTES=$((8 << 30)) STOWMEM_ACCEPT_STANDIN=1 SPILL_MIB=64 \
  cargo run -p stowmem-standin -- $pack/run.sh
