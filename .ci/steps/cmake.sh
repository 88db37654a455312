#!/bin/bash
# Installs the C library with CMake, and builds programs outside the checkout against that copy:
# with find_package and with pkg-config, shared and static.
set -euo pipefail
command -v cmake >/dev/null && command -v pkg-config >/dev/null ||
  { apt-get update -qq && apt-get install -y -qq cmake pkg-config g++; }
root=$PWD outside=$(mktemp -d)
trap 'rm -rf "$outside"' EXIT

cmake -S std-adapter/capi -B target/cmake -DCMAKE_INSTALL_LIBDIR=lib -DSTOWMEM_CARGO_TARGET_DIR="$root/target" >/dev/null
CARGO_TERM_QUIET=true cmake --build target/cmake >/dev/null
cmake --install target/cmake --prefix "$outside/first" >/dev/null
# An installed tree can be moved.
prefix=$outside/moved
mv "$outside/first" "$prefix"
diff -r std-adapter/capi/include "$prefix/include"
cp -r tests/consumers/c/installed "$outside/consumer"
cd "$outside/consumer"

cmake -S . -B build -DCMAKE_PREFIX_PATH="$prefix" >/dev/null
cmake --build build --parallel 2 >/dev/null
export PKG_CONFIG_PATH=$prefix/lib/pkgconfig
# shellcheck disable=SC2046
{
  c++ -std=c++17 -c main.cpp $(pkg-config --cflags stowmem)
  c++ main.o -o shared $(pkg-config --libs stowmem) -Wl,-rpath,"$prefix/lib"
  c++ main.o -o static $(pkg-config --static --libs stowmem | sed 's/-lstowmem_c/-l:libstowmem_c.a/')
}

for program in {build,.}/{shared,static}; do
  [ "$("$program")" = "$(pkg-config --modversion stowmem) holds 4000 bytes" ]
  needed=$(readelf --dynamic "$program" | grep -o 'libstowmem_c[.a-z0-9]*' || true)
  [[ $program:$needed == *shared:libstowmem_c.so.0 || $program:$needed == *static: ]]
done
