#!/bin/bash
# The oldest Rust that we support, and the targets other than Linux that docs/install.md names.
set -euo pipefail

# use_rust VERSION TARGET...: that compiler from here on, with those targets beside Linux.
use_rust() {
  local toolchain=$PWD/target/rust-$1 targets=(x86_64-unknown-linux-gnu "${@:2}")
  local packages=(rust "${targets[@]/#/rust-std-}")
  [ -d "$toolchain/lib/rustlib/${targets[-1]}" ] ||
    micromamba create --quiet --yes --no-deps -c conda-forge -p "$toolchain" "${packages[@]/%/=$1}"
  export RUSTC=$toolchain/bin/rustc CARGO_TARGET_DIR=target/platforms
}

use_rust "$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)" wasm32-unknown-unknown
cargo check --quiet -p stowmem-cli -p stowmem-capi -p stowmem-testkit -p stowmem --features stowmem/cudarc,stowmem/allocator-api2
cargo check --quiet -p stowmem --no-default-features --features vulkan,files
cargo check --quiet --target wasm32-unknown-unknown -p stowmem-core -p stowmem-sim

# A version for which all three can be installed. Clippy sees only the code for Linux, so warnings are denied here.
systems=(x86_64-pc-windows-msvc aarch64-apple-darwin aarch64-linux-android)
use_rust 1.93.1 "${systems[@]}"
RUSTFLAGS="-D warnings" cargo check --quiet "${systems[@]/#/--target=}" -p stowmem --features vulkan,cudarc,allocator-api2
