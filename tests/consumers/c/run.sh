#!/bin/bash
# run.sh c|vulkan|streams|rmm|torch...: builds those programs against libstowmem_c, and runs them on the stand-in driver.
set -euo pipefail
cd "$(dirname "$0")/../../.."
root=$PWD tests=$PWD/tests/consumers/c capi=$PWD/std-adapter/capi built=$PWD/target/debug out=$PWD/target/embed
cargo build --quiet -p stowmem-capi -p stowmem-standin
mkdir -p "$out" target/peers
ln -sf "$built/libstowmem_c.so" "$out"
ln -sf "$built/deps/libstowmem_standin.so" "$out/libcuda.so"
ln -sf libcuda.so "$out/libcuda.so.1"
export LD_LIBRARY_PATH=$out:$root/target/peers/torch/lib STANDIN_DEVICE_BYTES=$((64 << 20))
unset STOWMEM_CONF STOWMEM_LOG STOWMEM_LOG_LATEST

# fails STATUS WORDS COMMAND...: the command exits with STATUS, and WORDS are on its standard error.
fails() {
  local status=0
  "${@:3}" 2>"$out/stderr" || status=$?
  if [ "$status" != "$1" ] || ! grep -qF -- "$2" "$out/stderr"; then
    echo "expected status $1 and '$2' from ${*:3}, but got $status and:" | cat - "$out/stderr" >&2
    exit 1
  fi
}

test_c() {
  cd "$out"
  local cc=("${CC:-gcc}" -std=c99 -g -Wall -Wextra -Werror -I"$capi/include")
  local checked=("-fsanitize=address,undefined" -fno-sanitize-recover=all)
  "${cc[@]}" -pedantic "$capi/examples/budgets.c" -o "$out/shared" -L"$out" -lstowmem_c
  "${cc[@]}" "${checked[@]}" "$capi/examples/budgets.c" -o "$out/static" "$built/libstowmem_c.a" -lm
  for program in shared static; do
    for backend in host cuda; do
      "$out/$program" $backend >"$out/stdout"
      grep -q 'refused: over the limit of budget "tenant"' "$out/stdout"
      grep -q '^held 0 bytes' "$out/stdout"
    done
  done

  "${cc[@]}" "${checked[@]}" "$tests/api.c" -o "$out/api" -L"$out" -lstowmem_c -pthread
  fails 0 "stowmem: no live block starts at" env STOWMEM_CONF=limit=8MiB "$out/api"
  fails 1 'STOWMEM_CONF: in "limit=lots", expected a size' env STOWMEM_CONF=limit=lots "$out/api" malloc

  for source in "$tests"/{buffers,spilling,custom_backend,planning}.c "$capi/examples/backend.c"; do
    "${cc[@]}" "${checked[@]}" -Wno-unused-parameter "$source" -o "$(basename "$source" .c)" -L"$out" -lstowmem_c -pthread
  done
  fails 0 "stowmem: a task may not call stowmem" ./buffers
  STOWMEM_CONF=limit=16MiB,spill_to_host=8MiB,spill_to_dir=.,spill_file_limit=100MiB ./spilling
  RUST_BACKTRACE=0 fails 0 "host_pointer gives null" ./custom_backend
  STOWMEM_CONF=backend=host ./planning
  ./backend | grep '^24 layers of 2 MiB came back intact' >/dev/null

  # AddressSanitizer's own allocator can be left locked by a fork.
  "${cc[@]}" "$tests/forking.c" -o forking -L"$out" -lstowmem_c -pthread
  fails 0 "the parent's memory is not freed" env STOWMEM_CONF=backend=host ./forking
  rm -f fork*.csv
  fails 0 "child of a fork" env STOWMEM_CONF=backend=host STOWMEM_LOG=fork.csv ./forking record
  [ "$(cut -d, -f3,5 fork.csv | xargs)" = "Action,Size allocate,4321" ]
  [ "$(cat fork.pid*.csv | grep -c ',1234,')" = 4 ]

  "${CXX:-g++}" -std=c++17 -g -Wall -Wextra -pedantic -Werror -I"$capi/include" "${checked[@]}" \
    "$tests/owners.cpp" -o owners -L"$out" -lstowmem_c -pthread
  ./owners
}

