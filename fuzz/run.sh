#!/bin/bash
# Usage: fuzz/run.sh SECONDS [TARGET...]
# Builds the targets on stable Rust, and runs each for SECONDS from a fixed seed. With
# STOWMEM_FUZZ_KEEP=1 the corpus of earlier runs is kept, and STOWMEM_FUZZ_RUNS bounds the
# inputs, so that a run is the same on any machine. A finding lands in fuzz/artifacts.
# STOWMEM_FUZZ_SANITIZER=address adds AddressSanitizer and its leak check.
set -euo pipefail
cd "$(dirname "$0")"
seconds=${1:?usage: fuzz/run.sh SECONDS [TARGET...]}
shift
[ $# -gt 0 ] || set -- $(basename -s .rs fuzz_targets/*.rs)

host=$(rustc -vV | sed -n 's/^host: //p')
export CARGO_TARGET_DIR="$PWD/../target/fuzz" RUSTFLAGS="--cfg fuzzing -Cpasses=sancov-module"
for flag in level=3 inline-8bit-counters pc-table; do
    RUSTFLAGS+=" -Cllvm-args=-sanitizer-coverage-$flag"
done
if [ -n "${STOWMEM_FUZZ_SANITIZER:-}" ]; then
    export RUSTC_BOOTSTRAP=1
    RUSTFLAGS+=" -Zsanitizer=$STOWMEM_FUZZ_SANITIZER"
fi
# Naming the target keeps the flags from build scripts.
cargo build --release --target "$host" "${@/#/--bin=}"

for target; do
    corpus=corpus/$target log=$CARGO_TARGET_DIR/$target.log
    [ -n "${STOWMEM_FUZZ_KEEP:-}" ] || rm -rf "$corpus"
    mkdir -p "$corpus" "artifacts/$target"
    STOWMEM_FUZZ_SEEDS=$corpus "$CARGO_TARGET_DIR/$host/release/$target" "$corpus" -seed=1 \
        -max_total_time="$seconds" -runs="${STOWMEM_FUZZ_RUNS:--1}" -timeout=120 \
        -artifact_prefix="artifacts/$target/" \
        2>"$log" || { tail -n 40 "$log"; exit 1; }
    echo "$target: $(grep -E '^(Done|reached)' "$log")"
done
