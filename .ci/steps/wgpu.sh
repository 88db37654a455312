#!/bin/bash
# The wgpu example, a crate outside the workspace, on lavapipe. It checks its own result.
set -euo pipefail
. tests/vulkan/lavapipe.sh
cd examples/wgpu
cargo fmt --check
# Clippy as the compiler of our crate, so that wgpu is built only once.
CARGO_PROFILE_DEV_DEBUG=0 RUSTC_WORKSPACE_WRAPPER=clippy-driver \
  cargo run --quiet --target-dir ../../target/wgpu
