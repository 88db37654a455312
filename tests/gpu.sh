#!/bin/bash
# gpu.sh --pack DIR: build all that is to be run on a GPU into DIR, for a machine with no Rust.
# gpu.sh [TRACE]...: build it, and run it here.
set -euo pipefail
tests=$(dirname "$0")

pack() {
  local programs program
  programs=$(cargo build --manifest-path "$tests/../Cargo.toml" --profile "${GPU_PROFILE:-release}" \
    -p stowmem-tests --test contract --example gpu_report -p stowmem-bench --bin spill \
    -p stowmem-vulkan-tests --test backend -p stowmem-examples --example vulkan -p stowmem-cli --bin stowmem \
    --message-format json-render-diagnostics | sed -n 's/.*"executable":"\([^"]*\)".*/\1/p')
  mkdir -p -- "$1/traces"
  while read -r program; do
    # A test's name ends in a hash.
    install --strip -- "$program" "$1/$(basename "$program" | cut -d- -f1)"
  done <<<"$programs"
  programs=$(cargo build --manifest-path "$tests/../Cargo.toml" --profile "${GPU_PROFILE:-release}" \
    -p stowmem-capi --message-format json-render-diagnostics)
  install --strip -- "$(grep -o '[^"]*/libstowmem_c\.so' <<<"$programs")" "$1"
  install -- "$tests/peers/beside_pytorch.py" "$1"
  cp -r -- "$tests"/../std-adapter/capi/{include,pytorch} "$1"
  cp -- "$tests"/traces/* "$1/traces"
  install -- "$tests/gpu-run.sh" "$1/run.sh"
}

if [ "${1-}" != --pack ]; then
  pack "$tests/../target/gpu"
  exec "$tests/../target/gpu/run.sh" "$@"
elif [ $# = 2 ] && [ -n "$2" ]; then
  pack "$2"
  echo "Packed $(du -sm -- "$2" | cut -f1) MiB. Copy $2 to a machine with a GPU, and run its run.sh."
else
  echo "usage: gpu.sh --pack DIR | gpu.sh [TRACE]..." >&2
  exit 2
fi