test_vulkan() (
  . "$root/tests/vulkan/lavapipe.sh"
  . "$tests/vulkan-headers.sh"
  cd "$out"
  "${CXX:-g++}" -std=c++17 -g -Wall -Wextra -pedantic -Werror -I"$capi/include" -isystem "$vulkan_headers" \
    -fsanitize=address,undefined -fno-sanitize-recover=all "$tests/vulkan.cpp" -o vulkan \
    -L"$out" -lstowmem_c "$lavapipe/loader/libvulkan.so.1" -pthread
  # The driver and the layers keep memory of their own to the end, and the layers report leaks of ours.
  ASAN_OPTIONS=detect_leaks=0 STOWMEM_CONF=backend=vulkan VK_INSTANCE_LAYERS=VK_LAYER_KHRONOS_validation \
    VK_LAYER_VALIDATE_SYNC=1 VK_LAYER_REPORT_FLAGS=error,warn,perf VK_LAYER_DEBUG_ACTION=VK_DBG_LAYER_ACTION_LOG_MSG \
    VK_LAYER_LOG_FILENAME=stdout ./vulkan >validation.log
  diff /dev/null validation.log
  VK_DRIVER_FILES=/dev/null fails 1 vkCreateInstance env ASAN_OPTIONS=detect_leaks=0 ./vulkan
)

# Enters the directory of the wheels, and builds a CUDA runtime that calls the stand-in driver.
with_wheels() {
  cd "$root/target/peers"
  . "$root/tests/peers/wheels.sh"
  # shellcheck disable=SC2206
  cxx=("${CXX:-g++}" -std=c++17 -Wall -Werror $cuda -I"$capi/include")
  link=(-L"$out" -lstowmem_c -lcuda "$out/$cudart" -pthread)
  # shellcheck disable=SC2086
  "${CC:-gcc}" -Wall -Werror -fPIC -shared $cuda "$tests/runtime.c" -o "$out/$cudart" \
    -L"$out" -lcuda -Wl,-soname,"$cudart",--default-symver
}

test_streams() {
  with_wheels
  "${cxx[@]}" "$tests/streams.cpp" -o "$out/streams" "${link[@]}"
  "$out/streams"
}

test_rmm() {
  with_wheels
  # shellcheck disable=SC2086
  "${cxx[@]}" -DNDEBUG $rmm "$tests/rmm.cpp" -o "$out/rmm" "${link[@]}"
  "$out/rmm"
  # shellcheck disable=SC2086
  "${cxx[@]}" -DNDEBUG $rmm "$tests/rmm_per_thread.cpp" -o "$out/rmm_per_thread" "${link[@]}"
  "$out/rmm_per_thread"

  local newer=$PWD/rmm-26.10
  [ -d "$newer" ] || python3 -m pip install --quiet --no-deps --only-binary :all: --target "$newer" \
    librmm-cu12==26.10.0 rapids-logger==0.3.0
  "${cxx[@]}" -std=c++20 -isystem "$newer/librmm/include" -isystem "$newer/librmm/include/rapids" \
    -isystem "$newer/rapids_logger/include" "$tests/rmm_by_concept.cpp" -o "$out/rmm_by_concept" \
    -L"$newer/librmm/lib64" -lrmm -Wl,-rpath-link,"$newer/rapids_logger/lib64" "${link[@]}"
  LD_LIBRARY_PATH+=:$newer/librmm/lib64:$newer/rapids_logger/lib64 "$out/rmm_by_concept"
}

test_torch() {
  with_wheels
  CXXFLAGS=-Werror "$capi/pytorch/build.sh" torch nvidia/cu13/include "$out"
  "${cxx[@]}" -isystem torch/include "$tests/torch.cpp" -o "$out/torch" \
    -Ltorch/lib -lc10_cuda -lc10 -lstowmem_torch -Wl,--allow-shlib-undefined "${link[@]}"
  "$out/torch"
  fails 70 Race "$out/torch" without-record-stream
}

for part in "$@"; do
  "test_$part"
  echo "$part: ok"
done
