#!/bin/bash
# The cudarc module beside other builds of cudarc, and the GPU pack on the stand-in.
set -euo pipefail

# A program that links the driver has no loader in its cudarc.
for features in cudarc/cuda-12000 cudarc/cuda-13000,cudarc/dynamic-linking; do
  cargo check -p stowmem --target-dir target/cuda-versions --features cudarc,$features
done

# cudarc's build fails beside an nvcc that it doesn't know, so only its own feature may bring it in.
crates=$(cargo tree -p stowmem-cli -p stowmem-capi --edges normal --prefix none)
[[ $crates == *stowmem-cuda* && $crates != *cudarc* ]]

pack=target/gpu-pack
rm -rf $pack
GPU_PROFILE=dev tests/gpu.sh --pack $pack
[ "$(du -sm $pack | cut -f1)" -lt 64 ]
# One trace is enough for a debug build.
find $pack/traces -name '*.zst' ! -name 'graphsage_powerlaw.*' -delete
STANDIN_DEVICE_BYTES=$((8 << 30)) STOWMEM_ACCEPT_STANDIN=1 SPILL_MIB=64 \
  cargo run -p stowmem-standin -- $pack/run.sh
