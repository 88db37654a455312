#!/bin/bash
# A budget behind DataFusion's memory pool, in a crate outside the workspace.
set -euo pipefail
cargo fmt --manifest-path tests/consumers/datafusion/Cargo.toml --check
# Clippy as the compiler of our crate, so that DataFusion is built only once.
RUSTC_WORKSPACE_WRAPPER=clippy-driver \
  cargo test --locked --manifest-path tests/consumers/datafusion/Cargo.toml --target-dir target/datafusion --lib
