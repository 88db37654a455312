#!/bin/bash
# The README's two commands.
set -euo pipefail
cargo test --workspace --exclude stowmem-gpt2
cargo run --release -p stowmem-cli -- replay tests/traces/whisper_small_decode.csv.zst --backend host
