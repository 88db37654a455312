#!/bin/bash
# Every fuzz target, briefly and from a fixed seed, under AddressSanitizer.
set -euo pipefail
command -v c++ >/dev/null || { apt-get update -qq && apt-get install -y -qq g++; }
cargo fmt --manifest-path fuzz/Cargo.toml --check
# One build, with clippy as the compiler of the targets.
RUSTC_WORKSPACE_WRAPPER=clippy-driver \
  STOWMEM_FUZZ_SANITIZER=address STOWMEM_FUZZ_RUNS=100 fuzz/run.sh 60
