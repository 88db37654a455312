#!/bin/bash
# wine.sh test|run ARGUMENT...: that Cargo command with Windows programs, under Wine. For Debian, as root.
set -euo pipefail
cd "$(dirname "$0")/.."
if ! command -v wine >/dev/null || ! command -v x86_64-w64-mingw32-gcc >/dev/null; then
  apt-get update -qq
  apt-get install -qq -y --no-install-recommends wine wine64 gcc-mingw-w64-x86-64-win32 >/dev/null
fi

# The other Windows targets need a library that Debian's Wine lacks. This one's `std` is built from source.
target=x86_64-win7-windows-gnu
version=$(rustc --version | cut -d' ' -f2)
source_dir=$PWD/target/rust-src-$version
[ -d "$source_dir/lib" ] || micromamba create -q -y -p "$source_dir" -c conda-forge --no-deps "rust-src=$version"
export RUSTC_BOOTSTRAP=1 __CARGO_TESTS_ONLY_SRC_ROOT=$source_dir/lib/rustlib/src/rust/library
export CARGO_TARGET_DIR=$PWD/target/wine CARGO_PROFILE_DEV_DEBUG=0

# The linker wants two start-up objects that Cargo doesn't build. On 64 bits they may be empty.
mkdir -p "$CARGO_TARGET_DIR/startup"
for object in rsbegin rsend; do
  x86_64-w64-mingw32-gcc -c -x c /dev/null -o "$CARGO_TARGET_DIR/startup/$object.o"
done
export CARGO_TARGET_X86_64_WIN7_WINDOWS_GNU_RUSTFLAGS="-L $CARGO_TARGET_DIR/startup"
export CARGO_TARGET_X86_64_WIN7_WINDOWS_GNU_LINKER=x86_64-w64-mingw32-gcc CARGO_TARGET_X86_64_WIN7_WINDOWS_GNU_RUNNER=wine
export WINEPREFIX=$CARGO_TARGET_DIR/prefix WINEDEBUG=-all WINEDLLOVERRIDES="mscoree,mshtml="
trap 'wineserver --wait' EXIT
cargo "$1" -Zbuild-std --target $target "${@:2}"
