#!/bin/bash
# The loom models.
set -euo pipefail
export RUSTFLAGS="--cfg loom" CARGO_TARGET_DIR="$PWD/target/loom"
cargo clippy --quiet -p stowmem-loom --all-targets -- -D warnings
cargo test -p stowmem-loom
cargo test -p stowmem-sim --test loom
