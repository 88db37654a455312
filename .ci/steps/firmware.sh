#!/bin/bash
# Builds the Cortex-M4 example, runs it under QEMU and prints its size.
set -euo pipefail

target=thumbv7em-none-eabihf
export CARGO_TARGET_DIR="$PWD/target/firmware"

if ! command -v qemu-system-arm >/dev/null || ! command -v size >/dev/null; then
    apt-get update -qq
    apt-get install -qq -y --no-install-recommends qemu-system-arm binutils >/dev/null
fi

# Where rustup has not installed the target, `core` is built from its source.
build_std=()
if [ ! -d "$(rustc --print sysroot)/lib/rustlib/$target" ]; then
    version=$(rustc --version | cut -d' ' -f2)
    source_dir="$PWD/target/rust-src-$version"
    [ -d "$source_dir/lib" ] || micromamba create -q -y -p "$source_dir" -c conda-forge --no-deps "rust-src=$version"
    export RUSTC_BOOTSTRAP=1 __CARGO_TESTS_ONLY_SRC_ROOT="$source_dir/lib/rustlib/src/rust/library"
    build_std=(-Zbuild-std=core)
fi

cd tests/firmware
cargo fmt --check
cargo clippy --quiet --release --locked "${build_std[@]}" -- -D warnings
cargo build --release --locked "${build_std[@]}"
timeout 60 cargo run --release --quiet "${build_std[@]}"
size "$CARGO_TARGET_DIR/$target/release/stowmem-firmware"
