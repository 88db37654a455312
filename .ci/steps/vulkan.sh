#!/bin/bash
# The Vulkan backend on lavapipe, under the validation layers with their synchronization checks.
set -euo pipefail
. tests/vulkan/lavapipe.sh

# The same selection as the README's tests, so that nothing is built again.
cargo test --quiet --workspace --exclude stowmem-gpt2 --test backend
cargo test --quiet --workspace --exclude stowmem-gpt2 --test spill on_vulkan

shader=examples/vulkan/mix
"$lavapipe/bin/glslang" --quiet -V --target-env vulkan1.2 $shader.comp -o target/mix.spv
cmp target/mix.spv $shader.spv

# validated PROGRAM...: it succeeds, and the layers write nothing to their log.
validated() {
  local log=target/validation.log
  rm -f $log
  VK_INSTANCE_LAYERS=VK_LAYER_KHRONOS_validation VK_LAYER_VALIDATE_SYNC=1 VK_LAYER_REPORT_FLAGS=error,warn,perf \
    VK_LAYER_DEBUG_ACTION=VK_DBG_LAYER_ACTION_LOG_MSG VK_LAYER_LOG_FILENAME=$log "$@"
  diff /dev/null $log
}
validated cargo run --quiet --example vulkan
validated cargo run --quiet --example vulkan -- --no-pages
validated cargo run --quiet --release -p stowmem-cli -- replay tests/traces/graphsage_powerlaw.csv.zst --backend vulkan

# With no driver, the error says so.
said=$(VK_DRIVER_FILES=$PWD/target/no-driver.json target/debug/examples/vulkan 2>&1) && exit 1
grep "no Vulkan driver was found" <<<"$said"

# The comparison with gpu-allocator and VMA still runs. Its figures come from an optimized build.
cargo run --quiet -p stowmem-bench --features vulkan --bin vulkan_peers -- \
  --rounds 1 --live-mib 256 tests/traces/graphsage_powerlaw.csv.zst
