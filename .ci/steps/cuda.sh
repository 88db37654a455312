#!/bin/bash
# The CUDA backend beside other CUDA versions, and the GPU report on the stand-in.
set -euo pipefail

cargo check -p stowmem-cuda --target-dir target/cuda-versions --features cudarc/cuda-12000
cargo check -p stowmem-cuda --target-dir target/cuda-versions --features cudarc/cuda-13000

cargo build -p stowmem-tests --example gpu_report
STANDIN_DEVICE_BYTES=$((8 << 30)) cargo run -p stowmem-standin -- \
  target/debug/examples/gpu_report tests/traces/graphsage_powerlaw.csv.zst
