#!/bin/bash
# The stress test under ThreadSanitizer, which needs a standard library built with it.
set -euo pipefail
if [ ! -d "$(rustc --print sysroot)/lib/rustlib/src" ]; then
  version=$(rustc --version | cut -d' ' -f2)
  sources="$PWD/target/rust-src-$version"
  [ -d "$sources/lib" ] || micromamba create -q -y -p "$sources" -c conda-forge --no-deps "rust-src=$version"
  export __CARGO_TESTS_ONLY_SRC_ROOT="$sources/lib/rustlib/src/rust/library"
fi
export RUSTC_BOOTSTRAP=1 RUSTFLAGS=-Zsanitizer=thread TSAN_OPTIONS=halt_on_error=1
cargo test -Zbuild-std --target "$(rustc --print host-tuple)" --target-dir target/tsan \
  -p stowmem --no-default-features --features host --test stress
