#!/bin/bash
# A budget behind DataFusion's memory pool, in a crate outside the workspace.
set -euo pipefail
cargo fmt --manifest-path tests/consumers/datafusion/Cargo.toml --check
cargo clippy --quiet --manifest-path tests/consumers/datafusion/Cargo.toml --target-dir target/datafusion --all-targets -- -D warnings
cargo test --manifest-path tests/consumers/datafusion/Cargo.toml --target-dir target/datafusion --lib
