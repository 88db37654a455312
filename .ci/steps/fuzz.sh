#!/bin/bash
# Every fuzz target, briefly and from a fixed seed.
set -euo pipefail
command -v c++ >/dev/null || { apt-get update -qq && apt-get install -y -qq g++; }
cargo fmt --manifest-path fuzz/Cargo.toml --check
fuzz/run.sh 3
