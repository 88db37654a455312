#!/bin/bash
# The simulator works inside a loom model.
set -euo pipefail
RUSTFLAGS="--cfg loom" cargo test -p stowmem-sim --test loom --target-dir target/loom
