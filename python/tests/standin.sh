#!/bin/bash
# standin.sh DIR: builds the stand-in driver and a CUDA runtime over it into DIR, for STANDIN_DIR.
# The headers are those of the PyTorch that `python` has.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
packages=$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')

built=${CARGO_TARGET_DIR:-$root/target}
cargo build --quiet --manifest-path "$root/Cargo.toml" --target-dir "$built" -p stowmem-standin
mkdir -p "$1"
ln -sf "$built/debug/deps/libstowmem_standin.so" "$1/libcuda.so"
ln -sf libcuda.so "$1/libcuda.so.1"
"${CC:-gcc}" -Wall -Werror -fPIC -shared -isystem "$packages/nvidia/cu13/include" -isystem "$packages/triton/backends/nvidia/include" \
  "$root/tests/consumers/c/runtime.c" -o "$1/libstandin_runtime.so" -L"$1" -lcuda
