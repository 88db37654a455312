#!/bin/sh
# Builds LIB_DIR/libstowmem_torch.so, beside the libstowmem_c.so that it uses.
set -eu
[ $# -eq 3 ] || { echo "usage: build.sh TORCH_PACKAGE_DIR CUDA_INCLUDE_DIR LIB_DIR" >&2; exit 2; }
here=$(dirname "$0")
# PyTorch's headers need C++20 from 2.14.
standard=c++20
grep -q 'TORCH_VERSION_MINOR 1[123]$' "$1/include/torch/headeronly/version.h" && standard=c++17
# shellcheck disable=SC2086
exec "${CXX:-g++}" -std=$standard ${CXXFLAGS:--O2} -Wall -fPIC -shared -I"$here/../include" -isystem "$1/include" -isystem "$2" \
  "$here/shim.cpp" -o "$3/libstowmem_torch.so" -L"$1/lib" -lc10_cuda -lc10 -L"$3" -lstowmem_c -Wl,-rpath,\$ORIGIN
