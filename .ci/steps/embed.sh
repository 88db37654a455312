#!/bin/bash
# The C header and programs, RMM and PyTorch over the stand-in driver, and the cudarc example.
set -euo pipefail

[ -x target/tools/bin/cbindgen ] ||
  CARGO_PROFILE_DEV_DEBUG=0 cargo install --quiet --debug --locked --root target/tools cbindgen --version 0.29.4
CBINDGEN=target/tools/bin/cbindgen std-adapter/capi/generate-header.sh --verify

tests/consumers/c/run.sh c vulkan streams rmm torch

# It names a CUDA version of its own. Running it takes a GPU.
example=std-adapter/examples/cudarc
cargo fmt --check --manifest-path $example/Cargo.toml
cargo clippy --quiet --manifest-path $example/Cargo.toml --target-dir target/cuda-versions -- -D warnings
