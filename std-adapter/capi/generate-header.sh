#!/bin/sh
# Writes include/stowmem.h. With --verify, it also fails if the header was not current.
# It needs cbindgen 0.29: `cargo install cbindgen`, or set CBINDGEN.
set -eu
here=$(dirname "$0")
exec "${CBINDGEN:-cbindgen}" --quiet --config "$here/cbindgen.toml" --output "$here/include/stowmem.h" "$@" "$here/src/lib.rs"
