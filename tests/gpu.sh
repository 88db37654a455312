#!/bin/bash
# gpu.sh [TRACE]...: on a GPU, run the contract suite, time the driver, and replay the bundled
# traces and any others beside the driver's own allocators.
set -euo pipefail
tests=$(dirname "$0")
package=(--release --manifest-path "$tests/suite/Cargo.toml")
STOWMEM_REQUIRE_GPU=1 cargo test "${package[@]}" --test contract on_a_gpu
cargo run "${package[@]}" --example gpu_report -- "$tests"/traces/*.zst "$@"
