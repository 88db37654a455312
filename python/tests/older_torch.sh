#!/bin/bash
# older_torch.sh VERSION...: compiles both PyTorch plug-ins against the headers of those releases. It needs a
# `python` that has some PyTorch, for CUDA's headers.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
packages=$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')

for version in "$@"; do
  headers=$root/target/python/torch-$version
  if [ ! -d "$headers" ]; then
    pip download --quiet --no-deps --only-binary :all: --dest "$headers.partial" "torch==$version"
    python - "$headers.partial" <<'PY'
import pathlib, sys, zipfile
[path] = pathlib.Path(sys.argv[1]).glob("*.whl")
wheel = zipfile.ZipFile(path)
wanted = ("torch/include/c10/", "torch/include/torch/headeronly/")
wheel.extractall(path.parent, [name for name in wheel.namelist() if name.startswith(wanted)])
path.unlink()
PY
    mv "$headers.partial" "$headers"
  fi
  "${CXX:-g++}" -std=c++20 -Wall -Werror -fsyntax-only -isystem "$headers/torch/include" \
    -isystem "$packages/nvidia/cu13/include" -isystem "$packages/triton/backends/nvidia/include" \
    "$root"/python/stowmem/cpp/{shim,torch_cpu}.cpp
  echo "the plug-ins compile against PyTorch $version"
done
