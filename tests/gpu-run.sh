#!/bin/sh
# run.sh [TRACE]...: on a GPU, run the contract suite, time the driver, replay the bundled traces
# and any others beside the driver's own allocators, and time spilling.
# It runs from the folder that `tests/gpu.sh --pack` makes.
set -eu
here=$(dirname "$0")
STOWMEM_REQUIRE_GPU=1 "$here/contract" --exact cuda_keeps_the_contract_on_a_gpu
"$here/gpu_report" "$here"/traces/*.zst "$@"
"$here/spill" "${TMPDIR:-/tmp}" "${SPILL_MIB:-2048}"
