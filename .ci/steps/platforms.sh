#!/bin/bash
# The oldest Rust that we support, and the targets other than Linux that docs/install.md names.
set -euo pipefail
oldest=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
toolchain=$PWD/target/rust-$oldest
[ -x "$toolchain/bin/rustc" ] || micromamba create --quiet --yes --no-deps -c conda-forge -p "$toolchain" \
  {rust,rust-std-{x86_64-unknown-linux-gnu,wasm32-unknown-unknown,x86_64-pc-windows-msvc}}="$oldest"
export RUSTC=$toolchain/bin/rustc CARGO_TARGET_DIR=target/oldest

cargo check --quiet -p stowmem-cli -p stowmem-capi -p stowmem-testkit -p stowmem --features stowmem/cudarc,stowmem/allocator-api2
cargo check --quiet --target wasm32-unknown-unknown -p stowmem-core -p stowmem-sim
cargo check --quiet --target x86_64-pc-windows-msvc -p stowmem --no-default-features --features cuda,sim,cudarc,allocator-api2
