#!/bin/bash
# check.sh [api|rust|c|command|recording|paths]...: what was written against the release works with this tree.
#
# The release's files come from git, so no change to this tree can weaken a check.
set -euo pipefail
commit=7576e0204d54b753c192254ea92ecc31be7ccf09
cd "$(dirname "$0")/../.."
root=$PWD work=$PWD/target/release-check
released=$work/${commit:0:7} built=$PWD/target/debug

fail() {
  echo "$*" >&2
  exit 1
}

if [ ! -d "$released" ]; then
  # A shallow clone lacks it.
  git cat-file -e $commit 2>/dev/null || git fetch --quiet origin $commit ||
    fail "the release, ${commit:0:7}, is neither in this clone nor at its origin: fetch the project's history"
  mkdir -p "$released.part"
  git -C "$(git rev-parse --show-toplevel)" archive $commit | tar -x -C "$released.part"
  mv "$released.part" "$released"
fi

# The release's libraries, and all its features: naming one that has gone is an error.
libraries=(stowmem stowmem-core stowmem-sim stowmem-host stowmem-cuda stowmem-testkit)
features=stowmem-core/alloc,$(echo stowmem/{host,cuda,sim,half,cudarc,allocator-api2} | tr ' ' ,)

# describe TREE NAME: writes each library's interface to api/NAME, as cargo-semver-checks reads it.
describe() {
  RUSTC_BOOTSTRAP=1 \
    RUSTDOCFLAGS="-Zunstable-options --output-format=json --document-private-items --document-hidden-items --cap-lints=allow" \
    cargo doc --quiet --no-deps --lib --manifest-path "$1/Cargo.toml" --target-dir "$work/api" \
    "${libraries[@]/#/--package=}" --features "$features"
  rm -rf "$work/api/$2"
  mv "$work/api/doc" "$work/api/$2"
}

check_api() {
  describe "$released" released
  describe "$root" current
  for library in "${libraries[@]//-/_}"; do
    # Without `--release-type`, a new version number below 1.0 would excuse any break.
    cargo semver-checks --release-type minor \
      --baseline-rustdoc "$work/api/released/$library.json" --current-rustdoc "$work/api/current/$library.json"
  done
}

# cargo-semver-checks sees neither the types in a signature nor what one crate re-exports of another.
# Compiling the release's manual, examples and tests does.
check_rust() {
  local programs=$work/programs
  rm -rf "$programs"
  mkdir -p "$programs"
  (cd "$released" && cp -a --parents README.md docs examples tests/{manual,suite,standin} "$programs")
  cp Cargo.lock "$programs"
  ROOT=$root perl -0pe '
    s{members = \[.*?\]}{members = ["examples", "tests/manual", "tests/suite"]}s;
    s{path = "([^"]*)", version = "[^"]*"}{path = "$ENV{ROOT}/$1"}g' "$released/Cargo.toml" >"$programs/Cargo.toml"
  cd "$programs"
  # The command's library was never published.
  sed -i /stowmem-cli/d tests/suite/Cargo.toml
  grep -rl stowmem_cli tests/suite | xargs rm
  # Nor are the hidden `internal` modules promised, so the tests that call them go.
  grep -rl ::internal:: tests/suite | xargs perl -0pi -e 's/^#\[test\]\n((?!^\}$).)*?::internal::.*?^\}\n//msg'
  export CARGO_TARGET_DIR=$work/rust RUSTFLAGS=--cap-lints=allow CARGO_PROFILE_DEV_DEBUG=0
  cargo check --quiet --workspace --tests --examples
  cargo test --quiet --doc -p stowmem-manual
}

check_c() {
  cargo build --quiet -p stowmem-capi -p stowmem-standin
  local include=$released/std-adapter/capi/include
  local cc=("${CC:-gcc}" -std=c99 -I"$include") link=(-L"$built" -lstowmem_c -pthread)
  cd "$work"
  grep -oP '^[^/]*\Kstowmem_\w+(?=\()' "$include/stowmem.h" | sort >declared
  nm -D --defined-only --format=just-symbols "$built/libstowmem_c.so" | sort >exported
  ! comm -23 declared exported | grep . || fail "the library has lost these functions"

  "${cc[@]}" "$released/std-adapter/capi/examples/budgets.c" -o budgets "${link[@]}"
  "${cc[@]}" "$released/tests/embed/api.c" -o api.out "${link[@]}"
  export LD_LIBRARY_PATH=$built
  for backend in host cuda; do
    "$built/on-standin" ./budgets $backend >budgets.txt
    grep -q '^held 0 bytes' budgets.txt || fail "budgets.c ended with memory held on $backend"
  done
  STANDIN_DEVICE_BYTES=$((64 << 20)) STOWMEM_CONF=limit=8MiB "$built/on-standin" ./api.out
}

recording=$released/cli/tests/stored/recording-0.1.csv

# Every option of the release's manual is taken, and every key in its JSON tables is printed.
check_command() {
  cargo build --quiet -p stowmem-cli
  cd "$work"
  {
    for allocator in heap buddy classes stack; do
      "$built/stowmem" replay - --json --allocator $allocator --capacity 1GiB <"$recording"
    done
    "$built/stowmem" replay "$recording" --json --backend host --capacity 8x
    "$built/stowmem" replay "$recording" --json --backend sim --capacity min
    "$built/stowmem" compare "$recording" --json --capacity 1GB
  } >printed.json
  "$built/stowmem" report "$recording" -o report.html >/dev/null
  "$built/stowmem" replay --help >help.txt
  "$built/stowmem" report --help >>help.txt
  local manual=$released/docs/command.md name
  for name in $(grep '^| `-' "$manual" | cut -d'|' -f2 | grep -oP -- '--\w+'); do
    grep -qw -- "$name" help.txt || fail "the command has lost the option $name"
  done
  for name in $(sed -n '/^## JSON/,/^## Traces/p' "$manual" | grep '^| `' | cut -d'|' -f2 | grep -oP '\w+'); do
    grep -q "\"$name\":" printed.json || fail "the JSON has lost the key $name"
  done
}

check_recording() {
  cargo build --quiet -p stowmem-cli
  "$built/stowmem" replay "$recording" --json >"$work/recording.json"
  for fact in '"ops":8' '"streams":3' '"peak_live":5242980' '"recorded_peak_reserved":8388608' '"recorded_ooms":1' \
    '"skipped_rows":0' '"notes":[]' '"completed":true'; do
    grep -qF -e "$fact," -e "$fact}" "$work/recording.json" || fail "the recording did not open whole: no $fact"
  done
  "$built/stowmem" report "$recording" -o "$work/report.html" >/dev/null
  for tag in 'weights, \"layer\" 1' '"=SUM(A1)"'; do
    grep -qF "$tag" "$work/report.html" || fail "the recording did not open whole: no tag $tag"
  done
}

check_paths() {
  grep -v '^#' tests/release/paths.txt | while read -r path; do
    [ -e "$released/$path" ] || fail "$path was not in the release"
    [ -e "$path" ] || fail "$path has gone, though the released manual gives it to users"
    [ ! -x "$released/$path" ] || [ -x "$path" ] || fail "$path can no longer be run"
  done
}

[ $# -gt 0 ] || set -- paths c command recording rust api
for name in "$@"; do
  ("check_$name")
  echo "$name: as released"
done
